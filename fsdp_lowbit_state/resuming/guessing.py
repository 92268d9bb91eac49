"""Guesses the shapes of parameters that have no saved weight under their name.

A known algorithm's moments have their parameter's shape. Other state may be factors, flat vectors
or nested lists, so its shapes count only if the saved weights bear them out.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.parsing.optimizer_state import has_further_fields
from fsdp_lowbit_state.formats.source import Parameter, Source
from fsdp_lowbit_state.schema import algorithms
from fsdp_lowbit_state.tensors.layout import Shape

_Fields = dict[str, Shape]  # for one parameter, the shape of the tensors in each field


def revise_shapes(source: Source) -> None:
    """Give each parameter of an unknown algorithm a shape that the weights confirm, or None."""
    models = {source.weights_key: source.weights} | source.models
    weights = Counter(x.shape for x in trees.tensors(models))
    for optimizer in (x for x in source.optimizers if x.algorithm is None):
        guessed = [x for x in optimizer.parameters.values() if x.weight is None and _fields(x)]
        entries = [_fields(parameter) for parameter in guessed]
        # The shapes of one rank's shards get them refused. A bundle names its shard by itself.
        if _seem_flat_shards(entries) and not has_further_fields(optimizer):
            continue
        fitting = (
            x for x in _candidates(entries, bool(weights)) if not weights or Counter(x) <= weights
        )
        shapes = next(fitting, [])
        for parameter, shape in zip_longest(guessed, shapes):
            parameter.shape = shape


def _fields(parameter: Parameter) -> _Fields:
    return {name: moment.shape for name, moment in parameter.moments.items()}


def _are_uniform(entries: Sequence[_Fields]) -> bool:
    """Whether all the fields of each parameter have one shape."""
    return all(len(set(entry.values())) == 1 for entry in entries)


def _candidates(entries: Sequence[_Fields], can_confirm: bool) -> Iterator[list[Shape]]:
    """Each way to read a shape for every parameter off its state."""
    if _are_uniform(entries):
        yield [next(iter(entry.values())) for entry in entries]
    elif can_confirm:
        for name in entries[0]:
            if all(name in entry for entry in entries):
                yield [entry[name] for entry in entries]


def _seem_flat_shards(entries: Sequence[_Fields]) -> bool:
    """Whether this may be one rank's state under FSDP1. LBFGS has vectors in a single entry."""
    shapes = {shape for entry in entries for shape in entry.values()}
    if any(len(shape) != 1 for shape in shapes) or shapes == {(1,)}:
        return False
    has_moments = any(entry.keys() & algorithms.MOMENTS for entry in entries)
    return _are_uniform(entries) and (len(entries) > 1 or has_moments)
