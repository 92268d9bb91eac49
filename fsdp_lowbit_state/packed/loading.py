"""The steps of loading a packed checkpoint into a model and optimizers: plan, check and fill.

Planning reads the manifest and the headers, and checks everything that can be checked without
the data. No rank goes on to change anything until every rank's plan has succeeded.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist

from fsdp_lowbit_state.errors import CheckpointError, InvalidStateError
from fsdp_lowbit_state.packed.format import values
from fsdp_lowbit_state.packed.format.manifest import MODEL, full_name
from fsdp_lowbit_state.packed.format.reader import Checkpoint, leading_record
from fsdp_lowbit_state.packed.format.records import VALUES
from fsdp_lowbit_state.packed.group import CheckpointGroup
from fsdp_lowbit_state.packed.live import filling, optimizers, replicas
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.live.filling import Wanted
from fsdp_lowbit_state.packed.live.matching import Matcher
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.schema import param_groups
from fsdp_lowbit_state.schema.algorithms import Kind
from fsdp_lowbit_state.storage.files import PathLike
from fsdp_lowbit_state.storage.local import open_storage
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load` did, on all ranks together. Tensors go by ``"<section>/<parameter name>"``.

    Attributes:
        exact: The tensors that have exactly the saved values.
        requantized: Those that were converted, each with its largest relative error in any shard
            and moment.
        from_first_replica: The tensors and ``extra`` values that differed between the ranks that
            saved them, if the layout has changed. All ranks now have the first one's.
        low_bit_fraction: The share of the optimizers' elements that are now stored as codes.
        extra: The saved ``extra`` values that were not loaded in place.
        per_rank: Likewise, of this rank's ``per_rank``.
        skipped: The keys of ``per_rank``, if they were saved on another number of ranks.
        world_size: The number of ranks that saved the checkpoint.
        topology: The ways in which they had sharded the model, for people to read.
        versions: Of their libraries.
    """

    exact: tuple[str, ...]
    requantized: dict[str, float]
    from_first_replica: tuple[str, ...]
    low_bit_fraction: float
    extra: dict[str, Any]
    per_rank: dict[str, Any]
    skipped: tuple[str, ...]
    world_size: int
    topology: tuple[str, ...]
    versions: dict[str, str]

    def __repr__(self) -> str:
        worst = f" (error up to {max(self.requantized.values()):.2g})" if self.requantized else ""
        count = len(self.from_first_replica)
        replaced = f", {count} from the first replica" if count else ""
        skipped = f", skipped {list(self.skipped)}" if self.skipped else ""
        return (
            f"LoadReport({len(self.exact)} exact, {len(self.requantized)} requantized{worst}"
            f"{replaced}, {self.low_bit_fraction:.1%} of the optimizer state low-bit{skipped})"
        )


class Claim(NamedTuple):
    """What a rank tells the first about its plan."""

    committed_ns: int
    tensors: numpy.ndarray  # a bit for each saved one
    wants_weights: bool
    wants_state: bool
    has_own_versions: bool


class _Fill(NamedTuple):
    section: str
    wanted: list[Wanted]
    field: str
    target: Moment
    dtype: torch.dtype
    kind: Kind = Kind.MOMENT


class Loader:
    """One rank's part in a load.

    Args:
        get_state: Is called in the first step, so that its error reaches every rank.
    """

    def __init__(
        self, path: PathLike, get_state: Callable[[], Arguments], rank: int, world_size: int
    ) -> None:
        self._path, self._get_state = path, get_state
        self._rank, self._world_size = rank, world_size
        self._low_bit_elements = self._state_elements = 0
        self.has_touched = False

    def run(self, group: CheckpointGroup) -> LoadReport:
        has_own_versions = group.agree(self.plan, self.check)
        if self._manifest.differing and not has_own_versions:
            group.agree(self._plan_for_another_layout, len)
        self.has_touched = True
        group.agree(self._load, len)
        return self._report(group, has_own_versions)

    def plan(self) -> Claim:
        self._state = self._get_state()
        self._checkpoint = Checkpoint(open_storage(self._path))
        self._manifest = saved = self._checkpoint.manifest
        self._keys = [(section, name) for section, own in saved.sections.items() for name in own]
        self._adapters = optimizers.adapters_of(self._state.optimizers)
        for adapter in self._adapters:
            optimizers.require_no_load_pre_hooks(adapter.optimizer)
        match = self._match(self._rank if saved.world_size == self._world_size else None)
        claims = numpy.packbits(numpy.array([key in match.claimed for key in self._keys], bool))
        wants = (bool(self._weights), bool(self._adapters))
        return Claim(saved.committed_ns, claims, *wants, match.has_own_versions())

    def _match(self, saved_rank: int | None) -> Matcher:
        """Find the stored pieces of all that this rank holds. See Note [Replicas that differ]."""
        state, match = self._state, Matcher(self._checkpoint, self._state.inventory, saved_rank)
        self._weights = match.weights(state)
        items = list(optimizers.optimizer_shards(self._adapters, state.inventory))
        match.match_by_order(self._adapters, items)
        self._states = [(item, *match.state(item)) for item in items]
        self._settings = match.settings(self._adapters, items)
        self._objects, self._skipped = match.objects(state, self._rank, self._world_size)
        return match

    def check(self, claims: Sequence[Claim]) -> bool:
        """Fail on saved tensors that no rank loads, unless their whole section was skipped.

        Returns:
            Whether every rank has found its own version of whatever differed between the ranks.
        """
        if len({claim.committed_ns for claim in claims}) > 1:
            raise CheckpointError("The ranks have opened different checkpoints. Give all one path.")
        is_claimed = numpy.unpackbits(numpy.bitwise_or.reduce([claim.tensors for claim in claims]))
        wants_weights = any(claim.wants_weights for claim in claims)
        wants_state = any(claim.wants_state for claim in claims)
        lost = [
            (section, name)
            for (section, name), claimed in zip(self._keys, is_claimed, strict=False)
            if not claimed and (wants_weights if section == MODEL else wants_state)
            if section == MODEL
            or leading_record(self._checkpoint.select_first_element(section, name))
        ]
        if lost:
            raise InvalidStateError(
                f"No rank has a place for {len(lost)} of the saved tensors, such as {lost[0][1]!r} "
                f"of the {lost[0][0]!r}. Pass every part of the model, and every optimizer and "
                "parameter group, that the save was given."
            )
        return all(claim.has_own_versions for claim in claims)

    def _plan_for_another_layout(self) -> None:
        self._match(None)
        if self._weights:
            # The ranks share the comparison, so that each saved file is opened once.
            saved_ranks = range(self._rank, self._manifest.world_size, self._world_size)
            names = self._manifest.sections[MODEL]
            replicas.require_alike_weights(self._checkpoint, names, saved_ranks)

    @torch.no_grad()
    def _load(self) -> None:
        state, found = self._state, self._objects
        self._fill([fill for fill in self._allocate() if fill.wanted])
        for adapter, settings in self._settings.items():
            param_groups.update(adapter.optimizer.param_groups, settings)
        if self._weights:
            state.inventory.restore_module_state(found["module"], self._weights)
        for adapter in self._adapters:
            optimizers.run_load_post_hooks(adapter.optimizer)
        for kind in ("extra", "per_rank"):
            for name, target in state.objects[kind].items():
                if values.is_stateful(target) and name in found[kind]:
                    target.load_state_dict(found[kind].pop(name))
        if state.continues_a_run:
            entries = self._manifest.sections.get(MODEL, {})
            state.inventory.mark_trained(
                shard
                for shard, wanted in self._weights.items()
                if any(entries[part.name].is_trained for _, part in wanted)
            )

    def _allocate(self) -> Iterator[_Fill]:
        for shard, wanted in self._weights.items():
            if wanted:
                dtype = wanted[0].selection.stored[0].record.fields[VALUES].dtype
                yield _Fill(MODEL, wanted, VALUES, PlainMoment(shard.tensor), dtype)
        for item, wanted, record in self._states:
            if record is None:
                item.adapter.reset_state(item.slot)
                continue
            dtypes, algorithm = record.dtypes, item.adapter.algorithm
            for name, moment in item.adapter.prepare_load(
                item.slot, record.scalars, dtypes
            ).items():
                yield _Fill(item.section, wanted, name, moment, dtypes[name], algorithm.kind(name))
                self._state_elements += moment.shape.numel()
                if moment.is_low_bit:
                    self._low_bit_elements += moment.shape.numel()

    def _fill(self, fills: list[_Fill]) -> None:
        self._state.inventory.synchronize()
        self._errors: dict[tuple[str, str], float] = {}
        # The copies go first, since a master that is converted may be a view of the weights.
        copies = [filling.raw_copies(fill.wanted, fill.field, fill.target) for fill in fills]
        threads.run_all([task for tasks in copies for task in tasks or ()], threads.CORES)
        for fill, tasks in zip(fills, copies, strict=True):
            section, wanted, name, target, dtype, kind = fill
            error = 0.0
            if tasks is None:  # one at a time, which bounds the memory that they take
                error = filling.convert(wanted, name, kind, target, dtype)
            for key in ((section, part.name) for _, part in wanted):
                self._errors[key] = max(self._errors.get(key, 0), error)

    def _report(self, group: CheckpointGroup, has_own_versions: bool) -> LoadReport:
        own_errors = [self._errors.get(key, -1.0) for key in self._keys]
        largest = torch.tensor(own_errors, dtype=torch.float64, device="cpu")
        counts = torch.tensor([self._low_bit_elements, self._state_elements], device="cpu")
        group.all_reduce(largest, dist.ReduceOp.MAX)
        group.all_reduce(counts, dist.ReduceOp.SUM)
        errors = {
            full_name(*key): error for key, error in zip(self._keys, largest.tolist(), strict=True)
        }
        saved = self._manifest
        replaced = {
            key
            for key in (() if has_own_versions else saved.with_several_versions())
            if errors.get(key, 0) >= 0 and (self._weights or not key.startswith("module/"))
        }
        return LoadReport(
            exact=tuple(key for key, error in errors.items() if error == 0 and key not in replaced),
            requantized={key: error for key, error in errors.items() if error > 0},
            from_first_replica=tuple(sorted(replaced)),
            low_bit_fraction=int(counts[0]) / max(int(counts[1]), 1),
            extra=self._objects["extra"],
            per_rank=self._objects["per_rank"],
            skipped=tuple(self._skipped),
            world_size=saved.world_size,
            topology=tuple(saved.topology),
            versions=saved.versions,
        )

    def warn_of_losses(self, report: LoadReport) -> None:
        """Nobody reads the report for an object that is loaded in place."""
        given = self._state.objects["per_rank"]
        if skipped := [key for key in report.skipped if values.is_stateful(given.get(key))]:
            warnings.warn(
                f"The per_rank objects {skipped} were not loaded, because {report.world_size} "
                f"ranks saved them and there are {self._world_size} now. They keep their state.",
                stacklevel=1,
            )
        if report.from_first_replica:
            replicas.warn_of_first_replica(report.from_first_replica)
