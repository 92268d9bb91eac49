"""Fills live weights and moments: by copying bytes if the formats agree, or else by converting."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from fsdp_lowbit_state.further import places
from fsdp_lowbit_state.packed.format import records
from fsdp_lowbit_state.packed.format.datafile import SLICE_BYTES, as_bytes
from fsdp_lowbit_state.packed.format.reader import Selection
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.schema import rules
from fsdp_lowbit_state.schema.algorithms import Kind
from fsdp_lowbit_state.tensors import layout, moments
from fsdp_lowbit_state.tensors.moments import CPU_CHUNK, Moment, PlainMoment, norm_of
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor


class Fill(NamedTuple):
    """A live weight or moment, and the field of the saved boxes from which to fill it.

    Attributes:
        is_partial: Whether the target has elements that the checkpoint lacks.
        weights: The live weights, if those elements get their values. Otherwise they become zero.
    """

    target: Moment
    selections: Sequence[Selection]
    field: str
    dtype: torch.dtype  # in which the saved values are read
    kind: Kind = Kind.MOMENT
    is_partial: bool = False
    weights: torch.Tensor | None = None


class _Copy(NamedTuple):
    """Elements that are consecutive both in a stored moment and in the live moment."""

    source: records.StoredMoment
    source_start: int
    start: int
    numel: int

    def is_followed_by(self, other: "_Copy") -> bool:
        gaps = (other.source_start - self.source_start, other.start - self.start)
        return other.source is self.source and gaps == (self.numel, self.numel)


# Optimizers without an adapter keep copies of the weights under these names. A zero there would
# pull the weight to zero.
_COPIES_OF_WEIGHTS = frozenset({records.VALUES, "z", "x0", "p0", "slow_params", "slow_buffer"})
_COPIES_OF_WEIGHTS |= {places.MASTER_COPY}


def extended(fill: Fill, weights: torch.Tensor) -> Fill:
    """Let a fill have new elements. Those of a weight stay, and those of a moment become zero."""
    if fill.kind is not Kind.MASTER and fill.field not in _COPIES_OF_WEIGHTS:
        return fill._replace(is_partial=True)
    dtype = fill.dtype
    if dtype != weights.dtype:  # wide enough for both the saved and the new values
        is_fp8 = any(x.is_floating_point and x.itemsize == 1 for x in (dtype, weights.dtype))
        dtype = torch.float32 if is_fp8 else torch.promote_types(dtype, weights.dtype)
    return fill._replace(dtype=dtype, is_partial=True, weights=weights)


def fill_all(fills: Sequence[Fill]) -> dict[tuple[str, str], float]:
    """Return the largest relative error of each saved tensor, by section and name."""
    # The copies go first, since a master weight that is converted may be a view of the weights.
    copies = [_copy_tasks(fill) for fill in fills]
    threads.run_all([task for tasks in copies for task in tasks], threads.CORES)
    errors: dict[tuple[str, str], float] = {}
    for fill, tasks in zip(fills, copies, strict=True):
        error = 0.0 if tasks else convert(fill)  # one at a time, to bound the memory in use
        for key in ((selection.section, selection.name) for selection in fill.selections):
            errors[key] = max(errors.get(key, 0), error)
    return errors


def _copy_tasks(fill: Fill) -> list[Callable[[], None]]:
    """Tasks that copy the stored bytes. Empty unless they are whole blocks in the live format."""
    codec, by_key = records.stored_form(fill.target)
    arrays = list(by_key.values())
    if fill.is_partial or not arrays or not all(array.is_contiguous() for array in arrays):
        return []
    sources = (box.record.fields.get(fill.field) for x in fill.selections for box in x.stored)
    if not all(isinstance(source, records.StoredMoment) for source in sources):
        return []
    copies = _whole_record(fill) or _aligned_copies(fill, codec.alignment if codec else 1)
    if any((copy.source.codec, copy.source.dtype) != (codec, arrays[-1].dtype) for copy in copies):
        return []

    def locate(start: int, numel: int) -> Sequence[slice]:
        return codec.locate(start, start + numel) if codec else [slice(start, start + numel)]

    tasks: list[Callable[[], None]] = []
    for source, source_start, start, numel in copies:
        places = (source.arrays, arrays, locate(source_start, numel), locate(start, numel))
        for key, array, stored_part, live_part in zip(*places, strict=True):
            at, size = stored_part.start * array.itemsize, array.itemsize
            out = as_bytes(array)[live_part.start * size : live_part.stop * size]
            tasks += [
                functools.partial(source.file.read_into, key, at + n, out[n : n + SLICE_BYTES])
                for n in range(0, len(out), SLICE_BYTES)
            ]
    if tasks and isinstance(fill.target, moments.FiniteMoment):
        return [functools.partial(_copy_and_saturate, tasks, fill.target)]
    return tasks


def _copy_and_saturate(tasks: Sequence[Callable[[], None]], target: moments.FiniteMoment) -> None:
    for task in tasks:
        task()
    target.fill(PlainMoment(target.values))  # replaces any infinity that was copied


def _whole_record(fill: Fill) -> list[_Copy]:
    """Copy a record of exactly this shard, including FSDP1's padding and a short last block."""
    record = fill.selections[0].stored[0].record
    is_same_shard = (
        all(part.stored == [(part.box, record, part.target_start)] for part in fill.selections)
        and record.starts.keys() == {part.name for part in fill.selections}
        and record.numel == fill.target.shape.numel()
    )
    return [_Copy(record.fields[fill.field], 0, 0, record.numel)] if is_same_shard else []


def _aligned_copies(fill: Fill, alignment: int) -> list[_Copy]:
    """Copies that fill the shard and split no block. Doubling or halving the ranks gives these."""
    copies: list[_Copy] = []
    for selection in fill.selections:
        for stored_box, record, stored_start in selection.stored:
            box = layout.intersection(stored_box, selection.box)
            (first, last), (at, end) = layout.span(box, stored_box), layout.span(box, selection.box)
            if not last - first == end - at == layout.numel(box) - 1:
                return []
            starts = (stored_start + first, selection.target_start + at)
            copy = _Copy(record.fields[fill.field], *starts, layout.numel(box))
            # FSDP1's shard of a tensor is up to three boxes, which may meet within a block.
            if copies and copies[-1].is_followed_by(copy):
                copies[-1] = copies[-1]._replace(numel=copies[-1].numel + copy.numel)
            else:
                copies.append(copy)
    is_aligned = all(n % alignment == 0 for _, *positions in copies for n in positions)
    is_complete = sum(copy.numel for copy in copies) == fill.target.shape.numel()
    return copies if is_aligned and is_complete else []


def convert(fill: Fill) -> float:
    """Decode and re-encode the saved values, a chunk at a time. Return the relative error."""
    target, selections, field, dtype, kind, _, weights = fill
    error, norm, keep_positive = 0.0, 0.0, kind is Kind.SECOND_MOMENT
    tensors = [selection.tensor(field, dtype) for selection in selections]
    for start, part in _parts(target):
        values = torch.zeros(part.shape.numel(), dtype=dtype, device="cpu")  # padding stays zero
        if weights is not None:
            values.copy_(weights.reshape(-1)[start : start + len(values)])
        for selection, tensor in zip(selections, tensors, strict=True):
            _read_range(tensor, selection, start - selection.target_start, values)
        if type(part) is PlainMoment and part.values.dtype == dtype:
            part.values.copy_(values.view(part.shape))
            continue
        # A moment that cannot be split stays on the host, and is sent to the device in chunks.
        source: Moment = PlainMoment(values if part is target else values.to(part.device))
        # The error is measured without infinity, which only second moments and weights may hold.
        finite = moments.Saturated(source) if keep_positive else source
        for _, chunk in finite.chunks(source.device):
            size = norm_of(chunk)
            if not size < math.inf:
                if field != records.VALUES and selections:  # a weight may be a mask of infinities
                    with rules.naming_parameter(selections[0].name, selections[0].shape):
                        found = moments.ValueRange.of([chunk])
                        rules.enforce(rules.check_values(field, kind, found))
                size = norm_of(chunk.nan_to_num(0, 0, 0))
            norm += size**2
        part.fill(source, keep_positive=keep_positive)
        filled = moments.Saturated(part) if keep_positive else part
        for at, chunk in finite.chunks(part.device):
            change = filled.read(at, at + len(chunk)).to(part.device, dtype) - chunk.to(part.device)
            error += norm_of(change.nan_to_num_(0, math.inf, math.inf)) ** 2
    return math.sqrt(error / norm) if error else 0.0


def _parts(target: Moment) -> Iterator[tuple[int, Moment]]:
    """Split a moment into parts that can be filled separately, if its type allows that."""
    numel = target.shape.numel()
    if isinstance(target, PlainMoment) and target.values.is_contiguous():
        for start in range(0, numel, CPU_CHUNK):
            yield start, type(target)(target.values.detach().view(-1)[start : start + CPU_CHUNK])
    elif isinstance(target, moments.QuantizedMoment) and target.codes.is_contiguous():
        codec = target.codec
        size = moments.whole_blocks(CPU_CHUNK, codec)
        for start in range(0, numel, size):
            stop = min(start + size, numel)
            code_bytes, blocks = codec.locate(start, stop)
            codes, scales = target.codes.view(-1)[code_bytes], target.scales[blocks]
            yield start, moments.QuantizedMoment(codes, scales, codec, [stop - start])
    else:
        yield 0, target


def _read_range(tensor: SavedTensor, selection: Selection, start: int, out: torch.Tensor) -> None:
    """Set ``out[i]`` to element ``start + i`` of the live box, wherever that was saved."""
    at = max(-start, 0)
    for part in layout.part_of(selection.target_box or selection.box, start, start + len(out)):
        if layout.numel(saved := layout.intersection(part, selection.box)):
            view = out[at : at + layout.numel(part)].view(layout.sizes(part))
            tensor.read_box(saved, view[layout.within(saved, part)])
        at += layout.numel(part)
