"""Finds the keys that an optimizer may add to its groups while it trains."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from fsdp_lowbit_state.adapters.base import Adapter


def of(adapter: Adapter) -> frozenset[str]:
    """For an optimizer without an adapter, the strings that its methods use."""
    return frozenset() if adapter.is_portable else _in_methods(adapter.further.scope.owners)


@functools.cache
def _in_methods(owners: tuple[type, ...]) -> frozenset[str]:
    members = (x for owner in owners for name, x in vars(owner).items() if name != "__init__")
    functions = filter(inspect.isfunction, map(inspect.unwrap, members))
    return frozenset(text for function in functions for text in _strings(function.__code__))


def _strings(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from _strings(constant.co_consts)
    elif isinstance(constant, tuple):
        for item in constant:
            yield from _strings(item)
