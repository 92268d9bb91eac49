"""DCP's planner and storage reader for loading a packed checkpoint into a model and optimizers.

Planning reads the manifest and the headers, and checks everything that can be checked without
the data. DCP lets no rank go on to change anything until every rank's plan has succeeded.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed.checkpoint as dcp
from torch.futures import Future

from fsdp_lowbit_state import param_groups
from fsdp_lowbit_state.errors import CheckpointError, InvalidStateError
from fsdp_lowbit_state.moments import Moment, PlainMoment
from fsdp_lowbit_state.packed import optimizers, stored, threads, transfer, values
from fsdp_lowbit_state.packed.inventory import State
from fsdp_lowbit_state.packed.manifest import MODEL
from fsdp_lowbit_state.packed.matching import Matcher
from fsdp_lowbit_state.packed.records import VALUES
from fsdp_lowbit_state.packed.transfer import Wanted


@dataclass
class Outcome:
    """What this rank has loaded."""

    errors: torch.Tensor  # for each of the planner's keys: relative, or -1 if nothing was loaded
    objects: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    low_bit_elements: int = 0
    state_elements: int = 0


class _Fill(NamedTuple):
    section: str
    wanted: list[Wanted]
    field: str
    target: Moment
    dtype: torch.dtype
    keep_positive: bool = False


class PackedLoadPlanner(dcp.DefaultLoadPlanner):
    """As in saving, the plans have no items.

    Args:
        get_state: Is called inside DCP's first step, so that its error reaches every rank.
    """

    def __init__(self, path: Any, get_state: Callable[[], State], rank: int, ranks: int) -> None:
        super().__init__()
        self._path, self._get_state = path, get_state
        self._rank, self._ranks = rank, ranks
        self.has_touched = False

    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        if self._path is None:
            raise CheckpointError(
                "There is no path: latest() gives None if it finds no checkpoint."
            )
        self.checkpoint = stored.Checkpoint(Path(self._path))
        sections = self.checkpoint.manifest.sections
        self.keys = [(section, name) for section in sections for name in sections[section]]
        self._state = self._get_state()

    def create_local_plan(self) -> dcp.LoadPlan:
        state, match = self._state, Matcher(self.checkpoint)
        accesses = [optimizers.access_to(optimizer) for optimizer in state.optimizers]
        trained = list(optimizers.trained(accesses, state.inventory))
        self._weights = [(shard, match.shard(MODEL, shard)) for shard in state.weights]
        for shard in {*state.inventory.shards.values()} - {*state.weights}:
            match.pass_over(shard)
        match.number(accesses, trained)
        self._states = [(item, *match.state(item)) for item in trained]
        self._settings = {
            access: list(match.settings(access, index, trained))
            for index, access in enumerate(accesses)
        }
        errors = torch.full([len(self.keys)], -1.0, dtype=torch.float64, device="cpu")
        self.outcome = Outcome(errors, *match.objects(state.objects, self._rank, self._ranks))

        claims = numpy.packbits(numpy.array([key in match.claimed for key in self.keys], bool))
        wants = (bool(state.weights), bool(accesses))
        return dcp.LoadPlan([], planner_data=(self.checkpoint.manifest.committed_ns, claims, wants))

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """Refuse to leave out anything that was saved, but for all the weights or all the state."""
        commits, claims, wants = zip(*(plan.planner_data for plan in global_plan), strict=True)
        if len(set(commits)) > 1:
            raise CheckpointError("The ranks have opened different checkpoints. Give all one path.")
        is_claimed = numpy.unpackbits(numpy.bitwise_or.reduce(claims))
        wants_weights, wants_state = numpy.any(wants, axis=0)
        lost = [
            (section, name)
            for (section, name), claimed in zip(self.keys, is_claimed, strict=False)
            if not claimed and (wants_weights if section == MODEL else wants_state)
            if section == MODEL or stored.newest(self.checkpoint.first_piece(section, name))
        ]
        if lost:
            raise InvalidStateError(
                f"No rank has a place for {len(lost)} of the saved tensors, such as {lost[0][1]!r} "
                f"of the {lost[0][0]!r}. Build the model and the optimizers as they were saved."
            )
        return [dcp.LoadPlan([])] * len(global_plan)

    def finish_plan(self, central_plan: dcp.LoadPlan) -> dcp.LoadPlan:
        self.has_touched = True
        return central_plan

    @torch.no_grad()
    def load(self) -> None:
        """Carry out the plan."""
        self._fill([fill for fill in self._allocate() if fill.wanted])
        for access, settings in self._settings.items():
            param_groups.update(access.optimizer.param_groups, settings)
        found, given = self.outcome.objects, self._state.objects
        if self._state.weights:
            self._state.inventory.hand_back(found["module"], self._state.weights)
        for kind in ("extra", "per_rank"):
            for name, target in given[kind].items():
                if values.is_stateful(target) and name in found[kind]:
                    target.load_state_dict(found[kind].pop(name))

    def _allocate(self) -> Iterator[_Fill]:
        for shard, wanted in self._weights:
            if wanted:
                dtype = wanted[0].pieces[0].record.fields[VALUES].dtype
                yield _Fill(MODEL, wanted, VALUES, PlainMoment(shard.tensor), dtype)
        for item, wanted, record in self._states:
            if record is None:
                item.access.clear(item.slot)
                continue
            dtypes = {name: moment.dtype for name, moment in record.fields.items()}
            for name, moment in item.access.allocate(item.slot, record.scalars, dtypes).items():
                is_second = name in item.access.algorithm.second_moments
                yield _Fill(item.section, wanted, name, moment, dtypes[name], is_second)
                self.outcome.state_elements += moment.shape.numel()
                if moment.is_low_bit:
                    self.outcome.low_bit_elements += moment.shape.numel()

    def _fill(self, fills: list[_Fill]) -> None:
        self._state.inventory.synchronize()
        errors: dict[tuple[str, str], float] = {}
        # The copies go first, since a master that is converted may be a view of the weights.
        copies = [transfer.raw_copies(fill.wanted, fill.field, fill.target) for fill in fills]
        threads.run_all([task for tasks in copies for task in tasks or ()], threads.CORES)
        for fill, tasks in zip(fills, copies, strict=True):
            section, wanted, name, target, dtype, keep_positive = fill
            error = 0.0
            if tasks is None:  # one at a time, which bounds the memory that they take
                error = transfer.convert(wanted, name, target, dtype, keep_positive=keep_positive)
            for key in ((section, part.name) for part in wanted):
                errors[key] = max(errors.get(key, 0), error)
        self.outcome.errors.numpy()[:] = [errors.get(key, -1.0) for key in self.keys]


class PlanReader(dcp.StorageReader):
    """Lets DCP run a `PackedLoadPlanner`, which has opened the checkpoint itself.

    DCP would take an error in ``read_metadata`` for a hint to try another format.
    """

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def read_metadata(self, *args: Any) -> dcp.Metadata:
        return dcp.Metadata({})

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: Any) -> Future[None]:
        planner.load()
        return threads.completed(None)
