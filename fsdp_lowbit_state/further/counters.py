"""Tells the settings in a parameter group from the state that some optimizers keep there too."""

import dis
import functools
import inspect
import string
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import numpy
from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import holders
from fsdp_lowbit_state.further.encoding import Scope
from fsdp_lowbit_state.schema import algorithms, flashoptim, param_groups

_SETTING_UP = ("__init__", "__setstate__", "add_param_group", "load_state_dict")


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
    numbers, code = _numbers(scope), keys_in_code(scope.owners)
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
    return (_numbers(scope).keys() & keys_in_code(scope.owners).used) - own_counters(scope)


def changes_settings(scope: Scope) -> bool:
    """Whether a step may write one of the `used_settings`."""
    return not used_settings(scope).isdisjoint(keys_in_code(scope.owners).written)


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


class Keys(NamedTuple):
    """The strings in the methods of some classes, but for those that set an optimizer up."""

    used: set[str]
    written: set[str]  # as in `x["key"] = y`, `x["key"] += y` and `x["key"].add_(y)`


@functools.cache
def keys_in_code(owners: tuple[type, ...]) -> Keys:
    keys = Keys(set(), set())
    for name, member in (item for owner in owners for item in vars(owner).items()):
        if name in _SETTING_UP or not inspect.isfunction(function := inspect.unwrap(member)):
            continue
        steps = list(_instructions(function.__code__))
        for at, step in enumerate(steps):
            if step.opcode not in dis.hasconst:
                continue
            constants = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            keys.used.update(x for x in constants if isinstance(x, str))
            if isinstance(step.argval, str) and _writes_item(steps[at + 1 : at + 3]):
                keys.written.add(step.argval)
    return keys


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _writes_item(following: list[dis.Instruction]) -> bool:
    """Whether the instructions after a constant change the item that has it for a key."""
    match [(step.opname, step.argval) for step in following]:
        case [("STORE_SUBSCR" | "DUP_TOP_TWO", _) | ("COPY", 2), *_]:
            return True
        case [("BINARY_SUBSCR" | "BINARY_OP", _), ("LOAD_METHOD" | "LOAD_ATTR", method)]:
            return method.endswith("_")
    return False
