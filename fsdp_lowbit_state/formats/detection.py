"""Recognises the format of a path, and picks its reader."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from fsdp_lowbit_state.errors import UnknownFormatError
from fsdp_lowbit_state.formats.readers import colossalai, dcp, frameworks, megatron, nested, packed
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed.catalog import is_packed
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.storage.local import open_storage

STEP_FOLDER = re.compile(r"checkpoint[-_]\d+|iter_\d+")  # a checkpoint, even if it is empty


def reader_for(path: Path) -> Callable[[], Source] | None:
    if path.name in (dcp.METADATA, manifest.NAME):
        path = path.parent
    if path.is_file():
        is_index = path.match(colossalai.INDEX)
        return functools.partial(colossalai.read if is_index else nested.read_torch_file, path)
    files = open_storage(path).list()
    if any(map(manifest.OWN_FILE.fullmatch, files)) or is_packed(path):
        return functools.partial(packed.read, path)
    if dcp.METADATA in files or any(name.endswith(".distcp") for name in files):
        return functools.partial(megatron.read if megatron.COMMON in files else dcp.read, path)
    if len(indices := sorted(path.glob(colossalai.INDEX))) > 1:
        raise several_found(path, indices)
    if indices:
        return functools.partial(colossalai.read, indices[0])
    # A run's folder may have an optimizer.pt of its own, such as one that was converted.
    is_step = frameworks.recognises(path) and not any(map(STEP_FOLDER.fullmatch, files))
    return functools.partial(frameworks.read, path) if is_step else None


def several_found(root: Path, found: list[Path]) -> UnknownFormatError:
    listed = ", ".join(repr(str(path)) for path in found[:8])
    return UnknownFormatError(
        f"{str(root)!r} holds several checkpoints, such as {listed}. Give one."
    )
