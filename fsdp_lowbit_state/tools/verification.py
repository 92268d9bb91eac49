"""`verify`: reads every byte of a checkpoint, and reports what is wrong with it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import bulk_reads, newest
from fsdp_lowbit_state.formats.source import SavedOptimizer, Source
from fsdp_lowbit_state.packed.live.quantized import bitsandbytes
from fsdp_lowbit_state.runtime import interruptions, threads
from fsdp_lowbit_state.schema import algorithms, rules
from fsdp_lowbit_state.schema.rules import Problem
from fsdp_lowbit_state.storage.files import PathLike
from fsdp_lowbit_state.tensors.moments import ValueRange
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor
from fsdp_lowbit_state.tools import metadata_checks

_DAMAGED = "If the checkpoint is a copy, copy it again. Otherwise resume from an earlier one."
_BAD_WEIGHTS = Problem("Weights hold NaN or infinity", rules.DIVERGED)
_IDENTICAL = Problem(
    "Both moments are identical, so one has overwritten the other",
    "FSDP1 does this when it offloads a full state dict of parameters that are on the CPU: use "
    "offload_to_cpu=False there. The lost moment cannot be recovered. " + rules.EARLIER,
)
_ZEROS = Problem(
    "Every moment is zero, although steps have been taken",
    "Unless all gradients were zero, the state was lost before this save. " + rules.EARLIER,
    is_error=False,
)


@dataclass(frozen=True)
class Verdict:
    """The result of `verify`. It is ``ok``, and truthy, if none of the problems is an error."""

    path: str
    ok: bool
    problems: list[Problem]
    notes: list[str]

    def __bool__(self) -> bool:
        return self.ok


@interruptions.gc_paused()
def verify(path: PathLike, *, progress: bool = False) -> Verdict:
    """Read all of the checkpoint at ``path``, and say what is wrong with it and what to do.

    Args:
        progress: Show a progress bar, if the standard error is a terminal.

    Raises:
        CheckpointError: ``path`` has no checkpoint of a known format. A bad one does not raise.
    """
    try:
        source = newest.open_checkpoint(path)
    except UnknownFormatError:
        raise
    except CheckpointError as error:
        return Verdict(str(path), False, [_as_problem(error)], [])
    found = problems(source, progress)
    return Verdict(str(source.path), not any(x.is_error for x in found), found, source.notes)


def problems(source: Source, progress: bool) -> list[Problem]:
    found = metadata_checks.problems(source)
    tensors = sorted(dict.fromkeys(source.all_tensors()), key=lambda tensor: -tensor.numel)
    ranges: dict[SavedTensor, ValueRange] = {}

    def attempt(check: Callable[[], object]) -> None:
        try:
            check()
        except CheckpointError as error:
            found.append(_as_problem(error))

    def scan(tensor: SavedTensor) -> None:
        ranges[tensor] = ValueRange.of(bulk_reads.chunks(tensor, bar.update))

    with bulk_reads.progress_bar("verifying", tensors, progress) as bar:
        checks = source.extra_checks + [partial(scan, tensor) for tensor in tensors]
        threads.run_all([partial(attempt, x) for x in checks], bulk_reads.thread_count(tensors))

    if not source.has_buckets:  # a bucket's padding holds arbitrary values
        for optimizer in source.optimizers:
            found += _value_problems(optimizer, ranges)
    # A mask may hold infinity, so a weight that is not known to be trained is checked only for NaN.
    trained = {p.weight for optimizer in source.optimizers for p in optimizer.parameters.values()}
    for name, weight in source.weight_tensors().items():
        has_nan = math.isnan(ranges.get(weight, ValueRange()).low)
        if has_nan and weight not in trained and not _holds_4_bit_codes(source, name):
            found.append(_BAD_WEIGHTS.about(name))
    return metadata_checks.merge(found)


def _holds_4_bit_codes(source: Source, name: str) -> bool:
    """bitsandbytes may store its codes as one column of floats, many of which look like NaN."""
    return any(key in source.weights for key in bitsandbytes.four_bit_description_names(name))


def _as_problem(error: CheckpointError) -> Problem:
    """The first sentence of a message says what is wrong, and the rest says what to do."""
    what, _, remedy = str(error).removesuffix(".").partition(". ")
    return Problem(what, f"{remedy}." if remedy else _DAMAGED)


def _value_problems(
    optimizer: SavedOptimizer, ranges: dict[SavedTensor, ValueRange]
) -> Iterator[Problem]:
    algorithm = optimizer.algorithm or algorithms.ADAM
    for name, parameter in optimizer.parameters.items():
        readable = {field: x for field, x in parameter.moments.items() if x in ranges}
        firsts = [readable[field] for field in algorithm.first_moments if field in readable]
        for field, moment in readable.items():
            kind, found = algorithm.kind(field), ranges[moment]
            may_be_copy = kind is algorithms.Kind.SECOND_MOMENT and found.has_nonzero
            if may_be_copy and any(ranges[x] == found and x.equals(moment) for x in firsts):
                yield _IDENTICAL.about(name)
            else:
                yield from (x.about(name) for x in rules.check_values(field, kind, found))
        weight = ranges[parameter.weight] if parameter.weight in ranges else ValueRange()
        if any(rules.check_values("weight", algorithms.Kind.MOMENT, weight)):
            yield _BAD_WEIGHTS.about(name)
    has_stepped = any(parameter.step for parameter in optimizer.parameters.values())
    if has_stepped and {ranges.get(moment) for moment in optimizer.moments()} == {(0, 0)}:
        yield _ZEROS
