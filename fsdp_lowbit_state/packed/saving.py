"""The steps of a packed save: describe, plan, write and commit."""

import contextlib
import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed import catalog
from fsdp_lowbit_state.packed.format import datafile, records, values, writer
from fsdp_lowbit_state.packed.format.manifest import MODEL, Manifest, ParamGroup, full_name
from fsdp_lowbit_state.packed.group import CheckpointGroup
from fsdp_lowbit_state.packed.live import further, optimizers, planning, replicas
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.runtime import devices, threads
from fsdp_lowbit_state.storage.protocol import Storage
from fsdp_lowbit_state.tensors import layout, moments

_LIBRARIES = ("fsdp_lowbit_state", "torch", "torchao", "bitsandbytes")


class LocalState:
    """All that this rank could write. The records point at the live tensors, and copy nothing."""

    @torch.no_grad()
    def __init__(self, storage: Storage, args: Arguments) -> None:
        self.storage, self.rank, self.world_size = storage, args.rank, args.world_size
        self.records: dict[records.Record, planning.LocalShard] = {}  # without the empty shards
        self._shards: list[planning.LocalShard] = []
        inventory = args.inventory
        for shard in args.weights:
            local = planning.LocalShard(MODEL, shard, is_trained=shard in args.trained)
            self._add(local, {}, {records.VALUES: moments.PlainMoment(shard.tensor)})
        self._bundles: dict[str, Tensor] = {}
        groups = self._add_optimizers(args)
        self._serialized = {
            f"{kind}/{key}": values.to_bytes(key, value)
            for kind, given in args.objects.items()
            for key, value in given.items()
        }
        try:
            groups = [group._replace(settings=values.to_json(group.settings)) for group in groups]
        except TypeError as error:
            raise CheckpointError(f"A parameter group cannot be saved: {error}.") from None
        topology = sorted({shard.topology for shard in inventory.shards.values()})
        metadata = planning.pack((groups, inventory.aliases, list(self.objects), topology))
        self.description = planning.describe(self._shards, metadata, storage.path.name)
        # Some optimizers' codes cannot hold NaN, so check the weights even if they are not saved.
        unsaved = () if args.weights else args.trained
        self.diverged = _first_diverged((MODEL, shard.name, shard.tensor) for shard in unsaved)
        if args.continues_a_run:
            inventory.mark_trained(args.trained)
        devices.synchronize(shard.tensor for shard in inventory.shards.values())

    @property
    def objects(self) -> dict[str, Tensor]:
        return self._serialized | self._bundles

    def live_arrays(self) -> list[dict[str, Tensor]]:
        """The dicts whose tensors are still those that training changes."""
        return [*(record.arrays for record in self.records), self._bundles]

    def _add_optimizers(self, args: Arguments) -> list[ParamGroup]:
        adapters, first_group = optimizers.adapters_of(args.optimizers), {}
        groups: list[ParamGroup] = []
        self._bundles |= further.export_common(args.optimizers, adapters)
        for index, adapter in enumerate(adapters):
            first_group[adapter] = len(groups)
            groups += optimizers.describe_groups(adapter, index)
        for item in optimizers.optimizer_shards(adapters, args.inventory):
            (section, adapter, slot, shard), (scalars, fields, arrays) = (
                item,
                further.export_entry(item),
            )
            has_state, group = scalars or fields, first_group[adapter] + slot.group_index
            self._bundles |= arrays
            # Under FSDP1, a rank often has no element of a parameter, and therefore no state.
            is_fsdp1 = isinstance(shard.segments[0].layout, layout.Flat) and len(shard.ranks) > 1
            local = planning.LocalShard(section, shard, group, is_idle=not (has_state or is_fsdp1))
            self._add(local, scalars, fields)
        return groups

    def _add(self, local: planning.LocalShard, scalars: Any, fields: records.Fields) -> None:
        self._shards.append(local)
        shard = local.shard
        if starts := {part.name: part.start for part in shard.segments if shard.boxes(part)}:
            record = records.Record(local.section, starts, shard.tensor.numel(), scalars, fields)
            self.records[record] = local


class WriteResult(NamedTuple):
    """What a rank tells the first rank once its files are on the disk."""

    files: list[datafile.FileInfo]
    elements: Counter[str]  # by section
    diverged: str | None  # a tensor that holds NaN


class Saver(contextlib.ExitStack):
    """One rank's part in a save. Closing it releases the folder.

    Args:
        get_state: Is called in the first step, so that its error reaches every rank.
    """

    def __init__(self, get_state: Callable[[], LocalState]) -> None:
        super().__init__()
        self._get_state = get_state

    def run(self, group: CheckpointGroup) -> None:
        with self:
            plan = group.agree(self.describe, self.plan)
            group.agree(lambda: self.write(plan), self.commit)

    def describe(self) -> planning.RankDescription:
        self._state = state = self._get_state()
        digests = replicas.digests(state.records, state.objects, state.world_size)
        return state.description._replace(digests=digests)

    def plan(self, descriptions: Sequence[planning.RankDescription]) -> bytes:
        """On the first rank, lock the folder. Return the new manifest and generation, packed."""
        folders = sorted({description.folder_name for description in descriptions})
        if len(folders) > 1:
            raise CheckpointError(
                f"The ranks are saving to different folders, {folders[:4]}. Every rank must pass "
                "the same path, and make the same calls in the same order."
            )
        new = planning.merge(descriptions, replicas.differences(descriptions))
        self._transaction = writer.Transaction(self._state.storage)
        self.callback(self._transaction.close)
        return planning.pack((new, self._transaction.generation))

    def select(self, plan: bytes) -> tuple[list[records.Record], Counter[str]]:
        """The records that this rank writes, and how many elements of each section it owns."""
        self._new, self._generation = planning.unpack(plan)
        new: Manifest = self._new
        selected, elements = [], Counter[str]()
        for record, (section, shard, *_) in self._state.records.items():
            info = new.sections[section][shard.name]
            is_same_layout = info.layout == shard.segments[0].layout
            is_owner = is_same_layout and new.owner(info, shard.piece) == self._state.rank
            differs = any(full_name(section, name) in new.differing for name in record.starts)
            if not (is_owner or differs):
                continue
            selected.append(record)
            boxes = {segment.name: shard.boxes(segment) for segment in shard.segments}
            if differs:
                record.boxes = {name: boxes[name] for name in record.starts}
            if is_owner:
                elements[section] += sum(layout.numel(box) for own in boxes.values() for box in own)
        return selected, elements

    def write(self, plan: bytes) -> WriteResult:
        selected, elements = self.select(plan)
        state, new = self._state, self._new
        objects = {
            key: data
            for key, data in state.objects.items()
            if new.objects[key] == state.rank or key.startswith("per_rank/") or key in new.differing
        }
        state.storage.create()  # on every rank, since NFS remembers that a folder was missing

        def write_file(file: writer.PlannedFile) -> tuple[datafile.FileInfo, str | None]:
            diverged = _first_diverged(
                (record.section, next(iter(record.starts)), array)
                for record in file.records
                if _can_diverge(state.records[record])
                for array in record.arrays.values()
            )
            return file.write(state.storage), diverged

        files = writer.plan_files(self._generation, state.rank, selected, objects)
        tasks = [functools.partial(write_file, file) for file in files]
        results = threads.run_all(tasks) if selected or objects else []
        diverged = next((name for _, name in results if name), state.diverged)
        return WriteResult([info for info, _ in results], elements, diverged)

    def commit(self, results: Sequence[WriteResult]) -> None:
        """On the first rank, check that every element was written, and write the manifest."""
        new, previous = self._new, self._transaction.previous
        new.files = [result.files for result in results]
        new.diverged = next((result.diverged for result in results if result.diverged), None)
        for section, infos in new.sections.items():
            written = sum(result.elements[section] for result in results)
            if written != (total := sum(math.prod(info.shape) for info in infos.values())):
                raise CheckpointError(
                    f"The ranks hold {written} of the {total} elements of the {section}. Every "
                    "rank that has a shard of a tensor must pass that tensor."
                )
        if new.diverged and previous and not previous.diverged:
            raise CheckpointError(
                f"The run has diverged: {new.diverged!r} holds NaN or infinity. This save would "
                "replace a good checkpoint. To keep both, save to another folder."
            )
        in_use = (name for name in _LIBRARIES if name in sys.modules)
        new.versions = {name: str(sys.modules[name].__version__) for name in in_use}
        new.committed_ns = catalog.next_commit_time(self._state.storage)
        self._transaction.commit(new)


def _can_diverge(local: planning.LocalShard) -> bool:
    """Whether NaN would mean divergence. Buffers other than batch norm's may hold it by design."""
    is_statistic = local.shard.name.endswith(("running_mean", "running_var"))
    return local.section != MODEL or local.is_trained or is_statistic


def _first_diverged(arrays: Iterable[tuple[str, str, Tensor]]) -> str | None:
    """Name the first weight that holds NaN or +inf, or the first moment that holds NaN.

    A mask may hold -inf, and Adam keeps training after a second moment has overflowed.
    """
    for section, name, array in arrays:
        is_plain = type(array) is Tensor and array.layout == torch.strided and not array.is_meta
        if is_plain and array.is_floating_point() and array.itemsize > 1 and array.numel():
            largest = array.amax().item()
            if math.isnan(largest) or (largest == math.inf and section == MODEL):
                return full_name(section, name)
    return None
