"""Finds the packed checkpoints of a run, and chooses the checkpoint to resume from."""

import contextlib
import fnmatch
import glob
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format import manifest, reader
from fsdp_lowbit_state.storage.files import PathLike, reading
from fsdp_lowbit_state.storage.local import open_storage
from fsdp_lowbit_state.storage.protocol import Storage

MAX_DEPTH = 4  # as in lightning_logs/version_0/checkpoints/last.ckpt


def is_packed(path: PathLike) -> bool:
    return manifest.is_in(open_storage(path))


def next_commit_time(storage: Storage) -> int:
    """The current time, or just after the run's other checkpoints if they have later times."""
    parent = storage.folder("..")
    grandparent = parent.folder("..")
    names = [glob.escape(folder.path.name) for folder in (grandparent, parent, storage)]
    nearby = [
        *(found for folder in (storage, parent) for found in (folder, *_glob(folder, "*"))),
        *_glob(grandparent, "*", names[-1]),
        # As in run/epoch-2/step-200/state.
        *_glob(grandparent.folder(".."), *(re.sub(r"\d+", "[0-9]*", name) for name in names)),
    ]
    times = [time.time_ns()]
    for folder in nearby:
        with contextlib.suppress(OSError):
            times.append(manifest.stated_commit_time(folder) + 1)
    return max(times)


def _glob(storage: Storage, pattern: str, *rest: str) -> Iterator[Storage]:
    """The folders below ``storage`` whose names match the patterns, one for each level."""
    with contextlib.suppress(OSError):
        listed = storage.list() if glob.has_magic(pattern) else {pattern: True}
        for name in fnmatch.filter([name for name in listed if listed[name]], pattern):
            if not is_hidden(name) or name == pattern:
                folder = storage.folder(name)
                yield from _glob(folder, *rest) if rest else [folder]


def find(root: Storage, depth: int = MAX_DEPTH) -> Iterator[Storage]:
    """Yield the committed checkpoints in and below ``root``. An unreadable folder is an error."""
    with reading(root.path):
        names = root.list()
        if manifest.NAME in names and manifest.is_in(root):
            yield root
    for name in sorted(name for name, is_folder in names.items() if depth and is_folder):
        if not is_hidden(name):
            yield from find(root.folder(name), depth - 1)
            continue
        with contextlib.suppress(OSError):
            yield from filter(manifest.is_in, [root.folder(name)])


def is_hidden(name: str) -> bool:
    """Whether to stay out of a folder's subfolders, as for caches and unfinished conversions."""
    return name.startswith(".") or name == "lost+found"


class _Candidate(NamedTuple):
    """A checkpoint to resume from. The first three fields rank it, in this order."""

    has_optimizer: bool
    is_finite: bool
    committed_ns: int
    is_converted: bool
    folder: Storage


def newest(folders: Sequence[Storage]) -> Storage:
    """Choose the checkpoint to resume from. Damage is not skipped, so that the load reports it."""
    candidates = sorted(map(_candidate, folders), key=lambda found: found[:3], reverse=True)
    best = candidates[0]
    # A converted checkpoint's time does not tell when it was trained, so compare its step too.
    for other in candidates[1:]:
        if not best.is_converted or other[:2] != best[:2]:
            break
        if _step(other.folder) > _step(best.folder):
            best = other
        elif not other.is_converted:
            break
    recent = (x for x in candidates if not x.is_finite and x.committed_ns >= best.committed_ns)
    if diverged := next(recent, None):
        path, chosen = str(diverged.folder.path), str(best.folder.path)
        choice = "There is no better checkpoint" if diverged is best else f"Taking {chosen!r}"
        warnings.warn(f"{path!r} has diverged to NaN. {choice}.", stacklevel=1)
    return best.folder


def _candidate(folder: Storage) -> _Candidate:
    try:
        saved = manifest.read(folder)
    except CheckpointError:
        with reading(folder.path):
            files = [*filter(manifest.OWN_FILE.fullmatch, folder.list())] or [manifest.NAME]
            times = [status.modified_ns for name in files if (status := folder.stat(name))]
            committed_ns = max([*times, manifest.stated_commit_time(folder)])
        return _Candidate(True, True, committed_ns, False, folder)
    is_converted = any(text.startswith(manifest.CONVERTED) for text in saved.topology)
    has_optimizer, is_finite = bool(saved.groups), not saved.diverged
    return _Candidate(has_optimizer, is_finite, saved.committed_ns, is_converted, folder)


def _step(folder: Storage) -> float:
    """The highest step count in a checkpoint's optimizer state, or 0."""
    try:
        checkpoint = reader.Checkpoint(folder)
        selections = [
            checkpoint.select_first_element(section, name)
            for section, names in checkpoint.manifest.sections.items()
            if section != manifest.MODEL
            for name in names
        ]
    except CheckpointError:
        return float("inf")  # so that the damaged checkpoint is chosen, and reported by the load
    record = reader.leading_record(*selections)
    return record.step if record else 0
