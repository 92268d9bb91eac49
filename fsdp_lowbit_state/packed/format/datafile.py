"""Writes and reads one safetensors file, every byte of which is covered by a checksum.

Each chunk of each array has a checksum. The file's last array is the table of these checksums. The
manifest has the checksums of that table and of the header.
"""

import ctypes
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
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
SLICE_BYTES = 16 * CHUNK_BYTES  # copied at a time, and small enough to be hashed in the CPU cache
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_CHECKSUMS = "checksums"
_compact_json = functools.partial(json.dumps, separators=(",", ":"))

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
    """A data file as the manifest lists it, with the checksums of its header and of its table."""

    name: str
    size: int
    header: str
    checksums: str


class ArrayInfo(NamedTuple):
    dtype: torch.dtype
    numel: int
    nbytes: int
    offset: int  # in the file
    first_chunk: int  # in the table of checksums


def as_bytes(tensor: Tensor) -> Tensor:
    # `view(-1)` would keep the stride of a single element, which the dtype view then refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def host_slices(tensor: Tensor) -> Iterator[memoryview]:
    """Yield the bytes of a tensor on any device. Each slice is valid until the next is taken."""
    for part in as_bytes(tensor).split(SLICE_BYTES):
        on_host = part if _allows_direct_io(part) else _pinned_like(part).copy_(part)
        yield memory(on_host)


def _header(arrays: Mapping[str, Tensor], metadata: Any) -> bytes:
    """The start of a file, in which the arrays follow in the given order."""
    entries: dict[str, Any] = {"__metadata__": {"packed": _compact_json(metadata)}}
    chunks, end = sum(math.ceil(array.nbytes / CHUNK_BYTES) for array in arrays.values()), 0
    table = torch.empty(8 * chunks, dtype=torch.uint8, device="meta")
    for key, array in (*arrays.items(), (_CHECKSUMS, table)):
        if (dtype := DTYPE_NAMES.get(array.dtype)) is None:
            raise CheckpointError(f"{key!r} is {array.dtype}, which safetensors cannot hold.")
        start, end = end, end + array.nbytes
        entries[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    return encode_header(entries)


def encode_header(entries: Mapping[str, Any]) -> bytes:
    text = _compact_json(entries).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(f"{len(entries)} arrays are too many for one file's header.")
    return len(text).to_bytes(8, "little") + text


def write(
    storage: Storage,
    name: str,
    arrays: Mapping[str, Tensor],
    metadata: Any,
    sources: Mapping[str, Callable[[], Iterable[Tensor]]],
) -> FileInfo:
    """Write a new file, and return once it is durable.

    Args:
        sources: For each array that is a meta tensor, a function that yields whole chunks of it.
    """
    # Wide elements go first, so that every array is aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    header, table = _header(arrays, metadata), bytearray()

    def contents() -> Iterator[bytes | memoryview]:
        yield header
        for key, array in arrays.items():
            parts = sources[key]() if key in sources else [array]
            for data in (data for part in parts for data in host_slices(part)):
                table.extend(numpy.array(_checksums(data), "<u8").tobytes())
                yield data
        yield bytes(table)

    storage.write(name, contents())
    size = len(header) + sum(array.nbytes for array in arrays.values()) + len(table)
    return FileInfo(name, size, xxh3_64_hexdigest(header), xxh3_64_hexdigest(table))


class DataFile:
    """Reads ranges of a file's arrays, and verifies their checksums. Thread-safe."""

    def __init__(self, storage: Storage, info: FileInfo) -> None:
        self._storage, self._name, self.path = storage, info.name, storage.path / info.name
        with reading(self.path):
            length = int.from_bytes(read_bytes(storage, info.name, 0, 8), "little")
            if (size := getattr(storage.stat(info.name), "size", 0)) != info.size:
                raise self._damaged(f"it has {size} bytes instead of {info.size}")
            header = read_bytes(storage, info.name, 0, 8 + min(length, size, MAX_HEADER_BYTES))
            if xxh3_64_hexdigest(header) != info.header:
                raise self._damaged("the checksum of its header does not match")
            entries = json.loads(header[8:])
            self.metadata = json.loads(entries.pop("__metadata__")["packed"])
            self.arrays = _locate_arrays(entries, len(header), size)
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
        """Check a whole array against its checksums, a slice at a time."""
        for start in range(0, self.arrays[key].nbytes, SLICE_BYTES):
            self._read_bytes(key, start, SLICE_BYTES)

    def read_into(self, key: str, start: int, out: Tensor) -> None:
        """Fill at most `SLICE_BYTES` on any device, with an array's bytes from ``start`` on."""
        if _allows_direct_io(out):
            self._read_range(key, start, out)
        else:
            pinned = _pinned_like(out)
            self._read_range(key, start, pinned)
            out.copy_(pinned)

    def _read_range(self, key: str, start: int, out: Tensor) -> None:
        data, nbytes = memory(out), self.arrays[key].nbytes
        if start + len(data) > nbytes:
            raise self._damaged(f"{key!r} is too short")
        while data:
            skipped, is_last = start % CHUNK_BYTES, start + len(data) == nbytes
            size = len(data) if is_last else len(data) // CHUNK_BYTES * CHUNK_BYTES
            if size and not skipped:
                self._read_whole_chunks(key, start, data[:size])
            else:  # verify the whole chunk, and cache it for the next range, which starts in it
                chunk = _cached_read(self, key, start - skipped, CHUNK_BYTES)
                size = min(len(chunk) - skipped, len(data))
                data[:size] = chunk[skipped : skipped + size]
            data, start = data[size:], start + size

    def _read_bytes(self, key: str, start: int, max_size: int) -> memoryview:
        data = memoryview(bytearray(min(max_size, self.arrays[key].nbytes - start)))
        self._read_whole_chunks(key, start, data)
        return data

    def _read_whole_chunks(self, key: str, start: int, data: memoryview) -> None:
        array = self.arrays[key]
        with reading(self.path):
            is_whole = self._storage.read(self._name, array.offset + start, data) == len(data)
        found, first = _checksums(data), array.first_chunk + start // CHUNK_BYTES
        if not is_whole or found != self._checksums[first : first + len(found)].tolist():
            raise self._damaged(f"the checksum of {key!r} does not match")

    def _damaged(self, why: str) -> CheckpointError:
        return CheckpointError(f"{str(self.path)!r} is damaged: {why}.")


_cached_read = functools.lru_cache(maxsize=64)(DataFile._read_bytes)


def _locate_arrays(entries: Mapping[str, Any], start: int, size: int) -> dict[str, ArrayInfo]:
    arrays, offset, chunks = {}, start, 0
    for key, entry in entries.items():
        shape = entry["shape"]
        if not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError(f"{key!r} has the shape {shape}")
        dtype, numel = DTYPES[entry["dtype"]], math.prod(shape)
        array = arrays[key] = ArrayInfo(dtype, numel, numel * dtype.itemsize, offset, chunks)
        offset, chunks = offset + array.nbytes, chunks + math.ceil(array.nbytes / CHUNK_BYTES)
        if entry["data_offsets"] != [array.offset - start, offset - start] or offset > size:
            raise ValueError(f"{key!r} has the wrong offsets, or is larger than the file")
    if offset != size:
        raise ValueError("the arrays do not fill the file")
    return arrays


def _checksums(data: memoryview) -> list[int]:
    starts = range(0, len(data), CHUNK_BYTES)
    return [xxh3_64_intdigest(data[start : start + CHUNK_BYTES]) for start in starts]


def _allows_direct_io(tensor: Tensor) -> bool:
    """System calls can fail on a paged GPU buffer, which looks like an unpinned CPU tensor."""
    return tensor.is_cpu and (not devices.is_in_use() or tensor.is_pinned())


def memory(data: Tensor) -> memoryview:
    """View a flat byte tensor on the host. The view is valid for as long as ``data`` lives."""
    # `Tensor.numpy` would make the live tensor's storage unresizable for good.
    if not len(data):
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * len(data)).from_address(data.data_ptr())).cast("B")


def _pinned_like(like: Tensor) -> Tensor:
    """Allocate pinned bytes. This is cheap, because torch's caching allocator reuses them."""
    return torch.empty(len(like), dtype=torch.uint8, device="cpu", pin_memory=True)
