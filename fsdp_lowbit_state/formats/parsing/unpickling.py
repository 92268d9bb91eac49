"""Reads a pickle without importing or calling anything that it names.

``weights_only`` is not enough. It refuses a whole file because of one argparse namespace, it needs
torchao's classes to be installed under their old names, and it does not cover DCP's metadata.
"""

import functools
import io
import pickle
from collections.abc import Iterable
from typing import Any, ClassVar


class Opaque:
    """Records an object in a pickle without building it. Each class name gets a subclass."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.name.endswith(".getattr"):  # how pickle refers to a nested class
            return _subclass_named(f"{args[0].name}.{args[1]}")
        self = super().__new__(cls)
        self.args, self.items = args, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.items.update(enumerate(values, len(self.items)))

    def __repr__(self) -> str:
        return f"<{self.name}>"


@functools.lru_cache(maxsize=1024)
def _subclass_named(name: str) -> type[Opaque]:
    return type("Opaque", (Opaque,), {"name": name})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Opaque]:
        return _subclass_named(f"{module}.{name}")

    def persistent_load(self, identifier: Any) -> Opaque:
        return _subclass_named("persistent")(*identifier)


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
