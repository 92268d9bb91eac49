"""One safetensors file, every byte of which is under a checksum.

Each array has a checksum for each of its chunks. They are the file's last array, and the manifest
has the checksums of that array and of the header.
"""

import ctypes
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.runtime import devices
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.storage.protocol import Storage, read_bytes

CHUNK_BYTES = 1 << 18
SLICE_BYTES = 16 * CHUNK_BYTES  # what is moved at once: small enough to hash while in the cache
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_CHECKSUMS = "checksums"

DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class FileInfo(NamedTuple):
    """What the manifest says of a file."""

    name: str
    size: int
    header: str
    checksums: str


class Array(NamedTuple):
    dtype: torch.dtype
    numel: int
    offset: int  # in the file
    first_chunk: int  # in the checksums

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def as_bytes(tensor: Tensor) -> Tensor:
    # Not `view(-1)`, which leaves a single element whatever stride it has.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def host_slices(tensor: Tensor) -> Iterator[memoryview]:
    """Yield the bytes of a tensor on any device. Each slice is valid until the next is taken."""
    for part in as_bytes(tensor).split(SLICE_BYTES):
        staged = part if _is_direct(part) else _staging(part).copy_(part)
        yield memory(staged)


def header(arrays: Mapping[str, Tensor], metadata: Any) -> tuple[bytes, list[str]]:
    """Return the start of a file, and the order in which the arrays follow it."""
    entries: dict[str, Any] = {"__metadata__": {"packed": json.dumps(metadata, separators=",:")}}  # type: ignore[arg-type]
    # Wide elements first, so that every array is aligned.
    order, offset = sorted(arrays, key=lambda key: -arrays[key].itemsize), 0
    chunks = sum(-(-array.nbytes // CHUNK_BYTES) for array in arrays.values())
    table = torch.empty(8 * chunks, dtype=torch.uint8, device="meta")
    for key, array in (*((key, arrays[key]) for key in order), (_CHECKSUMS, table)):
        if array.dtype not in DTYPE_NAMES:
            raise CheckpointError(f"{key!r} is {array.dtype}, which safetensors cannot hold.")
        where = [offset, offset := offset + array.nbytes]
        entries[key] = {
            "dtype": DTYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": where,
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(f"{len(arrays)} arrays are too many for one file's header.")
    return len(text).to_bytes(8, "little") + text, order


def write(
    storage: Storage,
    name: str,
    arrays: Mapping[str, Tensor],
    metadata: Any,
    sources: Mapping[str, Callable[[], Iterable[Tensor]]],
) -> FileInfo:
    """Write a new file, and return once it is durable.

    Args:
        sources: For each array that is only a meta tensor, yields its values in whole chunks.
    """
    start, order = header(arrays, metadata)
    table = bytearray()

    def contents() -> Iterator[bytes | memoryview]:
        yield start
        for key in order:
            runs = sources[key]() if key in sources else [arrays[key]]
            for data in (data for run in runs for data in host_slices(run)):
                table.extend(numpy.array(_checksums(data), "<u8").tobytes())
                yield data
        yield bytes(table)

    storage.write(name, contents())
    size = len(start) + sum(array.nbytes for array in arrays.values()) + len(table)
    return FileInfo(name, size, xxh3_64_hexdigest(start), xxh3_64_hexdigest(table))


class DataFile:
    """Reads ranges of a file's arrays, and verifies all that it reads. Safe between threads."""

    def __init__(self, storage: Storage, info: FileInfo) -> None:
        self._storage, self._name, self.path = storage, info.name, storage.path / info.name
        with reading(self.path):
            length = int.from_bytes(read_bytes(storage, info.name, 0, 8), "little")
            if (size := getattr(storage.stat(info.name), "size", 0)) != info.size:
                raise self._damaged(f"it has {size} bytes instead of {info.size}")
            start = read_bytes(storage, info.name, 0, 8 + min(length, size, MAX_HEADER_BYTES))
            if xxh3_64_hexdigest(start) != info.header:
                raise self._damaged("the checksum of its header does not match")
            entries = json.loads(start[8:])
            self.metadata = json.loads(entries.pop("__metadata__")["packed"])
            self.arrays = _index(entries, len(start), size)
            table = self.arrays.pop(_CHECKSUMS)
            data = read_bytes(storage, info.name, table.offset, table.nbytes)
            if xxh3_64_hexdigest(data) != info.checksums or len(data) != 8 * table.first_chunk:
                raise self._damaged("its table of checksums does not match")
            self._checksums = numpy.frombuffer(data, "<u8")

    def read(self, key: str, start: int, stop: int) -> Tensor:
        """Return a range of an array's elements, on the host."""
        dtype = self.arrays[key].dtype
        values = torch.empty(stop - start, dtype=dtype, device="cpu")
        self._read_range(key, start * dtype.itemsize, as_bytes(values))
        return values

    def verify(self, key: str) -> None:
        """Read all of an array, a slice at a time."""
        for start in range(0, size := self.arrays[key].nbytes, SLICE_BYTES):
            self._read_verified(key, start, memoryview(bytearray(min(SLICE_BYTES, size - start))))

    def read_into(self, key: str, start: int, out: Tensor) -> None:
        """Fill at most `SLICE_BYTES` on any device, with an array's bytes from ``start`` on."""
        if _is_direct(out):
            self._read_range(key, start, out)
        else:
            self._read_range(key, start, staged := _staging(out))
            out.copy_(staged)

    def _read_range(self, key: str, start: int, out: Tensor) -> None:
        data, at = memory(out), start
        if start + len(data) > self.arrays[key].nbytes:
            raise self._damaged(f"{key!r} is too short")
        while data:
            index, skipped = divmod(at, CHUNK_BYTES)
            is_last = at + len(data) == self.arrays[key].nbytes
            size = len(data) if is_last else len(data) // CHUNK_BYTES * CHUNK_BYTES
            if size and not skipped:
                self._read_verified(key, at, data[:size])
            else:  # a chunk is verified whole, and kept, since the next range starts in it
                size = len(part := _recent_chunk(self, key, index)[skipped : skipped + len(data)])
                data[:size] = part
            data, at = data[size:], at + size

    def _read_chunk(self, key: str, index: int) -> memoryview:
        size = min(CHUNK_BYTES, self.arrays[key].nbytes - index * CHUNK_BYTES)
        self._read_verified(key, index * CHUNK_BYTES, chunk := memoryview(bytearray(size)))
        return chunk

    def _read_verified(self, key: str, start: int, data: memoryview) -> None:
        array = self.arrays[key]
        with reading(self.path):
            is_whole = self._storage.read(self._name, array.offset + start, data) == len(data)
        found, first = _checksums(data), array.first_chunk + start // CHUNK_BYTES
        if not is_whole or found != self._checksums[first : first + len(found)].tolist():
            raise self._damaged(f"the checksum of {key!r} does not match")

    def _damaged(self, why: str) -> CheckpointError:
        return CheckpointError(f"{str(self.path)!r} is damaged: {why}.")


_recent_chunk = functools.lru_cache(maxsize=64)(DataFile._read_chunk)


def _index(entries: Mapping[str, Any], start: int, size: int) -> dict[str, Array]:
    arrays, offset, chunks = {}, start, 0
    for key, entry in entries.items():
        shape: Sequence[int] = entry["shape"]
        if not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError(f"{key!r} has the shape {shape}")
        array = arrays[key] = Array(DTYPES[entry["dtype"]], math.prod(shape), offset, chunks)
        offset, chunks = offset + array.nbytes, chunks + -(-array.nbytes // CHUNK_BYTES)
        if entry["data_offsets"] != [array.offset - start, offset - start] or offset > size:
            raise ValueError(f"{key!r} does not lie where it should, or is larger than the file")
    if offset != size:
        raise ValueError("the arrays do not fill the file")
    return arrays


def _checksums(data: memoryview) -> list[int]:
    return [
        xxh3_64_intdigest(data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES)
    ]


def _is_direct(tensor: Tensor) -> bool:
    """Whether a file can use the tensor's memory. A paged buffer only looks like the host's."""
    return tensor.is_cpu and (not devices.is_in_use() or tensor.is_pinned())


def memory(data: Tensor) -> memoryview:
    """View flat bytes on the host, for as long as ``data`` lives."""
    # `Tensor.numpy` would forbid the live tensor ever to be resized.
    if not len(data):
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * len(data)).from_address(data.data_ptr())).cast("B")


def _staging(like: Tensor) -> Tensor:
    """Pinned bytes, which torch's caching allocator hands out again and again."""
    return torch.empty(len(like), dtype=torch.uint8, device="cpu", pin_memory=True)
