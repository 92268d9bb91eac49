"""Recognises the format of a path, and finds the newest checkpoint in a run's output folder."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from fsdp_lowbit_state import names
from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import (
    colossalai,
    dcp,
    frameworks,
    masters,
    megatron,
    packed,
    torch_file,
)
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed import manifest
from fsdp_lowbit_state.packed.datafile import reading

_MAX_DEPTH = 4  # as in lightning_logs/version_0/checkpoints/last.ckpt
_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".tar")
_STEP_FOLDER = re.compile(r"checkpoint[-_]\d+|iter_\d+")  # a checkpoint, even if it is empty


def open_checkpoint(path: str | os.PathLike[str]) -> Source:
    """Read the metadata of the checkpoint at ``path``, or of the newest one under it."""
    given = Path(path)
    if not given.exists():
        raise UnknownFormatError(f"{str(given)!r} does not exist.")
    with reading(given):
        found = given if _reader(given) else _newest(given)
    if (read := _reader(found)) is None:
        raise CheckpointError(
            f"{str(found)!r} is unfinished: it holds no optimizer state. Give an earlier one."
        )
    with reading(found):
        source = read()
    if found != given:
        source.notes.insert(0, f"This is the newest checkpoint under {str(given)!r}.")
    _add_shapes(source)
    if source.obstacle is None:
        masters.rebuild(source)
    return source


def _reader(path: Path) -> Callable[[], Source] | None:
    if path.name in (dcp.METADATA, manifest.NAME):
        path = path.parent
    if path.is_file():
        is_index = path.match(colossalai.INDEX)
        return functools.partial(colossalai.read if is_index else torch_file.read, path)
    files = os.listdir(path)
    if any(map(manifest.OWN_FILE.fullmatch, files)) or manifest.is_ours(path):
        return functools.partial(packed.read, path)
    if dcp.METADATA in files or any(name.endswith(".distcp") for name in files):
        is_megatron = megatron.COMMON in files or "metadata.json" in files
        return functools.partial(megatron.read if is_megatron else dcp.read, path)
    if indices := sorted(path.glob(colossalai.INDEX)):
        return functools.partial(colossalai.read, indices[0])
    return functools.partial(frameworks.read, path) if frameworks.recognises(path) else None


def _newest(root: Path) -> Path:
    found = list(_candidates(root, _MAX_DEPTH))
    # Beside its checkpoints, a run leaves files such as training_args.bin and its final weights.
    found = (
        [path for path in found if path.is_dir() or path.suffix == ".ckpt"]
        or [path for path in found if "optim" in path.name]
        or found
    )
    if not found:
        raise UnknownFormatError(
            f"{str(root)!r} is no checkpoint of a known format, and has none in it."
        )
    if all(map(manifest.is_ours, found)) and len({path.parent for path in found}) == 1:
        return max(found, key=manifest.commit_time)

    # Times do not survive copying, so we go by numbers, where nothing else tells the paths apart.
    parts = {path: re.split(r"(\d+)", str(path.relative_to(root))) for path in found}
    newest = max(found, key=lambda p: [int(x) if i % 2 else x for i, x in enumerate(parts[p])])
    is_last = newest.name == "last.ckpt"
    if len({tuple(parts[p][::2]) for p in found if not is_last or p.name == newest.name}) > 1:
        listed = ", ".join(repr(str(path)) for path in found[:8])
        raise UnknownFormatError(
            f"{str(root)!r} holds several checkpoints, such as {listed}. Give one."
        )
    return newest


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()) if depth else ():
        if path.name.startswith(".") or not os.access(path, os.R_OK):
            continue
        if not path.is_dir():
            yield from [path] if path.suffix in _SUFFIXES else []
        elif _reader(path) or _STEP_FOLDER.fullmatch(path.name):
            yield path
        else:
            yield from _candidates(path, depth - 1)


def _add_shapes(source: Source) -> None:
    weights = {names.canonical(name): x for name, x in source.weight_tensors().items()}
    for optimizer in source.optimizers:
        for name, parameter in optimizer.parameters.items():
            like = weights.get(names.canonical(name)) if isinstance(name, str) else None
            if parameter.shape is None and (
                like := like or next(iter(parameter.moments.values()), None)
            ):
                parameter.shape = like.shape
