"""DCP's planner and storage writer for a packed save."""

import contextlib
import fcntl
import functools
import math
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.moments import Moment, PlainMoment
from fsdp_lowbit_state.packed import (
    datafile,
    manifest,
    optimizers,
    planning,
    records,
    replicas,
    threads,
    values,
)
from fsdp_lowbit_state.packed.inventory import State
from fsdp_lowbit_state.packed.layout import numel
from fsdp_lowbit_state.packed.manifest import MODEL, Group, Manifest
from fsdp_lowbit_state.packed.records import Record
from fsdp_lowbit_state.packed.shards import Shard

_LIBRARIES = ("fsdp_lowbit_state", "torch", "torchao", "bitsandbytes")


@dataclass
class Contents:
    """All that this rank could write."""

    description: planning.Description
    records: list[tuple[Shard, Record]]
    objects: dict[str, Tensor]


@torch.no_grad()
def collect(state: State) -> Contents:
    """Point at the live state, without copying it or communicating."""
    sections: dict[str, list[planning.Held]] = defaultdict(list)
    found = []

    def add(section: str, shard: Shard, scalars: Any, fields: Mapping[str, Moment]) -> None:
        starts = {s.name: s.start for s in shard.segments if s.layout.boxes(s.shape, shard.piece)}
        if starts:
            found.append((shard, Record.of(section, starts, shard.tensor.numel(), scalars, fields)))

    for shard in state.weights:
        sections[MODEL].append(planning.Held(shard))
        add(MODEL, shard, {}, {records.VALUES: PlainMoment(shard.tensor)})

    accesses = [optimizers.access_to(optimizer) for optimizer in state.optimizers]
    groups: list[Group] = []
    first_group = {}
    for index, access in enumerate(accesses):
        first_group[access] = len(groups)
        groups += access.groups(index)
    for item in optimizers.trained(accesses, state.inventory):
        has_state = item.access.optimizer.state.get(item.slot.param)
        group = first_group[item.access] + item.slot.group_index
        # Under FSDP1 it is usual for a rank to have no element of a parameter, and so no state.
        is_idle = not has_state and (len(item.shard.ranks) == 1 or item.shard.is_dtensor)
        sections[item.section].append(planning.Held(item.shard, group, is_idle))
        add(item.section, item.shard, *(item.access.export(item.slot) if has_state else ({}, {})))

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
    samples = replicas.samples(dict(found), state.world_size)  # now, before training goes on
    state.inventory.synchronize()
    return Contents(description._replace(samples=samples), found, objects)


class PackedSavePlanner(dcp.DefaultSavePlanner):
    """Its plans have no items, of which 1,024 ranks would make millions. See `planning`.

    Args:
        get_contents: Is called inside DCP's first step, so that its error reaches every rank.
    """

    def __init__(self, get_contents: Callable[[], Contents], rank: int) -> None:
        super().__init__()
        self._get_contents, self.rank = get_contents, rank

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        self._contents = self._get_contents()

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([], planner_data=self._contents.description)

    def create_global_plan(
        self, all_plans: list[dcp.SavePlan]
    ) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        descriptions = [plan.planner_data for plan in all_plans]
        self.manifest = planning.merge(descriptions)
        replicas.check(self.manifest, descriptions)
        plan = dcp.SavePlan([], planner_data=planning.pack(self.manifest))
        return [plan] * len(all_plans), dcp.Metadata({})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        """Keep what this rank is to write."""
        self.manifest, contents = planning.unpack(new_plan.planner_data), self._contents
        self.records = [
            (shard, record)
            for shard, record in contents.records
            if planning.is_owner(self.manifest, record.section, shard, self.rank)
        ]
        self.objects = {
            key: data
            for key, data in contents.objects.items()
            if key.startswith("per_rank/") or self.manifest.objects[key] == self.rank
        }
        return new_plan


class PackedWriter(dcp.StorageWriter):
    """Writes data under fresh names, and then replaces the manifest.

    Until that rename the folder holds the previous checkpoint, whatever happens.
    """

    def __init__(self, path: Any, planner: PackedSavePlanner) -> None:
        self._path, self._planner = path, planner
        self._uncommitted: str | None = None  # on the coordinator, the generation being written
        self._lock = contextlib.ExitStack()

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._folder = Path(self._path)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        self._folder.mkdir(parents=True, exist_ok=True)
        if (self._folder / manifest.NAME).exists() and not manifest.is_in(self._folder):
            raise CheckpointError(
                f"{str(self._folder)!r} has someone else's {manifest.NAME}. Save to another folder."
            )
        self._lock.enter_context(_locked(self._folder))
        self._remove_leftovers()
        self._uncommitted = manifest.new_generation()
        return [dcp.SavePlan([], self._uncommitted, plan.planner_data) for plan in plans]

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        elements: Counter[str] = Counter()
        for shard, record in planner.records:
            for segment in shard.segments:
                elements[record.section] += sum(
                    map(numel, segment.layout.boxes(segment.shape, shard.piece))
                )

        tasks = []
        sizes = {record: record.nbytes for _, record in planner.records}
        for index, part in enumerate(threads.deal(sizes)):
            arrays = {key: array for record in part for key, array in record.arrays.items()}
            arrays |= {} if index else planner.objects
            path = self._folder / manifest.file_name(plan.storage_data, planner.rank, index)
            if part or arrays:
                tasks.append(
                    functools.partial(datafile.write, path, arrays, records.metadata(part))
                )
        files = threads.run_all(tasks)

        size = sum(info.size for info in files)
        return threads.completed([WriteResult(MetadataIndex("files"), size, (files, elements))])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        new, written = self._planner.manifest, Counter[str]()
        for (result,) in results:
            files, elements = result.storage_data
            new.files.append(files)
            written += elements
        self._check_is_whole(new, written)
        in_use = (name for name in _LIBRARIES if name in sys.modules)
        new.versions = {name: str(sys.modules[name].__version__) for name in in_use}
        new.committed_ns = time.time_ns()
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

    def _remove_leftovers(self) -> None:
        """Remove what the manifest on the disk does not name, unless it cannot be read."""
        with contextlib.suppress(CheckpointError):
            has_manifest = (self._folder / manifest.NAME).exists()
            current = manifest.read(self._folder) if has_manifest else Manifest(0)
            manifest.remove_unlisted(self._folder, current)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two saves to one folder would each take the other's files for leftovers."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError("Another job is saving to this folder. Stop it.") from None
        except OSError:  # a file system that has no locks
            pass
        yield
    finally:
        with contextlib.suppress(OSError):  # a child that was forked meanwhile would keep it locked
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
