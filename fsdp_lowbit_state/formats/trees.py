"""Nested dicts and lists, as they come out of a file: with saved tensors and opaque objects."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.formats.source import Key
from fsdp_lowbit_state.formats.unpickling import Opaque
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def by_text(node: Mapping[Any, Any]) -> dict[str, Any]:
    """Make strings of the keys, or raise ``ValueError`` if two would then be equal."""
    keys: dict[str, Any] = {}
    for key in node:
        if keys.setdefault(str(key), key) is not key:
            raise ValueError(f"a dict has both {keys[str(key)]!r} and {key!r} as keys")
    return {text: node[key] for text, key in keys.items()}


def leaves(node: Any) -> Iterator[Any]:
    if not isinstance(node, dict | list | tuple):
        yield node
    for _, child in children(node):
        yield from leaves(child)


def tensors(node: Any) -> list[SavedTensor]:
    return [leaf for leaf in leaves(node) if isinstance(leaf, SavedTensor)]


def is_plain(node: Any) -> bool:
    """Whether it can be written again, which an object of some class cannot."""
    if isinstance(node, dict):
        return all(map(is_plain, node.items()))
    if isinstance(node, list | tuple | set | frozenset):
        return all(map(is_plain, node))
    return not isinstance(node, Opaque)


def equal(a: Any, b: Any) -> bool:
    """Compare trees whose tensors have been loaded."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)
    own, other = dict(children(a)), dict(children(b))
    if not (own and other):
        return not (own or other) and a == b
    return own.keys() == other.keys() and all(equal(own[key], other[key]) for key in own)


def with_tensors(node: Any, convert: Callable[[SavedTensor], Any] = SavedTensor.load) -> Any:
    if isinstance(node, dict):
        return type(node)({key: with_tensors(value, convert) for key, value in node.items()})
    if isinstance(node, list | tuple):
        return type(node)(with_tensors(value, convert) for value in node)
    return convert(node) if isinstance(node, SavedTensor) else node


def with_numbers(node: Any) -> Any:
    """Load the tensors, and make numbers of those that have one element."""
    return with_tensors(node, lambda x: x.load().item() if x.numel == 1 else x.load())


def nest(items: Iterable[tuple[Key, Any]]) -> Any:
    """Undo DCP's flattening, in which a number is always the index of a list."""
    branches: dict[Any, list[tuple[Key, Any]]] = {}
    for key, value in items:
        if not key:
            return value
        branches.setdefault(key[0], []).append((key[1:], value))
    if branches and all(isinstance(key, int) for key in branches):
        return [nest(branches[index]) for index in sorted(branches)]
    return {key: nest(branch) for key, branch in branches.items()}
