"""Finds what an optimizer's own ``state_dict`` and its hooks add, without copying the state.

For that, they run on a view: a state dict that refers to the live state. A load gives them such a
view again, with the saved additions in their places.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import UnsupportedOptimizerError
from fsdp_lowbit_state.further import bundles, common, decoding, encoding, holders, places
from fsdp_lowbit_state.further.bundles import Bundle
from fsdp_lowbit_state.optimizer import attach, portable
from fsdp_lowbit_state.schema import param_groups, state_dicts
from fsdp_lowbit_state.schema.state_dicts import HELD

Path = tuple[Any, ...]
Additions = list[tuple[Path, Any]]


class _View:
    """Takes the place of one optimizer's `attach.get_state` and `attach.set_state`.

    Args:
        is_portable: Make the real state dict instead, for code that needs portable moments.
    """

    def __init__(self, optimizer: Any, is_portable: bool) -> None:
        self._optimizer, self._is_portable = optimizer, is_portable
        self.keys: dict[Any, set[str]] = {}  # of each entry, and of each group by its position
        self.state: dict[Any, Any] | None = None  # of the last state dict
        self.sizes = [len(group["params"]) for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        adapter = attach.adapter_of(self._optimizer)
        state_dict: dict[str, Any]
        if self._is_portable:
            state_dict = portable.state_dict(adapter, self._optimizer)
        else:
            groups = [{**group, "params": []} for group in self._optimizer.param_groups]
            state_dict = {"state": adapter.further.live.other_keys(), "param_groups": groups}
            for slot in slots(self._optimizer):
                groups[slot.group_index]["params"].append(slot.index)
                fields = adapter.further.live.fields(slot.param, slot.group)
                in_entry = {key: x for key, x in fields.items() if not places.is_elsewhere(key)}
                if entry := adapter.state(slot) | in_entry:
                    state_dict["state"][slot.index] = entry
        self.keys = {path: set(node) for path, node in _parts(state_dict)}
        self.state = state_dict["state"]
        return state_dict

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The parameters' state is in place. Take over whatever else a hook may have changed."""
        indices = range(sum(self.sizes))
        others = {key: x for key, x in state_dict["state"].items() if key not in indices}
        attach.adapter_of(self._optimizer).further.live.set_other_keys(others)
        groups = self._optimizer.param_groups
        for live, given in zip(groups, state_dict["param_groups"], strict=False):
            for key in given.keys() - param_groups.MEMBERS if not self._is_portable else ():
                live[key] = given[key]


def _parts(state_dict: Mapping[str, Any]) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
    """Yield the dicts of a usual state dict, to which a hook may add keys."""
    yield (), state_dict
    yield ("state",), state_dict["state"]
    for key, entry in state_dict["state"].items():
        yield from [(("state", key), entry)] if isinstance(entry, Mapping) else ()
    for index, group in enumerate(state_dict["param_groups"]):
        yield ("param_groups", index), group


@contextlib.contextmanager
def _viewed(optimizer: Any) -> Iterator[tuple[Any, list[_View]]]:
    """Yield what ``optimizer.state_dict()`` makes of views, which also take any load."""
    members = holders.members(optimizer)
    try:
        for is_portable in (False, True):
            views = [_View(member, is_portable) for member in members]
            for member, view in zip(members, views, strict=True):
                member._stand_in_methods = view
            try:
                state_dict = members[-1].state_dict()
                break
            except LookupError:  # a hook has looked for a moment by its portable name
                if is_portable:
                    raise
        yield state_dict, views
    finally:
        for member in members:
            vars(member).pop("_stand_in_methods", None)


@contextlib.contextmanager
def viewing(optimizer: Any) -> Iterator[_View]:
    """Have a view take the saves and loads of one optimizer, but not of those that it holds."""
    optimizer._stand_in_methods = view = _View(optimizer, is_portable=False)
    try:
        yield view
    finally:
        del optimizer._stand_in_methods


def is_on_top(holder: Any, member: Any) -> bool:
    """Whether the entries at the top of the holder's state dict are those of ``member``."""
    with _viewed(holder) as (state_dict, _):
        state = member._stand_in_methods.state
        return isinstance(state_dict, Mapping) and state_dict.get("state", ()) is state


def may_add(optimizer: Any) -> bool:
    """Whether any of the user's code handles the optimizer's state dict."""
    return _has_user_code(optimizer, "_optimizer_state_dict_post_hooks")


def may_change_a_load(optimizer: Any) -> bool:
    """Whether a load must run the user's code. A wrapper's method would only copy its state."""
    if held := holders.held_by(optimizer):
        return not holders.is_zero(optimizer) and any(map(may_change_a_load, held))
    return _has_user_code(optimizer, "_optimizer_load_state_dict_pre_hooks")


def _has_user_code(optimizer: Any, hooks: str) -> bool:
    members = holders.members(optimizer)
    return not any(map(holders.is_zero, members)) and any(
        vars(x).get(hooks) or attach.has_own_methods(x) for x in members
    )


def keeps_structure(optimizer: Any) -> bool:
    """Whether the optimizer's own method calls torch's, and at most adds keys to the result."""
    if "_keeps_structure" not in vars(optimizer):
        with _viewed(optimizer) as (state_dict, _):
            is_usual = state_dicts.is_state_dict(state_dict)
            optimizer._keeps_structure = is_usual and HELD not in state_dict
    return optimizer._keeps_structure


def is_viewed(optimizer: Any) -> bool:
    return "_stand_in_methods" in vars(optimizer)


def find(optimizer: Any) -> Additions:
    with _viewed(optimizer) as (state_dict, views):
        states = [holders.own_state(member) for member in holders.members(optimizer)]
        values = [(list(state), list(state.values())) for state in states if state]
        live = {id(leaf) for leaf in upstream.tree_leaves(values) if isinstance(leaf, Tensor)}
        return _find(state_dict, (), views, live)[0]


def _find(node: Any, path: Path, views: Sequence[_View], live: set[int]) -> tuple[Additions, bool]:
    """Return the additions within ``node``, and whether it has any of the live state."""
    if id(node) in live or (type(node) is dict and not node):  # or an entry without any state
        return [], True
    if state_dicts.is_state_dict(node):
        sizes = [len(group["params"]) for group in node["param_groups"]]
        if alike := [view.keys for view in views if view.keys and view.sizes == sizes]:
            return [
                ((*path, *inner, key), part[key])
                for inner, part in _parts(node)
                if any(inner in keys for keys in alike)
                for key in part
                if key != HELD and not any(key in keys.get(inner, ()) for keys in alike)
            ], True
    items = (
        node.items() if isinstance(node, dict) else enumerate(node) if type(node) is list else ()
    )
    found = [_find(child, (*path, key), views, live) for key, child in items]
    if any(has_live_state for _, has_live_state in found):
        return [addition for additions, _ in found for addition in additions], True
    return [(path, node)], False


def bundle_of(optimizer: Any, additions: Additions) -> Bundle | None:
    scope = attach.adapter_of(optimizer).further.scope
    encoder, nodes = encoding.Encoder(scope, None), {}
    for path, value in additions:
        try:
            nodes[".".join(map(str, path))] = [encoder.encode(path), encoder.encode(value)]
        except ValueError as error:
            raise UnsupportedOptimizerError(
                f"Cannot checkpoint {type(scope.optimizer).__name__}: {path} in its state dict "
                f"{error}. Make it of tensors, numbers, containers and plain objects."
            ) from None
    return common.bundle_of(scope, nodes, encoder.tensors)


def values_in(optimizer: Any, saved: Sequence[Bundle]) -> Additions:
    """Raises ``ValueError`` if the additions do not fit this rank."""
    scope = attach.adapter_of(optimizer).further.scope
    bundle = common.choose(scope, saved) or Bundle(bundles.ANY, None, {}, ())
    decoder, found = decoding.Decoder(scope, None, {}, bundle.tensors), []
    for name, node in bundle.nodes.items():
        with decoding.naming(name):
            path, value = decoder.decode(node)
        found.append((path, value))
    return found


def replay(optimizer: Any, additions: Additions) -> None:
    """After the state has been loaded, call the optimizer's ``load_state_dict`` and its hooks."""
    with _viewed(optimizer) as (state_dict, _):
        root = {"": state_dict}
        for path, value in additions:
            *parents, key = ("", *path)
            node: Any = root
            for parent in parents:
                node = node.setdefault(parent, {}) if isinstance(node, dict) else node[parent]
            node[key] = value
        holders.unwrap(optimizer).load_state_dict(root[""])
