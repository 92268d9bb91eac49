"""Changes how another library, or Python, behaves: for good, or for the duration of a block."""

import contextlib
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any


class Patch:
    """Routes calls of ``owner.name`` to ``around(original, *args, **kwargs)``."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._replaced: Any = None

    def apply(self) -> None:
        if self._replaced is not None:
            return
        self._replaced = inspect.getattr_static(self._owner, self._name)
        original = getattr(self._owner, self._name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self._around(original, *args, **kwargs)

        is_static = isinstance(self._replaced, staticmethod)
        setattr(self._owner, self._name, staticmethod(patched) if is_static else patched)

    def undo(self) -> None:
        if self._replaced is not None:
            setattr(self._owner, self._name, self._replaced)
            self._replaced = None


class FunctionPatch(Patch):
    """For a module's function, which is also replaced wherever it has been imported by name."""

    def apply(self) -> None:
        super().apply()
        patched = getattr(self._owner, self._name)
        for module in list(sys.modules.values()):
            # Not `getattr`, which would make lazy modules import things.
            if inspect.getattr_static(module, self._name, None) is self._replaced:
                setattr(module, self._name, patched)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the duration of a block."""
    before, was_its_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
        if not was_its_own:  # as a method is not
            vars(owner).pop(name, None)


def instances(kind: type) -> list[Any]:
    """All the live objects of a class, for what a library keeps no list of. It is slow."""
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Our many small objects would set off a full garbage collection, which takes 0.2 s."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
