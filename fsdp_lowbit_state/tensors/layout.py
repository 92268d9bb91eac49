"""Boxes within a tensor, and layouts: how a tensor is cut into one piece for each rank."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]
Box = tuple[range, ...]  # a range of indices in each dimension


@dataclass(frozen=True)
class Grid:
    """Cuts of ``(dimension, parts)``, made in turn as ``torch.chunk`` makes them.

    The pieces are numbered in row-major order of the cuts. No cuts leave one piece.
    """

    cuts: tuple[tuple[int, int], ...] = ()

    @property
    def count(self) -> int:
        return math.prod(parts for _, parts in self.cuts)

    def boxes(self, shape: Shape, piece: int) -> list[Box]:
        """The elements of a piece, in the order in which they are stored."""
        box, stride = list(whole(shape)), self.count
        for dim, parts in self.cuts:
            stride //= parts
            size, index = -(-len(box[dim]) // parts), piece // stride % parts
            box[dim] = box[dim][index * size : (index + 1) * size]
        return [tuple(box)] if numel(box) else []

    def pieces(self, shape: Shape, wanted: Box) -> list[int]:
        """The pieces that may hold any of a box."""
        found = [(0, whole(shape))]
        for dim, parts in self.cuts:
            found = [
                (piece * parts + index, (*box[:dim], part, *box[dim + 1 :]))
                for piece, box in found
                for index, part in _chunks_within(box[dim], parts, wanted[dim])
            ]
        return [piece for piece, _ in found]


@dataclass(frozen=True)
class Flat:
    """FSDP1's layout: a tensor at ``offset`` in a flat parameter, cut every ``size`` elements."""

    offset: int
    size: int
    count: int

    def boxes(self, shape: Shape, piece: int) -> list[Box]:
        start = piece * self.size - self.offset
        return boxes_of_range(shape, max(start, 0), min(start + self.size, math.prod(shape)))

    def pieces(self, shape: Shape, wanted: Box) -> list[int]:
        first, last = (self.offset + index for index in span(wanted, whole(shape)))
        return list(range(first // self.size, last // self.size + 1))


Layout = Grid | Flat


def whole(shape: Sequence[int]) -> Box:
    return tuple(range(size) for size in shape)


def sizes(box: Sequence[range]) -> Shape:
    return tuple(len(side) for side in box)


def numel(box: Sequence[range]) -> int:
    return math.prod(sizes(box))


def strides(box: Box) -> Shape:
    return tuple(numel(box[dim + 1 :]) for dim in range(len(box)))


def intersection(a: Box, b: Box) -> Box:
    return tuple(
        range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """The slices that pick ``inner`` out of a tensor that holds ``outer``."""
    return tuple(
        slice(x.start - y.start, x.stop - y.start) for x, y in zip(inner, outer, strict=True)
    )


def span(inner: Box, outer: Box) -> tuple[int, int]:
    """Where the first and last element of ``inner`` come in the row-major order of ``outer``."""
    steps = list(zip(inner, outer, strides(outer), strict=True))
    first, last = (sum((x[end] - y.start) * stride for x, y, stride in steps) for end in (0, -1))
    return first, last


def boxes_of_range(shape: Shape, start: int, stop: int) -> list[Box]:
    """Cover a range of elements in row-major order with as few boxes as can be, in that order."""
    if start >= stop or not shape:
        return [()] if start < stop else []
    width = math.prod(shape[1:])

    def in_row(row: int) -> list[Box]:
        left, right = max(start - row * width, 0), min(stop - row * width, width)
        return [(range(row, row + 1), *box) for box in boxes_of_range(shape[1:], left, right)]

    first, last = -(-start // width), stop // width  # the rows that are covered whole
    if first > last:
        return in_row(last)
    body = [(range(first, last), *whole(shape[1:]))] if first < last else []
    return in_row(first - 1) + body + in_row(last)


def part_of(box: Box, start: int, stop: int) -> list[Box]:
    """The boxes that cover a range of a box's elements, in row-major order."""
    return [
        tuple(side[cut.start : cut.stop] for side, cut in zip(box, part, strict=True))
        for part in boxes_of_range(sizes(box), max(start, 0), min(stop, numel(box)))
    ]


def _chunks_within(side: range, parts: int, wanted: range) -> Iterator[tuple[int, range]]:
    size = -(-len(side) // parts)
    start, stop = max(wanted.start - side.start, 0), min(wanted.stop - side.start, len(side))
    if start < stop:
        for index in range(start // size, -(-stop // size)):
            yield index, side[index * size : (index + 1) * size]
