"""Properties of the arithmetic that cuts tensors into pieces and puts them together.

Each element of a tensor is its own row-major index, so that torch's indexing is the reference.
"""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from fsdp_lowbit_state.tensors import layout
from support.properties import examples

SHAPES = st.lists(st.integers(1, 7), max_size=4).map(tuple)


def numbered(shape):
    return torch.arange(math.prod(shape)).view(shape)


def elements(shape, boxes):
    parts = (numbered(shape)[tuple(slice(side.start, side.stop) for side in box)] for box in boxes)
    return [number for part in parts for number in part.flatten().tolist()]


@st.composite
def boxes_in(draw, shape):
    """A box that is not empty."""
    starts = [draw(st.integers(0, size - 1)) for size in shape]
    return tuple(
        range(start, draw(st.integers(start + 1, size)))
        for start, size in zip(starts, shape, strict=True)
    )


@st.composite
def flat_layouts(draw, shape):
    """A layout, and its pieces as FSDP1 would cut them."""
    offset, size = draw(st.integers(0, 30)), draw(st.integers(1, 40))
    padded = torch.cat([torch.full([offset], -1), numbered(shape).flatten()])
    pieces = [piece[piece >= 0] for piece in padded.split(size)]
    return layout.Flat(offset, size, len(pieces)), pieces


@st.composite
def grid_layouts(draw, shape):
    """A layout, and its pieces as DTensor would cut them."""
    count = draw(st.integers(0, 3 if shape else 0))
    cuts = tuple(
        (draw(st.integers(0, len(shape) - 1)), draw(st.integers(1, 5))) for _ in range(count)
    )
    pieces = [numbered(shape)]
    for dim, parts in cuts:
        pieces = [
            [*piece.chunk(parts, dim), *[piece.narrow(dim, 0, 0)] * parts][index]
            for piece in pieces
            for index in range(parts)
        ]
    return layout.Grid(cuts), pieces


@examples(500)
@given(SHAPES, st.data())
def test_pieces_are_torch_s_and_are_found_again(shape, data):
    cut, pieces = data.draw(flat_layouts(shape) | grid_layouts(shape))
    held = [piece.flatten().tolist() for piece in pieces]
    assert [elements(shape, cut.boxes(shape, index)) for index in range(cut.count)] == held

    wanted = {*elements(shape, [box := data.draw(boxes_in(shape))])}
    needed = {index for index, piece in enumerate(held) if wanted & {*piece}}
    assert needed <= {*cut.pieces(shape, box)} <= {*range(cut.count)}


@examples(500)
@given(SHAPES, st.data())
def test_a_range_of_a_box_is_covered_in_order_by_few_boxes(shape, data):
    wanted = elements(shape, [box := data.draw(boxes_in(shape))])
    start, stop = sorted(data.draw(st.integers(0, len(wanted))) for _ in range(2))
    parts = layout.part_of(box, start, stop)
    assert elements(shape, parts) == wanted[start:stop]
    assert len(parts) <= max(2 * len(shape) - 1, 1)


@given(SHAPES, st.data())
def test_an_intersection_holds_the_common_elements(shape, data):
    first, second = (data.draw(boxes_in(shape)) for _ in range(2))
    common = sorted({*elements(shape, [first])} & {*elements(shape, [second])})
    both = layout.intersection(first, second)
    assert layout.numel(both) == len(common)
    assert elements(shape, [both]) == common


@given(SHAPES, st.data())
def test_a_box_is_found_in_a_tensor_that_holds_a_larger_one(shape, data):
    outer = data.draw(boxes_in(shape))
    relative = data.draw(boxes_in(layout.sizes(outer)))
    inner = tuple(side[cut.start : cut.stop] for side, cut in zip(outer, relative, strict=True))
    held, wanted = elements(shape, [outer]), elements(shape, [inner])

    shard = torch.tensor(held).view(layout.sizes(outer))
    assert shard[layout.within(inner, outer)].flatten().tolist() == wanted
    assert layout.span(inner, outer) == (held.index(wanted[0]), held.index(wanted[-1]))
