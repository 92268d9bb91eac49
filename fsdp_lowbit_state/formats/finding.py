"""Recognises the format of a path, and finds the newest checkpoint in a run's output folder."""

import functools
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.files import PathLike, reading
from fsdp_lowbit_state.formats import (
    colossalai,
    dcp,
    frameworks,
    masters,
    megatron,
    packed,
    pairing,
    sizes,
    torch_file,
)
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed import manifest

_MAX_DEPTH = 4  # as in lightning_logs/version_0/checkpoints/last.ckpt
_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".tar")
_LAST = re.compile(r"last(-v\d+)?\.ckpt")
_STEP_FOLDER = re.compile(r"checkpoint[-_]\d+|iter_\d+")  # a checkpoint, even if it is empty


def open_checkpoint(path: PathLike) -> Source:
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
        sizes.check(source)
    if found != given:
        source.notes.insert(0, f"This is the newest checkpoint under {str(given)!r}.")
    if not source.keeps_keys and source.format != "packed":
        pairing.unwrap_names(source)
    pairing.pair(source)
    if not source.has_buckets:
        masters.rebuild(source)
    return source


def _reader(path: Path) -> Callable[[], Source] | None:
    if path.name in (dcp.METADATA, manifest.NAME):
        path = path.parent
    if path.is_file():
        is_index = path.match(colossalai.INDEX)
        return functools.partial(colossalai.read if is_index else torch_file.read, path)
    files = os.listdir(path)
    if any(map(manifest.OWN_FILE.fullmatch, files)) or manifest.is_in(path):
        return functools.partial(packed.read, path)
    if dcp.METADATA in files or any(name.endswith(".distcp") for name in files):
        return functools.partial(megatron.read if megatron.COMMON in files else dcp.read, path)
    if len(indices := sorted(path.glob(colossalai.INDEX))) > 1:
        raise _several(path, indices)
    if indices:
        return functools.partial(colossalai.read, indices[0])
    # A run's folder may have an optimizer.pt of its own, such as one that was converted.
    is_step = frameworks.recognises(path) and not any(map(_STEP_FOLDER.fullmatch, files))
    return functools.partial(frameworks.read, path) if is_step else None


def _newest(root: Path) -> Path:
    found = list(_candidates(root, _MAX_DEPTH))
    # Beside its checkpoints, a run leaves files such as training_args.bin and its final weights.
    found = (
        [path for path in found if path.is_dir() or path.suffix == ".ckpt"]
        or [path for path in found if "optim" in path.name]
        or found
    )
    # A step that has nothing of that kind must not be passed over for an earlier one.
    steps = (path for path in root.iterdir() if _STEP_FOLDER.fullmatch(path.name))
    found += [step for step in steps if not any(path.is_relative_to(step) for path in found)]
    if not found:
        raise UnknownFormatError(
            f"{str(root)!r} is no checkpoint of a known format, and has none in it."
        )
    if all(map(manifest.is_in, found)) and len({path.parent for path in found}) == 1:
        return max(found, key=manifest.commit_time)

    # Times do not survive copying, so we go by numbers, where nothing else tells the paths apart.
    def parts(path: Path) -> list[Any]:
        text = str(path.relative_to(root)).replace("last.ckpt", "last-v0.ckpt")
        return [int(x) if index % 2 else x for index, x in enumerate(re.split(r"(\d+)", text))]

    has_last = {path.parent for path in found if _LAST.fullmatch(path.name)}
    found = [path for path in found if path.parent not in has_last or _LAST.fullmatch(path.name)]
    if len({tuple(parts(path)[::2]) for path in found}) > 1:
        raise _several(root, found)
    return max(found, key=parts)


def _several(root: Path, found: list[Path]) -> UnknownFormatError:
    listed = ", ".join(repr(str(path)) for path in found[:8])
    return UnknownFormatError(
        f"{str(root)!r} holds several checkpoints, such as {listed}. Give one."
    )


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()) if depth else ():
        if path.name.startswith(".") or not os.access(path, os.R_OK):
            continue
        if path.is_file():
            if path.suffix in _SUFFIXES or (not path.suffix and zipfile.is_zipfile(path)):
                yield path
        elif path.is_dir():
            found = [path] if _reader(path) else list(_candidates(path, depth - 1))
            yield from found or ([path] if _STEP_FOLDER.fullmatch(path.name) else [])
