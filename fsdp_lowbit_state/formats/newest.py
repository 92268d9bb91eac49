"""Opens the checkpoint that a path stands for, which in a run's folder is the newest one."""

import contextlib
import glob
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import sizes, unfinished
from fsdp_lowbit_state.formats.detection import STEP_FOLDER, reader_for, several_found
from fsdp_lowbit_state.formats.readers import frameworks, masters, pairing
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed import catalog
from fsdp_lowbit_state.packed.background import wait_for_saves
from fsdp_lowbit_state.packed.catalog import is_packed
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.storage.files import PathLike, local_path, reading
from fsdp_lowbit_state.storage.local import open_storage

_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".tar")
_LAST = re.compile(r"last(-v\d+)?\.ckpt")


def open_checkpoint(path: PathLike) -> Source:
    """Read the metadata of the checkpoint at ``path``, or of the newest one under it."""
    given = local_path(path)
    if not given.exists():
        raise UnknownFormatError(f"{str(given)!r} does not exist.")
    with reading(given):
        found = given if reader_for(given) else _newest(given)
        if found.is_dir() and not is_packed(found):  # whose own files are always whole
            unfinished.require_finished(found)
    if (read := reader_for(found)) is None:
        raise CheckpointError(
            f"{str(found)!r} is unfinished: it holds no optimizer state. Give an earlier one."
        )
    with reading(found):
        source = read()
        sizes.check(source)
    if found != given:
        source.notes.insert(0, f"This is the newest checkpoint under {str(given)!r}.")
        source.notes[1:1] = [
            f"{str(later)!r} is unfinished or from before a rollback, and was passed over."
            for later in _later_steps(given, found)
        ]
    if not source.keeps_keys and source.format != "packed":
        pairing.unwrap_names(source)
    pairing.pair(source)
    if not source.has_buckets:
        masters.rebuild(source)
    return source


def latest(run_dir: PathLike) -> Path | None:
    """The packed checkpoint in or below ``run_dir`` from which the run should go on, or None.

    That is the one that was saved last, among those that have optimizer state and no NaN if there
    are any. A damaged one is not passed over, since that would lose progress: loading it fails.

    Not collective. It waits for this process's `async_save`, so that all ranks agree.

    Raises:
        CheckpointError: A folder cannot be read, or the newest checkpoint is not a packed one.
    """
    wait_for_saves()
    root = local_path(run_dir)
    found = _newest_packed(root) or _newest_step_in_another_format(root)
    if found is not None and not is_packed(found):
        raise CheckpointError(
            f"The newest checkpoint, {str(found)!r}, is not a packed one. Resume from it with the "
            "code that saved it, or convert it with `fsdp-lowbit-state convert --to packed`."
        )
    return found


def _newest_step_in_another_format(root: Path) -> Path | None:
    """Without this, a run that was saved in another way would silently start afresh."""
    try:
        source = open_checkpoint(root)
    except CheckpointError:
        return None
    is_a_step = re.search(r"\d|last", os.path.relpath(source.path, root))
    return source.path if source.optimizers and is_a_step else None


def _newest_packed(root: Path) -> Path | None:
    """None if the run has no packed checkpoint. A later one in another format wins."""
    if not (folders := list(catalog.find(open_storage(root)))):
        return None
    newest = (storage := catalog.newest(folders)).path
    # The earlier of the two, since copying a run changes the times of its files.
    modified = getattr(storage.stat(manifest.NAME), "modified_ns", 0)
    committed = min(modified, manifest.stated_commit_time(storage) or modified)
    for later in _later_steps(root, _whole_checkpoint(newest, root)):
        if not later.exists():
            raise CheckpointError(f"{str(later)!r} is a link to a folder that is not there.")
        if any(folder.path.is_relative_to(later) for folder in folders):
            continue
        with contextlib.suppress(CheckpointError), reading(later):  # if it is unfinished
            unfinished.require_finished(later)
            if later.stat().st_mtime_ns > committed and (read := reader_for(later)) and read():
                return later
    return newest


def _whole_checkpoint(folder: Path, root: Path) -> Path:
    is_a_part = folder != root and frameworks.is_part(folder)
    return folder.parent if is_a_part else folder


def _later_steps(root: Path, found: Path) -> list[Path]:
    """The paths that differ from ``found`` only by higher numbers or a suffix, highest first."""
    parts, suffixes = _numbered(root, found), {*_SUFFIXES} - {found.suffix}
    if len(parts) == 1:
        return []
    pattern = "*".join(map(glob.escape, parts[::2])).rstrip("*") + "*"
    alike = {
        path: _numbered(root, path.with_suffix("") if path.suffix in suffixes else path)
        for path in root.glob(pattern)
    }
    later = [path for path, own in alike.items() if own[::2] == parts[::2] and own > parts]
    return sorted(later, key=alike.__getitem__, reverse=True)


def _numbered(root: Path, path: Path) -> list[Any]:
    """A path below ``root``, as text and numbers in turn."""
    parts = re.split(r"(\d+)", str(path.relative_to(root)))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _newest(root: Path) -> Path:
    if (newest := _newest_packed(root)) is not None:
        return _whole_checkpoint(newest, root)
    found = list(_candidates(root, catalog.MAX_DEPTH))
    # Beside its checkpoints, a run leaves files such as training_args.bin and its final weights.
    found = (
        [path for path in found if path.is_dir() or path.suffix == ".ckpt"]
        or [path for path in found if "optim" in path.name]
        or found
    )
    # A step that has nothing of that kind must not be passed over for an earlier one.
    steps = (path for path in root.iterdir() if STEP_FOLDER.fullmatch(path.name))
    found += [step for step in steps if not any(path.is_relative_to(step) for path in found)]
    if not found:
        raise UnknownFormatError(
            f"{str(root)!r} is no checkpoint of a known format, and has none in it."
        )

    # Times do not survive copying, so we go by numbers, where nothing else tells the paths apart.
    def parts(path: Path) -> list[Any]:
        return _numbered(root, path.with_name(path.name.replace("last.ckpt", "last-v0.ckpt")))

    has_last = {path.parent for path in found if _LAST.fullmatch(path.name)}
    found = [path for path in found if path.parent not in has_last or _LAST.fullmatch(path.name)]
    if len({tuple(parts(path)[::2]) for path in found}) > 1:
        raise several_found(root, found)
    return max(found, key=parts)


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()) if depth else ():
        if catalog.is_hidden(path.name):
            continue
        if path.is_file():
            if path.suffix in _SUFFIXES or (not path.suffix and zipfile.is_zipfile(path)):
                yield path
        elif path.is_dir():
            found = [path] if reader_for(path) else list(_candidates(path, depth - 1))
            yield from found or ([path] if STEP_FOLDER.fullmatch(path.name) else [])
