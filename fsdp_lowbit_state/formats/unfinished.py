"""Marks a framework's checkpoint folder during a save, and detects a save that did not finish.

An interrupted save can leave files of two steps in one folder. So each rank keeps an empty hidden
marker file there while it saves. The marker's name has a digest of the folder's earlier contents,
so that the folder stays usable if the save stopped before it changed anything.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.catalog import is_packed
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.storage.files import sync
from fsdp_lowbit_state.storage.local import open_storage

MARKER = re.compile(r"\.unfinished-save-(?P<rank>\d+)-(?P<digest>[0-9a-f]{16})")
_PACKED_FOLDERS = ["optimizer_*", "pytorch_model_fsdp_*"]
_STOCK_FILES = [".metadata", "optimizer_*/.metadata", "optimizer.bin", "optimizer.pt"]


@contextlib.contextmanager
def marked(folder: Path) -> Iterator[None]:
    """Mark the folder until the block has succeeded. Not collective: one rank may save alone."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f".unfinished-save-{_rank()}-{_digest(folder)}").touch()
    sync(folder)
    yield
    clear(folder)


def clear(folder: Path) -> None:
    """Remove this rank's markers. Rank 0 also removes those of ranks that this job lacks."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    for marker in _markers(folder):
        if _rank() == (int(marker["rank"]) if int(marker["rank"]) < world_size else 0):
            (folder / marker[0]).unlink(missing_ok=True)


def require_finished(folder: Path) -> None:
    _require_no_stale_packed(folder)
    if (digests := {x["digest"] for x in _markers(folder)}) and digests != {_digest(folder)}:
        raise CheckpointError(
            f"The last save to {str(folder)!r} did not finish, so its files may be missing or come "
            "from two different steps. Resume from an earlier checkpoint, or delete the folder's "
            ".unfinished-save-* files to load it as it is."
        )


def _require_no_stale_packed(folder: Path) -> None:
    """A load prefers packed files, but a save without this package leaves old ones in place."""
    places = [folder, *(path for pattern in _PACKED_FOLDERS for path in folder.glob(pattern))]
    packed = {x: open_storage(x).stat(manifest.NAME) for x in filter(is_packed, places)}
    for path in (x for pattern in (_STOCK_FILES if packed else ()) for x in folder.glob(pattern)):
        if all(path.stat().st_mtime_ns > other.modified_ns for other in packed.values() if other):
            raise CheckpointError(
                f"{str(folder)!r} has files of two saves: {str(path)!r} is newer than the packed "
                f"checkpoint in {str(next(iter(packed)))!r}. Delete the save that you do not want."
            )


def require_finished_on_all_ranks(folder: Path) -> None:
    """Collective."""
    with failing_together():  # a barrier, since some ranks may still be finishing their save
        pass
    with failing_together():
        require_finished(folder)


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _markers(folder: Path) -> list[re.Match[str]]:
    return list(filter(None, map(MARKER.fullmatch, os.listdir(folder) if folder.is_dir() else ())))


def _digest(folder: Path) -> str:
    """Hash the listing of the folder and its subfolders. Of packed files, only manifests count."""
    listing = []
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        with contextlib.suppress(FileNotFoundError):  # another rank is already saving
            if not (MARKER.match(path.name) or manifest.OWN_FILE.match(path.name) or path.is_dir()):
                status = path.stat()
                listing.append((path.relative_to(folder).parts, status.st_size, status.st_mtime_ns))
    return xxh3_64_hexdigest(ascii(listing).encode())
