"""`verify`: whether a checkpoint can be trusted, from all of its bytes."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fsdp_lowbit_state import algorithms
from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.files import PathLike
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.finding import open_checkpoint
from fsdp_lowbit_state.formats.source import EARLIER, Problem, SavedOptimizer, Source
from fsdp_lowbit_state.formats.tensors import SavedTensor, thread_count
from fsdp_lowbit_state.packed import threads
from fsdp_lowbit_state.patching import gc_paused
from fsdp_lowbit_state.tools import common, structure

_DAMAGED = "Copy it again if this is a copy, or else resume from an earlier checkpoint."
_DIVERGED = "The run had diverged, or the file is damaged. Resume from an earlier checkpoint."
_BAD_WEIGHTS = Problem("Weights hold NaN or infinity", _DIVERGED)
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


class _Range(NamedTuple):
    low: float = math.inf
    high: float = -math.inf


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
    ranges: dict[SavedTensor, _Range] = {}

    def attempt(check: Callable[[], object]) -> None:
        try:
            check()
        except CheckpointError as error:
            found.append(_damage(error))

    def scan(tensor: SavedTensor) -> None:
        ranges[tensor] = _range(tensor, bar.update)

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
        if weight not in trained and math.isnan(ranges.get(weight, _Range()).low):
            found.append(_BAD_WEIGHTS.about(name))
    return structure.merged(found)


def _damage(error: CheckpointError) -> Problem:
    what, _, remedy = str(error).removesuffix(".").partition(". ")
    return Problem(what, f"{remedy}." if remedy else _DAMAGED)


def _range(tensor: SavedTensor, advance: Callable[[int], object]) -> _Range:
    low, high = _Range()
    for chunk in tensor.chunks():
        advance(len(chunk))
        if chunk.is_floating_point() or chunk.is_complex():
            chunk = torch.view_as_real(chunk) if chunk.is_complex() else chunk
            least, most = map(float, (chunk.float() if chunk.itemsize == 1 else chunk).aminmax())
            # NaN is kept once it is first, since nothing compares as beyond it.
            low, high = (least, most) if math.isnan(least) else (min(low, least), max(high, most))
    return _Range(low, high)


def _is_finite(low: float, high: float) -> bool:
    return low > -math.inf and high < math.inf


def _bad_values(optimizer: SavedOptimizer, ranges: dict[SavedTensor, _Range]) -> Iterator[Problem]:
    algorithm = optimizer.algorithm or algorithms.ADAM
    for name, parameter in optimizer.parameters.items():
        read = {field: x for field, x in parameter.moments.items() if x in ranges}
        for field, moment in read.items():
            low, high = ranges[moment]
            # A second moment that has overflowed only stops its element's updates.
            if not _is_finite(low, 0 if field in algorithm.second_moments else high):
                yield Problem(f"{field!r} holds NaN or infinity", _DIVERGED, (name,))
        if parameter.weight in ranges and not _is_finite(*ranges[parameter.weight]):
            yield _BAD_WEIGHTS.about(name)
        firsts = [read[field] for field in algorithm.first_moments if field in read]
        for field in (field for field in algorithm.second_moments if field in read):
            own = ranges[second := read[field]]
            if any(
                any(own) and ranges[x] == own and second.numel and x.equals(second) for x in firsts
            ):
                yield _IDENTICAL.about(name)
            elif own.low < 0:
                yield Problem(f"{field!r} cannot be negative, but is", _DIVERGED, (name,))
    is_trained = any(parameter.step for parameter in optimizer.parameters.values())
    if is_trained and {ranges.get(moment) for moment in optimizer.moments()} == {(0, 0)}:
        yield _ZEROS
