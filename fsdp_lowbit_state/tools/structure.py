"""The problems of a checkpoint that show in its metadata."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.readers.optimizer_state import ONE_RANK
from fsdp_lowbit_state.formats.source import SavedOptimizer, Source
from fsdp_lowbit_state.schema import rules
from fsdp_lowbit_state.schema.names import NameIndex
from fsdp_lowbit_state.schema.rules import EARLIER, Name, Problem

_MAYBE_ONE_RANK = Problem(
    "Every moment is one-dimensional, as when only one rank's shards of FSDP1 are saved",
    "Unless only vectors were trained, give the folder that has the weights too, which settles it.",
    is_error=False,
)
_OTHER_ORDER = Problem(
    "The parameters are listed in another order than the model's, as FSDP1 lists them, and "
    "load_state_dict would swap the moments of those that have the same shape",
    "Convert it to dcp or packed, which are loaded by name.",
)
_MAYBE_OTHER_ORDER = Problem(
    "The parameters may be listed in another order than the model's, as FSDP1 lists them",
    "Load the file by name, with set_optimizer_state_dict. load_state_dict goes by order alone.",
    is_error=False,
)
_NO_STATE = Problem(
    "The optimizer has no state",
    "That is right only before the first step. A resume would start the optimizer afresh.",
    is_error=False,
)


def problems(source: Source) -> list[Problem]:
    found = [*source.problems, *([source.conversion_blocker] if source.conversion_blocker else [])]
    for optimizer in source.optimizers:
        found += _incomplete(optimizer)
        if optimizer.algorithm and not source.has_buckets and "packed" not in source.format:
            found += _one_rank(source, optimizer)
    if not found and not source.moments():
        found.append(_NO_STATE)
    return merged(found)


def problems_of_order(source: Source, optimizer: SavedOptimizer) -> list[Problem]:
    """FSDP1 lists the parts of flat parameters unit by unit, and ``load_state_dict`` goes by order.

    Moments that go to a parameter of another shape fail in the first step. If all the shapes fit,
    nothing would show the mistake, which makes it an error.
    """
    listed = [group["params"] for group in optimizer.groups if len(group["params"]) > 1]
    if optimizer.has_own_order or not optimizer.has_names or not listed:
        return []
    # safetensors files do not keep the model's order.
    is_sorted = any(path.suffix == ".safetensors" for path in source.files)
    weights = [] if is_sorted else list(source.weights)
    weight_of = NameIndex(weights).match(optimizer.parameters)
    if not all(name in weight_of for group in listed for name in group):
        return [_MAYBE_OTHER_ORDER]
    place = {name: index for index, name in enumerate(weights)}
    moves = [
        (optimizer.parameters[name], optimizer.parameters[other])
        for group in listed
        for name, other in zip(group, sorted(group, key=lambda n: place[weight_of[n]]), strict=True)
        if name != other
    ]
    if not moves:
        return []
    return [_OTHER_ORDER if all(a.shape == b.shape for a, b in moves) else _MAYBE_OTHER_ORDER]


def merged(found: Iterable[Problem]) -> list[Problem]:
    """Make one of all that differ only in their parameters, and put the errors first."""
    where: dict[Problem, dict[Name, None]] = {}
    for problem in found:
        where.setdefault(problem.about(), {}).update(dict.fromkeys(problem.where))
    return sorted((p.about(*names) for p, names in where.items()), key=lambda p: not p.is_error)


def _incomplete(optimizer: SavedOptimizer) -> Iterator[Problem]:
    algorithm = optimizer.algorithm
    for group in optimizer.groups:
        for name in group["params"]:
            parameter = optimizer.parameters[name]
            for field, moment in parameter.moments.items() if algorithm is None else ():
                doubts = rules.check_not_quantized(field, moment.dtype)
                yield from (dataclasses.replace(x, where=(name,), is_error=False) for x in doubts)
            if algorithm is None or not (parameter.moments or parameter.step):
                continue
            for field, moment in parameter.moments.items():
                if not (moment.dtype.is_floating_point or moment.dtype.is_complex):
                    yield Problem(f"{field!r} holds codes without their scales", EARLIER, (name,))
            yield from (
                x.about(name) for x in rules.check_fields(algorithm, group, parameter.moments)
            )
            if parameter.step is None and algorithm.counts_steps and "momentum" not in group:
                yield Problem("The step is missing", EARLIER, (name,))
            if len({moment.shape for moment in parameter.moments.values()}) > 1:
                yield Problem("A parameter's moments differ in shape", EARLIER, (name,))


def _one_rank(source: Source, optimizer: SavedOptimizer) -> Iterator[Problem]:
    """FSDP1 has flat shards, and a state dict that was not gathered looks whole but for that."""
    firsts = {
        name: next(iter(p.moments.values()), None) for name, p in optimizer.parameters.items()
    }
    moments = {name: moment for name, moment in firsts.items() if moment}
    misfits = [name for name, x in moments.items() if x.shape != optimizer.parameters[name].shape]
    if misfits:
        if all(len(moments[name].shape) == 1 for name in misfits):
            yield ONE_RANK.about(*misfits)
        else:
            yield Problem("Moments and weights differ in shape", EARLIER, tuple(misfits))
    if misfits or not moments or any(len(moment.shape) != 1 for moment in moments.values()):
        return

    # FSDP1 gives the state of a flat parameter, if it cannot split that, to each of its parts.
    stored = {n: x.fingerprint for n, x in moments.items() if optimizer.parameters[n].step}
    copies = Counter(filter(None, stored.values()))
    shapes = {weight.shape for weight in trees.tensors([source.weights, source.models])}
    if suspects := [
        name
        for name, moment in moments.items()
        if not moment.numel
        or (shapes and moment.shape not in shapes)
        or (optimizer.library and optimizer.has_names and copies[stored.get(name)] > 1)
    ]:
        yield ONE_RANK.about(*suspects)
    elif not shapes:
        yield _MAYBE_ONE_RANK
