"""Presents any optimizer to the routes that go by name, as optimizers with usual state dicts.

A parameter has one entry in such a state dict. So a wrapper that has state for the same parameters
as the optimizer inside it is on a higher level, and its state dict goes under the key `HELD`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.registry import DEFAULT
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.further import bundles, common, counters, holders
from fsdp_lowbit_state.optimizer import (
    additions,
    attach,
    checkpointable,
    completing,
    portable,
    restoring,
    subclasses,
)
from fsdp_lowbit_state.optimizer.routes import exchange
from fsdp_lowbit_state.schema import state_dicts
from fsdp_lowbit_state.schema.state_dicts import HELD


class Bare(Optimizer):
    """Stands for an optimizer, without its own state-dict methods and the optimizers inside it."""

    _match = DEFAULT  # so that it counts as protected

    def __init__(self, optimizer: Any) -> None:
        self._stands_for = optimizer
        # A wrapper's defaults need not be settings of the groups, which are the inner optimizer's.
        self.defaults = {} if holders.held_by(optimizer) else optimizer.defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._stands_for.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return holders.own_state(self._stands_for) or {}

    def state_dict(self) -> dict[str, Any]:
        return completing.usual_state_dict(self._stands_for, origin=self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        completing.load_usual(self._stands_for, state_dict)


def by_level(optimizer: Any) -> list[dict[str, Any]]:
    """For each level, the optimizers on it, by their index among `holders.members`."""
    optimizer = holders.unwrap(optimizer)
    is_whole = isinstance(optimizer, Bare) or holders.is_zero(optimizer)
    if is_whole or not attach.is_protected(optimizer):
        return [{"0": optimizer}]
    levels: list[dict[str, Any]] = [{}]
    uses = Counter[Tensor]()
    for index, member in enumerate(checkpointable.protected_members(optimizer)):
        if attach.is_stateful(member) or (
            attach.has_own_methods(member) and additions.find(member)
        ):
            params = state_dicts.listed(member.param_groups)
            level = max((uses[param] for param in params), default=0)
            uses |= Counter(dict.fromkeys(params, level + 1))
            levels += [{} for _ in range(level + 1 - len(levels))]
            levels[level][str(index)] = _with_usual_state_dict(member)
    return levels


def all_by_level(optimizers: Iterable[Any]) -> list[list[Any]]:
    levels: dict[int, dict[int, Any]] = {0: {}}
    for optimizer in optimizers:
        for level, own in enumerate(by_level(optimizer)):
            levels.setdefault(level, {}).update({id(member): member for member in own.values()})
    return [list(own.values()) for own in levels.values()]


def _with_usual_state_dict(member: Any) -> Any:
    if not subclasses.is_completed(member):
        return member
    if not holders.held_by(member) and additions.keeps_structure(member):
        return member
    return vars(member).setdefault("_bare", Bare(member))  # kept, since marks refer to it weakly


def join_levels(levels: list[Any]) -> Any:
    first, *others = levels
    held = {str(level): own for level, own in enumerate(others, start=1)}
    # Of a full state dict, the ranks other than 0 may have nothing.
    return {**first, HELD: held} if any(own.get("param_groups") for own in others) else first


def level_of(state_dict: Any, level: int, optimizers: Iterable[Any]) -> Any:
    """The part of a state dict for the optimizers of one level, or None if they can do without."""
    if not level:
        return state_dict
    if own := state_dict.get(HELD, {}).get(str(level)):
        return own
    require_nothing_lost(optimizers)
    return None


def require_nothing_lost(wrappers: Iterable[Any]) -> None:
    """Refuse to go on without saved state for wrappers that have some for each parameter."""
    for adapter in map(attach.adapter_of, wrappers):
        if adapter.further.has_entries:
            raise InvalidStateError(
                f"The checkpoint has no state for {type(adapter.optimizer).__name__}, which would "
                "silently start afresh. To load only the optimizer inside it, pass that optimizer."
            )


def require_all_levels(saved: Iterable[str], count: int) -> None:
    if {*saved} - {*map(str, range(count))}:
        raise InvalidStateError(
            "The checkpoint has the state of a wrapper around the optimizer, such as Lookahead, "
            "which would be lost. Build the optimizer as it was saved, and pass the wrapper."
        )


def with_common_state_inside(
    optimizer: Any,
    state_dict: Mapping[str, Any],
    process_groups: Sequence[dist.ProcessGroup],
    *,
    only_entries: bool,
) -> Mapping[str, Any]:
    """Add to the common bundle what a route would lose of the state outside the entries.

    Args:
        process_groups: Those of a mesh, over which to compare the settings. Collective if any.
        only_entries: Whether the route cannot carry keys of the state that are not parameters.
    """
    adapter = attach.adapter_of(optimizer)
    further, groups = adapter.further, state_dict["param_groups"]
    values: dict[str, Any] = {}
    if process_groups and common.may_differ_by_rank(further.scope):
        # Settings that are equal stay out of the bundle, so that an edit of the groups counts.
        keys = _differing(groups, counters.used_settings(further.scope), process_groups)
        values |= common.by_group(further.scope, groups, keys)

    state, listed = dict(state_dict["state"]), set(state_dicts.listed(groups))
    others = {key: value for key, value in state.items() if key not in listed}
    if only_entries:
        state = {key: value for key, value in state.items() if key in listed}
    else:  # they stay in place too, and whatever a hook has added stays only there
        own = further.live.other_keys() if common.may_differ_by_rank(further.scope) else {}
        others = {key: value for key, value in others.items() if key in own}
    if not (listed and (values or others)):
        return state_dict

    bundle = _pop_common(state)
    if others:
        is_bundled = bundle is not None and bundles.OTHER_KEYS in bundle.nodes
        values[bundles.OTHER_KEYS] = (further.live.other_keys() if is_bundled else {}) | others
    portable.put_common(adapter, state, further.extend_common(bundle, values))
    return {**state_dict, "state": state}


def _differing(
    groups: Sequence[Mapping[str, Any]],
    keys: Iterable[str],
    process_groups: Sequence[dist.ProcessGroup],
) -> set[str]:
    """The keys whose values are not the same on all ranks. Collective."""
    values = {key: [group.get(key) for group in groups] for key in keys}
    own = {k: repr(upstream.tree_map_only(Tensor, Tensor.tolist, x)) for k, x in values.items()}
    versions = exchange.from_all_ranks(own, process_groups)
    return {key for key in own if any(version.get(key) != own[key] for version in versions)}


def _pop_common(state: dict[Any, Any]) -> bundles.Bundle | None:
    """Take the common bundle out of this rank's state, with its tensors as they are."""
    for name, entry in state.items():
        if keys := _keys_of(bundles.COMMON, entry):
            state[name] = {key: value for key, value in entry.items() if key not in keys}
            arrays = {key.rpartition("#")[2]: value for key, value in keys.items()}
            return bundles.parse(arrays[bundles.TREE], lambda number, _, x=arrays: x[number])
    return None


def with_additions_inside(optimizer: Any, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Move the keys that hooks and overrides have added into an entry, where torch keeps them."""
    usual = {key: value for key, value in state_dict.items() if key in restoring.USUAL_KEYS}
    added = {key: value for key, value in state_dict.items() if key not in restoring.USUAL_KEYS}
    if keys := state_dicts.listed(state_dict["param_groups"]) if added else ():
        bundle = additions.bundle_of(optimizer, [((key,), x) for key, x in added.items()])
        key, state = next((key for key in keys if key in usual["state"]), keys[0]), usual["state"]
        usual["state"] = state | {
            key: state.get(key, {}) | bundles.to_keys(bundles.ADDITIONS, bundle)
        }
    return usual


def with_additions_outside(optimizer: Any, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """Undo `with_additions_inside`."""
    state, keys = {}, dict[str, Any]()
    for name, entry in state_dict["state"].items():
        own = _keys_of(bundles.ADDITIONS, entry)
        state[name] = {k: x for k, x in entry.items() if k not in own} if own else entry
        keys |= own
    if not keys:
        return state_dict
    with attach.adapter_of(optimizer).further.loading():
        found = additions.values_in(optimizer, bundles.split(keys)[1][bundles.ADDITIONS])
    return {**state_dict, "state": state} | completing.as_keys(found)


def _keys_of(kind: str, entry: Any) -> dict[str, Any]:
    keys = entry if isinstance(entry, Mapping) else ()
    return {k: entry[k] for k in keys if (bundles.parse_key(k) or "-")[0] == kind}
