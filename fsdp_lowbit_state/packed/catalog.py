"""Finds the packed checkpoints of a run, and the one from which it should go on."""

import contextlib
import fnmatch
import glob
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.packed.format.manifest import MODEL
from fsdp_lowbit_state.packed.format.reader import Checkpoint, leading_record
from fsdp_lowbit_state.storage.files import PathLike, reading
from fsdp_lowbit_state.storage.local import open_storage
from fsdp_lowbit_state.storage.protocol import Storage

MAX_DEPTH = 4  # as in lightning_logs/version_0/checkpoints/last.ckpt


def is_packed(path: PathLike) -> bool:
    return manifest.is_in(open_storage(path))


def next_commit_time(storage: Storage) -> int:
    """Now, or later than the run's other checkpoints if a clock has put them in the future."""
    parent = storage.folder("..")
    grandparent = parent.folder("..")
    names = [glob.escape(folder.path.name) for folder in (grandparent, parent, storage)]
    nearby = [
        *(found for folder in (storage, parent) for found in (folder, *_matching(folder, "*"))),
        *_matching(grandparent, "*", names[-1]),
        # As in run/epoch-2/step-200/state.
        *_matching(grandparent.folder(".."), *(re.sub(r"\d+", "[0-9]*", name) for name in names)),
    ]
    times = [time.time_ns()]
    for folder in nearby:
        with contextlib.suppress(OSError):
            times.append(manifest.stated_commit_time(folder) + 1)
    return max(times)


def _matching(storage: Storage, pattern: str, *rest: str) -> Iterator[Storage]:
    """The folders below ``storage`` whose names match the patterns, one for each level."""
    with contextlib.suppress(OSError):
        listed = storage.list() if glob.has_magic(pattern) else {pattern: True}
        for name in fnmatch.filter([name for name in listed if listed[name]], pattern):
            if not is_hidden(name) or name == pattern:
                yield from (
                    _matching(storage.folder(name), *rest) if rest else [storage.folder(name)]
                )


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
    """Caches are hidden, and so is the folder in which a conversion is put together."""
    return name.startswith(".") or name == "lost+found"


class _Candidate(NamedTuple):
    """In order of preference."""

    has_optimizer: bool
    is_finite: bool
    committed_ns: int
    is_converted: bool
    folder: Storage


def newest(folders: Sequence[Storage]) -> Storage:
    """The last save that a run can go on from. A damaged one counts, so that its load fails."""
    candidates = sorted(map(_candidate, folders), key=lambda found: found[:3], reverse=True)
    best = candidates[0]
    # Nothing says when a converted checkpoint was trained, so it must not be behind a rival.
    for rival in candidates[1:]:
        if not best.is_converted or rival[:2] != best[:2]:
            break
        if _step(rival.folder) > _step(best.folder):
            best = rival
        elif not rival.is_converted:
            break
    for other in candidates:
        if not other.is_finite and other.committed_ns >= best.committed_ns:
            choice = (
                "There is no better one" if other is best else f"Taking {str(best.folder.path)!r}"
            )
            warnings.warn(
                f"{str(other.folder.path)!r} has diverged to NaN. {choice}.", stacklevel=1
            )
            break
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
    return _Candidate(
        bool(saved.groups), not saved.diverged, saved.committed_ns, is_converted, folder
    )


def _step(folder: Storage) -> float:
    """How many steps its optimizers have taken, as far as it says."""
    try:
        checkpoint = Checkpoint(folder)
        record = leading_record(
            *(
                checkpoint.select_first_element(section, name)
                for section, entries in checkpoint.manifest.sections.items()
                for name in (entries if section != MODEL else ())
            )
        )
    except CheckpointError:
        return float("inf")  # damage is not passed over
    return record.step if record else 0
