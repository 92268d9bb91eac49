"""Reads what ``torch.save`` has written, running no code and leaving the tensors in the file."""

import functools
import io
import math
import struct
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import sizes, trees, unpickling
from fsdp_lowbit_state.formats.readers.byte_ranges import ByteRange
from fsdp_lowbit_state.formats.unpickling import Opaque
from fsdp_lowbit_state.schema import native
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment, ReadOnlyMoment
from fsdp_lowbit_state.tensors.saved_tensor import Piece, SavedTensor

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry, ending in the lengths of what follows it
_LEGACY_START = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_SHORT = 4096  # DCP has a pickle for each shard, and those of one shape are equal
_loads_again = functools.lru_cache(maxsize=256)(unpickling.loads)
_MAX_EXPANSION = 100  # values for each byte of a pickle, which can refer to one list many times


class LoneShard(Opaque):
    """Stands for a sharded tensor, of which a file has only the part that one rank held."""

    name = "sharded tensor"


def load(place: Path | ByteRange) -> Any:
    """Return the contents of a file or of a part of one, with `SavedTensor` and `Opaque` leaves."""
    data = place if isinstance(place, ByteRange) else ByteRange.of_file(place)
    with reading(path := data.path):
        _check_start(path, bytes((file := _Buffered(data)).read(len(_LEGACY_START))))
        try:
            entries = zipfile.ZipFile(file).infolist()
        except zipfile.BadZipFile:
            raise CheckpointError(
                f"{str(path)!r} is cut short or damaged: the index at its end is missing."
            ) from None
        named = {entry.filename.partition("/")[2]: entry for entry in entries}
        storages = {k: _entry(data, file, e) for k, e in named.items() if k.startswith("data")}
        if "data.pkl" not in storages:
            raise UnknownFormatError(f"{str(path)!r} is a zip file, but not one of torch.save.")
        if "byteorder" in named and named["byteorder"].file_size != len("little"):
            raise UnknownFormatError(f"{str(path)!r} is big-endian. Save it again on this machine.")
        pickled = bytes(storages["data.pkl"].read(0, data.size))
        contents = (_loads_again if len(pickled) < _SHORT else unpickling.loads)(pickled)
        tree = _Builder(storages, _MAX_EXPANSION * len(pickled)).build(contents)
        sizes.check_bytes(path, sum(map(sizes.declared_bytes, trees.tensors(tree))), data.size)
        return tree


def _check_start(path: Path, start: bytes) -> None:
    if start == _LEGACY_START:
        raise UnknownFormatError(
            f"{str(path)!r} has the format from before torch 1.6. Pass it through "
            "torch.load(weights_only=True) and torch.save."
        )
    if not start.startswith(b"PK\3\4"):
        raise CheckpointError(f"{str(path)!r} was not written by torch.save, or is damaged.")


class _Buffered:
    """Shows a range to zipfile as a file, and fetches a page at a time for its many small reads."""

    def __init__(self, data: ByteRange) -> None:
        self._data, self._at, self._page_start, self._page = data, 0, 0, memoryview(b"")

    def tell(self) -> int:
        return self._at

    def seek(self, at: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(at + (0, self._at, self._data.size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self._data.size if size < 0 else min(self._at + size, self._data.size)
        if self._at < self._page_start or stop > self._page_start + len(self._page):
            self._page_start = self._at
            self._page = self._data.read(self._at, max(stop - self._at, _SHORT))
        found = self._page[self._at - self._page_start : stop - self._page_start]
        self._at += len(found)
        return bytes(found)


def _entry(data: ByteRange, file: _Buffered, entry: zipfile.ZipInfo) -> ByteRange:
    if entry.compress_type != zipfile.ZIP_STORED:
        raise UnknownFormatError(
            f"{str(data.path)!r} is a compressed zip file, unlike those of torch.save. Unpack it."
        )
    file.seek(entry.header_offset)
    start = sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))) + file.tell()
    return data.part(start, entry.file_size, entry.CRC)


@functools.cache
def _storage_dtypes() -> dict[str, torch.dtype]:
    return {f"torch.{name}": dtype for dtype, name in upstream.storage_types().items()}


class _Contiguous(ReadOnlyMoment):
    """A tensor whose elements follow each other, so that a read fetches only its own."""

    def __init__(
        self, data: ByteRange, dtype: torch.dtype, verified: bool, offset: int, shape: Any
    ) -> None:
        self._data, self._verified, self._offset = data, verified, offset
        self.dtype, self.shape = dtype, torch.Size(shape)

    def read(self, start: int, stop: int) -> Tensor:
        return self._data.elements(
            self.dtype, self._offset + start, self._offset + stop, self._verified
        )


def strided_tensor(
    storage: ByteRange, dtype: torch.dtype, geometry: Any, device: str = "cpu"
) -> SavedTensor:
    """A view of ``storage`` with the shape, strides and offset in ``geometry``."""
    shape, strides, offset = geometry
    if not all(type(n) is int and n >= 0 for n in (*shape, *strides, offset)):
        raise ValueError(f"a tensor has the shape {shape} and the strides {strides}")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if math.prod(shape) and (last + 1) * dtype.itemsize > storage.size:
        raise ValueError(f"a tensor of shape {shape} is larger than its storage")

    def open_piece(verified: bool) -> Moment:
        if not math.prod(shape) or strides == layout.strides(layout.whole(shape)):
            return _Contiguous(storage, dtype, verified, offset, shape)
        values = storage.elements(dtype, offset, last + 1, verified)
        return PlainMoment(values.as_strided(shape, strides))

    fingerprint = (storage.crc or id(storage), storage.size, geometry)
    return SavedTensor(shape, dtype, [Piece(layout.whole(shape), open_piece)], device, fingerprint)


class _Builder:
    """Makes our own values of the objects that we know, and leaves the others opaque."""

    def __init__(self, storages: dict[str, ByteRange], budget: int) -> None:
        self._storages, self._budget = storages, budget

    def build(self, value: Any) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise ValueError("it holds far more values than it has bytes")
        if isinstance(value, dict):
            return {self.build(key): self.build(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return type(value)(map(self.build, value))
        if isinstance(value, type) and issubclass(value, Opaque):
            return DTYPES.get(value.name) or object.__new__(value)
        return self._object(value) if isinstance(value, Opaque) else value

    def _object(self, value: Opaque) -> Any:
        match value.name.split("."), value.args:
            case ["torch", "_utils", "_rebuild_tensor_v2" | "_rebuild_tensor_v3"], args:
                return self._tensor(*args)
            case ["torch", "_utils", "_rebuild_parameter" | "_rebuild_parameter_with_state"], args:
                return self.build(args[0])
            case ["torch", "_tensor", "_rebuild_from_type_v2"], (rebuild, kind, args, state):
                return self._subclass(rebuild(*args), kind, state)
            case ["collections", "OrderedDict" | "defaultdict"], _:
                return self.build(value.items)
            case ["collections", "Counter"], (counts,):
                return Counter(self.build(counts))
            case ["torch", "Size"], (shape,):
                return self.build(shape)
            case ["__builtin__", "set"], (items,):
                return set(self.build(items))
            case ["omegaconf", _, "ListConfig"], _:  # as Hydra passes for the betas
                return [
                    self.build(node.state.get("_val", node)) for node in value.state["_content"]
                ]
            case ["_codecs", "encode"], (str(text), "latin1"):
                return text.encode("latin1")
            case ["numpy", _, "multiarray", "scalar"], (Opaque(args=[str(code), *_]), data):
                if code[0] in "biuf":
                    return numpy.frombuffer(self.build(data), code).item()
        return value

    def _tensor(self, saved: Opaque, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
        _, kind, key, device, _ = saved.args
        dtype = _storage_dtypes().get(kind.name) or DTYPES[rest[2].name]
        geometry = (self.build(shape), self.build(strides), offset)
        return strided_tensor(self._storages[f"data/{key}"], dtype, geometry, device)

    def _subclass(self, base: Opaque, kind: type[Opaque], state: Any) -> Any:
        if kind.name.endswith(".ShardedTensor"):
            shards = state[0]
            shape = self.build(state[1].state["size"])
            return self._if_whole(shards[0].state["tensor"] if len(shards) == 1 else None, shape)
        if not base.name.endswith("._rebuild_wrapper_subclass"):
            return self.build(base)  # with attributes such as bitsandbytes' `is_paged`

        shape = self.build(base.args[2])
        halves = state if isinstance(state, tuple) else (state,)  # `__dict__` and `__slots__`
        attributes = {key: value for half in halves for key, value in (half or {}).items()}
        if kind.name.endswith(".DTensor"):
            return self._if_whole(attributes["_local_tensor"], shape)
        if not native.is_torchao_class(kind.name):
            return object.__new__(kind)
        parts = [
            self.build(attributes[key]) for key in ("codes", "scale", "qmap") if key in attributes
        ]
        piece = Piece(layout.whole(shape), functools.partial(_open_torchao, shape, parts))
        return SavedTensor(shape, torch.float32, [piece], fingerprint=parts[0].fingerprint)

    def _if_whole(self, shard: Any, shape: layout.Shape) -> Any:
        shard = self.build(shard)
        return shard if isinstance(shard, SavedTensor) and shard.shape == shape else LoneShard()


def _open_torchao(shape: layout.Shape, parts: list[SavedTensor], verified: bool) -> Moment:
    return native.torchao_moment(shape, *(part.view(verified) for part in parts))
