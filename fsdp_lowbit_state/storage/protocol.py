"""What a packed checkpoint needs from the place where it is kept."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable


class FileStatus(NamedTuple):
    size: int
    modified_ns: int


@runtime_checkable
class Storage(Protocol):
    """One folder, which need not exist yet. Failures raise ``OSError``. Safe between threads.

    Attributes:
        path: The folder as the user named it, for messages and results.
    """

    path: Path

    def folder(self, name: str) -> "Storage":
        """A folder within this one, or with ``".."`` the folder that this one is in."""

    def create(self) -> None:
        """Make sure that the folder exists."""

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Keep other jobs from saving here. Raise `CheckpointError` if one is doing so."""

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Write a new file durably. Each chunk is valid only until the next is taken."""

    def commit(self, name: str, data: bytes, temporary_name: str) -> None:
        """Atomically replace a file, once all the files written so far are sure to outlast it."""

    def read(self, name: str, start: int, out: memoryview) -> int:
        """Fill ``out`` from a range of a file. Return how many bytes there were to read."""

    def list(self) -> dict[str, bool]:
        """Each name in the folder, and whether it is a folder. Empty if this folder is missing."""

    def stat(self, name: str) -> FileStatus | None:
        """Describe a file, or return None if there is no such file."""

    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""


def read_bytes(storage: Storage, name: str, start: int, size: int) -> bytes:
    """Return up to ``size`` bytes of a file."""
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: storage.read(name, start, buffer)])
