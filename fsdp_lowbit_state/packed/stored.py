"""A checkpoint on the disk, from which any box of any tensor can be read."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.files import reading
from fsdp_lowbit_state.moments import CPU_CHUNK, Moment
from fsdp_lowbit_state.packed import layout, manifest, records, values
from fsdp_lowbit_state.packed.datafile import DataFile
from fsdp_lowbit_state.packed.layout import Box
from fsdp_lowbit_state.packed.records import StoredRecord

_MAX_SPAN = 1 << 23  # elements that are read at once to pick some columns out of them


class Piece(NamedTuple):
    """A box of a tensor that lies in a record, in row-major order from ``start`` on."""

    box: Box
    record: StoredRecord
    start: int


class Checkpoint:
    """Opens a rank's files only once something is wanted from them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = manifest.read(folder)
        self._files: dict[int, list[DataFile]] = {}
        self._records: dict[int, dict[tuple[str, str], StoredRecord]] = {}

    def pieces(self, section: str, name: str, wanted: Box) -> list[Piece]:
        """The stored boxes that have elements of the ``wanted`` one."""
        entry, found = self.manifest.sections[section][name], []
        for index in entry.layout.pieces(entry.shape, wanted) if layout.numel(wanted) else ():
            boxes = entry.layout.boxes(entry.shape, index)
            starts = list(itertools.accumulate(map(layout.numel, boxes), initial=0))
            for box, start in zip(boxes, starts, strict=False):
                if layout.numel(layout.intersection(box, wanted)):
                    record = self._record(
                        self.manifest.owner(entry, index), section, name, starts[-1]
                    )
                    found.append(Piece(box, record, record.starts[name] + start))
        return found

    def version(self, rank: int, section: str, name: str) -> list[Piece]:
        """What a rank itself held of a tensor whose replicas differ. It may have held nothing."""
        record = self.records(rank, name).get((section, name))
        boxes = record.boxes.get(name, []) if record else []
        whole = layout.whole(self.manifest.sections[section][name].shape)
        if any(len(box) != len(whole) or layout.intersection(box, whole) != box for box in boxes):
            raise CheckpointError(f"{str(self.folder)!r} is damaged: a box lies outside {name!r}.")
        starts = list(itertools.accumulate(map(layout.numel, boxes), initial=0))
        return [
            Piece(box, own := self._record(rank, section, name, starts[-1]), own.starts[name] + at)
            for box, at in zip(boxes, starts, strict=False)
        ]

    def first_piece(self, section: str, name: str) -> list[Piece]:
        shape = self.manifest.sections[section][name].shape
        return self.pieces(section, name, layout.whole([min(size, 1) for size in shape]))

    def has_object(self, key: str, rank: int) -> bool:
        return any(key in file.arrays for file in self.files(rank, key))

    def object(self, key: str, rank: int | None = None) -> Any:
        """Read an object, by default from the first rank that had one under ``key``."""
        for file in self.files(self.manifest.objects[key] if rank is None else rank, key):
            if key in file.arrays:
                with reading(file.path):
                    return values.from_bytes(file.read(key, 0, file.arrays[key].numel))
        raise CheckpointError(f"{str(self.folder)!r} has a gap: no file has {key!r}.")

    def records(self, rank: int, wanted: str) -> dict[tuple[str, str], StoredRecord]:
        """A rank's records, by section and name."""
        if rank not in self._records:
            stored = map(records.stored_records, self.files(rank, wanted))
            self._records[rank] = {key: value for part in stored for key, value in part.items()}
        return self._records[rank]

    def _record(self, rank: int, section: str, name: str, numel: int) -> StoredRecord:
        record = self.records(rank, name).get((section, name))
        if (
            record is None
            or record.starts[name] + numel > record.numel
            or (section == manifest.MODEL and records.VALUES not in record.fields)
        ):
            files = [info.name for info in self.manifest.files[rank]]
            raise CheckpointError(
                f"{str(self.folder)!r} has a gap: rank {rank}'s files {files} lack their piece of "
                f"{name!r} in the {section}."
            )
        return record

    def files(self, rank: int, wanted: str) -> list[DataFile]:
        """Open a rank's files. An error says which tensor or object was ``wanted``."""
        if rank not in self._files:
            try:
                self._files[rank] = [DataFile(self.folder, i) for i in self.manifest.files[rank]]
            except CheckpointError as error:
                raise CheckpointError(f"{error} It was opened for {wanted!r}.") from error
        return self._files[rank]


def newest(pieces: Sequence[Piece]) -> StoredRecord | None:
    """The record with the highest step, which speaks for the others. None if none has state."""
    with_state = [piece.record for piece in pieces if piece.record.fields or piece.record.scalars]
    return max(with_state, key=lambda record: float(record.scalars.get("step") or 0), default=None)


def read_box(pieces: Sequence[Piece], field: str, box: Box, out: Tensor) -> None:
    """Fill ``out``, which holds ``box``, from pieces. Those without state leave it as it is."""
    for piece in pieces:
        if field in piece.record.fields:
            copy_overlap(piece.record.fields[field], piece.start, piece.box, out, box)


def chunks(pieces: Sequence[Piece], field: str, box: Box, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield the elements of a box in row-major order, a few at a time."""
    for start in range(0, layout.numel(box), CPU_CHUNK):
        for part in layout.part_of(box, start, start + CPU_CHUNK):
            out = torch.zeros(layout.sizes(part), dtype=dtype, device="cpu")
            read_box(pieces, field, part, out)
            yield out.view(-1)


def copy_overlap(moment: Moment, start: int, held: Box, out: Tensor, wanted: Box) -> None:
    """Copy what two boxes have in common. ``moment`` has the ``held`` one from ``start`` on."""
    box = layout.intersection(held, wanted)
    if not layout.numel(box):
        return
    first, last = layout.span(box, held)
    out = out[layout.within(box, wanted)]
    if last - first < _MAX_SPAN:
        span = moment.read(start + first, start + last + 1).contiguous()
        out.copy_(torch.as_strided(span, layout.sizes(box), layout.strides(held)))
        return
    dim = next(dim for dim, side in enumerate(box) if len(side) > 1)
    half = len(box[dim]) // 2
    for side in (box[dim][:half], box[dim][half:]):
        part = (*box[:dim], side, *box[dim + 1 :])
        copy_overlap(moment, start, held, out[layout.within(part, box)], part)
