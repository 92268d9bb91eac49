"""Finds the packed checkpoints of a run, and the one from which it should go on."""

import contextlib
import glob
import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.files import reading
from fsdp_lowbit_state.packed import manifest, stored
from fsdp_lowbit_state.packed.manifest import MODEL

MAX_DEPTH = 4  # as in lightning_logs/version_0/checkpoints/last.ckpt


def next_commit_time(folder: Path) -> int:
    """Now, or later than the run's other checkpoints if a clock has put them in the future."""
    own = Path(glob.escape(os.path.abspath(folder)))
    patterns = {own, own / "*", own.parent, own.parent / "*", own.parent.parent / "*" / own.name}
    # As in run/epoch-2/step-200/state.
    head, tail = own.parts[:-3], own.parts[-3:]
    patterns.add(Path(*head, *(re.sub(r"\d+", "[0-9]*", part) for part in tail)))
    times = [time.time_ns()]
    for pattern in patterns:
        for path in glob.glob(str(pattern / manifest.NAME)):
            with contextlib.suppress(OSError):
                times.append(manifest.stated_commit_time(Path(path).parent) + 1)
    return max(times)


def find(root: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """Yield the committed checkpoints in and below ``root``. A folder that is shut is an error."""
    with reading(root):
        try:
            entries = sorted(os.scandir(root), key=lambda entry: entry.name)
        except (FileNotFoundError, NotADirectoryError):
            return
        if any(entry.name == manifest.NAME for entry in entries) and manifest.is_in(root):
            yield root
        folders = [Path(entry.path) for entry in entries if depth and entry.is_dir()]
    for folder in folders:
        if not is_hidden(folder):
            yield from find(folder, depth - 1)
        elif os.path.isfile(folder / manifest.NAME):
            yield from find(folder, 0)


def is_hidden(path: Path) -> bool:
    """As caches are, and the folder in which a conversion is put together."""
    return path.name.startswith(".") or path.name == "lost+found"


class _Candidate(NamedTuple):
    """In order of preference."""

    has_optimizer: bool
    is_finite: bool
    committed_ns: int
    is_converted: bool
    folder: Path


def newest(folders: Sequence[Path]) -> Path:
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
            choice = "There is no better one" if other is best else f"Taking {str(best.folder)!r}"
            warnings.warn(f"{str(other.folder)!r} has diverged to NaN. {choice}.", stacklevel=1)
            break
    return best.folder


def _candidate(folder: Path) -> _Candidate:
    try:
        saved = manifest.read(folder)
    except CheckpointError:
        with reading(folder):
            data = [path for path in folder.iterdir() if manifest.OWN_FILE.fullmatch(path.name)]
            modified = max(path.stat().st_mtime_ns for path in data or [folder / manifest.NAME])
            committed_ns = max(modified, manifest.stated_commit_time(folder))
        return _Candidate(True, True, committed_ns, False, folder)
    is_converted = any(text.startswith(manifest.CONVERTED) for text in saved.topology)
    return _Candidate(
        bool(saved.groups), not saved.diverged, saved.committed_ns, is_converted, folder
    )


def _step(folder: Path) -> float:
    """How many steps its optimizers have taken, as far as it says."""
    try:
        checkpoint = stored.Checkpoint(folder)
        record = stored.newest(
            [
                piece
                for section, entries in checkpoint.manifest.sections.items()
                for name in (entries if section != MODEL else ())
                for piece in checkpoint.first_piece(section, name)
            ]
        )
    except CheckpointError:
        return float("inf")  # damage is not passed over
    return float(record.scalars.get("step") or 0) if record else 0
