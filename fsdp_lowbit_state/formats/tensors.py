"""A tensor that is still in a checkpoint's files, and is read a chunk at a time."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.codecs import Codec
from fsdp_lowbit_state.moments import CPU_CHUNK, Moment, PlainMoment
from fsdp_lowbit_state.packed import layout, stored, threads
from fsdp_lowbit_state.packed.layout import Box, Shape

_MIN_THREADED = 1 << 16  # elements, on average


class Precision(NamedTuple):
    """How a piece is stored: as codes if there is a codec, and otherwise in ``dtype``."""

    dtype: torch.dtype
    codec: Codec | None = None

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

    box: Box
    open: Callable[[bool], Moment]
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

    shape: Shape
    dtype: torch.dtype
    pieces: Sequence[Piece] = ()
    device: str = "cpu"
    fingerprint: Hashable = None

    @classmethod
    def of(cls, values: Tensor) -> "SavedTensor":
        piece = Piece(layout.whole(values.shape), lambda verified: PlainMoment(values))
        return cls(tuple(values.shape), values.dtype, [piece])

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

    def cuts(self) -> tuple[tuple[int, int], ...]:
        """Each dimension along which there are several pieces, and how many."""
        sides = zip(*(piece.box for piece in self.pieces), strict=True)
        return tuple((dim, n) for dim, own in enumerate(sides) if (n := len(set(own))) > 1)

    def ranges(self) -> list[tuple[int, int]]:
        return [(at, min(at + CPU_CHUNK, self.numel)) for at in range(0, self.numel, CPU_CHUNK)]

    def chunks(self) -> Iterator[Tensor]:
        return (self.read(start, stop) for start, stop in self.ranges())

    def read(self, start: int, stop: int) -> Tensor:
        """Return a range of the values in row-major order, having verified their checksums."""
        if len(self.pieces) == 1 and layout.numel((piece := self.pieces[0]).box) == self.numel:
            moment = piece.open(True)
            if not _is_strided(moment):
                return moment.read(piece.start + start, piece.start + stop).to(self.dtype)
        boxes = layout.boxes_of_range(self.shape, start, stop)
        values = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        for box, out in zip(boxes, values.split(list(map(layout.numel, boxes))), strict=True):
            self.read_box(box, out.view(layout.sizes(box)))
        return values

    def read_box(self, box: Box, out: Tensor) -> Tensor:
        overlaps = [(piece, layout.intersection(piece.box, box)) for piece in self.pieces]
        overlaps = [(piece, common) for piece, common in overlaps if layout.numel(common)]
        if sum(layout.numel(common) for _, common in overlaps) < out.numel():
            out.zero_()
        for piece, common in overlaps:
            moment: Any = piece.open(True)
            if _is_strided(moment):  # flattening would copy all of it, for each chunk
                out[layout.within(common, box)] = moment.values[layout.within(common, piece.box)]
            else:
                stored.copy_overlap(moment, piece.start, piece.box, out, box)
        return out

    def load(self) -> Tensor:
        """Return a copy of the whole tensor."""
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self.read_box(layout.whole(self.shape), values)

    def equals(self, other: "SavedTensor") -> bool:
        return self.shape == other.shape and all(map(torch.equal, self.chunks(), other.chunks()))

    def view(self, verified: bool) -> Tensor:
        """Return the whole tensor, without a copy if it is stored as it is."""
        if len(self.pieces) == 1 and isinstance(
            moment := self.pieces[0].open(verified), PlainMoment
        ):
            return moment.values
        return self.load()


def thread_count(tensors: Iterable[SavedTensor]) -> int:
    """How many threads to read with. On small tensors they would only fight over the GIL."""
    sizes = [tensor.numel for tensor in tensors]
    return threads.CORES if sum(sizes) > len(sizes) * _MIN_THREADED else 1


def _is_strided(moment: Moment) -> bool:
    return isinstance(moment, PlainMoment) and not moment.values.is_contiguous()
