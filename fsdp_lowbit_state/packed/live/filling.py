"""Fills one live moment or weight from a checkpoint: byte for byte if it can, or else by value."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.packed.format import records
from fsdp_lowbit_state.packed.format.datafile import SLICE_BYTES, as_bytes
from fsdp_lowbit_state.packed.format.reader import Selection, StoredBox
from fsdp_lowbit_state.packed.format.records import StoredMoment
from fsdp_lowbit_state.schema import rules
from fsdp_lowbit_state.schema.algorithms import Kind
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.layout import Box
from fsdp_lowbit_state.tensors.moments import (
    CPU_CHUNK,
    FiniteMoment,
    Moment,
    PlainMoment,
    QuantizedMoment,
    Saturated,
    ValueRange,
    norm_of,
    whole_blocks,
)
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor


class Wanted(NamedTuple):
    """A box of a saved tensor that belongs in the live shard, from element ``start`` on."""

    start: int
    selection: Selection


class _Run(NamedTuple):
    """Elements that follow each other both in a stored moment and in the live one."""

    source: StoredMoment
    source_start: int
    start: int
    numel: int

    def leads_to(self, other: "_Run") -> bool:
        gaps = (other.source_start - self.source_start, other.start - self.start)
        return other.source is self.source and gaps == (self.numel, self.numel)

    def is_aligned(self, unit: int) -> bool:
        return self.source_start % unit == self.start % unit == self.numel % unit == 0


def raw_copies(
    wanted: Sequence[Wanted], field: str, target: Moment
) -> list[Callable[[], None]] | None:
    """Tasks that copy the stored bytes, if the shard is made of whole blocks in just its format."""
    codec, arrays = records.codec_of(target), list(records.arrays_of("", target).values())
    if not arrays or not all(array.is_contiguous() for array in arrays):
        return None
    if any(field not in piece.record.fields for _, part in wanted for piece in part.stored):
        return None
    runs = _same_shard(wanted, field, target) or _aligned_runs(wanted, field, target)
    formats = [(run.source.codec, run.source.dtype) for run in runs]
    if not runs or any(found != (codec, arrays[-1].dtype) for found in formats):
        return None

    def locate(start: int, numel: int) -> Sequence[slice]:
        return codec.locate(start, start + numel) if codec else [slice(start, start + numel)]

    tasks: list[Callable[[], None]] = []
    for source, source_start, start, numel in runs:
        places = (source.arrays, arrays, locate(source_start, numel), locate(start, numel))
        for key, array, stored_part, live_part in zip(*places, strict=True):
            at, size = stored_part.start * array.itemsize, array.itemsize
            out = as_bytes(array)[live_part.start * size : live_part.stop * size]
            tasks += [
                functools.partial(source.file.read_into, key, at + n, out[n : n + SLICE_BYTES])
                for n in range(0, len(out), SLICE_BYTES)
            ]
    return (
        [functools.partial(_then_saturate, tasks, target)]
        if isinstance(target, FiniteMoment)
        else tasks
    )


def _then_saturate(copies: Sequence[Callable[[], None]], target: FiniteMoment) -> None:
    for copy in copies:
        copy()
    target.fill(PlainMoment(target.values))


def _same_shard(wanted: Sequence[Wanted], field: str, target: Moment) -> list[_Run]:
    """One record that holds just this shard, with FSDP1's padding and a short last block."""
    record = wanted[0].selection.stored[0].record
    is_same = (
        all(part.stored == [StoredBox(part.box, record, start)] for start, part in wanted)
        and record.starts.keys() == {part.name for _, part in wanted}
        and record.numel == target.shape.numel()
    )
    return [_Run(record.fields[field], 0, 0, record.numel)] if is_same else []


def _aligned_runs(wanted: Sequence[Wanted], field: str, target: Moment) -> list[_Run]:
    """Runs that fill the shard and cut no block, as doubling or halving the ranks mostly gives."""
    runs: list[_Run] = []
    for start, part in wanted:
        for piece in part.stored:
            box = layout.intersection(piece.box, part.box)
            (first, last), (at, end) = (layout.span(box, own) for own in (piece.box, part.box))
            if not last - first == end - at == layout.numel(box) - 1:
                return []
            run = _Run(piece.record.fields[field], piece.start + first, start + at, end - at + 1)
            # FSDP1's shard of a tensor is up to three boxes, which may meet within a block.
            if runs and runs[-1].leads_to(run):
                before = runs.pop()
                run = before._replace(numel=before.numel + run.numel)
            runs.append(run)
    unit = codec.alignment if (codec := records.codec_of(target)) else 1
    is_aligned = all(run.is_aligned(unit) for run in runs)
    return runs if is_aligned and sum(run.numel for run in runs) == target.shape.numel() else []


def convert(
    wanted: Sequence[Wanted], field: str, kind: Kind, target: Moment, dtype: torch.dtype
) -> float:
    """Put the values together in ``dtype``, a chunk at a time, and return the relative error."""
    error, norm, keep_positive = 0.0, 0.0, kind is Kind.SECOND_MOMENT
    tensors = [(at, selection.box, selection.tensor(field, dtype)) for at, selection in wanted]
    for start, part in _parts(target):
        values = _assemble(tensors, start, start + part.shape.numel(), dtype)
        if type(part) is PlainMoment and part.values.dtype == dtype:
            part.values.copy_(values.view(part.shape))
            continue
        # A moment that could not be cut stays on the host, and visits the device in chunks.
        source: Moment = PlainMoment(values if part is target else values.to(part.device))
        # The error is measured without infinity, which only second moments and weights may hold.
        finite = Saturated(source) if keep_positive else source
        for _, chunk in finite.chunks(source.device):
            size = norm_of(chunk)
            if not size < math.inf:
                if field != records.VALUES:  # a weight may well be a mask of infinities
                    with rules.naming_parameter(*wanted[0].selection[:2]):
                        rules.enforce(rules.check_values(field, kind, ValueRange.of([chunk])))
                size = norm_of(chunk.nan_to_num(0, 0, 0))
            norm += size**2
        part.fill(source, keep_positive=keep_positive)
        filled = Saturated(part) if keep_positive else part
        for at, chunk in finite.chunks(part.device):
            change = filled.read(at, at + len(chunk)).to(part.device, dtype) - chunk.to(part.device)
            error += norm_of(change.nan_to_num_(0, math.inf, math.inf)) ** 2
    return math.sqrt(error / norm) if error else 0.0


def _parts(target: Moment) -> Iterator[tuple[int, Moment]]:
    """Cut a moment into runs that can be filled on their own. Any other kind stays whole."""
    numel = target.shape.numel()
    if isinstance(target, PlainMoment) and target.values.is_contiguous():
        for start in range(0, numel, CPU_CHUNK):
            yield start, type(target)(target.values.detach().view(-1)[start : start + CPU_CHUNK])
    elif isinstance(target, QuantizedMoment) and target.codes.is_contiguous():
        codec = target.codec
        size = whole_blocks(CPU_CHUNK, codec)
        for start in range(0, numel, size):
            code_bytes, blocks = codec.locate(start, stop := min(start + size, numel))
            codes, scales = target.codes.view(-1)[code_bytes], target.scales[blocks]
            yield start, QuantizedMoment(codes, scales, codec, [stop - start])
    else:
        yield 0, target


def _assemble(
    tensors: Sequence[tuple[int, Box, SavedTensor]], start: int, stop: int, dtype: torch.dtype
) -> Tensor:
    """Read a range of a shard, which has each tensor's box at the given element."""
    values = torch.zeros(stop - start, dtype=dtype, device="cpu")  # FSDP1's padding stays zero
    for offset, box, tensor in tensors:
        at = max(offset - start, 0)
        for part in layout.part_of(box, start - offset, stop - offset):
            tensor.read_box(
                part, values[at : (at := at + layout.numel(part))].view(layout.sizes(part))
            )
    return values
