"""A range of bytes in a file, which is mapped only while it is being read."""

import functools
import mmap
import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.files import reading
from fsdp_lowbit_state.packed.datafile import SLICE_BYTES

_MIN_MAPPED = 1 << 16  # fewer bytes are quicker to copy
# Not one for each storage: a lock comes from malloc, where one that is made between two chunks of a
# tensor keeps their memory from being used again.
_LOCKS = [threading.Lock() for _ in range(64)]


class Storage:
    """Safe between threads. A ``crc`` of 0 means none, as ``torch.save`` has it."""

    def __init__(self, path: Path, offset: int, size: int, crc: int = 0) -> None:
        self.path, self.offset, self.size, self.crc = path, offset, size, crc
        self._is_verified = not crc

    def buffer(self, verified: bool) -> memoryview:
        data = self._map(0, self.size)
        if verified and not self._is_verified:
            with _LOCKS[self.crc % len(_LOCKS)]:
                if not self._is_verified:
                    self._verify([data] if self.size <= SLICE_BYTES else self._slices())
        return data

    def tensor(self, dtype: torch.dtype, verified: bool) -> Tensor:
        if not (count := self.size // dtype.itemsize):
            return torch.empty(0, dtype=dtype, device="cpu")
        return torch.frombuffer(self.buffer(verified), dtype=dtype, count=count)

    def _slices(self) -> Iterator[memoryview]:
        for start in range(0, self.size, SLICE_BYTES):
            yield self._map(start, min(SLICE_BYTES, self.size - start))

    def _verify(self, parts: Iterable[memoryview]) -> None:
        if functools.reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0) != self.crc:
            raise CheckpointError(
                f"{str(self.path)!r} is damaged: the checksum of the {self.size} bytes at offset "
                f"{self.offset} does not match."
            )
        self._is_verified = True

    def _map(self, start: int, size: int) -> memoryview:
        start += self.offset
        with reading(self.path), open(self.path, "rb", buffering=0) as file:
            if start + size > os.fstat(file.fileno()).st_size:
                raise CheckpointError(f"{str(self.path)!r} is cut short.")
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
