"""Reads one checkpoint folder of accelerate or Trainer, whose parts are files and folders."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import unfinished
from fsdp_lowbit_state.formats.readers import archive, dcp, nested, packed
from fsdp_lowbit_state.formats.readers.byte_ranges import ByteRange
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed.catalog import is_packed
from fsdp_lowbit_state.packed.format import datafile
from fsdp_lowbit_state.schema.rules import Problem
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_OPTIMIZER = re.compile(r"optimizer(_\d+)?(_rank\d+)?(\.bin|\.pt)?")
_MODEL_FOLDER = re.compile(r"pytorch_model_fsdp_\d+")
_SHARD = re.compile(r"-\d+-of-(\d+)")
# For one model, in order of preference: FSDP's own files have the names that the optimizer has.
_WEIGHTS = (
    r"pytorch_model_fsdp_{number}",
    r"pytorch_model_fsdp{suffix}\.bin",
    r"model{suffix}(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    r"pytorch_model{suffix}(-\d+-of-\d+)?\.bin(\.index\.json)?",
)
_CUT_SHORT = "Resume from an earlier checkpoint. To rescue the optimizer, give its own path."
_MARKS = re.compile(
    r"optimizer(_\d+(_rank\d+)?\.bin|_\d+|\.bin|\.pt)|pytorch_model_fsdp(_\d+|\.bin)"
    r"|random_states_\d+\.pkl|rng_state(_\d+)?\.pth"
)


def recognises(folder: Path) -> bool:
    return any(_MARKS.fullmatch(path.name) for path in folder.iterdir())


def is_part(path: Path) -> bool:
    """Whether a folder has the name under which the frameworks keep a packed checkpoint."""
    is_named = _MODEL_FOLDER.fullmatch(path.name) or re.fullmatch(r"optimizer_\d+", path.name)
    return bool(is_named)


def read(folder: Path) -> Source:
    paths = sorted(path for path in folder.iterdir() if not unfinished.MARKER.match(path.name))
    source = Source(folder, "", [])
    formats = []
    folders = [p for p in paths if _MODEL_FOLDER.fullmatch(p.name) and is_packed(p)]
    # As in a resume, a packed checkpoint comes before the stock files that it has replaced.
    own = [path for path in paths if _OPTIMIZER.fullmatch(path.name)]
    parts = folders or [path for path in own if is_packed(path)] or own
    for path in parts:
        formats.append(_add_part(source, path))
    if not source.optimizers and any(folder.glob("global_step*")):
        raise UnknownFormatError(f"{str(folder)!r} is DeepSpeed's, whose own tools convert it.")
    if not source.optimizers:
        raise CheckpointError(
            f"{str(folder)!r} holds no optimizer state. Its save was cut short, or was made with "
            "save_only_model=True. Resume from an earlier checkpoint, or from the weights alone."
        )

    if not folders:
        parts += _add_models(source, paths)
        # The frameworks number both alike, which tells twins apart.
        models = [key for key in source.models if key != ("adapter_model",)]
        for optimizer, key in zip(source.optimizers, models, strict=False):
            optimizer.model_key = key if len(models) == len(source.optimizers) else None
    framework = "Trainer" if (folder / "training_args.bin").exists() else "accelerate"
    for name in ("scheduler.pt", "trainer_state.json") if framework == "Trainer" else ():
        if not (folder / name).exists():
            source.problems.append(Problem(f"Trainer's {name} is missing", _CUT_SHORT))
    source.format = f"{framework}, {' and '.join(dict.fromkeys(formats))}"
    ranks = sum(bool(re.fullmatch(r"(random_states|rng_state)(_\d+)?\.p..", p.name)) for p in paths)
    source.world_size = source.world_size or ranks or None
    source.unread = [path.name for path in paths if path not in parts]
    return source


def _add_part(source: Source, path: Path) -> str:
    if is_packed(path):
        part = packed.read(path)
        for optimizer in part.optimizers:
            optimizer.key = (path.name, *optimizer.key)
            optimizer.model_key = (path.name,) if source.weights else source.weights_key
        source.optimizers += part.optimizers
        if source.weights:
            source.others[path.name,] = source.models[path.name,] = part.weights
        source.weights = source.weights or part.weights
        for field in ("files", "checks", "notes", "other_versions"):
            getattr(source, field).extend(getattr(part, field))
        source.world_size, source.topology = part.world_size, part.topology
        source.versions = part.versions
        return "packed"
    if "_rank" in path.name:
        raise UnknownFormatError(
            f"{str(path.parent)!r} has one optimizer file for each rank, as use_dcp=False writes. "
            "Resume it on the same ranks, and save it with use_dcp=True."
        )
    if path.is_dir():
        nested.add(source, dcp.contents(source, path).get("optimizer"), (path.name,))
        return "dcp"
    source.files.append(path)
    nested.add(source, archive.load(path), (path.stem,))
    return "torch"


def _add_models(source: Source, paths: list[Path]) -> list[Path]:
    """Return the paths that were read. The first model is the weights, and the rest are others."""
    models = {("adapter_model",): [path for path in paths if path.stem == "adapter_model"]}
    for number in itertools.count():
        patterns = (x.format(number=number, suffix=f"_{number}" * bool(number)) for x in _WEIGHTS)
        found = ([path for path in paths if re.fullmatch(x, path.name)] for x in patterns)
        if not (own := next(filter(None, found), None)):
            break
        models[f"model_{number}" if number else "model",] = own
    for key, own in models.items():
        files = [path for path in own if path.suffix != ".json"]
        counts = {int(shard[1]) for path in files if (shard := _SHARD.search(path.name))}
        if (own and not files) or counts - {len(files)}:
            raise CheckpointError(f"{str(source.path)!r} lacks some of the files of its weights.")
        if weights := {k: v for path in files for k, v in _weights(source, path).items()}:
            source.models[key] = weights
            if key == source.weights_key:
                source.weights = weights
            else:
                source.others[key] = weights
    return [path for own in models.values() for path in own]


def _weights(source: Source, path: Path) -> dict[str, Any]:
    if path.is_dir():
        return dcp.contents(source, path)["model"]
    source.files.append(path)
    return _safetensors(path) if path.suffix == ".safetensors" else archive.load(path)


def _safetensors(path: Path) -> dict[str, SavedTensor]:
    with reading(path), open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(length, datafile.MAX_HEADER_BYTES)))
        entries.pop("__metadata__", None)
        tensors = {}
        for name, entry in entries.items():
            (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
            storage = ByteRange.of_file(path, 8 + length + start, stop - start)
            geometry = (shape, layout.strides(layout.whole(shape)), 0)
            tensors[name] = archive.strided_tensor(
                storage, datafile.DTYPES[entry["dtype"]], geometry
            )
        return tensors
