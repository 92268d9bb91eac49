"""Whether a packed load could give an optimizer's saved state back to that optimizer."""

from collections.abc import Iterator

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.source import SavedOptimizer, Source, dotted
from fsdp_lowbit_state.packed.format import values
from fsdp_lowbit_state.schema import algorithms, param_groups, rules


def check(source: Source, optimizer: SavedOptimizer) -> None:
    reasons = [*_unfit_settings(optimizer)]
    if optimizer.algorithm is None:
        reasons += _unfit_state(source, optimizer)
    if reasons:
        raise CheckpointError(
            f"{optimizer.label!r} could not be loaded from a packed checkpoint: {reasons[0]}. "
            "Convert it to torch or dcp."
        )


def _unfit_settings(optimizer: SavedOptimizer) -> Iterator[str]:
    for position, group in enumerate(optimizer.groups):
        try:
            values.to_json(param_groups.to_portable(group, algorithms.UNKNOWN, frozenset()))
        except (TypeError, ValueError, KeyError) as error:
            yield f"in the settings of group {position}, {error}"


def _unfit_state(source: Source, optimizer: SavedOptimizer) -> Iterator[str]:
    """An optimizer without an adapter loads scalars, and tensors shaped like their parameter."""
    parameters = optimizer.parameters
    fields = {field for own in parameters.values() for field in (*own.moments, *own.scalars)}
    if "packed" in source.format:
        yield "a packed checkpoint of an optimizer without an adapter can only be copied whole"
    if not fields:
        yield "it has no state by which to tell its algorithm"
    if optimizer.has_codes or any("amsgrad" in group for group in optimizer.groups):
        added = sorted(map(str, fields - algorithms.MOMENTS))
        yield f"it has Adam's state and {added}, which Adam's adapters do not know"
    for key in source.others:
        if key[: len(optimizer.key)] == optimizer.key:
            yield f"{dotted(key)!r} belongs to no parameter"
    for name, parameter in parameters.items():
        misfits = [field for field, x in parameter.moments.items() if x.shape != parameter.shape]
        misfits += [field for field, x in parameter.scalars.items() if not _is_scalar(x)]
        for field, moment in parameter.moments.items():
            yield from (problem.what for problem in rules.check_not_quantized(field, moment.dtype))
        for field in misfits:
            yield f"{field!r} of {name!r} is not shaped like its parameter, and is no scalar"
        if parameter.shape is None and (parameter.scalars or parameter.step is not None):
            yield f"the source does not tell the shape of {name!r}"


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float | None) or (torch.is_tensor(value) and not value.dim())
