"""The steps of a packed save: describe, plan, write and commit."""

import contextlib
import functools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.files import locked
from fsdp_lowbit_state.moments import Moment, PlainMoment
from fsdp_lowbit_state.packed import (
    catalog,
    datafile,
    manifest,
    optimizers,
    planning,
    records,
    replicas,
    threads,
    values,
)
from fsdp_lowbit_state.packed.arguments import State
from fsdp_lowbit_state.packed.datafile import FileInfo
from fsdp_lowbit_state.packed.group import CheckpointGroup
from fsdp_lowbit_state.packed.layout import numel
from fsdp_lowbit_state.packed.manifest import MODEL, Group, Manifest, full_name
from fsdp_lowbit_state.packed.planning import Description, Held
from fsdp_lowbit_state.packed.records import Record

_LIBRARIES = ("fsdp_lowbit_state", "torch", "torchao", "bitsandbytes")


@dataclass
class Contents:
    """All that this rank could write, and where."""

    folder: Path
    description: Description
    records: list[tuple[Held, Record]]
    objects: dict[str, Tensor]
    diverged: str | None  # a trained weight that holds NaN, among those that are not saved


@torch.no_grad()
def collect(folder: Path, state: State) -> Contents:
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

    accesses = optimizers.accesses_to(state.optimizers)
    groups: list[Group] = []
    first_group = {}
    for index, access in enumerate(accesses):
        optimizers.run_save_hooks(access.optimizer)
        first_group[access] = len(groups)
        groups += access.groups(index)
    for item in optimizers.trained(accesses, state.inventory):
        has_state = item.access.optimizer.state.get(item.slot.param)
        group = first_group[item.access] + item.slot.group_index
        # Under FSDP1 it is usual for a rank to have no element of a parameter, and so no state.
        is_idle = not has_state and (len(item.shard.ranks) == 1 or item.shard.is_dtensor)
        exported = item.access.export(item.slot) if has_state else ({}, {})
        add(item.section, Held(item.shard, group, is_idle), *exported)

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
    return Contents(folder, description, found, objects, diverged)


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
    """Writes data under fresh names, and then replaces the manifest.

    Until that rename the folder holds the previous checkpoint, whatever happens.

    Args:
        get_contents: Is called in the first step, so that its error reaches every rank.
    """

    def __init__(self, get_contents: Callable[[], Contents], rank: int, world_size: int) -> None:
        self._get_contents, self._rank, self._world_size = get_contents, rank, world_size
        self._uncommitted: str | None = None  # on the first rank, the generation being written
        self._lock = contextlib.ExitStack()

    def run(self, group: CheckpointGroup) -> None:
        with contextlib.closing(self):
            plan = group.agree(self.describe, self.plan)
            group.agree(lambda: self.write(plan), self.commit)

    def describe(self) -> Description:
        self._contents = contents = self._get_contents()
        self._folder = contents.folder
        digests = replicas.digests(contents.records, contents.objects, self._world_size)
        return contents.description._replace(digests=digests, folder_name=self._folder.name)

    def plan(self, descriptions: Sequence[Description]) -> Plan:
        """On the first rank, decide who writes what, and make the folder ready."""
        if len(given := sorted({description.folder_name for description in descriptions})) > 1:
            raise CheckpointError(
                f"The ranks are saving to different folders, {given[:4]}. Give all one path, and "
                "have all make the same calls in the same order."
            )
        new = planning.merge(descriptions, replicas.differences(descriptions))
        self._folder.mkdir(parents=True, exist_ok=True)
        if (self._folder / manifest.NAME).exists() and not manifest.is_in(self._folder):
            raise CheckpointError(
                f"{str(self._folder)!r} has someone else's {manifest.NAME}. Save to another folder."
            )
        # Two saves to one folder would each take the other's files for leftovers.
        self._lock.enter_context(locked(self._folder))
        self._previous = self._remove_leftovers()
        self._uncommitted = manifest.new_generation()
        return Plan(planning.pack(new), self._uncommitted)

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
        # On every rank, since NFS remembers that a folder was missing.
        self._folder.mkdir(parents=True, exist_ok=True)

        def write_file(index: int, part: list[Record]) -> tuple[FileInfo, str | None]:
            arrays = {key: array for record in part for key, array in record.arrays.items()}
            path = self._folder / manifest.file_name(plan.generation, self._rank, index)
            name = _first_diverged(
                (record.section, next(iter(record.starts)), array)
                for record in part
                if record.section != MODEL or _can_diverge(selected[record])
                for array in record.arrays.values()
            )
            arrays |= {} if index else objects
            return datafile.write(path, arrays, records.metadata(part)), name

        parts = threads.deal({record: record.nbytes for record in selected})
        tasks = [functools.partial(write_file, i, part) for i, part in enumerate(parts)]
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
        self._check_is_whole(new, elements)
        if new.diverged and self._previous and not self._previous.diverged:
            raise CheckpointError(
                f"The run has diverged: {new.diverged!r} holds NaN or infinity. That would replace "
                "the good checkpoint in this folder. To keep it too, save it to another folder."
            )
        in_use = (name for name in _LIBRARIES if name in sys.modules)
        new.versions = {name: str(sys.modules[name].__version__) for name in in_use}
        new.committed_ns = catalog.next_commit_time(self._folder)
        assert self._uncommitted is not None
        manifest.commit(new, self._folder, self._uncommitted)
        self._uncommitted = None
        manifest.remove_unlisted(self._folder, new)

    def close(self) -> None:
        """Let other jobs in, having given back the space that a failed save has taken."""
        with self._lock:
            if self._uncommitted is not None:
                self._remove_leftovers()

    def _check_is_whole(self, new: Manifest, written: Mapping[str, int]) -> None:
        for section, entries in new.sections.items():
            if written[section] != (total := sum(math.prod(e.shape) for e in entries.values())):
                raise CheckpointError(
                    f"The ranks hold {written[section]} of the {total} elements of the {section}. "
                    "Every rank that has a shard of a tensor must pass it."
                )
        for info in (info for files in new.files for info in files):
            if not (self._folder / info.name).exists():
                raise CheckpointError(
                    f"Rank 0 cannot see {info.name!r} in {str(self._folder)!r}. All ranks must "
                    "save to one folder, on a file system that they share, and no other job may."
                )

    def _remove_leftovers(self) -> Manifest | None:
        """Remove what the manifest on the disk does not name, and return that manifest."""
        try:
            has_manifest = (self._folder / manifest.NAME).exists()
            current = manifest.read(self._folder) if has_manifest else None
        except CheckpointError:  # so we cannot know which files it needs
            return None
        manifest.remove_unlisted(self._folder, current or Manifest(0))
        return current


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
