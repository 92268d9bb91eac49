"""Recognises the format of a checkpoint, and calls the reader for that format."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats.parsing import checkpoint_dict, torch_archive
from fsdp_lowbit_state.formats.readers import (
    colossalai,
    dcp,
    four_bit_scales,
    frameworks,
    megatron,
    packed,
    safetensors,
)
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed.catalog import is_packed
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.storage.local import open_storage

STEP_FOLDER = re.compile(r"checkpoint[-_]\d+|iter_\d+")  # counts as a checkpoint even if empty


def read(path: Path, needs_optimizer: bool = True) -> Source:
    if (reader := reader_for(path, needs_optimizer)) is None:
        lacking = "optimizer state" if needs_optimizer else "weights"
        raise CheckpointError(
            f"{str(path)!r} is unfinished: it holds no {lacking}. Use an earlier checkpoint."
        )
    if not (source := reader()).optimizers and needs_optimizer and source.format != "packed":
        raise CheckpointError(
            f"{str(source.path)!r} holds no optimizer: none of its dicts has 'state' or "
            "'param_groups'. Pass the optimizer's file, or the folder of the whole checkpoint."
        )
    for weights in source.models.values():  # the path may be one model in accelerate's folder
        four_bit_scales.add(source, weights, source.path.absolute())
    return source


def reader_for(path: Path, needs_optimizer: bool = True) -> Callable[[], Source] | None:
    """A function that reads the checkpoint at ``path``, or None if ``path`` is no checkpoint."""
    if path.name in (dcp.METADATA, manifest.NAME):
        path = path.parent
    if path.is_file():
        return partial(colossalai.read if path.match(colossalai.INDEX) else _read_file, path)
    files = open_storage(path).list()
    if any(map(manifest.OWN_FILE.fullmatch, files)) or is_packed(path):
        return partial(packed.read, path)
    if dcp.METADATA in files or any(name.endswith(".distcp") for name in files):
        return partial(megatron.read if megatron.COMMON in files else dcp.read, path)
    if len(indices := sorted(path.glob(colossalai.INDEX))) > 1:
        raise ambiguity_error(path, indices)
    if indices:
        return partial(colossalai.read, indices[0])
    # A folder with step folders is a run, even if it also has an optimizer.pt of its own.
    is_run = any(map(STEP_FOLDER.fullmatch, files))
    has_state = any(map(frameworks.TYPICAL_FILE.fullmatch, files))
    has_weights = any(map(frameworks.PRETRAINED_FILE.fullmatch, files))
    if is_run or not (has_state or (has_weights and not needs_optimizer)):
        return None
    return partial(frameworks.read, path, needs_optimizer)


def ambiguity_error(root: Path, found: list[Path]) -> UnknownFormatError:
    listed = ", ".join(repr(str(path)) for path in found[:8])
    return UnknownFormatError(
        f"{str(root)!r} holds several checkpoints, such as {listed}. Pass the path of one of them."
    )


def _read_file(path: Path) -> Source:
    if path.suffix == ".safetensors":
        source = Source(path, "safetensors", [path])
        source.weights = safetensors.read_tensors(source, path)
        return source
    checkpoint_dict.add(source := Source(path, "torch", [path]), torch_archive.load(path))
    return source
