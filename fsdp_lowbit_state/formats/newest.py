"""Finds the newest checkpoint of a run, in any format, for the commands and for `latest`."""

import contextlib
import glob
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import detection, size_limits, unfinished
from fsdp_lowbit_state.formats.parsing import master_weights, weight_matching
from fsdp_lowbit_state.formats.readers import frameworks
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed import background, catalog
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.storage.files import PathLike, local_path, reading
from fsdp_lowbit_state.storage.local import open_storage

_TORCH_SUFFIXES = {".ckpt", ".pt", ".pth", ".bin", ".tar"}
_LIGHTNING_LAST = re.compile(r"last(-v\d+)?\.ckpt")
_NO_NAMES = (
    "The parameters have no names, so they keep their order. The optimizer that loads them must "
    "list its parameters in the same order as the optimizer that saved them."
)


def open_checkpoint(path: PathLike, *, needs_optimizer: bool = True) -> Source:
    """Read the metadata of the checkpoint at ``path``, or of the newest checkpoint under it.

    Args:
        needs_optimizer: If False, weights alone count as a checkpoint too.
    """
    if not (given := local_path(path)).exists():
        raise UnknownFormatError(f"{str(given)!r} does not exist.")
    with reading(given):
        is_checkpoint = detection.reader_for(given, needs_optimizer)
        found = given if is_checkpoint else newest_under(given, needs_optimizer)
        if found.is_dir() and not catalog.is_packed(found):  # a packed save is atomic
            unfinished.require_finished(found)
    with reading(found):
        source = detection.read(found, needs_optimizer)
        size_limits.check(source.path, source.all_tensors(), source.stored_bytes())
    if found != given:
        source.notes[:0] = [f"This is the newest checkpoint under {str(given)!r}."] + [
            f"{str(later)!r} is unfinished or from before a rollback, and was skipped."
            for later in _later_steps(given, found)
        ]
    if source.format not in ("dcp", "packed"):
        weight_matching.remove_wrapper_prefixes(source)
    weight_matching.match_weights(source)
    if not source.has_buckets:
        master_weights.rebuild(source)
        if needs_optimizer and not all(optimizer.has_names for optimizer in source.optimizers):
            source.notes.append(_NO_NAMES)
    source.notes = list(dict.fromkeys(source.notes))
    return source


def latest(run_dir: PathLike) -> Path | None:
    """The packed checkpoint in or below ``run_dir`` from which the run should resume, or None.

    This is the last one saved, preferring those that have optimizer state and no NaN. A damaged
    checkpoint is returned too, and fails to load: skipping it would silently lose progress.

    Not collective. It waits for this process's `async_save`, so that all ranks agree.

    Raises:
        CheckpointError: A folder cannot be read, or the newest checkpoint is not a packed one.
    """
    background.wait_for_saves()
    if (found := _newest_in_packed_run(root := local_path(run_dir))) is None:
        # A run that was saved in another format must not silently restart from scratch.
        with contextlib.suppress(CheckpointError):
            source = open_checkpoint(root)
            if source.optimizers and re.search(r"\d|last", os.path.relpath(source.path, root)):
                found = source.path
    if found is not None and not catalog.is_packed(found):
        raise CheckpointError(
            f"The newest checkpoint, {str(found)!r}, is not a packed one. Pass that path to "
            "load(), or convert it with `fsdp-lowbit-state convert --to packed`."
        )
    return found


def _newest_in_packed_run(root: Path) -> Path | None:
    """The newest packed checkpoint, or a later step in another format. None if none is packed."""
    if not (packed := list(catalog.find(open_storage(root)))):
        return None
    newest = catalog.newest(packed)
    # Take the earlier of the two times, since copying a run changes the times of its files.
    modified = getattr(newest.stat(manifest.NAME), "modified_ns", 0)
    committed = min(modified, manifest.stated_commit_time(newest) or modified)
    for later in _later_steps(root, frameworks.enclosing_checkpoint(newest.path, root)):
        if not later.exists():
            raise CheckpointError(f"{str(later)!r} is a link to a folder that does not exist.")
        if not any(folder.path.is_relative_to(later) for folder in packed):
            with contextlib.suppress(CheckpointError), reading(later):  # skip an unfinished step
                unfinished.require_finished(later)
                if later.stat().st_mtime_ns > committed and detection.read(later):
                    return later
    return newest.path


def _later_steps(root: Path, found: Path) -> list[Path]:
    """The paths that differ from ``found`` only by higher numbers or a suffix, highest first."""
    parts, suffixes = _text_and_numbers(root, found), _TORCH_SUFFIXES - {found.suffix}
    if len(parts) == 1:
        return []
    pattern = "*".join(map(glob.escape, parts[::2])).rstrip("*") + "*"
    similar = {
        path: _text_and_numbers(root, path.with_suffix("") if path.suffix in suffixes else path)
        for path in root.glob(pattern)
    }
    later = [path for path, other in similar.items() if other[::2] == parts[::2] and other > parts]
    return sorted(later, key=similar.__getitem__, reverse=True)


def _text_and_numbers(root: Path, path: Path) -> list[Any]:
    """Split a path below ``root``. For example, ``step-20/a`` gives ``["step-", 20, "/a"]``."""
    parts = re.split(r"(\d+)", str(path.relative_to(root)))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def newest_under(root: Path, needs_optimizer: bool) -> Path:
    if (newest := _newest_in_packed_run(root)) is not None:
        return frameworks.enclosing_checkpoint(newest, root)
    found = list(_candidates(root, catalog.MAX_DEPTH, needs_optimizer=True))
    if not needs_optimizer and not any(path.is_dir() or path.suffix == ".ckpt" for path in found):
        found = list(_candidates(root, catalog.MAX_DEPTH, needs_optimizer=False))
    # Beside its checkpoints, a run leaves files such as training_args.bin and its final weights.
    found = (
        [path for path in found if path.is_dir() or path.suffix == ".ckpt"]
        or [path for path in found if "optim" in path.name]
        or found
    )
    # A step folder without any of these is unfinished. Keep it, so that it is not silently skipped.
    steps = (path for path in root.iterdir() if detection.STEP_FOLDER.fullmatch(path.name))
    found += [step for step in steps if not any(path.is_relative_to(step) for path in found)]
    if not found:
        raise UnknownFormatError(f"Found no checkpoint of a known format in {str(root)!r}.")

    # Copying changes the files' times, so compare the numbers in paths that are otherwise equal.
    has_last = {path.parent for path in found if _LIGHTNING_LAST.fullmatch(path.name)}
    parts = {
        x: _text_and_numbers(root, x.with_name(x.name.replace("last.ckpt", "last-v0.ckpt")))
        for x in found
        if x.parent not in has_last or _LIGHTNING_LAST.fullmatch(x.name)
    }
    if len({tuple(split[::2]) for split in parts.values()}) > 1:
        raise detection.ambiguity_error(root, list(parts))
    return max(parts, key=parts.__getitem__)


def _candidates(folder: Path, depth: int, needs_optimizer: bool) -> Iterator[Path]:
    for path in sorted(folder.iterdir()) if depth else ():
        if catalog.is_hidden(path.name):
            continue
        if path.is_file():
            if path.suffix in _TORCH_SUFFIXES or (not path.suffix and zipfile.is_zipfile(path)):
                yield path
        elif path.is_dir():
            is_checkpoint = detection.reader_for(path, needs_optimizer)
            found = [path] if is_checkpoint else list(_candidates(path, depth - 1, needs_optimizer))
            yield from found or ([path] if detection.STEP_FOLDER.fullmatch(path.name) else [])
