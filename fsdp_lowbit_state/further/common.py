"""Saves and restores the further state that belongs to no single parameter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from fsdp_lowbit_state.further import (
    bundles,
    bytecode,
    classes,
    counters,
    decoding,
    encoding,
    fields,
    places,
)
from fsdp_lowbit_state.further.bundles import Bundle
from fsdp_lowbit_state.further.encoding import Scope
from fsdp_lowbit_state.schema import param_groups

_MAX_SETTING_ELEMENTS = 1 << 10


def plain_settings(scope: Scope, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group without its tables, and with None for each value that only `export` can save."""
    return {
        key: None if _is_special(scope, key, value) else _number(value)
        for key, value in group.items()
        if not param_groups.is_table(value)
    }


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, numpy.number) else value


def _is_special(scope: Scope, key: str, value: Any) -> bool:
    """An object of an unknown class stays in the group, for the format to save or refuse."""
    if key in param_groups.STANDARD_KEYS or param_groups.is_table(value):
        return False
    if isinstance(value, Tensor):
        is_small = type(value) is Tensor and value.numel() <= _MAX_SETTING_ELEMENTS
        return not (is_small and (value.is_cpu or not scope.owners))
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(_is_special(scope, key, item) for item in items)
    kind = type(value)
    return (
        callable(value)
        or classes.package_of(kind) == "torch"
        or classes.is_generator(value)
        or classes.can_rebuild(kind, scope.owners)
    )


def export(
    scope: Scope, live: places.Places, *, is_packed: bool, has_groups: bool
) -> Bundle | None:
    """Bundle the attributes, the special settings and the other keys of ``optimizer.state``.

    Args:
        has_groups: Whether the groups' plain settings are saved elsewhere.
    """
    values = {f"attribute:{name}": value for name, value in live.attributes().items()}
    for index, group in enumerate(scope.groups):
        for key, value in group.items():
            is_setting = key not in param_groups.MEMBERS and not param_groups.is_table(value)
            if _is_special(scope, key, value) or (is_setting and not has_groups):
                values[f"group {index}:{key}"] = value
    if not is_packed and may_differ_by_rank(scope):
        values |= by_group(scope, scope.groups, counters.own_counters(scope))
    if schedulers := live.hidden_schedulers():
        values["schedulers:"] = schedulers
    encoder = encoding.Encoder(scope, None, keeps_handles=True)
    nodes = {name: encoder.encode(value) for name, value in values.items()}
    nodes = {name: node for name, node in nodes.items() if node != encoding.KEEP}

    others = live.other_keys()
    has_numbers = any(type(key) is int for key in others)  # as the entries of a state dict have
    if others and (is_packed or has_numbers or not fields.is_plain_data(list(others.values()))):
        encoder.keeps_handles = False
        try:
            nodes["state:"] = encoder.encode(others)
        except ValueError as error:
            raise ValueError(f"its state under {list(others)} {error}") from None
    return bundle_of(scope, nodes, encoder.tensors)


def may_differ_by_rank(scope: Scope) -> bool:
    """Whether code that we do not know runs on shards. DCP keeps just one rank's plain values."""
    return bool(scope.owners) and bundles.shard_of_all(scope.params) != bundles.WHOLE


def by_group(
    scope: Scope, groups: Sequence[Mapping[str, Any]], keys: Iterable[str]
) -> dict[str, list[Any]]:
    """Each key's value in each group, under its name in a bundle. Special values have their own."""
    return {
        f"counter:{key}": [
            None if _is_special(scope, key, x.get(key)) else x.get(key) for x in groups
        ]
        for key in sorted(keys)
    }


def extended(scope: Scope, bundle: Bundle | None, values: Mapping[str, Any]) -> Bundle | None:
    """A bundle of `export` with more values in it."""
    encoder, nodes = encoding.Encoder(scope, None), dict(bundle.nodes if bundle else {})
    encoder.tensors += bundle.tensors if bundle else ()
    for name, value in values.items():
        try:
            nodes[name] = encoder.encode(value)
        except ValueError as error:
            raise ValueError(f"its {name!r} {error}") from None
    return bundle_of(scope, nodes, encoder.tensors)


def bundle_of(scope: Scope, nodes: dict[str, Any], tensors: Sequence[Tensor]) -> Bundle | None:
    return Bundle(bundles.shard_of_all(scope.params), None, nodes, tensors) if nodes else None


def choose(scope: Scope, saved: Sequence[Bundle]) -> Bundle | None:
    return bundles.choose(saved, bundles.shard_of_all(scope.params), None) if saved else None


@torch.no_grad()
def restore(scope: Scope, live: places.Places, bundle: Bundle, is_trial: bool = False) -> None:
    """Put the values back. Raises ``ValueError`` on what does not fit, already in a trial."""
    decoder = decoding.Decoder(scope, None, {}, bundle.tensors, is_trial)
    for name, node in bundle.nodes.items():
        place, _, key = name.partition(":")
        with decoding.naming(name):
            if place == "schedulers":
                decoder.decode(node, live.hidden_schedulers())
                continue
            is_setting = place.startswith("group ")
            holder = scope.groups[int(place[6:])] if is_setting else vars(scope.optimizer)
            value = decoder.decode(
                node, decoding.ABSENT if place == "counter" else holder.get(key, decoding.ABSENT)
            )
        if is_trial or value is decoding.ABSENT:
            continue
        if place == "counter":
            _set_in_groups(scope, key, value)
        elif is_setting:
            holder[key] = value
        elif place == "state":
            live.set_other_keys(value)
        else:
            live.set_attribute(key, value)


def _set_in_groups(scope: Scope, key: str, values: Sequence[Any]) -> None:
    """Replace the saved groups' values, which the groups have by now, with this rank's own."""
    if len(values) != len(scope.groups):
        return
    is_used = key in bytecode.keys(scope.owners).used
    for group, value in zip(scope.groups, values, strict=True):
        if value is not None and (key in group or is_used):  # another optimizer may have saved it
            group[key] = value
