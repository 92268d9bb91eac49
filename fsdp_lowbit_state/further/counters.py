"""Tells the settings in a parameter group from the state that some optimizers keep there too."""

import functools
import inspect
import string
from collections.abc import Mapping
from typing import Any

import numpy
from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import bytecode, holders
from fsdp_lowbit_state.further.encoding import Scope
from fsdp_lowbit_state.schema import algorithms, flashoptim, param_groups


def only_counters(
    optimizer: Optimizer, live: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """The entries of a saved group that are state, such as schedule-free's ``k``, Prodigy's ``d``.

    An entry is a setting if the constructor takes it, or if the user or a scheduler has added it.
    """
    not_from_schedulers = algorithms.signature(saved)

    def is_counter(key: str) -> bool:
        if key in ("step", "counter"):
            return True
        is_added_by_user = key in live and key not in getattr(optimizer, "defaults", live)
        return key in not_from_schedulers and not (_is_argument(optimizer, key) or is_added_by_user)

    return {key: value for key, value in saved.items() if is_counter(key)}


def own_counters(scope: Scope) -> set[str]:
    """The keys of the groups under which the optimizer's own classes keep numbers as state."""
    numbers, code = _numbers(scope), bytecode.keys(scope.owners)
    found = set(only_counters(scope.optimizer, numbers, numbers)) - flashoptim.OWN_SETTINGS
    if holders.held_by(scope.optimizer):  # the groups have the inner optimizer's settings too
        found &= code.used
    for key in numbers.keys() & code.used:
        may_change = key in code.written or isinstance(numbers[key], Tensor)
        if may_change and not _is_argument(scope.optimizer, key):
            found.add(key)
    return found - param_groups.STANDARD_KEYS


def used_settings(scope: Scope) -> set[str]:
    """The other numbers in the groups that those classes use. Some change their own ``lr``."""
    return (_numbers(scope).keys() & bytecode.keys(scope.owners).used) - own_counters(scope)


def changes_settings(scope: Scope) -> bool:
    """Whether a step may write one of the `used_settings`."""
    return not used_settings(scope).isdisjoint(bytecode.keys(scope.owners).written)


def _numbers(scope: Scope) -> dict[str, Any]:
    """The entries of all the groups that are numbers or tensors, or containers of those."""

    def is_numeric(value: Any) -> bool:
        leaves = upstream.tree_leaves(value)
        kinds = (int, float, numpy.number, Tensor)
        return bool(leaves) and all(isinstance(leaf, kinds) for leaf in leaves)

    return {
        key: value
        for group in scope.groups
        for key, value in group.items()
        if isinstance(key, str) and key not in param_groups.MEMBERS
        if not param_groups.is_table(value) and is_numeric(value)
    }


def _is_argument(optimizer: Any, key: str) -> bool:
    kind: type = type(optimizer)
    return not _arguments(kind).isdisjoint((key, key.rstrip(string.digits) + "s"))  # "beta1"


@functools.cache
def _arguments(kind: type) -> set[str]:
    return {
        name
        for base in kind.__mro__
        if inspect.isfunction(constructor := vars(base).get("__init__"))
        for name in inspect.signature(constructor).parameters
    }
