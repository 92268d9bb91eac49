"""Reads from an optimizer's methods which attributes and keys they use. It runs none of them."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_SETTING_UP = ("__init__", "__setstate__", "add_param_group", "load_state_dict")


class Attributes(NamedTuple):
    """The names of attributes in the methods of some classes."""

    mentioned: set[str]  # anywhere but in the constructor
    assigned: set[str]  # anywhere but in the constructor
    saved: set[str]  # mentioned in `state_dict` or `load_state_dict`


class Keys(NamedTuple):
    """The strings in the methods of some classes, but for those that set an optimizer up."""

    used: set[str]
    written: set[str]  # as in `x["key"] = y`, `x["key"] += y` and `x["key"].add_(y)`


@functools.cache
def attributes(owners: tuple[type, ...]) -> Attributes:
    found = Attributes(set(), set(), set())
    for method, code in _codes(owners):
        if method == "__setstate__":
            continue
        stores = (x.argval for x in dis.get_instructions(code) if x.opname == "STORE_ATTR")
        by_name = [x for x in code.co_consts if isinstance(x, str) and "setattr" in code.co_names]
        found.assigned.update(stores, by_name)
        found.mentioned.update(code.co_names, by_name)
        found.saved.update(code.co_names if method.endswith("state_dict") else ())
    return found


@functools.cache
def keys(owners: tuple[type, ...]) -> Keys:
    found = Keys(set(), set())
    for code in (code for method, code in _codes(owners) if method not in _SETTING_UP):
        steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opcode not in dis.hasconst:
                continue
            constants = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            found.used.update(x for x in constants if isinstance(x, str))
            if isinstance(step.argval, str) and _writes_item(steps[at + 1 : at + 3]):
                found.written.add(step.argval)
    return found


def _codes(owners: tuple[type, ...]) -> Iterator[tuple[str, CodeType]]:
    """Yield each method's name with each piece of its code that may run after the constructor."""
    for name, member in (item for owner in owners for item in vars(owner).items()):
        function = inspect.unwrap(getattr(member, "fset", None) or member)
        if inspect.isfunction(function):
            # The functions within a constructor are hooks, which run later.
            own = list(_with_inner_functions(function.__code__))[name == "__init__" :]
            yield from ((name, code) for code in _with_helpers(own, function.__globals__))


def _with_helpers(codes: list[CodeType], namespace: dict[str, Any]) -> list[CodeType]:
    """Add the functions of the same module that the code calls. They may get the optimizer."""
    found = list(codes)
    for code in found:
        for helper in map(namespace.get, code.co_names):
            if inspect.isfunction(helper) and helper.__globals__ is namespace:
                found += [x for x in _with_inner_functions(helper.__code__) if x not in found]
    return found


def _with_inner_functions(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_functions(constant)


def _writes_item(following: list[dis.Instruction]) -> bool:
    """Whether the instructions after a constant change the item that has it for a key."""
    match [(step.opname, step.argval) for step in following]:
        case [("STORE_SUBSCR" | "DUP_TOP_TWO", _) | ("COPY", 2), *_]:
            return True
        case [("BINARY_SUBSCR" | "BINARY_OP", _), ("LOAD_METHOD" | "LOAD_ATTR", method)]:
            return method.endswith("_")
    return False
