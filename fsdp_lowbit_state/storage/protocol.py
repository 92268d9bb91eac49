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
    """A folder, which need not exist yet. The methods are thread-safe, and raise ``OSError``.

    Attributes:
        path: The folder as the user named it, for messages and results.
    """

    path: Path

    def folder(self, name: str) -> "Storage":
        """Return a subfolder, or the parent folder if the name is ``".."``."""

    def create(self) -> None:
        """Make sure that the folder exists."""

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Keep other jobs from saving here. Raise `CheckpointError` if a job holds the lock."""

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Write a new file durably. Each chunk is valid only until the next is taken."""

    def commit(self, name: str, data: bytes, temporary_name: str) -> None:
        """Make all earlier writes durable, and then replace a file atomically."""

    def read(self, name: str, start: int, out: memoryview) -> int:
        """Fill ``out`` from a range of a file. Return the number of bytes read."""

    def list(self) -> dict[str, bool]:
        """Map each name in the folder to whether it is a subfolder. A missing folder is empty."""

    def stat(self, name: str) -> FileStatus | None:
        """Describe a file, or return None if there is no such file."""

    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""


def read_bytes(storage: Storage, name: str, start: int, size: int) -> bytes:
    """Return up to ``size`` bytes of a file."""
    buffer = memoryview(bytearray(size))
    return bytes(buffer[: storage.read(name, start, buffer)])
