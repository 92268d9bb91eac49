"""The steps of a packed save: describe, plan, write and commit."""

import contextlib
import functools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed import catalog
from fsdp_lowbit_state.packed.format import records, values, writer
from fsdp_lowbit_state.packed.format.datafile import FileInfo
from fsdp_lowbit_state.packed.format.manifest import MODEL, Group, Manifest, full_name
from fsdp_lowbit_state.packed.format.records import Record
from fsdp_lowbit_state.packed.format.writer import PlannedFile, Transaction
from fsdp_lowbit_state.packed.group import CheckpointGroup
from fsdp_lowbit_state.packed.live import optimizers, planning, replicas
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.live.planning import Description, Held
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.storage.protocol import Storage
from fsdp_lowbit_state.tensors.layout import numel
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment

_LIBRARIES = ("fsdp_lowbit_state", "torch", "torchao", "bitsandbytes")


@dataclass
class Contents:
    """All that this rank could write, and where."""

    storage: Storage
    description: Description
    records: list[tuple[Held, Record]]
    objects: dict[str, Tensor]
    diverged: str | None  # a trained weight that holds NaN, among those that are not saved


@torch.no_grad()
def collect(storage: Storage, state: Arguments) -> Contents:
    """Point at the live state, without copying it."""
    sections: dict[str, list[Held]] = defaultdict(list)
    found = []

    def add(section: str, held: Held, scalars: Any, fields: Mapping[str, Moment]) -> None:
        sections[section].append(held)
        shard = held.shard
        starts = {s.name: s.start for s in shard.segments if s.layout.boxes(s.shape, shard.piece)}
        if starts:
            found.append((held, Record.of(section, starts, shard.tensor.numel(), scalars, fields)))

    for shard in state.weights:
        held = Held(shard, is_trained=shard in state.trained)
        add(MODEL, held, {}, {records.VALUES: PlainMoment(shard.tensor)})

    adapters = optimizers.adapters_of(state.optimizers)
    groups: list[Group] = []
    first_group = {}
    for index, adapter in enumerate(adapters):
        optimizers.run_save_hooks(adapter.optimizer)
        first_group[adapter] = len(groups)
        groups += optimizers.describe_groups(adapter, index)
    for section, adapter, slot, shard in optimizers.optimizer_shards(adapters, state.inventory):
        has_state = adapter.state(slot)
        # Under FSDP1 it is usual for a rank to have no element of a parameter, and so no state.
        is_idle = not has_state and (len(shard.ranks) == 1 or shard.is_dtensor)
        held = Held(shard, first_group[adapter] + slot.group_index, is_idle)
        add(section, held, *(adapter.export_state(slot) if has_state else ({}, {})))

    objects = {
        f"{kind}/{key}": values.to_bytes(key, value)
        for kind, given in state.objects.items()
        for key, value in given.items()
    }
    topology = {shard.topology for shard in state.inventory.shards.values()}
    try:
        description = planning.describe(
            sections, groups, state.inventory.aliases, objects, topology
        )
    except TypeError as error:
        raise CheckpointError(f"A parameter group cannot be saved: {error}.") from None
    # Not every optimizer's codes show a NaN, so a save of the state alone looks at the weights too.
    unsaved = (shard for shard in state.trained if not state.weights)
    diverged = _first_diverged((MODEL, shard.segments[0].name, shard.tensor) for shard in unsaved)
    if state.continues_a_run:
        state.inventory.mark_trained(state.trained)
    state.inventory.synchronize()
    return Contents(storage, description, found, objects, diverged)


class Plan(NamedTuple):
    """What the first rank tells all. It has no items, of which 1,024 ranks would make millions."""

    manifest: bytes
    generation: str


class Written(NamedTuple):
    """What a rank tells the first when its files are on the disk."""

    files: list[FileInfo]
    elements: Counter[str]  # by section
    diverged: str | None  # a tensor that holds NaN


class Saver:
    """One rank's part in a save.

    Args:
        get_contents: Is called in the first step, so that its error reaches every rank.
    """

    def __init__(self, get_contents: Callable[[], Contents], rank: int, world_size: int) -> None:
        self._get_contents, self._rank, self._world_size = get_contents, rank, world_size
        self._transaction: Transaction | None = None  # on the first rank

    def run(self, group: CheckpointGroup) -> None:
        with contextlib.closing(self):
            plan = group.agree(self.describe, self.plan)
            group.agree(lambda: self.write(plan), self.commit)

    def describe(self) -> Description:
        self._contents = contents = self._get_contents()
        self._storage = contents.storage
        digests = replicas.digests(contents.records, contents.objects, self._world_size)
        return contents.description._replace(digests=digests, folder_name=self._storage.path.name)

    def plan(self, descriptions: Sequence[Description]) -> Plan:
        """On the first rank, decide who writes what, and make the folder ready."""
        if len(given := sorted({description.folder_name for description in descriptions})) > 1:
            raise CheckpointError(
                f"The ranks are saving to different folders, {given[:4]}. Give all one path, and "
                "have all make the same calls in the same order."
            )
        new = planning.merge(descriptions, replicas.differences(descriptions))
        self._transaction = Transaction(self._storage)
        return Plan(planning.pack(new), self._transaction.generation)

    def select(self, plan: Plan) -> tuple[dict[Record, Held], Counter[str]]:
        """The records that this rank writes, and how many elements of each section it owns."""
        self._new: Manifest = planning.unpack(plan.manifest)
        selected, elements = {}, Counter[str]()
        for held, record in self._contents.records:
            shard, section = held.shard, record.section
            is_owner = planning.is_owner(self._new, section, shard, self._rank)
            differs = any(full_name(section, name) in self._new.differing for name in record.starts)
            if not (is_owner or differs):
                continue
            selected[record] = held
            boxes = {s.name: s.layout.boxes(s.shape, shard.piece) for s in shard.segments}
            if differs:
                record.boxes = {name: boxes[name] for name in record.starts}
            if is_owner:
                elements[section] += sum(numel(box) for own in boxes.values() for box in own)
        return selected, elements

    def write(self, plan: Plan) -> Written:
        selected, elements = self.select(plan)
        objects = {
            key: data
            for key, data in self._contents.objects.items()
            if self._new.objects[key] == self._rank
            or key.startswith("per_rank/")
            or key in self._new.differing
        }
        self._storage.create()  # on every rank, since NFS remembers that a folder was missing

        def write_file(file: PlannedFile) -> tuple[FileInfo, str | None]:
            diverged = _first_diverged(
                (record.section, next(iter(record.starts)), array)
                for record in file.records
                if record.section != MODEL or _can_diverge(selected[record])
                for array in record.arrays.values()
            )
            return file.write(self._storage), diverged

        files = writer.plan_files(plan.generation, self._rank, selected, objects)
        tasks = [functools.partial(write_file, file) for file in files]
        results = threads.run_all(tasks) if selected or objects else []
        diverged = next((name for _, name in results if name), self._contents.diverged)
        return Written([info for info, _ in results], elements, diverged)

    def commit(self, results: Sequence[Written]) -> None:
        """On the first rank, once all have written."""
        new, elements = self._new, Counter[str]()
        for result in results:
            new.files.append(result.files)
            new.diverged = new.diverged or result.diverged
            elements += result.elements
        _check_is_whole(new, elements)
        assert self._transaction is not None
        if new.diverged and (previous := self._transaction.previous) and not previous.diverged:
            raise CheckpointError(
                f"The run has diverged: {new.diverged!r} holds NaN or infinity. That would replace "
                "the good checkpoint in this folder. To keep it too, save it to another folder."
            )
        in_use = (name for name in _LIBRARIES if name in sys.modules)
        new.versions = {name: str(sys.modules[name].__version__) for name in in_use}
        new.committed_ns = catalog.next_commit_time(self._storage)
        self._transaction.commit(new)

    def close(self) -> None:
        if self._transaction is not None:
            self._transaction.close()


def _check_is_whole(new: Manifest, written: Mapping[str, int]) -> None:
    for section, entries in new.sections.items():
        if written[section] != (total := sum(math.prod(x.shape) for x in entries.values())):
            raise CheckpointError(
                f"The ranks hold {written[section]} of the {total} elements of the {section}. "
                "Every rank that has a shard of a tensor must pass it."
            )


def _can_diverge(held: Held) -> bool:
    """Other buffers than batch norm's may hold NaN by design."""
    return held.is_trained or held.shard.segments[0].name.endswith(("running_mean", "running_var"))


def _first_diverged(arrays: Iterable[tuple[str, str, Tensor]]) -> str | None:
    """Name a weight that holds NaN or +inf, or a moment that holds NaN, among sections' arrays.

    A mask may hold -inf, and Adam trains on with a second moment that has overflowed.
    """
    for section, name, array in arrays:
        is_plain = type(array) is Tensor and array.layout == torch.strided and not array.is_meta
        if is_plain and array.is_floating_point() and array.itemsize > 1 and array.numel():
            largest = array.amax().item()
            if math.isnan(largest) or (largest == math.inf and section == MODEL):
                return full_name(section, name)
    return None
