"""Views of one moment's storage, which convert between formats a chunk at a time."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from fsdp_lowbit_state.tensors.codecs import Codec, float_codebook

# Elements per chunk. The CPU is fastest on chunks that stay in its cache. An accelerator needs
# more work per kernel launch, and the chunk bounds the memory that we take from it.
CPU_CHUNK = 1 << 20
ACCELERATOR_CHUNK = 1 << 22
_MAX_BLOCKS = 1 << 18  # encoding also takes memory for each block, which counts if they are tiny
_PACKED_BLOCK = 4096  # a block is decoded whole, so a tensor's one scale is stored per block
_HUGE = 2.0**126  # stands in for infinity, with room to spare for the next step's arithmetic


class Moment(ABC):
    """This rank's part of one moment, however it is stored.

    Attributes:
        shape: The shape of the values.
        device: Where reading and filling do their work.
        is_low_bit: Whether an element takes a byte or less.
    """

    shape: torch.Size
    device: torch.device
    is_low_bit: bool = False

    @abstractmethod
    def read(self, start: int, stop: int) -> Tensor:
        """Return a range of the values in row-major order, possibly as a view of the storage."""

    @abstractmethod
    def fill(self, source: "Moment", *, keep_positive: bool = False) -> None:
        """Overwrite the storage with ``source``'s values.

        With ``keep_positive``, the values are not negative and none may be rounded to zero.
        """

    def packed(self) -> "PlainMoment | QuantizedMoment":
        """The same values, in one of the two forms that a packed checkpoint can hold."""
        return PlainMoment(to_host(self, torch.float32))

    def chunks(
        self, device: torch.device, codec: Codec | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield ``(start, values)`` in pieces that suit work on ``device`` with ``codec``."""
        size = CPU_CHUNK if self.device.type == device.type == "cpu" else ACCELERATOR_CHUNK
        if codec is not None:
            size = whole_blocks(size, codec)
        numel = self.shape.numel()
        for start in range(0, numel, size):
            yield start, self.read(start, min(start + size, numel))


class ReadOnlyMoment(Moment):
    """A moment in a checkpoint."""

    device = torch.device("cpu")

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        raise NotImplementedError("a checkpoint is read-only")


class Saturated(ReadOnlyMoment):
    """A second moment with a huge value in place of infinity. Both stop an element's updates."""

    def __init__(self, source: Moment) -> None:
        self._source, self.shape, self.device = source, source.shape, source.device

    def read(self, start: int, stop: int) -> Tensor:
        values = self._source.read(start, stop)
        return values.to(torch.promote_types(values.dtype, torch.float32)).nan_to_num(
            math.nan, _HUGE, -math.inf
        )


class PlainMoment(Moment):
    """A moment that is stored as an ordinary tensor."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.shape = values.shape
        self.device = values.device

    @functools.cached_property
    def _flat(self) -> Tensor:
        return self.values.reshape(-1)

    def read(self, start: int, stop: int) -> Tensor:
        return self._flat[start:stop]

    def packed(self) -> "PlainMoment":
        return self

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        with writable_flat(self.values) as flat:
            for start, values in source.chunks(self.device):
                if keep_positive and flat.itemsize < values.itemsize and not flat.is_complex():
                    limits = torch.finfo(flat.dtype)
                    values = values.to(self.device)
                    values = values.clamp(min=values.sign().mul_(limits.tiny * limits.eps))
                flat[start : start + len(values)].copy_(values)


class FiniteMoment(PlainMoment):
    """An ordinary second moment, of an optimizer whose next step would turn infinity into NaN."""

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        super().fill(Saturated(source), keep_positive=keep_positive)


class WeightsAsMaster(Moment):
    """A master that is just the weights. Filling it does nothing, since the model loads those."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = PlainMoment(weights)
        self.shape, self.device = weights.shape, weights.device

    def read(self, start: int, stop: int) -> Tensor:
        return self._weights.read(start, stop).float()

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        pass


class QuantizedMoment(Moment):
    """A moment that is stored as codes and scales.

    Args:
        codes: One-byte elements in any shape. They may be paged, and so look like a CPU tensor.
        scales: One fp32 scale for each block, flat, on the parameter's device.
    """

    is_low_bit = True

    def __init__(self, codes: Tensor, scales: Tensor, codec: Codec, shape: Sequence[int]) -> None:
        self.shape = torch.Size(shape)
        numel = self.shape.numel()
        if codes.nbytes != codec.code_bytes(numel) or scales.shape != (codec.block_count(numel),):
            raise ValueError(
                f"{codes.nbytes} bytes of codes and {scales.numel()} scales do not describe "
                f"{numel} elements in blocks of {codec.block_size}"
            )
        self.codes = codes.view(torch.uint8)
        self.scales = scales
        self.codec = codec
        self.device = scales.device

    @functools.cached_property
    def _flat_codes(self) -> Tensor:
        return self.codes.reshape(-1)

    def read(self, start: int, stop: int) -> Tensor:
        def fetch(code_bytes: slice, blocks: slice) -> tuple[Tensor, Tensor]:
            return self._flat_codes[code_bytes].to(self.device), self.scales[blocks]

        return self.codec.decode_range(fetch, start, stop)

    def packed(self) -> "QuantizedMoment":
        return self

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        with writable_flat(self.codes) as flat:
            if isinstance(source, QuantizedMoment) and source.codec == self.codec:
                flat.copy_(source._flat_codes)
                self.scales.copy_(source.scales)
                return
            source = Saturated(source) if keep_positive else source
            for start, values in source.chunks(self.device, self.codec):
                values = values.to(self.device, torch.float32).contiguous()
                codes, scales = self.codec.encode(values, keep_positive=keep_positive)
                code_bytes, blocks = self.codec.locate(start, start + len(values))
                flat[code_bytes].copy_(codes)
                self.scales[blocks].copy_(scales)


class ScaledMoment(Moment):
    """A moment that is stored as narrow floats, times one scale for the whole shard.

    Args:
        scale: One fp32 element, on the device of the codes.
        top: The code that the optimizer gives the largest magnitude.
    """

    def __init__(self, codes: Tensor, scale: Tensor, top: float) -> None:
        self.codes, self.scale, self._top = codes, scale, top
        self.shape, self.device, self.is_low_bit = codes.shape, codes.device, codes.itemsize == 1

    def read(self, start: int, stop: int) -> Tensor:
        return self.codes.reshape(-1)[start:stop].float().mul_(self.scale)

    def packed(self) -> PlainMoment | QuantizedMoment:
        if not self.is_low_bit:
            return super().packed()
        codec = _float_codec(self.codes.dtype)
        scales = self.scale.repeat(codec.block_count(self.shape.numel()))
        return QuantizedMoment(self.codes, scales, codec, self.shape)

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        """Values from this same format are restored exactly: see Note [Recovering scales]."""
        source = Saturated(source) if keep_positive else source
        peak = max((float(x.abs().max()) for _, x in source.chunks(source.device)), default=0)
        fresh = torch.tensor(max(peak / self._top, 2.0**-148), dtype=torch.float32, device="cpu")
        neighbours = [fresh.nextafter(torch.full_like(fresh, way)) for way in (0, math.inf)]
        with writable_flat(self.codes) as flat:
            for scale in (fresh, *neighbours):
                if all(self._encode(source, flat, scale, keep_positive)):
                    return
            list(self._encode(source, flat, fresh, keep_positive))

    def _encode(
        self, source: Moment, flat: Tensor, scale: Tensor, keep_positive: bool
    ) -> Iterator[bool]:
        """Write one chunk after another, and yield whether each decodes to exactly its values."""
        self.scale.copy_(scale)
        limits = torch.finfo(flat.dtype)
        for start, values in source.chunks(self.device):
            values = values.to(self.device, torch.float32)
            ratios = (values / self.scale).clamp_(-self._top, self._top)
            if keep_positive:
                ratios.clamp_(min=values.sign().mul_(limits.tiny * limits.eps))
            codes = ratios.to(flat.dtype)
            flat[start : start + len(codes)].copy_(codes)
            yield torch.equal(codes.float().mul_(self.scale), values)


@functools.cache
def _float_codec(dtype: torch.dtype) -> Codec:
    return Codec(float_codebook(dtype), _PACKED_BLOCK)


def whole_blocks(size: int, codec: Codec) -> int:
    """A chunk of about ``size`` elements that ``codec`` can encode on its own."""
    return min(max(size // codec.alignment, 1), _MAX_BLOCKS) * codec.alignment


def norm_of(values: Tensor) -> float:
    """The norm of flat values. Double precision is used only if fp32 underflows or overflows."""
    if values.dtype == torch.float32 and 1e-25 < (squares := float(values.dot(values))) < math.inf:
        return math.sqrt(squares)
    return float(values.to(torch.promote_types(values.dtype, torch.float64)).norm())


class ValueRange(NamedTuple):
    """The lowest and the highest of some values. Both are NaN if any value is."""

    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, chunks: Iterable[Tensor]) -> "ValueRange":
        low, high = cls()
        for chunk in (x for x in chunks if x.is_floating_point() or x.is_complex()):
            if chunk.dtype == torch.float4_e2m1fn_x2:  # always finite, and torch cannot cast it
                continue
            chunk = torch.view_as_real(chunk) if chunk.is_complex() else chunk
            least, most = map(float, (chunk.float() if chunk.itemsize == 1 else chunk).aminmax())
            # `min` and `max` keep a NaN only if it is their first argument.
            low, high = (least, most) if math.isnan(least) else (min(low, least), max(high, most))
        return cls(low, high)

    @property
    def has_nonzero(self) -> bool:
        return self.low < 0 or self.high > 0


def host_zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    # NumPy's zeros cost nothing until they are written, and then come in huge pages, which
    # makes filling a large tensor several times faster than with torch's allocator.
    numpy_dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    return torch.from_numpy(numpy.zeros(shape, numpy_dtype))


def to_host(moment: Moment, dtype: torch.dtype) -> Tensor:
    """Copy a moment's values into a new, contiguous tensor on the host."""
    values = host_zeros(moment.shape, dtype)
    PlainMoment(values).fill(moment)
    return values


@contextlib.contextmanager
def writable_flat(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a flat view to write to. A strided tensor gets a host copy, written back later."""
    if tensor.is_contiguous():
        yield tensor.view(-1)
    else:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        yield staged.view(-1)
        tensor.copy_(staged)
