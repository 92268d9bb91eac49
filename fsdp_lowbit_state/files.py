"""What all readers and writers of files share."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong while its contents are taken apart."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    except Exception as error:
        raise CheckpointError(f"{str(path)!r} is damaged: {error!r:.300}.") from error


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
