"""Which classes are an optimizer's own, and which of an object's attributes hold its state."""

import collections
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fsdp_lowbit_state.further import bytecode

# The optimizers of these packages keep nothing in attributes that a resume would need.
_KNOWN_PACKAGES = {
    "builtins",
    "fsdp_lowbit_state",
    "torch",
    "torchao",
    "bitsandbytes",
    "flashoptim",
}
_KNOWN_PACKAGES |= {"transformer_engine"}
_MUTABLE = (Tensor, numpy.ndarray, list, dict, set, bytearray, collections.deque, Iterator)


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


@functools.cache
def own_classes(kind: type, library_class: type = object) -> tuple[type, ...]:
    """The bases of ``kind`` that neither torch nor the adapter of ``library_class`` covers."""
    return tuple(
        base
        for base in kind.__mro__
        if package_of(base) not in _KNOWN_PACKAGES
        and base not in library_class.__mro__
        and "_original" not in vars(base)  # the subclass that `attach` has made
    )


def find_class(name: str, owners: tuple[type, ...]) -> type | None:
    """The class that a checkpoint names, if its objects may be rebuilt for the ``owners``.

    Nothing is imported, and no constructor runs. A file can name only classes that the optimizer's
    own code could use, and none that does anything when an object is dropped.
    """
    module, _, qualified_name = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type) or hasattr(found, "__del__"):
        return None
    if name == "types:SimpleNamespace" or found in torch.serialization.get_safe_globals():
        return found
    if package_of(found) in {"__main__", "__mp_main__", *map(package_of, owners)}:
        return found
    modules = (sys.modules.get(owner.__module__) for owner in owners)
    is_imported = any(x is found for module in modules if module for x in vars(module).values())
    return found if is_imported and package_of(found) not in sys.stdlib_module_names else None


def can_rebuild(kind: type, owners: tuple[type, ...]) -> bool:
    return find_class(name_of(kind), owners) is kind


def is_local(kind: type, owners: tuple[type, ...]) -> bool:
    """Whether the optimizer's own code defines a class in a function, where no name can find it."""
    is_own = package_of(kind) in map(package_of, owners)
    return is_own and "<locals>" in kind.__qualname__ and not hasattr(kind, "__del__")


def state_attributes(holder: Any, owners: tuple[type, ...]) -> dict[str, Any]:
    """The attributes that the methods of ``owners`` may change, unlike a constructor's options.

    An attribute is state if a method assigns or saves it, or uses it and could change it in place.
    """
    uses = bytecode.attributes(owners)
    return {
        name: value
        for name, value in vars(holder).items()
        if name in uses.saved
        or (
            not _is_model(value)  # which is saved by itself
            and name in uses.mentioned
            and (name in uses.assigned or _can_change_in_place(value))
        )
    }


def _is_model(value: Any) -> bool:
    """A module that has only buffers is a helper, such as a running average."""
    if not isinstance(value, nn.Module):
        return False
    return bool(list(value.parameters())) or not list(value.buffers())


def is_assigned(name: str, owners: tuple[type, ...]) -> bool:
    """Whether any method of ``owners`` but the constructor assigns an attribute of this name."""
    return name in bytecode.attributes(owners).assigned


def is_used(name: str, owners: tuple[type, ...]) -> bool:
    """Whether any method of ``owners`` but the constructor uses an attribute of this name."""
    return name in bytecode.attributes(owners).mentioned


def changes_attributes(owners: tuple[type, ...]) -> bool:
    """Whether the methods of ``owners`` assign any attribute after the constructor."""
    return bool(bytecode.attributes(owners).assigned)


def _can_change_in_place(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change_in_place, value))
    return isinstance(value, _MUTABLE) or hasattr(value, "__dict__") or is_generator(value)


def is_generator(value: Any) -> bool:
    """Whether ``value`` is a random number generator of torch or NumPy."""
    return isinstance(value, torch.Generator) or hasattr(value, "bit_generator")
