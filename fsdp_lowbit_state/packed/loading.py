"""The steps of loading a packed checkpoint into a model and optimizers: plan, check and fill.

Planning reads the manifest and the headers, and checks everything that can be checked without
the data. No rank changes anything until every rank's plan has succeeded.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.further import copies
from fsdp_lowbit_state.packed.format import reader, records, values
from fsdp_lowbit_state.packed.format.manifest import MODEL, full_name
from fsdp_lowbit_state.packed.group import CheckpointGroup
from fsdp_lowbit_state.packed.live import filling, matching, optimizers, replicas, shards
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.live.changes import STRICT, Changes, Key, Options
from fsdp_lowbit_state.runtime import devices
from fsdp_lowbit_state.schema import param_groups
from fsdp_lowbit_state.storage import files, local
from fsdp_lowbit_state.tensors.layout import Shape
from fsdp_lowbit_state.tensors.moments import PlainMoment

# Opens a path, given whether the load needs the optimizers' state.
Opener = Callable[[files.PathLike, bool], reader.Checkpoint]


def open_packed(path: files.PathLike, needs_state: bool) -> reader.Checkpoint:
    return reader.Checkpoint(local.open_storage(path))


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load` did on all the ranks. Tensors are named ``"<section>/<parameter name>"``.

    Attributes:
        exact: The tensors that have exactly the saved values.
        requantized: The converted tensors, each with its largest relative error in any shard.
        missing: What the checkpoint lacks. A weight has kept its values, and state starts fresh.
        unexpected: The saved tensors that were left out.
        resized: The saved shape and the current shape of each tensor whose shape has changed.
        from_first_replica: The tensors and ``extra`` values that differed between the ranks that
            saved them, if the layout has changed. Every rank now has the first replica's value.
        low_bit_fraction: The share of the optimizers' elements that are now stored as codes.
        extra: The saved ``extra`` values that were not loaded in place.
        per_rank: This rank's saved ``per_rank`` values that were not loaded in place.
        skipped: The keys of ``per_rank``, if they were saved on another number of ranks. In
            other formats, the keys of the ``extra`` values that are too large, or need code.
        world_size: The number of ranks that saved the checkpoint.
        topology: How the saving job had sharded the model, for people to read.
        versions: The version of each library in the saving job.
    """

    exact: tuple[str, ...]
    requantized: dict[str, float]
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    resized: dict[str, tuple[Shape, Shape]]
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
        counts = {key: len(getattr(self, key)) for key in ("missing", "unexpected", "resized")}
        changed = "".join(f", {count} {key}" for key, count in counts.items() if count)
        return (
            f"LoadReport({len(self.exact)} exact, {len(self.requantized)} requantized{worst}"
            f"{changed}{replaced}, {self.low_bit_fraction:.1%} of the optimizer state low-bit"
            f"{skipped})"
        )


class PlanSummary(NamedTuple):
    """What a rank tells the first rank about its plan."""

    committed_ns: int
    matched: numpy.ndarray  # one bit for each saved tensor
    loads_weights: bool
    loads_state: bool
    unmatched_versions: set[Key] | None
    changes: Changes


class Loader:
    """One rank's part in a load.

    Args:
        get_args: Is called in the first step, so that its error reaches every rank.
    """

    def __init__(
        self,
        path: files.PathLike,
        get_args: Callable[[], Arguments],
        options: Options = STRICT,
        open_checkpoint: Opener = open_packed,
    ) -> None:
        self._path, self._get_args, self.has_touched = path, get_args, False
        self._options, self._open = options, open_checkpoint

    def run(self, group: CheckpointGroup) -> LoadReport:
        has_own_versions, self._changes = group.agree(self.plan, self.check)
        if self._saved.differing and not has_own_versions:
            group.agree(self._plan_for_another_layout)
        self.has_touched = True
        group.agree(self._load)
        return self._report(group, has_own_versions)

    def plan(self) -> PlanSummary:
        self._args = args = self._get_args()
        self._options.check()
        self._checkpoint = self._open(self._path, bool(args.optimizers))
        self._saved = saved = self._checkpoint.manifest
        self._keys = [(section, name) for section, own in saved.sections.items() for name in own]
        self._adapters = optimizers.adapters_of(args.optimizers)
        own_versions = saved.world_size == args.world_size
        self._plan = plan = matching.LoadPlan(
            self._checkpoint, args, self._adapters, own_versions, self._options
        )
        matched = numpy.packbits(numpy.array([key in plan.matched for key in self._keys], bool))
        loads = (bool(plan.weights), bool(self._adapters))
        return PlanSummary(
            saved.committed_ns, matched, *loads, plan.unmatched_versions(), plan.changes
        )

    def check(self, plans: Sequence[PlanSummary]) -> tuple[bool, Changes]:
        """Join the ranks' differences from the checkpoint. A strict load fails on any.

        A saved tensor that no rank loads is unexpected, unless its whole section was skipped.

        Returns:
            Whether every rank has found its own version of the values that differed between ranks,
            and the differences.
        """
        if len({plan.committed_ns for plan in plans}) > 1:
            raise CheckpointError("The ranks opened different checkpoints. Pass the same path.")
        is_matched = numpy.unpackbits(numpy.bitwise_or.reduce([plan.matched for plan in plans]))
        loads_weights = any(plan.loads_weights for plan in plans)
        loads_state = any(plan.loads_state for plan in plans)
        changes = Changes.union(plan.changes for plan in plans)
        changes.unexpected |= {
            (section, name)
            for (section, name), matched in zip(self._keys, is_matched, strict=False)
            if not matched and (loads_weights if section == MODEL else loads_state)
            if section == MODEL or self._checkpoint.has_state(section, name)
        }
        if changes and self._options.strict:
            raise changes.strict_error()
        if changes.missing and changes.unexpected and not is_matched.any():
            raise changes.nothing_fits_error()
        unmatched = [plan.unmatched_versions for plan in plans]
        return all(keys is not None and keys <= changes.unexpected for keys in unmatched), changes

    def _plan_for_another_layout(self) -> None:
        args, checkpoint = self._args, self._checkpoint
        self._plan = matching.LoadPlan(checkpoint, args, self._adapters, False, self._options)
        if self._plan.weights:
            # The ranks share the comparison, so that each saved file is opened once.
            saved_ranks = range(args.rank, self._saved.world_size, args.world_size)
            unexpected = self._changes.unexpected
            names = [x for x in self._saved.sections.get(MODEL, ()) if (MODEL, x) not in unexpected]
            replicas.require_close_weights(checkpoint, names, saved_ranks)

    @torch.no_grad()
    def _load(self) -> None:
        args, plan = self._args, self._plan
        self._fill_tensors()
        for adapter, settings in plan.settings.items():
            param_groups.update(adapter.optimizer.param_groups, settings)
        if plan.weights:
            args.inventory.restore_module_state(plan.objects["module"], plan.weights)
            copies.note_loaded_weights(args.inventory.live)
        plan.further.finish()
        for kind in ("extra", "per_rank"):
            for name, target in args.objects[kind].items():
                if values.is_stateful(target) and name in plan.objects[kind]:
                    target.load_state_dict(plan.objects[kind].pop(name))
        if args.continues_a_run:
            args.inventory.mark_trained(
                shard
                for shard, selections in plan.weights.items()
                if any(self._saved.sections[MODEL][part.name].is_trained for part in selections)
            )

    def _fill_tensors(self) -> None:
        """Allocate the optimizers' state, and then fill that state and the weights."""
        fills, self._low_bit_elements, self._state_elements = [], 0, 0

        def add(section: str, shard: shards.Shard, fill: filling.Fill) -> None:
            if (section, shard) in self._plan.partial:
                fills.append(filling.extended(fill, shard.tensor))
            elif fill.selections:
                fills.append(fill)

        for shard, selections in self._plan.weights.items():
            if selections:
                target, field = PlainMoment(shard.tensor), records.VALUES
                dtype = selections[0].stored[0].record.dtypes[field]
                add(MODEL, shard, filling.Fill(target, selections, field, dtype))
        for item, selections, record in self._plan.states:
            section, adapter, _, shard = item
            dtypes = record.dtypes if record else {}
            for name, moment in self._plan.further.prepare_load(item, record).items():
                kind = adapter.algorithm.kind(name)
                add(section, shard, filling.Fill(moment, selections, name, dtypes[name], kind))
                self._state_elements += moment.shape.numel()
                self._low_bit_elements += moment.shape.numel() if moment.is_low_bit else 0
        devices.synchronize(shard.tensor for shard in self._args.inventory.shards.values())
        self._errors = dict.fromkeys(self._plan.further.bundled, 0.0) | filling.fill_all(fills)

    def _report(self, group: CheckpointGroup, has_own_versions: bool) -> LoadReport:
        own_errors = [self._errors.get(key, -1.0) for key in self._keys]  # -1 if not loaded
        largest = torch.tensor(own_errors, dtype=torch.float64, device="cpu")
        counts = torch.tensor([self._low_bit_elements, self._state_elements], device="cpu")
        group.communicate(dist.all_reduce, largest, dist.ReduceOp.MAX)
        group.communicate(dist.all_reduce, counts, dist.ReduceOp.SUM)
        names = [full_name(section, name) for section, name in self._keys]
        errors, saved = dict(zip(names, largest.tolist(), strict=True)), self._saved
        replaced = {
            key
            for key in (() if has_own_versions else saved.with_several_versions())
            if errors.get(key, 0) >= 0 and (self._plan.weights or not key.startswith("module/"))
        }
        changes = self._changes
        shown = dict(zip(names, map(changes.full_name, self._keys), strict=True))
        inexact = replaced | {full_name(*key) for key in changes.resized}
        return LoadReport(
            exact=tuple(shown[x] for x, error in errors.items() if error == 0 and x not in inexact),
            requantized={shown[key]: error for key, error in errors.items() if error > 0},
            missing=changes.missing_names(),
            unexpected=changes.unexpected_names(),
            resized=changes.resized_by_name(),
            from_first_replica=tuple(sorted(shown.get(key, key) for key in replaced)),
            low_bit_fraction=int(counts[0]) / max(int(counts[1]), 1),
            extra=self._plan.objects["extra"],
            per_rank=self._plan.objects["per_rank"],
            skipped=tuple(self._plan.skipped),
            world_size=saved.world_size,
            topology=tuple(saved.topology),
            versions=saved.versions,
        )

    def warn_of_losses(self, report: LoadReport) -> None:
        """Warn of the saved values that were not loaded, since callers may ignore the report."""
        given = self._args.objects["per_rank"]
        if skipped := [key for key in report.skipped if values.is_stateful(given.get(key))]:
            warnings.warn(
                f"The per_rank objects {skipped} were not loaded, because {report.world_size} "
                f"ranks saved them and there are {self._args.world_size} now. They are unchanged.",
                stacklevel=1,
            )
        if self._changes.conflicts:
            warnings.warn(
                "The parameter groups have changed, so that no saved value fits some of their "
                'settings. Those keep their current values. settings="current" keeps them all.',
                stacklevel=1,
            )
        for doubt in sorted(self._changes.doubts):
            warnings.warn(doubt, stacklevel=1)
        if report.from_first_replica:
            replicas.warn_of_first_replica(report.from_first_replica)
