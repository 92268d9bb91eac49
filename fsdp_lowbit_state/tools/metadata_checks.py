"""Finds the problems of a checkpoint that show in its metadata, without reading any moment."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.parsing.optimizer_state import ONE_RANK
from fsdp_lowbit_state.formats.source import Parameter, SavedOptimizer, Source
from fsdp_lowbit_state.schema import algorithms, names, rules
from fsdp_lowbit_state.schema.rules import EARLIER, Problem

_MAYBE_ONE_RANK = Problem(
    "Every moment is one-dimensional, as when only one rank's shards of FSDP1 are saved",
    "That is normal if only vectors were trained. To check, pass a path that has the weights too.",
    is_error=False,
)
_OTHER_ORDER = Problem(
    "The parameters are listed in another order than the model's, as under FSDP1, so "
    "load_state_dict would swap the moments of parameters that have the same shape",
    "Convert the checkpoint to dcp or packed, which are loaded by name.",
)
_MAYBE_OTHER_ORDER = Problem(
    "The parameters may be listed in another order than the model's, as under FSDP1",
    "Load the file by name, with set_optimizer_state_dict. load_state_dict uses only the order.",
    is_error=False,
)
_NO_STATE = Problem(
    "The optimizer has no state",
    "That is normal only before the first step. A resume would start with a new optimizer.",
    is_error=False,
)


def problems(source: Source) -> list[Problem]:
    found = [*source.problems, *filter(None, [source.conversion_blocker])]
    for optimizer in source.optimizers:
        for group in optimizer.groups:
            for name in group["params"]:
                of_state = _state_problems(optimizer.algorithm, group, optimizer.parameters[name])
                found += (problem.about(name) for problem in of_state)
        if optimizer.algorithm and not source.has_buckets and "packed" not in source.format:
            found += _shard_problems(source, optimizer)
    return merge(found) if found or source.moments() else [_NO_STATE]


def require_usable(source: Source, found: Iterable[Problem]) -> None:
    """Raise if the source has a conversion blocker, or if any of the problems is an error."""
    errors = [problem for problem in found if problem.is_error]
    if reasons := [source.conversion_blocker] if source.conversion_blocker else errors:
        raise CheckpointError(f"Cannot use {str(source.path)!r}. " + " ".join(map(str, reasons)))


def order_problems(source: Source, optimizer: SavedOptimizer) -> list[Problem]:
    """Check that ``load_state_dict``, which uses only the order, would match the parameters.

    FSDP1 lists parameters unit by unit. A moment that goes to a parameter of another shape fails in
    the first step, so it gets a warning. If all shapes fit, nothing would fail, so it is an error.
    """
    listed = [group["params"] for group in optimizer.groups if len(group["params"]) > 1]
    if optimizer.is_in_optimizer_order or not optimizer.has_names or not listed:
        return []
    # safetensors files do not keep the model's order.
    is_sorted = any(path.suffix == ".safetensors" for path in source.files)
    position = {} if is_sorted else {name: index for index, name in enumerate(source.weights)}
    weight_of = names.NameIndex(position).match(optimizer.parameters)
    if not all(name in weight_of for group in listed for name in group):
        return [_MAYBE_OTHER_ORDER]
    swaps_fit = [
        optimizer.parameters[a].shape == optimizer.parameters[b].shape
        for group in listed
        for a, b in zip(group, sorted(group, key=lambda n: position[weight_of[n]]), strict=True)
        if a != b
    ]
    return [_OTHER_ORDER if all(swaps_fit) else _MAYBE_OTHER_ORDER] if swaps_fit else []


def merge(found: Iterable[Problem]) -> list[Problem]:
    """Merge the problems that differ only in their parameters, and put the errors first."""
    where: dict[Problem, dict[rules.Name, None]] = {}
    for problem in found:
        where.setdefault(problem.about(), {}).update(dict.fromkeys(problem.where))
    return sorted((p.about(*names) for p, names in where.items()), key=lambda p: not p.is_error)


def _state_problems(
    algorithm: algorithms.Algorithm | None, group: dict[str, Any], parameter: Parameter
) -> Iterator[Problem]:
    if algorithm is None:
        found = rules.check_not_quantized(parameter.moments | parameter.scalars)
        yield from (dataclasses.replace(problem, is_error=False) for problem in found)
        return
    for field, moment in parameter.moments.items():
        if not (moment.dtype.is_floating_point or moment.dtype.is_complex):
            yield Problem(f"{field!r} holds codes without their scales", EARLIER)
    if parameter.moments or parameter.step:
        yield from rules.check_fields(algorithm, group, parameter.moments)
        if parameter.step is None and algorithm.counts_steps and "momentum" not in group:
            yield Problem("The step is missing", EARLIER)
        if len({moment.shape for moment in parameter.moments.values()}) > 1:
            yield Problem("A parameter's moments differ in shape", EARLIER)


def _shard_problems(source: Source, optimizer: SavedOptimizer) -> Iterator[Problem]:
    """Detect an FSDP1 state dict that was not gathered. Only its flat shapes reveal that."""
    parameters = optimizer.parameters
    moments = {name: next(iter(p.moments.values())) for name, p in parameters.items() if p.moments}
    flat = {name for name, moment in moments.items() if len(moment.shape) == 1}
    if misfits := [name for name, x in moments.items() if x.shape != parameters[name].shape]:
        other_shapes = Problem("Moments and weights differ in shape", EARLIER)
        yield (ONE_RANK if flat.issuperset(misfits) else other_shapes).about(*misfits)
    if misfits or not moments or flat != moments.keys():
        return

    # If FSDP1 cannot split the state of a flat parameter, it gives a copy to each of the parts.
    fingerprints = {name: x.fingerprint for name, x in moments.items() if parameters[name].step}
    copies = Counter(filter(None, fingerprints.values()))
    shapes = {weight.shape for weight in trees.tensors([source.weights, source.models])}
    if suspects := [
        name
        for name, moment in moments.items()
        if not moment.numel
        or (shapes and moment.shape not in shapes)
        or (optimizer.library and optimizer.has_names and copies[fingerprints.get(name)] > 1)
    ]:
        yield ONE_RANK.about(*suspects)
    elif not shapes:
        yield _MAYBE_ONE_RANK
