"""`diff`: measures how far the moments of one checkpoint are from those of another."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fsdp_lowbit_state.formats import bulk_reads, newest, trees
from fsdp_lowbit_state.formats.source import Parameter, SavedOptimizer, Source
from fsdp_lowbit_state.runtime import interruptions, threads
from fsdp_lowbit_state.schema.names import NameIndex
from fsdp_lowbit_state.schema.rules import Name
from fsdp_lowbit_state.storage.files import PathLike
from fsdp_lowbit_state.tensors.moments import norm_of
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor
from fsdp_lowbit_state.tools import metadata_checks


@dataclass(frozen=True)
class Difference:
    """How one moment of one parameter differs between the two checkpoints.

    Attributes:
        relative: The norm of the difference, divided by the larger of the two moments' norms.
        largest: The largest absolute difference of any element.
    """

    parameter: Name
    moment: str
    relative: float
    largest: float


@dataclass(frozen=True)
class Comparison:
    """The result of `diff`.

    Attributes:
        identical: Whether all the parameters' state is equal, and nothing is unmatched. Weights
            and settings are not compared.
        moments: An entry for each moment that both checkpoints have, in the order of the first.
        steps: Each parameter whose step differs, with both steps.
        unmatched: What could not be compared, and why.
        others: Each parameter and field whose other state differs, such as NAdam's ``mu_product``.
    """

    identical: bool
    moments: list[Difference]
    steps: list[tuple[Name, int, int]]
    unmatched: list[str]
    notes: list[str]
    others: list[tuple[Name, str]]


@interruptions.gc_paused()
def diff(
    a: PathLike, b: PathLike, *, optimizer: str | None = None, progress: bool = False
) -> Comparison:
    """Compare the optimizer state of two checkpoints of any formats.

    Parameters are matched by name, or by their order if either checkpoint has no names.

    Args:
        optimizer: The key of the optimizer to compare, if a checkpoint has several.
        progress: Show a progress bar, if the standard error is a terminal.

    Raises:
        CheckpointError: A checkpoint cannot be read, or is incomplete.
    """
    sources = [newest.open_checkpoint(a), newest.open_checkpoint(b)]
    first, second = _choose_optimizers(sources, optimizer)
    by_name = first.has_names and second.has_names
    counts_steps = all(x.algorithm.counts_steps for x in (first, second) if x.algorithm)
    jobs, steps, unmatched, others = [], [], [], []
    for side, source in zip("AB", sources, strict=True):
        differing = (name for name in source.differing_values if name.startswith("optimizer"))
        unmatched += [f"other ranks' versions of {name!r} are in {side}" for name in differing]
    for name, x, y in _match_parameters(first, second, by_name):
        if x is None or y is None:
            # Formats differ in whether they list a parameter that has no state.
            if _has_state(x or y):
                unmatched.append(f"{name!r} is only in {'B' if x is None else 'A'}")
            continue
        if not (_has_state(x) or _has_state(y) or x.moments.keys() == y.moments.keys()):
            continue  # one format has filled the missing state with zeros
        if counts_steps and (x.step or 0) != (y.step or 0):
            steps.append((name, x.step or 0, y.step or 0))
        for field in x.scalars | y.scalars:
            if not trees.equal(x.scalars.get(field), y.scalars.get(field)):
                others.append((name, field))
        for field in x.moments | y.moments:
            in_a, in_b = _moment_or_zeros(x, y, field), _moment_or_zeros(y, x, field)
            if in_a is None or in_b is None:
                unmatched.append(f"{field!r} of {name!r} is only in {'A' if in_a else 'B'}")
            elif in_a.shape != in_b.shape:
                shapes = f"{list(in_a.shape)} and {list(in_b.shape)}"
                unmatched.append(f"{field!r} of {name!r} has the shapes {shapes}")
            else:
                jobs.append((name, field, in_a, in_b))

    tensors = [in_a for _, _, in_a, _ in jobs]
    with bulk_reads.progress_bar("comparing", tensors, progress) as bar:
        tasks = [functools.partial(_difference, *job, bar.update) for job in jobs]
        moments = threads.run_all(tasks, bulk_reads.thread_count(tensors))
    is_identical = not (steps or others or unmatched or any(moment.largest for moment in moments))
    notes = [] if by_name else ["Without names on both sides, parameters are matched by order."]
    return Comparison(is_identical, moments, steps, unmatched, notes, others)


def _choose_optimizers(sources: list[Source], label: str | None) -> Iterator[SavedOptimizer]:
    """Labels differ between formats. A source without ``label`` uses its position in the other."""
    positions = [i for s in sources for i, x in enumerate(s.optimizers) if x.label == label]
    for source in sources:
        metadata_checks.require_usable(source, metadata_checks.problems(source))
        labels = [optimizer.label for optimizer in source.optimizers]
        if label not in labels and positions and positions[0] < len(labels):
            yield source.optimizers[positions[0]]
        else:
            yield source.choose_optimizer(None if len(labels) == 1 else label)


def _match_parameters(
    a: SavedOptimizer, b: SavedOptimizer, by_name: bool
) -> Iterator[tuple[Name, Parameter | None, Parameter | None]]:
    name_in_b: dict[Any, Any] = dict(zip(a.parameters, b.parameters, strict=False))
    if by_name:
        name_in_b = NameIndex(map(str, b.parameters)).match(a.parameters)
    unmatched = dict(b.parameters)
    for name, parameter in a.parameters.items():
        other = unmatched.pop(name_in_b[name]) if name in name_in_b else None
        yield name if a.has_names else name_in_b.get(name, name), parameter, other
    yield from ((name, None, parameter) for name, parameter in unmatched.items())


def _has_state(parameter: Parameter | None) -> bool:
    return bool(parameter and (parameter.moments or parameter.scalars) and parameter.step != 0)


def _moment_or_zeros(parameter: Parameter, other: Parameter, field: str) -> SavedTensor | None:
    if not parameter.moments:  # no state yet, which is the same as zeros
        return SavedTensor(other.moments[field].shape, torch.float32)
    return parameter.moments.get(field)


def _difference(
    name: Name, field: str, a: SavedTensor, b: SavedTensor, advance: bulk_reads.Advance
) -> Difference:
    squares, largest = [0.0, 0.0, 0.0], 0.0
    for x, y in zip(bulk_reads.chunks(a.portable(), advance), b.portable().chunks(), strict=True):
        change = x - y if x.is_floating_point() or x.is_complex() else x.double() - y.double()
        change.masked_fill_(x == y, 0)  # a second moment may have overflowed in both
        for index, values in enumerate((change, x, y)):
            squares[index] += norm_of(values) ** 2
        largest = largest if math.isnan(largest) else max(float(change.abs().max()), largest)
    error, size = squares[0], max(squares[1:])
    return Difference(name, field, math.sqrt(error / size) if error else 0.0, largest)
