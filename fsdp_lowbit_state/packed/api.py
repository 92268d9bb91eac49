"""`save`, `async_save`, `load` and `latest`."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import CheckpointException

# What `dcp.save` and `dcp.load` call, after warning any process that is alone.
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict
from torch.optim import Optimizer

from fsdp_lowbit_state.errors import CheckpointError, LowBitStateError
from fsdp_lowbit_state.files import PathLike
from fsdp_lowbit_state.packed import background, manifest, saving, snapshot
from fsdp_lowbit_state.packed.background import Team
from fsdp_lowbit_state.packed.inventory import State
from fsdp_lowbit_state.packed.loading import PackedLoadPlanner, PlanReader
from fsdp_lowbit_state.patching import gc_paused

Models = nn.Module | Sequence[nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | None
Weights = Literal["all", "trainable", "none"]


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load` did, on all ranks together. Tensors go by ``"<section>/<parameter name>"``.

    Attributes:
        exact: The tensors that have exactly the saved values.
        requantized: The others, each with its largest relative error in any shard and moment.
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
    low_bit_fraction: float
    extra: dict[str, Any]
    per_rank: dict[str, Any]
    skipped: tuple[str, ...]
    world_size: int
    topology: tuple[str, ...]
    versions: dict[str, str]

    def __repr__(self) -> str:
        worst = f" (error up to {max(self.requantized.values()):.2g})" if self.requantized else ""
        skipped = f", skipped {list(self.skipped)}" if self.skipped else ""
        return (
            f"LoadReport({len(self.exact)} exact, {len(self.requantized)} requantized{worst}, "
            f"{self.low_bit_fraction:.1%} of the optimizer state low-bit{skipped})"
        )


@gc_paused()
def save(
    path: PathLike,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    weights: Weights = "all",
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Write a packed checkpoint to the folder ``path``, atomically replacing one that is there.

    Collective. The optimizers are passed to `make_fsdp_checkpointable`.

    Args:
        model: A module, or the parts of one that this rank holds.
        optimizer: One or several, or None.
        extra: Values that are the same on all ranks. Of an object, its ``state_dict()`` is saved.
        per_rank: Values that differ between ranks, such as random state.
        weights: Which of the model's tensors to include. Buffers count as trainable.
        process_group: The ranks that make the call. By default, all.

    Raises:
        LowBitStateError: On every rank, if any fails. The previous checkpoint is then intact.
    """
    team = _begin(path, process_group)
    state = functools.partial(State.of, model, optimizer, extra, per_rank, weights, team.ranks)
    _write(path, team, lambda: saving.collect(state()))


@gc_paused()
def async_save(
    path: PathLike,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    weights: Weights = "all",
    process_group: dist.ProcessGroup | None = None,
) -> concurrent.futures.Future[None]:
    """Like `save`, but return as soon as the state has been copied to the host.

    The next save or load waits for this one, and raises its error unless the future has.
    """
    team = _begin(path, process_group)
    # An error waits in here for the background thread, which takes it to the other ranks.
    copied: concurrent.futures.Future[saving.Contents] = concurrent.futures.Future()
    try:
        contents = saving.collect(State.of(model, optimizer, extra, per_rank, weights, team.ranks))
        snapshot.take([record for _, record in contents.records])
        path = os.path.abspath(path)
        copied.set_result(contents)
    except Exception as error:
        copied.set_exception(error)
    return background.start(team, functools.partial(_write, path, team, copied.result))


@gc_paused()
def load(
    path: PathLike,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    weights: Weights = "all",
    process_group: dist.ProcessGroup | None = None,
) -> LoadReport:
    """Load a packed checkpoint in place, whatever layout saved it, and verify all that is read.

    Collective, with the arguments of `save`. Objects in ``extra`` and ``per_rank`` that have a
    ``load_state_dict`` are loaded in place, and all other saved values are in the report.

    Raises:
        LowBitStateError: On every rank, if any fails. Its text and its ``touched`` attribute say
            whether anything has been overwritten.
    """
    team = _begin(path, process_group)
    state = functools.partial(State.of, model, optimizer, extra, per_rank, weights, team.ranks)
    planner = PackedLoadPlanner(path, state, team.rank, len(team.ranks))
    try:
        with _as_our_error("load", path):
            _load_state_dict({}, PlanReader(), team.group, no_dist=not team.group, planner=planner)
            return _report(planner, team)
    except LowBitStateError as error:
        error.touched = planner.has_touched
        verdict = "were partly overwritten" if error.touched else "were not touched"
        error.args = (f"{error} The model and the optimizer {verdict}.",)
        raise


def latest(run_dir: PathLike) -> Path | None:
    """The checkpoint that was committed last, among ``run_dir`` and the folders in it, or None.

    Not collective. It waits for this process's `async_save`, so that all ranks agree. A damaged
    checkpoint is not passed over, since that would silently lose progress: loading it fails.
    """
    background.wait()
    root = Path(run_dir)
    folders = [root, *sorted(root.iterdir())] if root.is_dir() else []
    return max(filter(manifest.is_in, folders), key=manifest.commit_time, default=None)


def _begin(path: PathLike, process_group: dist.ProcessGroup | None) -> Team:
    background.wait()  # making a group is not safe beside a thread that uses one
    with _as_our_error("open", path):
        team = background.team_of(process_group)
        background.finish(team)
    return team


def _write(path: PathLike, team: Team, get_contents: Callable[[], saving.Contents]) -> None:
    planner = saving.PackedSavePlanner(get_contents, team.rank)
    writer = saving.PackedWriter(path, planner)
    with _as_our_error("save", path):
        try:
            _save_state_dict({}, writer, team.group, no_dist=not team.group, planner=planner)
        finally:
            writer.close()


def _report(planner: PackedLoadPlanner, team: Team) -> LoadReport:
    outcome, saved = planner.outcome, planner.checkpoint.manifest
    counts = torch.tensor([outcome.low_bit_elements, outcome.state_elements], device="cpu")
    if team.group is not None:
        dist.all_reduce(outcome.errors, dist.ReduceOp.MAX, team.group)
        dist.all_reduce(counts, dist.ReduceOp.SUM, team.group)
    errors = dict(zip(map("/".join, planner.keys), outcome.errors.tolist(), strict=True))
    return LoadReport(
        exact=tuple(key for key, error in errors.items() if error == 0),
        requantized={key: error for key, error in errors.items() if error > 0},
        low_bit_fraction=int(counts[0]) / max(int(counts[1]), 1),
        extra=outcome.objects["extra"],
        per_rank=outcome.objects["per_rank"],
        skipped=tuple(outcome.skipped),
        world_size=saved.world_size,
        topology=tuple(saved.topology),
        versions=saved.versions,
    )


@contextlib.contextmanager
def _as_our_error(verb: str, path: Any) -> Iterator[None]:
    """Unwrap what DCP has carried from the first rank that failed."""
    failed = f"Cannot {verb} {str(path)!r}"
    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items(), key=lambda failure: failure[0])
        if isinstance(cause, LowBitStateError):
            raise type(cause)(f"{failed} (rank {rank}): {cause}") from error
        raise CheckpointError(
            f"{failed} (rank {rank}): {type(cause).__name__}: {cause}."
        ) from error
    except RuntimeError as error:
        raise CheckpointError(f"{failed}, because a rank died or did not join: {error}.") from error
