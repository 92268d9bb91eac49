"""A tensor that is still in a checkpoint's files, and is read a chunk at a time."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.tensors import codecs, layout, moments

_MAX_SPAN = 1 << 23  # elements that are read at once to pick some columns out of them


class Precision(NamedTuple):
    """How a piece is stored: as codes if there is a codec, and otherwise in ``dtype``."""

    dtype: torch.dtype
    codec: codecs.Codec | None = None

    @classmethod
    def of(cls, moment: Any) -> "Precision":
        if codec := getattr(moment, "codec", None):
            return cls(torch.float32, codec)
        return cls(getattr(moment, "values", moment).dtype)

    def nbytes(self, numel: int) -> int:
        if self.codec is None:
            return numel * self.dtype.itemsize
        return self.codec.code_bytes(numel) + 4 * self.codec.block_count(numel)

    def __str__(self) -> str:
        if self.codec is None:
            return str(self.dtype).removeprefix("torch.")
        is_fp8 = (
            any(entry != entry for entry in self.codec.codebook) and max(self.codec.codebook) > 1
        )
        width = "fp8" if is_fp8 else f"{8 // self.codec.codes_per_byte}-bit"
        return f"{width}, blocks of {self.codec.block_size}"


class Piece(NamedTuple):
    """A box of a tensor.

    Attributes:
        open: Returns a moment that has the box in row-major order from ``start`` on. Its argument
            says whether to verify checksums, which means reading the values. Dropping the moment
            gives back all the memory that was read through it.
        kind: Within a tensor, pieces of one kind have one precision.
    """

    box: layout.Box
    open: Callable[[bool], moments.Moment]
    start: int = 0
    kind: Hashable = None


@dataclasses.dataclass(frozen=True, eq=False)
class SavedTensor:
    """Elements that are in none of the pieces are zero.

    Attributes:
        dtype: In which values are returned, however they are stored.
        device: Where it lay when it was saved.
        fingerprint: If the format has one, something that is equal for equal values.
    """

    shape: layout.Shape
    dtype: torch.dtype
    pieces: Sequence[Piece] = ()
    device: str = "cpu"
    fingerprint: Hashable = None

    @classmethod
    def of(cls, values: Tensor) -> "SavedTensor":
        return cls.of_moment(moments.PlainMoment(values), values.dtype)

    @classmethod
    def of_moment(cls, moment: moments.Moment, dtype: torch.dtype) -> "SavedTensor":
        piece = Piece(layout.whole(moment.shape), lambda verified: moment)
        return cls(tuple(moment.shape), dtype, [piece])

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @functools.cached_property
    def precisions(self) -> list[Precision]:
        """Of each piece, found without reading values."""
        examples = {piece.kind: piece for piece in self.pieces}
        found = {kind: Precision.of(piece.open(False)) for kind, piece in examples.items()}
        return [found[piece.kind] for piece in self.pieces]

    def to(self, dtype: torch.dtype) -> "SavedTensor":
        return self if dtype == self.dtype else dataclasses.replace(self, dtype=dtype)

    def portable(self) -> "SavedTensor":
        """In fp32, unless that would lose bits, or it holds indices or counts."""
        is_narrow = self.dtype.is_floating_point and self.dtype.itemsize < 4
        return self.to(torch.float32) if is_narrow else self

    def part(self, piece: Piece) -> "SavedTensor":
        """One piece, as a tensor of its own."""
        shape = layout.sizes(piece.box)
        return SavedTensor(shape, self.dtype, [piece._replace(box=layout.whole(shape))])

    def cut(self, box: layout.Box) -> "SavedTensor":
        """A box, as a tensor of its own."""
        pieces = self._shifted([-side.start for side in box])
        return SavedTensor(layout.sizes(box), self.dtype, pieces)

    def placed_at(self, box: layout.Box) -> list[Piece]:
        """The pieces, as those of a larger tensor in which this tensor fills ``box``."""
        return self._shifted([side.start for side in box])

    def _shifted(self, offsets: Sequence[int]) -> list[Piece]:
        def shift(box: layout.Box) -> layout.Box:
            return tuple(range(x.start + n, x.stop + n) for x, n in zip(box, offsets, strict=True))

        return [piece._replace(box=shift(piece.box)) for piece in self.pieces]

    def cuts(self) -> tuple[tuple[int, int], ...]:
        """Each dimension along which there are several pieces, and how many."""
        sides = zip(*(piece.box for piece in self.pieces), strict=True)
        return tuple((dim, n) for dim, own in enumerate(sides) if (n := len(set(own))) > 1)

    def ranges(self, box: layout.Box | None = None) -> list[tuple[int, int]]:
        """The start and the stop of each chunk of the tensor, or of a box in it."""
        numel = self.numel if box is None else layout.numel(box)
        return [
            (at, min(at + moments.CPU_CHUNK, numel)) for at in range(0, numel, moments.CPU_CHUNK)
        ]

    def chunks(self, box: layout.Box | None = None) -> Iterator[Tensor]:
        return (self.read(start, stop, box) for start, stop in self.ranges(box))

    def read(self, start: int, stop: int, box: layout.Box | None = None) -> Tensor:
        """Return a verified range of the tensor's values, or of a box's, in row-major order."""
        box = layout.whole(self.shape) if box is None else box
        if len(self.pieces) == 1 and (piece := self.pieces[0]).box == box:
            moment = piece.open(True)
            if not _is_strided(moment):
                return moment.read(piece.start + start, piece.start + stop).to(self.dtype)
        parts = layout.part_of(box, start, stop)
        values = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        for part, out in zip(parts, values.split(list(map(layout.numel, parts))), strict=True):
            self.read_box(part, out.view(layout.sizes(part)))
        return values

    def read_box(self, box: layout.Box, out: Tensor | None = None) -> Tensor:
        """Copy the values in a box into ``out``, or into a new tensor on the host."""
        if out is None:
            out = torch.empty(layout.sizes(box), dtype=self.dtype, device="cpu")
        overlaps = [(piece, layout.intersection(piece.box, box)) for piece in self.pieces]
        overlaps = [(piece, common) for piece, common in overlaps if layout.numel(common)]
        if sum(layout.numel(common) for _, common in overlaps) < out.numel():
            out.zero_()
        for piece, common in overlaps:
            _copy_box(piece.open(True), piece, common, out[layout.within(common, box)])
        return out

    def load(self) -> Tensor:
        """Return a copy of the whole tensor."""
        return self.read_box(layout.whole(self.shape))

    def equals(self, other: "SavedTensor") -> bool:
        return self.shape == other.shape and all(map(torch.equal, self.chunks(), other.chunks()))

    def view(self, verified: bool) -> Tensor:
        """Return the whole tensor, without a copy if it is stored as it is."""
        if len(self.pieces) != 1:
            return self.load()
        moment: Any = self.pieces[0].open(verified)
        return moment.values if _is_strided(moment) else moment.read(0, self.numel).view(self.shape)


def _copy_box(moment: Any, piece: Piece, box: layout.Box, out: Tensor) -> None:
    """Copy a box that lies within a piece, whose values are in ``moment``."""
    first, last = layout.span(box, piece.box)
    if _is_strided(moment):  # flattening would copy the whole moment for each chunk
        out.copy_(moment.values[layout.within(box, piece.box)])
    elif last - first < _MAX_SPAN:
        span = moment.read(piece.start + first, piece.start + last + 1).contiguous()
        out.copy_(torch.as_strided(span, layout.sizes(box), layout.strides(piece.box)))
    else:
        dim = next(dim for dim, side in enumerate(box) if len(side) > 1)
        half = len(box[dim]) // 2
        for side in (box[dim][:half], box[dim][half:]):
            part = (*box[:dim], side, *box[dim + 1 :])
            _copy_box(moment, piece, part, out[layout.within(part, box)])


def _is_strided(moment: moments.Moment) -> bool:
    return isinstance(moment, moments.PlainMoment) and not moment.values.is_contiguous()
