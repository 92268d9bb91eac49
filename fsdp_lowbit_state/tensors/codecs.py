"""Tensor maths between fp32 values and block-wise codes and scales.

An element is ``codebook[code] * scale``, and one scale serves one block of consecutive elements.

Note [Recovering scales]
Quantizing the way the optimizers do is not the inverse of dequantizing. Their signed codebooks
are lopsided (the 8-bit one runs from -0.993 to 1), so where a block's extreme is negative, a fresh
absmax is smaller than the scale that was stored, and every value moves. But the extreme of a block
always has an extreme code, unless the library raised the scale to its floor. So the stored scale
is ``extreme / code`` or that floor, give or take one unit in the last place. `Codec.encode` tries
these candidates and keeps one under which the block decodes to exactly its input. A block that no
candidate fits was not made by this codec, and is quantized as the optimizer would.

Note [The sign of zero]
In a sparse block, two neighbouring scales can decode to the same fp32 values. A compiled step can
still tell them apart, because a fused multiply-add skips that rounding. So a block's zeros decode
to -0.0 if its scale's last bit is set, which changes no value and tells `Codec.encode` the scale.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Rounding looks a float up by its sign, its exponent and the top 9 bits of its mantissa.
_DROPPED_BITS = 14
_BUCKETS = 1 << (32 - _DROPPED_BITS)

# Below this scale `code * scale` may be subnormal, and so too coarse for that look-up.
_TINY_SCALE = 1e-28
_SMALLEST_FLOAT, _LARGEST_FLOAT = 2.0**-149, torch.finfo(torch.float32).max
_NEGATIVE_ZERO = torch.iinfo(torch.int32).min  # its bits

_Rounding = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Codec:
    """One block-wise format.

    Args:
        codebook: The value of each code: 256 entries for one code per byte, or 16 for two codes
            per byte, the first in the high bits. NaN marks a code that is never used.
        block_size: The number of elements that share a scale. The last block may be shorter.
        min_scale: The floor to which the optimizer raises smaller scales, if it has one.
    """

    codebook: tuple[float, ...]
    block_size: int
    min_scale: float = 0.0

    def __post_init__(self) -> None:
        if len(self.codebook) not in (16, 256):
            raise ValueError(f"a codebook has 16 or 256 entries, not {len(self.codebook)}")
        if self.block_size < 1:
            raise ValueError(f"a block has at least one element, not {self.block_size}")
        # Tuples that hold NaN are equal only if it is the same object.
        entries = tuple(entry if entry == entry else math.nan for entry in self.codebook)
        object.__setattr__(self, "codebook", entries)

    @property
    def codes_per_byte(self) -> int:
        return 2 if len(self.codebook) == 16 else 1

    @property
    def alignment(self) -> int:
        """A run of elements that starts at a multiple of this starts on a block and a byte."""
        return self.block_size * self.codes_per_byte

    def code_bytes(self, numel: int) -> int:
        return -(-numel // self.codes_per_byte)

    def block_count(self, numel: int) -> int:
        return -(-numel // self.block_size)

    def locate(self, start: int, stop: int) -> tuple[slice, slice]:
        """The bytes and the blocks that hold a range of elements whose ``start`` is aligned."""
        return (
            slice(self.code_bytes(start), self.code_bytes(stop)),
            slice(self.block_count(start), self.block_count(stop)),
        )

    def decode(self, codes: Tensor, scales: Tensor, numel: int) -> Tensor:
        """Return the ``numel`` fp32 values that flat ``uint8`` codes and their scales stand for."""
        if self.codes_per_byte == 1:
            if codes.numel() % 2 or codes.storage_offset() % 2:
                codes = torch.cat([codes, codes.new_zeros(codes.numel() % 2)])
            pairs = codes.view(torch.int16).int().bitwise_and_(0xFFFF)
        else:
            pairs = codes.int()
        tables = _tables(self.codebook, codes.device)
        values = tables.pairs.index_select(0, pairs).view(torch.float32)
        rows, scales = _rows(values[:numel], self.block_size), scales[:, None]
        if tables.is_lopsided:  # Note [The sign of zero]: -0.0 plus a zero has that zero's sign
            signs = (scales.float().view(torch.int32) << 31).view(torch.float32)
            return torch.addcmul(signs, rows, scales, out=rows).view(-1)[:numel]
        return rows.mul_(scales).view(-1)[:numel]

    def decode_range(
        self, fetch: Callable[[slice, slice], Sequence[Tensor]], start: int, stop: int
    ) -> Tensor:
        """Return any range of the values, given a way to fetch bytes and blocks' scales."""
        first = start - start % self.alignment
        codes, scales = fetch(*self.locate(first, stop))
        return self.decode(codes, scales, stop - first)[start - first :]

    def encode(self, values: Tensor, *, keep_positive: bool = False) -> tuple[Tensor, Tensor]:
        """Return flat ``uint8`` codes and fp32 scales for flat, finite fp32 ``values``.

        Values that came out of this codec come back unchanged: see Note [Recovering scales].

        Args:
            keep_positive: The values are not negative, and none may be rounded down to zero.
                A second moment that is lost beside its first makes the update divide by ``eps``.
        """
        tables = _tables(self.codebook, values.device)
        blocks = _rows(values, self.block_size)
        look_up = functools.partial(tables.look_up, keep_positive=keep_positive)
        search = functools.partial(tables.search, keep_positive=keep_positive)

        codes, scales = self._fit(blocks, tables, look_up if tables.is_fine_enough else search)
        (tiny,) = ((scales > 0) & (scales < _TINY_SCALE)).nonzero(as_tuple=True)
        if len(tiny):
            codes[tiny], scales[tiny] = self._fit(blocks[tiny], tables, search)

        codes = codes.view(-1)[: values.numel()]
        if self.codes_per_byte == 2:
            pairs = _rows(codes, 2).view(torch.int16).view(-1)  # little-endian
            codes = ((pairs << 4) | (pairs >> 8)).to(torch.uint8)
        return codes, scales

    def _fit(self, blocks: Tensor, tables: "_Tables", nearest: _Rounding) -> tuple[Tensor, Tensor]:
        extremes = torch.stack([blocks.amin(1), blocks.amax(1)])
        fresh, covering = tables.scales_for(extremes, self.min_scale)
        candidates = _with_neighbours(covering)
        if tables.is_lopsided:
            # Note [The sign of zero]. Candidates with the right last bit go last, and so win.
            is_odd = blocks.view(torch.int32).amin(1) == _NEGATIVE_ZERO
            is_a_neighbour = (covering.view(torch.int32) & 1).bool() != is_odd
            candidates = torch.where(is_a_neighbour, candidates.flip(0), candidates)
        if self.min_scale:
            floor = _with_neighbours(torch.full_like(covering, self.min_scale))
            candidates = torch.cat([candidates, floor])

        # A block's two extremes rule out nearly every wrong candidate.
        trial = candidates[:, None]
        fits = tables.mismatch(extremes, nearest(extremes, trial), trial).amax(1) == 0
        fits &= fresh > 0
        scales = _last_that_fits(candidates, fits, fresh)
        codes = nearest(blocks, scales[:, None])

        # Where there is another candidate to fall back on, check the choice on the whole block.
        (rows,) = ((scales != fresh) | (fits.sum(0) > 1)).nonzero(as_tuple=True)
        while len(rows):
            values, tried = blocks.index_select(0, rows), codes.index_select(0, rows)
            rows = rows[tables.mismatch(values, tried, scales[rows, None]).amax(1) > 0]
            left = fits[:, rows] & (candidates[:, rows] != scales[rows])
            fits[:, rows] = left
            scales[rows] = _last_that_fits(candidates[:, rows], left, fresh[rows])
            codes[rows] = nearest(blocks.index_select(0, rows), scales[rows, None])
            rows = rows[left.any(0)]
        return codes, scales


def float_codebook(dtype: torch.dtype) -> tuple[float, ...]:
    """What each byte means in an 8-bit floating-point format."""
    return tuple(torch.arange(256, device="cpu").to(torch.uint8).view(dtype).tolist())


class _Tables:
    """The look-up tables for one codebook on one device."""

    def __init__(self, codebook: tuple[float, ...], device: torch.device) -> None:
        self.values = torch.tensor(codebook, dtype=torch.float32, device=device)

        # Decoding fetches two values at once, as one 64-bit word.
        if len(codebook) == 16:
            byte = torch.arange(256, device=device)
            pairs = torch.stack([byte >> 4, byte & 15], dim=1).view(-1)
        else:
            pairs = torch.arange(1 << 16, device=device).to(torch.int16).view(torch.uint8).long()
        lowest, highest = (extreme(x for x in codebook if x == x) for extreme in (min, max))
        self.is_lopsided = lowest < 0 and lowest != -highest
        decoded = self.values.masked_fill((self.values == 0) & self.is_lopsided, -0.0)
        self.pairs = decoded[pairs].view(torch.int64)

        # Reversed, so that fp8's -0.0 sorts before its 0.0.
        used = self.values.isfinite().nonzero().view(-1).flip(0)
        ordered, order = self.values[used].sort(stable=True)
        self._ordered_codes = used[order].to(torch.uint8)
        self._midpoints = (ordered[:-1].double() + ordered[1:].double()) / 2
        self._lowest, self._highest = ordered[:1], ordered[-1:]
        self._is_signed = bool(self._lowest < 0)
        self._has_zero = bool((ordered == 0).any())
        self._smallest_positive = float(ordered[ordered > 0][0])

        centres = (torch.arange(_BUCKETS, device=device) * 2 + 1) << (_DROPPED_BITS - 1)
        self._bucket_codes = self._search(centres.int().view(torch.float32).double())
        one = ordered.new_ones(1)
        jittered = torch.stack([ordered * (1 - 2**-21), ordered * (1 + 2**-21)])
        found = self.look_up(jittered, one, keep_positive=False)
        self.is_fine_enough = not self.mismatch(ordered, found, one).any()

    def scales_for(self, extremes: Tensor, min_scale: float) -> tuple[Tensor, Tensor]:
        """The scales that the optimizer would choose, and those that give the extremes a code."""
        low, high = extremes
        absmax = torch.maximum(high, -low)
        # Dividing by tensors: CUDA would multiply by the rounded reciprocal of a Python number.
        fresh = (absmax / self._highest).clamp_(min=max(min_scale, _SMALLEST_FLOAT))
        covering = high / self._highest
        if self._is_signed:
            covering = torch.maximum(covering, low / self._lowest)
        return fresh.masked_fill_(absmax == 0, 0), covering.abs_().clamp_(max=_LARGEST_FLOAT)

    def look_up(self, values: Tensor, scales: Tensor, *, keep_positive: bool) -> Tensor:
        """The nearest codes, except in near ties. Many times faster than `search`."""
        bits = self._ratios(values, scales, keep_positive).view(torch.int32)
        buckets = bits.bitwise_right_shift_(_DROPPED_BITS).bitwise_and_(_BUCKETS - 1)
        return self._bucket_codes.index_select(0, buckets.reshape(-1)).view(buckets.shape)

    def search(self, values: Tensor, scales: Tensor, *, keep_positive: bool) -> Tensor:
        """The nearest codes."""
        return self._search(self._ratios(values, scales.double(), keep_positive))

    def mismatch(self, values: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        """How far from ``values`` the codes decode."""
        decoded = self.values.index_select(0, codes.view(-1).int()).view(codes.shape)
        distance = decoded.mul_(scales).sub_(values)
        if not self._has_zero:  # then a zero can only be FSDP1's padding, so it is ignored
            distance.mul_(values.sign())
        return distance.abs_()

    def _ratios(self, values: Tensor, scales: Tensor, keep_positive: bool) -> Tensor:
        ratios = values / scales.masked_fill(scales == 0, 1)
        if keep_positive:
            ratios.clamp_(min=values.sign().mul_(self._smallest_positive))
        return ratios

    def _search(self, ratios: Tensor) -> Tensor:
        ranks = torch.bucketize(ratios.reshape(-1), self._midpoints, out_int32=True)
        return self._ordered_codes.index_select(0, ranks).view(ratios.shape)


_tables = functools.lru_cache(maxsize=32)(_Tables)


def _rows(flat: Tensor, width: int) -> Tensor:
    """View ``flat`` as rows, or copy it if the last row has to be filled up with zeros."""
    if missing := -flat.numel() % width:
        flat = torch.cat([flat, flat.new_zeros(missing)])
    return flat.view(-1, width)


def _last_that_fits(candidates: Tensor, fits: Tensor, otherwise: Tensor) -> Tensor:
    for candidate, fit in zip(candidates, fits, strict=True):
        otherwise = torch.where(fit, candidate, otherwise)
    return otherwise


def _with_neighbours(scales: Tensor) -> Tensor:
    """Stack the floats just below and just above non-negative ``scales``, then the scales."""
    bits = scales.view(torch.int32)
    return torch.stack([(bits - 1).clamp_(min=0), bits + 1, bits]).view(torch.float32)
