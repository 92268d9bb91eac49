"""Reads the zip archive of ``torch.save``, running no code and leaving the tensors in the file."""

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

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import size_limits, trees
from fsdp_lowbit_state.formats.parsing.byte_ranges import ByteRange
from fsdp_lowbit_state.formats.parsing.unpickling import Opaque, loads
from fsdp_lowbit_state.schema import native
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.tensors import layout, moments
from fsdp_lowbit_state.tensors.saved_tensor import Piece, SavedTensor

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry; ends in the sizes of its name and extras
_LEGACY_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_PAGE_BYTES = 4096
_MAX_SLAB_BYTES = 1 << 25
# DCP has a short pickle for each shard, and shards of one shape have equal pickles.
_cached_loads = functools.lru_cache(maxsize=256)(loads)
_MAX_VALUES_PER_BYTE = 100  # a small pickle can refer to one nested list very many times


class LoneShard(Opaque):
    """Replaces a sharded tensor of which the file has only one rank's shard."""

    name = "sharded tensor"


def load(place: Path | ByteRange) -> Any:
    """Return the saved object, as a tree with `SavedTensor` and `Opaque` leaves."""
    data = place if isinstance(place, ByteRange) else ByteRange.of_file(place)
    with reading(data.path):
        entries = _data_entries(data)
        pickled = bytes(entries["data.pkl"].read(0, data.size))
        contents = (_cached_loads if len(pickled) < _PAGE_BYTES else loads)(pickled)
        tree = _TreeBuilder(entries, _MAX_VALUES_PER_BYTE * len(pickled)).build(contents)
        size_limits.check(data.path, trees.tensors(tree), data.size, is_one_file=True)
        return tree


def _data_entries(data: ByteRange) -> dict[str, ByteRange]:
    """Locate the pickle and each tensor's storage in the archive."""
    path, file = repr(str(data.path)), _BufferedFile(data)
    if (magic := file.read(len(_LEGACY_MAGIC))) == _LEGACY_MAGIC:
        raise UnknownFormatError(
            f"{path} has the format from before torch 1.6. Load it with "
            "torch.load(weights_only=True), and save it again with torch.save."
        )
    if not magic.startswith(b"PK\3\4"):
        raise CheckpointError(f"{path} was not written by torch.save, or is damaged.")
    try:
        infos = {x.filename.partition("/")[2]: x for x in zipfile.ZipFile(file).infolist()}
    except zipfile.BadZipFile:
        raise CheckpointError(f"{path} is cut short or damaged: it has no zip index.") from None
    if "data.pkl" not in infos:
        raise UnknownFormatError(f"{path} is a zip file, but was not written by torch.save.")
    if "byteorder" in infos and infos["byteorder"].file_size != len("little"):
        raise UnknownFormatError(f"{path} is big-endian. Save it again on this machine.")

    def locate(info: zipfile.ZipInfo) -> ByteRange:
        if info.compress_type != zipfile.ZIP_STORED:
            raise UnknownFormatError(f"{path} is compressed, unlike torch.save's files. Unpack it.")
        file.seek(info.header_offset)
        start = sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))) + file.tell()
        return data.part(start, info.file_size, info.CRC)

    return {name: locate(info) for name, info in infos.items() if name.startswith("data")}


class _BufferedFile:
    """A `ByteRange` as a file for zipfile, whose many small reads are served from whole pages."""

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
            # Fetch the last page whole, since zipfile reads the end of an archive backwards.
            self._page_start = max(min(self._at, self._data.size - _PAGE_BYTES), 0)
            self._page = self._data.read(self._page_start, max(stop - self._at, _PAGE_BYTES))
        found = self._page[self._at - self._page_start : stop - self._page_start]
        self._at += len(found)
        return bytes(found)


@functools.cache
def _storage_dtypes() -> dict[str, torch.dtype]:
    return {f"torch.{name}": dtype for dtype, name in upstream.storage_types().items()}


class _ContiguousMoment(moments.ReadOnlyMoment):
    """A contiguous tensor in a file. A read fetches only the elements that it asks for."""

    def __init__(self, data: ByteRange, dtype: Any, shape: Any, offset: int, verified: bool):
        self._elements = functools.partial(data.elements, dtype, verified=verified)
        self.dtype, self.shape, self._offset = dtype, torch.Size(shape), offset

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._elements(self._offset + start, self._offset + stop)


class _SlabbedMoment(moments.ReadOnlyMoment):
    """A large strided tensor. One row may touch all its pages, so it is mapped slab by slab."""

    def __init__(self, data: ByteRange, dtype: Any, shape: Any, strides: Any, offset: int):
        self.dtype, self.shape, box, slabs = dtype, torch.Size(shape), layout.whole(shape), []
        dim = max(range(len(shape)), key=lambda dim: (shape[dim] - 1) * strides[dim])
        fitting = _MAX_SLAB_BYTES // 2 // dtype.itemsize // strides[dim]
        thickness = max(min(fitting, shape[dim] // 2), 1)
        for first in box[dim][::thickness]:
            slab = (*box[:dim], box[dim][first : first + thickness], *box[dim + 1 :])
            start = offset + first * strides[dim]
            (piece,) = strided_tensor(data, dtype, layout.sizes(slab), strides, start, "cpu").pieces
            slabs.append(piece._replace(box=slab))
        self._tensor = SavedTensor(shape, dtype, slabs)

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._tensor.read(start, stop)


def strided_tensor(
    storage: ByteRange, dtype: torch.dtype, shape: Any, strides: Any, offset: int, device: str
) -> SavedTensor:
    """A view of ``storage``, like the result of ``torch.as_strided``."""
    if not all(type(n) is int and n >= 0 for n in (*shape, *strides, offset)):
        raise ValueError(f"a tensor has the shape {shape} and the strides {strides}")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if math.prod(shape) and (last + 1) * dtype.itemsize > storage.size:
        raise ValueError(f"a tensor of shape {shape} is larger than its storage")

    def open_piece(verified: bool) -> moments.Moment:
        if not math.prod(shape) or strides == layout.strides(layout.whole(shape)):
            return _ContiguousMoment(storage, dtype, shape, offset, verified)
        if (last - offset) * dtype.itemsize > _MAX_SLAB_BYTES:
            return _SlabbedMoment(storage, dtype, shape, strides, offset)
        values = storage.elements(dtype, offset, last + 1, verified)
        return moments.PlainMoment(values.as_strided(shape, strides))

    fingerprint = (storage.crc or id(storage), storage.size, shape, strides, offset)
    return SavedTensor(shape, dtype, [Piece(layout.whole(shape), open_piece)], device, fingerprint)


class _TreeBuilder:
    """Replaces each `Opaque` of a known class with its value, and leaves the others opaque."""

    def __init__(self, entries: dict[str, ByteRange], max_values: int) -> None:
        self._entries, self._values_left = entries, max_values
        self._views: dict[Any, SavedTensor] = {}  # so that tied weights are one object

    def build(self, value: Any) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise ValueError("the pickle holds far more values than it has bytes")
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
                return self._tensor_subclass(rebuild(*args), kind, state)
            case ["collections", "OrderedDict" | "defaultdict"], _:
                return self.build(value.items)
            case ["collections", "Counter"], (counts,):
                return Counter(self.build(counts))
            case ["torch", "Size"], (shape,):
                return self.build(shape)
            case ["__builtin__", "set"], (items,):
                return set(self.build(items))
            case ["omegaconf", _, "ListConfig"], _:  # Hydra passes the betas as a ListConfig
                return [self.build(x.state.get("_val", x)) for x in value.state["_content"]]
            case ["_codecs", "encode"], (str(text), "latin1"):
                return text.encode("latin1")
            case ["numpy", _, "multiarray", "scalar"], (Opaque(args=[str(code), *_]), data):
                if code[0] in "biuf":
                    return numpy.frombuffer(self.build(data), code).item()
        return value

    def _tensor(self, saved: Opaque, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
        _, kind, key, device, _ = saved.args
        dtype = _storage_dtypes().get(kind.name) or DTYPES[rest[2].name]
        view = (self._entries[f"data/{key}"], dtype, self.build(shape), self.build(strides), offset)
        return self._views.setdefault(view, strided_tensor(*view, device))

    def _tensor_subclass(self, base: Opaque, kind: type[Opaque], state: Any) -> Any:
        if kind.name.endswith(".ShardedTensor"):
            shards, shape = state[0], self.build(state[1].state["size"])
            return self._if_whole(shards[0].state["tensor"] if len(shards) == 1 else None, shape)
        if not base.name.endswith("._rebuild_wrapper_subclass"):
            return self.build(base)  # a plain tensor with attributes, like bitsandbytes' `is_paged`

        shape = self.build(base.args[2])
        dicts = state if isinstance(state, tuple) else (state,)  # `__dict__` and `__slots__`
        fields = {key: value for part in dicts for key, value in (part or {}).items()}
        if kind.name.endswith(".DTensor"):
            return self._if_whole(fields["_local_tensor"], shape)
        if not native.is_torchao_class(kind.name):
            return object.__new__(kind)
        parts = [self.build(fields[key]) for key in ("codes", "scale", "qmap") if key in fields]
        piece = Piece(layout.whole(shape), functools.partial(_open_torchao, shape, parts))
        return SavedTensor(shape, torch.float32, [piece], fingerprint=parts[0].fingerprint)

    def _if_whole(self, shard: Any, shape: layout.Shape) -> Any:
        shard = self.build(shard)
        return shard if isinstance(shard, SavedTensor) and shard.shape == shape else LoneShard()


def _open_torchao(shape: layout.Shape, parts: list[SavedTensor], verified: bool) -> moments.Moment:
    return native.torchao_moment(shape, *(part.view(verified) for part in parts))
