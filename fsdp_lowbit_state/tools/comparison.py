"""`diff`: how far the moments of one checkpoint are from those of another."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.newest import open_checkpoint
from fsdp_lowbit_state.formats.source import Parameter, SavedOptimizer, Source, thread_count
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.runtime.interruptions import gc_paused
from fsdp_lowbit_state.schema.names import NameIndex
from fsdp_lowbit_state.schema.rules import Name
from fsdp_lowbit_state.storage.files import PathLike
from fsdp_lowbit_state.tensors.moments import norm_of
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor
from fsdp_lowbit_state.tools import common, structure


@dataclass(frozen=True)
class Difference:
    """Of one moment of one parameter.

    Attributes:
        relative: The norm of the difference, over the larger of the two moments' norms.
        largest: The largest absolute difference of any element.
    """

    parameter: Name
    moment: str
    relative: float
    largest: float


@dataclass(frozen=True)
class Comparison:
    """What `diff` has found.

    Attributes:
        identical: Whether all the parameters' state is equal, and nothing is unmatched. Weights
            and settings are not compared.
        moments: One for each moment that both have, in the first checkpoint's order.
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


@gc_paused()
def diff(
    a: PathLike, b: PathLike, *, optimizer: str | None = None, progress: bool = False
) -> Comparison:
    """Compare the optimizer state of two checkpoints of any formats.

    Parameters are matched by name, or by their order if either checkpoint has no names.

    Args:
        optimizer: The key of the one to compare, in a checkpoint that has several.
        progress: Show a progress bar, if the standard error is a terminal.

    Raises:
        CheckpointError: Either cannot be read, or is incomplete.
    """
    sources = [open_checkpoint(a), open_checkpoint(b)]
    first, second = _optimizers(sources, optimizer)
    is_named = first.has_names and second.has_names
    counts_steps = all(one.algorithm.counts_steps for one in (first, second) if one.algorithm)
    jobs, steps, unmatched, others = [], [], [], []
    for side, source in zip("AB", sources, strict=True):
        own_state = (name for name in source.other_versions if name.startswith("optimizer"))
        unmatched += [f"other ranks' versions of {name!r} are in {side}" for name in own_state]
    for name, x, y in _pairs(first, second, is_named):
        if x is None or y is None:
            unmatched.append(f"{name!r} is only in {'B' if x is None else 'A'}")
            continue
        if counts_steps and (x.step or 0) != (y.step or 0):
            steps.append((name, x.step or 0, y.step or 0))
        for field in x.scalars | y.scalars:
            if not trees.equal(x.scalars.get(field), y.scalars.get(field)):
                others.append((name, field))
        for field in dict.fromkeys([*x.moments, *y.moments]):
            own, other = _moment(x, y, field), _moment(y, x, field)
            if own is None or other is None:
                unmatched.append(f"{field!r} of {name!r} is only in {'B' if own is None else 'A'}")
            elif own.shape != other.shape:
                shapes = f"{list(own.shape)} and {list(other.shape)}"
                unmatched.append(f"{field!r} of {name!r} has the shapes {shapes}")
            else:
                jobs.append((name, field, own, other))

    with common.progress_bar("comparing", (job[2] for job in jobs), progress) as bar:
        tasks = [functools.partial(_difference, *job, bar.update) for job in jobs]
        moments = threads.run_all(tasks, thread_count(job[2] for job in jobs))
    is_identical = not (steps or others or unmatched or any(moment.largest for moment in moments))
    notes = [] if is_named else ["Without names on both sides, parameters are matched by order."]
    return Comparison(is_identical, moments, steps, unmatched, notes, others)


def _optimizers(sources: list[Source], label: str | None) -> Iterator[SavedOptimizer]:
    """Keys differ between formats, so one that either side has also stands for its position."""
    places = [i for s in sources for i, one in enumerate(s.optimizers) if one.label == label]
    for source in sources:
        common.refuse(source, structure.problems(source))
        labels = [one.label for one in source.optimizers]
        if len(labels) == 1:
            yield source.optimizers[0]
        elif label not in labels and places and places[0] < len(labels):
            yield source.optimizers[places[0]]
        else:
            yield common.only(source, label)


def _pairs(
    first: SavedOptimizer, second: SavedOptimizer, is_named: bool
) -> Iterator[tuple[Name, Parameter | None, Parameter | None]]:
    own, other = first.parameters, second.parameters
    partner: dict[Name, Name] = dict(zip(own, other, strict=False))
    if is_named:
        partner = dict(NameIndex(map(str, other)).match(own).items())
    pairs: list[tuple[Name, Parameter | None, Parameter | None]] = []
    unpaired = dict(other)
    for name, parameter in own.items():
        if name in partner:
            shown = name if first.has_names else partner[name]
            pairs.append((shown, parameter, unpaired.pop(partner[name])))
        else:
            pairs.append((name, parameter, None))
    pairs += [(name, None, parameter) for name, parameter in unpaired.items()]
    for name, x, y in pairs:
        # Formats differ in whether they list a parameter that has no state, and give it zeros.
        if _has_state(x) or _has_state(y) or (x and y and x.moments.keys() == y.moments.keys()):
            yield name, x, y


def _has_state(parameter: Parameter | None) -> bool:
    return bool(parameter and (parameter.moments or parameter.scalars) and parameter.step != 0)


def _moment(parameter: Parameter, other: Parameter, field: str) -> SavedTensor | None:
    if not parameter.moments:  # no state yet, which is the same as zeros
        return SavedTensor(other.moments[field].shape, torch.float32)
    return parameter.moments.get(field)


def _difference(
    name: Name, field: str, a: SavedTensor, b: SavedTensor, advance: Callable[[int], object]
) -> Difference:
    squares, largest = [0.0, 0.0, 0.0], 0.0
    for x, y in zip(a.portable().chunks(), b.portable().chunks(), strict=True):
        advance(len(x))
        change = x - y if x.is_floating_point() or x.is_complex() else x.double() - y.double()
        change.masked_fill_(x == y, 0)  # a second moment may have overflowed in both
        for index, values in enumerate((change, x, y)):
            squares[index] += norm_of(values) ** 2
        largest = max(float(change.abs().max()), largest) if largest == largest else largest
    error, size = squares[0], max(squares[1:])
    return Difference(name, field, math.sqrt(error / size) if error else 0.0, largest)
