"""`verify`: whether a checkpoint can be trusted, from all of its bytes."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.newest import open_checkpoint
from fsdp_lowbit_state.formats.source import SavedOptimizer, Source, thread_count
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.runtime.interruptions import gc_paused
from fsdp_lowbit_state.schema import algorithms, rules
from fsdp_lowbit_state.schema.algorithms import Kind
from fsdp_lowbit_state.schema.rules import EARLIER, Problem
from fsdp_lowbit_state.storage.files import PathLike
from fsdp_lowbit_state.tensors.moments import ValueRange
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor
from fsdp_lowbit_state.tools import common, structure

_DAMAGED = "Copy it again if this is a copy, or else resume from an earlier checkpoint."
_BAD_WEIGHTS = Problem("Weights hold NaN or infinity", rules.DIVERGED)
_IDENTICAL = Problem(
    "Both moments are identical, so one has overwritten the other",
    "FSDP1 does this when it offloads a full state dict of parameters that are on the CPU: use "
    "offload_to_cpu=False there. The lost moment cannot be recovered. " + EARLIER,
)
_ZEROS = Problem(
    "Every moment is zero, although steps have been taken",
    "Unless all gradients were zero, the state was lost before this save. " + EARLIER,
    is_error=False,
)


@dataclass(frozen=True)
class Verdict:
    """What `verify` has found. It is ``ok``, and true, if none of the problems is an error."""

    path: str
    ok: bool
    problems: list[Problem]
    notes: list[str]

    def __bool__(self) -> bool:
        return self.ok


@gc_paused()
def verify(path: PathLike, *, progress: bool = False) -> Verdict:
    """Read all of the checkpoint at ``path``, and say what is wrong with it and what to do.

    Args:
        progress: Show a progress bar, if the standard error is a terminal.

    Raises:
        CheckpointError: There is nothing at ``path`` that can be judged. A bad one raises nothing.
    """
    try:
        source = open_checkpoint(path)
    except UnknownFormatError:
        raise
    except CheckpointError as error:
        return Verdict(str(path), False, [_damage(error)], [])
    found = problems(source, progress)
    is_ok = not any(problem.is_error for problem in found)
    return Verdict(str(source.path), is_ok, found, common.notes(source))


def problems(source: Source, progress: bool) -> list[Problem]:
    found = structure.problems(source)
    rest = trees.tensors([source.weights, *source.others.values()])
    tensors = dict.fromkeys([*source.moments(), *rest])
    ranges: dict[SavedTensor, ValueRange] = {}

    def attempt(check: Callable[[], object]) -> None:
        try:
            check()
        except CheckpointError as error:
            found.append(_damage(error))

    def scan(tensor: SavedTensor) -> None:
        ranges[tensor] = ValueRange.of(_counted(tensor.chunks(), bar.update))

    with common.progress_bar("verifying", tensors, progress) as bar:
        largest_first = sorted(tensors, key=lambda tensor: -tensor.numel)
        checks = source.checks + [functools.partial(scan, tensor) for tensor in largest_first]
        threads.run_all(
            [functools.partial(attempt, check) for check in checks], thread_count(tensors)
        )

    for optimizer in source.optimizers:
        if not source.has_buckets:  # which are padded with whatever was in memory
            found += _bad_values(optimizer, ranges)
    # Infinity may be a mask's, so it counts only in a weight that is known to be trained.
    trained = {p.weight for one in source.optimizers for p in one.parameters.values()}
    for name, weight in source.weight_tensors().items():
        if weight not in trained and math.isnan(ranges.get(weight, ValueRange()).low):
            found.append(_BAD_WEIGHTS.about(name))
    return structure.merged(found)


def _damage(error: CheckpointError) -> Problem:
    what, _, remedy = str(error).removesuffix(".").partition(". ")
    return Problem(what, f"{remedy}." if remedy else _DAMAGED)


def _counted(chunks: Iterable[Tensor], advance: Callable[[int], object]) -> Iterator[Tensor]:
    for chunk in chunks:
        advance(len(chunk))
        yield chunk


def _bad_values(
    optimizer: SavedOptimizer, ranges: dict[SavedTensor, ValueRange]
) -> Iterator[Problem]:
    algorithm = optimizer.algorithm or algorithms.ADAM
    for name, parameter in optimizer.parameters.items():
        read = {field: x for field, x in parameter.moments.items() if x in ranges}
        firsts = [read[field] for field in algorithm.first_moments if field in read]
        for field, moment in read.items():
            kind, own = algorithm.kind(field), ranges[moment]
            is_suspect = kind is Kind.SECOND_MOMENT and own.has_nonzero
            if is_suspect and any(ranges[x] == own and x.equals(moment) for x in firsts):
                yield _IDENTICAL.about(name)
            else:
                yield from (problem.about(name) for problem in rules.check_values(field, kind, own))
        weight = ranges[parameter.weight] if parameter.weight in ranges else ValueRange()
        if any(rules.check_values("weight", Kind.MOMENT, weight)):
            yield _BAD_WEIGHTS.about(name)
    is_trained = any(parameter.step for parameter in optimizer.parameters.values())
    if is_trained and {ranges.get(moment) for moment in optimizer.moments()} == {(0, 0)}:
        yield _ZEROS
