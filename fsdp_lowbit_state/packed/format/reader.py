"""Opens a packed checkpoint, from which any box of any tensor can be read."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.further import bundles
from fsdp_lowbit_state.packed.format import manifest, records, stored_bundles, values
from fsdp_lowbit_state.packed.format.datafile import DataFile
from fsdp_lowbit_state.packed.format.records import StoredRecord
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.storage.protocol import Storage
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.layout import Box, Shape
from fsdp_lowbit_state.tensors.saved_tensor import Piece, SavedTensor


class StoredBox(NamedTuple):
    """A box of a tensor. The record has it in row-major order, from element ``start`` on."""

    box: Box
    record: StoredRecord
    start: int


class Selection(NamedTuple):
    """A box of one weight or of one parameter's state, and the stored boxes that cover it."""

    section: str
    name: str
    shape: Shape
    box: Box
    stored: list[StoredBox]
    target_start: int = 0  # in a load, the element of the live shard at which the box belongs
    # In a load, the live box that starts there instead, if the saved tensor fills only part of it.
    target_box: Box | None = None

    def tensor(self, field: str, dtype: torch.dtype | None = None) -> SavedTensor:
        """One field, to be read only within the box. It is zero where a rank had no state."""

        def piece(box: Box, record: StoredRecord, start: int) -> Piece:
            moment = record.fields[field]
            return Piece(box, lambda verified: moment, start, (moment.dtype, moment.codec))

        found = [stored for stored in self.stored if field in stored.record.fields]
        dtypes = [stored.record.dtypes[field] for stored in found] or [torch.float32]
        dtype = dtype or functools.reduce(torch.promote_types, dtypes)
        return SavedTensor(self.shape, dtype, [piece(*stored) for stored in found])


def leading_record(*selections: Selection) -> StoredRecord | None:
    """The record with the highest step, whose scalars a load uses. None if there is no state."""
    found = (stored.record for selection in selections for stored in selection.stored)
    with_state = [record for record in found if record.fields or record.scalars]
    return max(with_state, key=lambda record: record.step, default=None)


class Checkpoint:
    """A packed checkpoint that is open for reading. Each rank's files are opened on first use.

    A load uses only the manifest and the methods that do not return files, so that a subclass can
    present another format.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage, self.manifest = storage, manifest.read(storage)
        self._files: dict[int, list[DataFile]] = {}
        self._records: dict[int, dict[tuple[str, str], StoredRecord]] = {}

    def select(self, section: str, name: str, box: Box | None = None) -> Selection:
        """Find the stored boxes that cover a box of a tensor, by default the whole tensor."""
        info, found = self.manifest.sections[section][name], []
        box = layout.whole(info.shape) if box is None else box
        for index in info.layout.pieces(info.shape, box) if layout.numel(box) else ():
            boxes = info.layout.boxes(info.shape, index)
            needed = [own for own in boxes if layout.numel(layout.intersection(own, box))]
            if needed:
                stored = self._locate(self.manifest.owner(info, index), section, name, boxes)
                found += [part for part in stored if part.box in needed]
        return Selection(section, name, info.shape, box, found)

    def select_first_element(self, section: str, name: str) -> Selection:
        """Select enough to learn a tensor's fields and scalars, from only one rank's files."""
        shape = self.manifest.sections[section][name].shape
        return self.select(section, name, layout.whole([min(size, 1) for size in shape]))

    def select_version(self, rank: int, section: str, name: str) -> list[Selection]:
        """Select the boxes of a rank's own version of a tensor whose replicas differ."""
        record = self.records(rank, name).get((section, name))
        if not (boxes := record and record.boxes.get(name)):
            return []
        shape = self.manifest.sections[section][name].shape
        whole = layout.whole(shape)
        if any(len(box) != len(whole) or layout.intersection(box, whole) != box for box in boxes):
            raise self._error(f"is damaged: a box lies outside {name!r}")
        stored = self._locate(rank, section, name, boxes)
        return [Selection(section, name, shape, part.box, [part]) for part in stored]

    def has_state(self, section: str, name: str) -> bool:
        """Whether an optimizer had any state for this parameter."""
        return leading_record(self.select_first_element(section, name)) is not None

    def lacks_shape(self, section: str, name: str) -> bool:
        """Whether a parameter has state but no known shape. That happens only in other formats."""
        return False

    def assume_shape(self, section: str, name: str, shape: Shape) -> None:
        """Give a shape to a parameter that lacks one, once it has been matched."""
        raise NotImplementedError

    def has_object(self, key: str, rank: int) -> bool:
        return any(key in file.arrays for file in self.files(rank, key))

    def is_skipped(self, key: str, is_requested: bool) -> bool:
        """Whether a load must leave an object in its file. That happens only in other formats."""
        return False

    def object(self, key: str, rank: int | None = None) -> Any:
        """Read an object, by default from the first rank that had ``key``."""
        with reading((file := self.file_with(key, rank)).path):
            return values.from_bytes(file.read(key, 0, file.arrays[key].numel))

    def further(
        self, name: str, rank: int = 0, shard: str | None = None
    ) -> stored_bundles.StoredFurther:
        """The further state under a name. With ``shard``, only as much as that shard needs."""
        found = stored_bundles.read(self, name, rank, shard)
        return stored_bundles.StoredFurther({bundles.FIELDS: found} if found else {}, {})

    def additions(self, name: str) -> list[tuple[tuple[Any, ...], Any]]:
        """The additions to a state dict that are not in a bundle. Only other formats have any."""
        return []

    def keys_beside(self, name: str) -> dict[tuple[Any, ...], str]:
        """The keys of the objects beside the state dict that `additions` reads, by their paths."""
        return {}

    def file_with(self, key: str, rank: int | None = None) -> DataFile:
        for file in self.files(self.manifest.objects[key] if rank is None else rank, key):
            if key in file.arrays:
                return file
        raise self._error(f"has a gap: no file has {key!r}")

    def records(self, rank: int, purpose: str) -> dict[tuple[str, str], StoredRecord]:
        """A rank's records, by section and name."""
        if rank not in self._records:
            found = itertools.chain(*map(records.stored_records, self.files(rank, purpose)))
            self._records[rank] = {(x.section, name): x for x in found for name in x.starts}
        return self._records[rank]

    def _locate(self, rank: int, section: str, name: str, boxes: list[Box]) -> list[StoredBox]:
        """Find the boxes of a rank's piece, which follow each other in its record."""
        *starts, numel = itertools.accumulate(map(layout.numel, boxes), initial=0)
        record = self.records(rank, name).get((section, name))
        if (
            record is None
            or record.starts[name] + numel > record.numel
            or (section == manifest.MODEL and records.VALUES not in record.fields)
        ):
            files = [info.name for info in self.manifest.files[rank]]
            lack = f"rank {rank}'s files {files} lack their piece of {name!r} in the {section}"
            raise self._error(f"has a gap: {lack}")
        pairs = zip(boxes, starts, strict=True)
        return [StoredBox(box, record, record.starts[name] + start) for box, start in pairs]

    def files(self, rank: int, purpose: str) -> list[DataFile]:
        """Open a rank's files. ``purpose`` names the tensor or object needed, for errors."""
        if rank not in self._files:
            try:
                self._files[rank] = [DataFile(self.storage, i) for i in self.manifest.files[rank]]
            except CheckpointError as error:
                cause = str(error).removesuffix(".")
                raise CheckpointError(f"{cause} (opened for {purpose!r}).") from error
        return self._files[rank]

    def _error(self, what: str) -> CheckpointError:
        return CheckpointError(f"{str(self.storage.path)!r} {what}.")
