"""Refuses to convert optimizer state to the packed format if `load` could not restore it."""

from collections.abc import Iterator

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.source import SavedOptimizer, Source
from fsdp_lowbit_state.packed.format import values
from fsdp_lowbit_state.schema import algorithms, param_groups, rules


def check(source: Source) -> None:
    for optimizer in source.optimizers:
        if reason := next(_reasons_to_refuse(source, optimizer), None):
            raise CheckpointError(
                f"{optimizer.label!r} could not be loaded from a packed checkpoint: {reason}. "
                "Convert it to torch or dcp, or pass the source itself to `load`."
            )


def _reasons_to_refuse(source: Source, optimizer: SavedOptimizer) -> Iterator[str]:
    for position, group in enumerate(optimizer.groups):
        try:
            values.to_json(param_groups.to_portable(group, algorithms.UNKNOWN, frozenset()))
        except (TypeError, ValueError, KeyError) as error:
            yield f"in the settings of group {position}, {error}"
    if any(parameter.bundles for parameter in optimizer.parameters.values()):
        yield "some of its state is neither a moment nor a scalar"
    if optimizer.algorithm:
        return

    # Without an adapter, `load` restores only scalars and tensors shaped like their parameter.
    fields = {field for x in optimizer.parameters.values() for field in (*x.moments, *x.scalars)}
    if "packed" in source.format:
        yield "a packed checkpoint of an optimizer without an adapter can only be copied whole"
    if not fields:
        yield "the optimizer has no state that would identify its algorithm"
    if optimizer.is_quantized or any("amsgrad" in group for group in optimizer.groups):
        added = sorted(map(str, fields - algorithms.MOMENTS))
        yield f"the optimizer has Adam's state and {added}, which Adam's adapters do not know"
    for key in source.others:
        if key[: len(optimizer.key)] == optimizer.key:
            yield f"{trees.dotted(key)!r} belongs to no parameter"
    for name, parameter in optimizer.parameters.items():
        codes = rules.check_not_quantized(parameter.moments | parameter.scalars)
        yield from (problem.what for problem in codes)
        misfits = [field for field, x in parameter.moments.items() if x.shape != parameter.shape]
        misfits += [field for field, x in parameter.scalars.items() if not _is_scalar(x)]
        for field in misfits:
            yield f"{field!r} of {name!r} is not shaped like its parameter, and is not a scalar"
        if parameter.shape is None and (parameter.scalars or parameter.step is not None):
            yield f"the source does not record the shape of {name!r}"


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float | None) or (torch.is_tensor(value) and not value.dim())
