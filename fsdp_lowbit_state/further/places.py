"""Finds further state wherever an optimizer keeps it, and puts it back there.

A parameter's fields are usually in ``optimizer.state``. Any other dict whose keys are parameters is
a table: its values become fields too, under names such as ``"attribute:slow_weights:"``.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import classes, copies
from fsdp_lowbit_state.further.encoding import IfEmpty, Scope
from fsdp_lowbit_state.tensors import sharding

WHOLE_ENTRY = "state::"  # the only field of an entry that is not a dict of names
MASTER_COPY = "master_copy"  # the values of a wrapper's master weights
_IN_A_TABLE = re.compile(r"(state|group|attribute|parameter):([^:]*):(.*)", re.DOTALL)
_TORCH_ATTRIBUTES = ("state", "param_groups", "defaults", "step")


def is_elsewhere(field: Any) -> bool:
    """Whether a field is kept outside ``optimizer.state``."""
    found = isinstance(field, str) and _IN_A_TABLE.fullmatch(field)
    return field == MASTER_COPY or bool(found and found[1] != "state")


def is_optimizer(value: Any) -> bool:
    """Some wrappers do not derive from torch's class."""
    return not isinstance(value, type) and all(
        inspect.getattr_static(value, name, None) is not None
        for name in ("param_groups", "step", "state_dict")
    )


class Places:
    """Where one optimizer keeps its further state.

    Args:
        state: The optimizer's ``state``, or None if it only passes on another optimizer's.
        is_further: Whether a key in a parameter's entry is unknown to the adapter.
    """

    def __init__(self, scope: Scope, state: Any, is_further: Callable[[Any], bool]) -> None:
        self._scope, self._optimizer = scope, scope.optimizer
        self._state, self._is_further = state, is_further

    def fields(self, param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        if self._state is None:
            return {}
        if _has_names(entry := self._entry(param)):
            fields = {key: value for key, value in entry.items() if self._is_further(key)}
        else:
            fields = {WHOLE_ENTRY: entry}
        if copies.is_master(param):
            fields[MASTER_COPY] = param.detach()
        fields |= {f"parameter:{name}:": x for name, x in self._on_parameter(param).items()}
        for prefix, table in self._tables(group):
            if param in table:
                own = table[param] if _has_names(table[param]) and table[param] else None
                fields |= {prefix + k: x for k, x in (own or {"": table[param]}).items()}
        return fields

    def clear(self, param: Tensor, group: dict[str, Any]) -> None:
        if self._state is None:
            return
        if _has_names(entry := self._entry(param)):
            for key in list(filter(self._is_further, entry)):
                del entry[key]
        if not (entry and _has_names(entry)) and id(param) not in self._numbers:
            self._state.pop(param, None)
        for _, table in self._tables(group):
            table.pop(param, None)
        for name in self._on_parameter(param):
            delattr(param, name)

    def add(self, param: Tensor, group: dict[str, Any], name: str, value: Any) -> Any:
        """Put a field in its place, and return the value that is there now."""
        if name == MASTER_COPY:
            sharding.local(master := param.detach()).copy_(sharding.local(value))
            return master
        table, field = self._state, name
        if found := _IN_A_TABLE.fullmatch(name):
            place, key, field = found.groups()
            if place == "attribute" and not self._may_be_state(key):
                return value
            if place == "parameter":
                if classes.is_assigned(key, self._scope.owners):
                    vars(param)[key] = value
                return value
            if place != "state":
                holder = group if place == "group" else vars(self._optimizer)
                if not isinstance(holder.get(key), MutableMapping):
                    holder[key] = {}
                table = holder[key]
        if field:
            table.setdefault(param, {})[field] = value
        else:
            table[param] = value
        return value

    def _entry(self, param: Tensor) -> Any:
        """A tensor's hash is its id, so looking it up would compare it to a key ``id(param)``."""
        return {} if id(param) in self._numbers else self._state.get(param, {})

    @functools.cached_property
    def _numbers(self) -> set[int]:
        return {key for key in self._state if type(key) is int}

    def _on_parameter(self, param: Tensor) -> dict[str, Any]:
        """The tensors and numbers that the optimizer has set as attributes of a parameter."""
        return {
            name: value
            for name, value in vars(param).items()
            if classes.is_assigned(name, self._scope.owners)
            and type(value) in (Tensor, DTensor, int, float)
        }

    def _tables(self, group: dict[str, Any]) -> Iterator[tuple[str, dict[Any, Any]]]:
        yield from self._attribute_tables
        for key, value in group.items() if self._scope.owners else ():
            if isinstance(value, dict) and isinstance(next(iter(value), None), Tensor):
                yield f"group:{key}:", value

    @functools.cached_property
    def _attribute_tables(self) -> list[tuple[str, dict[Any, Any]]]:
        return [(f"attribute:{k}:", x) for k, x in self._attributes.items() if self._is_ours(x)]

    def _is_ours(self, value: Any) -> bool:
        """Whether ``value`` is a table of this optimizer's parameters, which `fields` covers."""
        references = self._scope.references
        return (
            self._state is not None and _is_table(value) and all(id(x) in references for x in value)
        )

    @functools.cached_property
    def _attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in classes.state_attributes(self._optimizer, self._scope.owners).items():
            if not self._may_be_state(name):
                continue
            leaves = upstream.tree_leaves(value)
            only_refers = leaves and all(id(leaf) in self._scope.references for leaf in leaves)
            if not (only_refers or any(map(is_optimizer, leaves))):
                found[name] = value
            elif only_refers and type(value) is list and all(map(torch.is_tensor, value)):
                found[name] = IfEmpty(value)
        return found

    def _may_be_state(self, name: str) -> bool:
        is_torch_s = name in _TORCH_ATTRIBUTES or name.startswith("_optimizer_")
        return not is_torch_s and self._is_used(name)

    def attributes(self) -> dict[str, Any]:
        """The attributes that hold state. A table is shown empty, as on a rank with no entry."""
        found: dict[str, Any] = {
            name: {} if self._is_ours(x) else x for name, x in self._attributes.items()
        }
        return found | ({"defaults": added} if (added := self._added_defaults()) else {})

    def _added_defaults(self) -> dict[str, Any]:
        """A key that no group has was put into ``defaults`` after the constructor."""
        defaults = vars(self._optimizer).get("defaults")
        if not (defaults and self._state is not None and self._is_used("defaults")):
            return {}
        known = {"differentiable", *(key for group in self._scope.groups for key in group)}
        return {key: value for key, value in defaults.items() if key not in known}

    def _is_used(self, name: str) -> bool:
        return classes.is_used(name, self._scope.owners)

    def set_attribute(self, name: str, value: Any) -> None:
        """A file cannot set an attribute that a save would not have taken for state."""
        is_filled = type(value) is dict and not value and _is_table(vars(self._optimizer).get(name))
        if name == "defaults" and self._is_used(name):
            self._optimizer.defaults.update(value)
        elif self._may_be_state(name) and not is_filled:
            vars(self._optimizer)[name] = value

    def other_keys(self) -> dict[Any, Any]:
        """What ``optimizer.state`` has under keys that are not parameters."""
        items = (self._state or {}).items()
        return {key: value for key, value in items if not isinstance(key, Tensor)}

    def set_other_keys(self, values: dict[Any, Any]) -> None:
        for key in self.other_keys():
            del self._state[key]
        if values:
            self._state.update(values)

    def hidden_schedulers(self) -> list[LRScheduler]:
        """The schedulers that only gradient hooks know of, as in Trainer's layer-wise mode."""
        found: dict[int, LRScheduler] = {}
        for param in self._scope.params:
            for hook in filter(
                inspect.isfunction, (param._post_accumulate_grad_hooks or {}).values()
            ):
                for value in inspect.getclosurevars(hook).nonlocals.values():
                    value = value.get(param) if isinstance(value, dict) else value
                    if isinstance(value, LRScheduler) and value.optimizer is self._optimizer:
                        found[id(value)] = value
        return list(found.values())


def _is_table(value: Any) -> bool:
    """An attribute's table may also be a weak dict."""
    return isinstance(value, MutableMapping) and bool(value) and all(map(torch.is_tensor, value))


def _has_names(entry: Any) -> bool:
    return isinstance(entry, dict) and all(type(key) is str for key in entry)
