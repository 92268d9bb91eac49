"""Ranges of bytes in a file, which take memory only while they are being read."""

import functools
import mmap
import os
import threading
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format.datafile import SLICE_BYTES
from fsdp_lowbit_state.storage.files import reading

Fetch = Callable[[int, int], memoryview]

_MIN_MAPPED = 1 << 16  # fewer bytes are quicker to copy
# Not one for each range: a lock comes from malloc, where one that is made between two chunks of a
# tensor keeps their memory from being used again.
_LOCKS = [threading.Lock() for _ in range(64)]


class ByteRange:
    """Safe between threads.

    Args:
        path: The file, for messages.
        fetch: Returns the bytes of that file at an offset, given their number.
        crc: The checksum of the range. 0 means none, as in the files of ``torch.save``.
    """

    def __init__(self, path: Path, fetch: Fetch, offset: int, size: int, crc: int = 0) -> None:
        self.path, self.offset, self.size, self.crc = path, offset, size, crc
        self._fetch, self._is_verified = fetch, not crc

    @classmethod
    def of_file(cls, path: Path, offset: int = 0, size: int | None = None) -> "ByteRange":
        with reading(path):
            size = path.stat().st_size if size is None else size
        return cls(path, functools.partial(_map, path), offset, size)

    def part(self, start: int, size: int, crc: int = 0) -> "ByteRange":
        return ByteRange(self.path, self._fetch, self.offset + start, size, crc)

    def read(self, start: int, size: int, verified: bool = True) -> memoryview:
        """Return up to ``size`` bytes. To verify them, the first call reads the whole range."""
        data = self._fetch(self.offset + start, max(min(size, self.size - start), 0))
        if verified and not self._is_verified:
            with _LOCKS[self.crc % len(_LOCKS)]:
                if not self._is_verified:
                    starts = range(0, self.size, SLICE_BYTES)
                    slices = (self.read(at, SLICE_BYTES, verified=False) for at in starts)
                    self._verify([data] if len(data) == self.size <= SLICE_BYTES else slices)
        return data

    def elements(self, dtype: torch.dtype, start: int, stop: int, verified: bool) -> Tensor:
        if start == stop:
            return torch.empty(0, dtype=dtype, device="cpu")
        data = self.read(start * dtype.itemsize, (stop - start) * dtype.itemsize, verified)
        return torch.frombuffer(data, dtype=dtype)

    def _verify(self, parts: Iterable[memoryview]) -> None:
        if functools.reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0) != self.crc:
            raise CheckpointError(
                f"{str(self.path)!r} is damaged: the checksum of the {self.size} bytes at offset "
                f"{self.offset} does not match."
            )
        self._is_verified = True


def _map(path: Path, start: int, size: int) -> memoryview:
    with reading(path), open(path, "rb", buffering=0) as file:
        if start + size > os.fstat(file.fileno()).st_size:
            raise CheckpointError(f"{str(path)!r} is cut short.")
        if size < _MIN_MAPPED:
            return memoryview(bytearray(os.pread(file.fileno(), size, start)))
        # A private mapping, since torch wants to be able to write.
        skipped = start % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(
            file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=start - skipped
        )
        return memoryview(mapped)[skipped:]


def inside(folder: Path, name: str) -> Path:
    """The file that an index names, which must not lead out of its folder."""
    if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
        raise CheckpointError(f"{str(folder)!r} refers to {name!r}, which is not a file in it.")
    return folder / name
