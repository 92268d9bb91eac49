"""Wraps a function of another library, where that library offers no hook."""

import functools
import inspect
from collections.abc import Callable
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
