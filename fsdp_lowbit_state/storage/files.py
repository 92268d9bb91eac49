"""Resolves the paths that users give, reports read errors, and syncs local files."""

import contextlib
import errno
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError, UnsupportedVersionError

PathLike = str | os.PathLike[str]

# `Path` collapses "://" to ":/". A scheme has two letters or more, unlike a Windows drive.
_URL = re.compile(r"([a-z][a-z0-9+]+)(::|:/)", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)
# The errors of network and FUSE file systems that cannot sync folders.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM}


def local_path(path: PathLike) -> Path:
    """Expand ``~`` and ``file://`` URLs. Refuse all other URLs."""
    if not isinstance(path, str | os.PathLike):
        hint = " latest() gives None if it finds no checkpoint." if path is None else ""
        raise CheckpointError(f"Expected a path, but got {path!r}.{hint}")
    text = os.fspath(path)
    if file_url := _FILE_URL.fullmatch(text):
        return Path(urllib.parse.unquote(file_url[1]))
    if _URL.match(text):
        raise UnknownFormatError(
            f"{text!r} is a URL, but only local and mounted folders are supported. Save to a "
            "folder and upload it, or download the checkpoint first."
        )
    if not (expanded := os.path.expanduser(text)) or expanded.startswith("~"):
        why = "starts with an unknown user's home" if text else "is empty"
        raise UnknownFormatError(f"The path {text!r} {why}.")
    return Path(expanded)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error in reading or parsing a file into a `CheckpointError` that names the file."""
    try:
        yield
    except (CheckpointError, UnsupportedVersionError):
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    except Exception as error:
        raise CheckpointError(f"{str(path)!r} is damaged: {error!r:.300}.") from error


def sync(path: Path) -> None:
    """Flush a file to the disk. Flush a folder too, if its file system supports that."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC or not path.is_dir():
            raise
