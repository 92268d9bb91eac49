"""Replaces attributes of other libraries, either for good or for the duration of a block."""

import contextlib
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the duration of a block."""
    before, was_its_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
        if not was_its_own:  # a method, for example, belongs to the class
            vars(owner).pop(name, None)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Route calls of ``owner.name`` to ``around(original, ...)``, and return a way to undo that.

    A module's function is also replaced in every module that has imported it by name.
    """
    stored, original = inspect.getattr_static(owner, name), getattr(owner, name)
    is_active = True

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    # `vars` instead of `getattr`, which would make lazy modules import things.
    modules = list(sys.modules.values()) if inspect.ismodule(owner) else []
    importers = [
        x for x in modules if issubclass(type(x), ModuleType) and vars(x).get(name) is stored
    ]
    for holder in (owner, *importers):
        setattr(
            holder, name, staticmethod(patched) if isinstance(stored, staticmethod) else patched
        )

    def undo() -> None:
        nonlocal is_active
        is_active = False  # another library may have wrapped our function, and its wrapper stays
        for holder in (owner, *importers):
            if getattr(holder, name) is patched:
                setattr(holder, name, stored)

    return undo


def instances(kind: type) -> list[Any]:
    """Find all the live objects of a class, where its library keeps no list of them. Slow."""
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]
