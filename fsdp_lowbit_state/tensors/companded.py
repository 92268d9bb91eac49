"""FlashOptim's moments: one byte for each element, and an fp16 scale for each block of 32.

A first moment is ``int8`` codes of ``2x / (1 + |x|)``, where ``x`` is the value over its scale. A
second moment is ``uint8`` codes of its square root. Both are also a `Codec`, with nothing rounded:
the square of an fp16 scale is exact in fp32.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_lowbit_state.tensors.codecs import Codec
from fsdp_lowbit_state.tensors.moments import (
    Moment,
    PlainMoment,
    QuantizedMoment,
    ReadOnlyMoment,
    to_host,
    writable_flat,
)
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

BLOCK_SIZE = 32
FOREIGN_SCALES = "FlashOptim's scales do not belong to its codes"
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-24, torch.finfo(torch.float16).max


class CompandedMoment(Moment):
    """A live moment, whose codes are contiguous."""

    is_low_bit = True

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self._codec = _codec(codes.dtype)
        if scales.shape != (self._codec.block_count(codes.numel()),):
            raise ValueError(f"{scales.numel()} scales do not describe {codes.numel()} codes")
        self._codes, self._scales = codes.view(-1), scales
        self.shape, self.device = codes.shape, codes.device

    def read(self, start: int, stop: int) -> Tensor:
        def fetch(elements: slice, blocks: slice) -> tuple[Tensor, Tensor]:
            return _for_codec(self._codes[elements], self._scales[blocks])

        return self._codec.decode_range(fetch, start, stop)

    def packed(self) -> QuantizedMoment:
        codes, scales = _for_codec(self._codes, self._scales.cpu())
        return QuantizedMoment(codes, scales, self._codec, self.shape)

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        """Values from this format come back unchanged, since a block's extreme is its scale."""
        for start, values in source.chunks(self.device, self._codec):
            elements, blocks = self._codec.locate(start, start + len(values))
            values = values.to(self.device, torch.float32)
            self._codes[elements], self._scales[blocks] = _encode(values, self._codes.dtype)


class SavedCodes(ReadOnlyMoment):
    """A moment that FlashOptim saved. Its blocks start afresh in each of ``shards`` equal parts.

    Reading raises ``ValueError`` if the scales do not belong to the codes in that arrangement.
    """

    def __init__(self, codes: SavedTensor, scales: SavedTensor, shards: int) -> None:
        self.codes, self.scales, self.shards = codes, scales, shards
        self._shard_size = codes.numel // shards
        self.shape, self.codec = torch.Size(codes.shape), _codec(codes.dtype)

    def read(self, start: int, stop: int) -> Tensor:
        size, parts = self._shard_size, []
        for shard in range(start // size, -(-stop // size)):
            fetch, offset = functools.partial(self._fetch, shard), shard * size
            within = (max(start - offset, 0), min(stop - offset, size))
            parts.append(self.codec.decode_range(fetch, *within))
        return torch.cat(parts)

    def _fetch(self, shard: int, elements: slice, blocks: slice) -> Sequence[Tensor]:
        size = self._shard_size
        first, first_block = shard * size, shard * self.codec.block_count(size)
        end = min(blocks.stop * BLOCK_SIZE, size)
        codes = self.codes.read(first + elements.start, first + end)
        scales = self.scales.read(first_block + blocks.start, first_block + blocks.stop)
        scales = scales.view(torch.float16)  # they pose as bf16 beside bf16 weights
        lacks_extreme = _blocks(codes.short().abs_()).amax(1) != torch.iinfo(codes.dtype).max
        if (lacks_extreme & (scales > _SMALLEST_SCALE)).any():
            raise ValueError(FOREIGN_SCALES)
        return _for_codec(codes[: elements.stop - elements.start], scales)


class InMemoryOrder(Moment):
    """A moment whose blocks follow the memory of a strided tensor, such as a channels-last one.

    Args:
        flat: The values in the order of that memory.
    """

    device = torch.device("cpu")

    def __init__(self, flat: Moment, like: Tensor) -> None:
        self._flat, self._strides = flat, like.stride()
        self.shape, self.is_low_bit = like.shape, flat.is_low_bit
        self._decoded: Tensor | None = None

    def read(self, start: int, stop: int) -> Tensor:
        if self._decoded is None:
            flat = to_host(self._flat, torch.float32)
            self._decoded = flat.as_strided(self.shape, self._strides).reshape(-1)
        return self._decoded[start:stop]

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        staged = torch.empty_strided(self.shape, self._strides, dtype=torch.float32, device="cpu")
        with writable_flat(staged) as flat:
            PlainMoment(flat).fill(source)
        self._flat.fill(PlainMoment(memory_of(staged)), keep_positive=keep_positive)
        self._decoded = None


def codec_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The codec's fp32 scales, for FlashOptim's scales of codes of ``dtype``."""
    return scales.float() if dtype.is_signed else scales.float().square()


def memory_of(dense: Tensor) -> Tensor:
    """View a tensor without gaps as it lies in memory."""
    return dense.as_strided((dense.numel(),), (1,))


@functools.cache
def _codec(dtype: torch.dtype) -> Codec:
    if dtype not in (torch.int8, torch.uint8):
        raise ValueError(f"FlashOptim's codes are int8 or uint8, but these are {dtype}")
    codes = torch.arange(256, device="cpu").to(dtype)
    ratios = codes.float() / torch.iinfo(dtype).max
    if dtype.is_signed:
        values = (ratios / (2 - ratios.abs())).masked_fill(codes == -128, math.nan)
    else:
        values = ratios.square()
    return Codec(tuple(values.tolist()), BLOCK_SIZE)


def _for_codec(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return codes.view(torch.uint8), codec_scales(scales, codes.dtype)


def _encode(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantize as FlashOptim does, except that no scale and no second moment becomes zero.

    Values beyond the largest scale are clipped to it.
    """
    blocks = _blocks(values if dtype.is_signed else values.sqrt())
    peaks = blocks.abs().amax(1, keepdim=True)
    scales = peaks.clamp(_SMALLEST_SCALE, _LARGEST_SCALE)
    ratios = (blocks / scales).clamp_(-1, 1)
    if dtype.is_signed:
        codes = ratios.div_(ratios.abs().add_(1)).mul_(2 * 127).round_()
    else:
        codes = ratios.mul_(255).round_().clamp_(min=blocks.sign())
    scales = scales.masked_fill_(peaks == 0, 0).view(-1).half()
    return codes.view(-1)[: len(values)].to(dtype), scales


def _blocks(flat: Tensor) -> Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK_SIZE)).view(-1, BLOCK_SIZE)
