"""Ranges of bytes in a file, which take memory only while they are being read."""

import dataclasses
import functools
import mmap
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format.datafile import SLICE_BYTES
from fsdp_lowbit_state.storage.files import reading

_MIN_MAPPED_BYTES = 1 << 16  # fewer bytes are quicker to copy than to map
# Ranges share these locks. A lock for each range would be allocated between two chunks of a tensor,
# where it fragments the heap and keeps malloc from reusing the chunks' memory.
_LOCKS = [threading.Lock() for _ in range(64)]


@dataclasses.dataclass(eq=False)
class ByteRange:
    """A part of a file, with an optional checksum. Safe between threads."""

    path: Path  # for messages
    fetch: Callable[[int, int], memoryview]  # reads the file, given an offset and a size
    offset: int
    size: int
    crc: int = 0  # 0 means no checksum, as in the files of `torch.save`
    _is_verified = False

    @classmethod
    def of_file(cls, path: Path) -> "ByteRange":
        with reading(path):
            return cls(path, functools.partial(_read_file, path), 0, path.stat().st_size)

    def part(self, start: int, size: int, crc: int = 0) -> "ByteRange":
        return ByteRange(self.path, self.fetch, self.offset + start, size, crc)

    def fetched_at_once(self) -> "ByteRange":
        """The same range. If it is small, reads that follow each other open the file just once."""
        if self.size >= _MIN_MAPPED_BYTES:
            return self

        def fetch(offset: int, size: int) -> memoryview:
            start = offset - self.offset
            if start + size > self.size:
                return self.fetch(offset, size)
            return memoryview(bytearray(_recently_read(self)[start : start + size]))

        return dataclasses.replace(self, fetch=fetch)

    def read(self, start: int, size: int, verified: bool = True) -> memoryview:
        """Return up to ``size`` bytes. To verify them, the first call reads the whole range."""
        data = self.fetch(self.offset + start, max(min(size, self.size - start), 0))
        if verified and self.crc and not self._is_verified:
            with _LOCKS[self.crc % len(_LOCKS)]:
                if not self._is_verified and self._compute_crc(data) != self.crc:
                    raise CheckpointError(
                        f"{str(self.path)!r} is damaged: the checksum of the {self.size} bytes at "
                        f"offset {self.offset} does not match."
                    )
                self._is_verified = True
        return data

    def elements(self, dtype: torch.dtype, start: int, stop: int, verified: bool) -> torch.Tensor:
        if start == stop:
            return torch.empty(0, dtype=dtype, device="cpu")
        data = self.read(start * dtype.itemsize, (stop - start) * dtype.itemsize, verified)
        return torch.frombuffer(data, dtype=dtype)

    def _compute_crc(self, just_read: memoryview) -> int:
        if len(just_read) == self.size <= SLICE_BYTES:
            return zlib.crc32(just_read)
        slices = (self.read(at, SLICE_BYTES, False) for at in range(0, self.size, SLICE_BYTES))
        return functools.reduce(lambda crc, data: zlib.crc32(data, crc), slices, 0)


@functools.lru_cache(maxsize=16)
def _recently_read(data: ByteRange) -> memoryview:
    return data.fetch(data.offset, data.size)


def _read_file(path: Path, start: int, size: int) -> memoryview:
    with reading(path), open(path, "rb", buffering=0) as file:
        if start + size > (found := os.fstat(fd := file.fileno()).st_size):
            raise truncation_error(path, found, start + size)
        if size < _MIN_MAPPED_BYTES:
            return memoryview(bytearray(os.pread(fd, size, start)))
        skipped = start % mmap.ALLOCATIONGRANULARITY
        # A copy-on-write mapping, since `torch.frombuffer` expects writable memory.
        mapped = mmap.mmap(fd, skipped + size, access=mmap.ACCESS_COPY, offset=start - skipped)
        return memoryview(mapped)[skipped:]


def truncation_error(path: Path, found: int, needed: int) -> CheckpointError:
    return CheckpointError(f"{str(path)!r} is cut short: it has {found} of {needed} bytes.")


def file_in(folder: Path, name: str) -> Path:
    """The path of a file that an index lists. Refuse a name that leads out of the folder."""
    if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
        raise CheckpointError(f"{str(folder)!r} refers to {name!r}, which is not a file in it.")
    return folder / name
