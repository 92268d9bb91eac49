"""Fills one live moment or weight from a checkpoint: byte for byte if it can, or else by value."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.moments import CPU_CHUNK, Moment, PlainMoment, QuantizedMoment, norm_of
from fsdp_lowbit_state.packed import layout, records, stored
from fsdp_lowbit_state.packed.datafile import SLICE_BYTES, as_bytes
from fsdp_lowbit_state.packed.layout import Box
from fsdp_lowbit_state.packed.stored import Piece


class Wanted(NamedTuple):
    """A box that lies in the live shard from ``start`` on, and the pieces that make it up."""

    name: str
    box: Box
    start: int
    pieces: list[Piece]


def raw_copies(
    wanted: Sequence[Wanted], field: str, target: Moment
) -> list[Callable[[], None]] | None:
    """Tasks that copy the stored bytes, if one record holds just this shard in just this format."""
    record = wanted[0].pieces[0].record
    if (
        any(w.pieces != [Piece(w.box, record, w.start)] for w in wanted)
        or field not in record.fields
    ):
        return None
    source = record.fields[field]
    arrays = records.arrays_of(source.key, target)
    if (
        source.codec != records.codec_of(target)
        or source.arrays != {key: (x.dtype, x.numel()) for key, x in arrays.items()}
        or record.starts.keys() != {w.name for w in wanted}
        or record.numel != target.shape.numel()
        or not all(array.is_contiguous() for array in arrays.values())
    ):
        return None
    return [
        functools.partial(source.file.read_into, key, index * SLICE_BYTES, part)
        for key, array in arrays.items()
        for index, part in enumerate(as_bytes(array).split(SLICE_BYTES))
    ]


def convert(
    wanted: Sequence[Wanted], field: str, target: Moment, dtype: torch.dtype, *, keep_positive: bool
) -> float:
    """Put the values together in ``dtype``, a chunk at a time, and return the relative error."""
    error = norm = 0.0
    for start, part in _parts(target):
        values = _assemble(wanted, field, start, start + part.shape.numel(), dtype)
        if isinstance(part, PlainMoment) and part.values.dtype == dtype:
            part.values.copy_(values.view(part.shape))
            continue
        # A moment that could not be cut stays on the host, and visits the device in chunks.
        source = PlainMoment(values if part is target else values.to(part.device))
        for _, chunk in source.chunks(source.device):
            size = norm_of(chunk)
            if not size < math.inf:
                if field != records.VALUES:  # a weight may well be a mask of infinities
                    name = wanted[0].name
                    raise InvalidStateError(f"{field!r} of {name!r} holds NaN or infinity.")
                size = norm_of(chunk.nan_to_num(0, 0, 0))
            norm += size**2
        part.fill(source, keep_positive=keep_positive)
        for at, chunk in source.chunks(part.device):
            change = part.read(at, at + len(chunk)).to(part.device, dtype) - chunk.to(part.device)
            error += norm_of(change.nan_to_num_(0, math.inf, math.inf)) ** 2
    return math.sqrt(error / norm) if error else 0.0


def _parts(target: Moment) -> Iterator[tuple[int, Moment]]:
    """Cut a moment into runs that can be filled on their own. Any other kind stays whole."""
    numel = target.shape.numel()
    if isinstance(target, PlainMoment) and target.values.is_contiguous():
        for start in range(0, numel, CPU_CHUNK):
            yield start, PlainMoment(target.values.detach().view(-1)[start : start + CPU_CHUNK])
    elif isinstance(target, QuantizedMoment) and target.codes.is_contiguous():
        codec = target.codec
        size = max(CPU_CHUNK // codec.alignment, 1) * codec.alignment
        for start in range(0, numel, size):
            code_bytes, blocks = codec.locate(start, stop := min(start + size, numel))
            codes, scales = target.codes.view(-1)[code_bytes], target.scales[blocks]
            yield start, QuantizedMoment(codes, scales, codec, [stop - start])
    else:
        yield 0, target


def _assemble(
    wanted: Sequence[Wanted], field: str, start: int, stop: int, dtype: torch.dtype
) -> Tensor:
    values = torch.zeros(stop - start, dtype=dtype, device="cpu")  # FSDP1's padding stays zero
    for item in wanted:
        at = max(item.start - start, 0)
        for box in layout.part_of(item.box, start - item.start, stop - item.start):
            out = values[at : (at := at + layout.numel(box))]
            stored.read_box(item.pieces, field, box, out.view(layout.sizes(box)))
    return values
