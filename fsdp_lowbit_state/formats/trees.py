"""Walks the nested dicts and lists from a file, whose leaves may be `SavedTensor` or `Opaque`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from fsdp_lowbit_state.formats.parsing.unpickling import Opaque
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

Key = tuple[str | int, ...]  # the path to a node


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def with_string_keys(node: Mapping[Any, Any]) -> dict[str, Any]:
    """Convert a dict's keys to strings. Raise ``ValueError`` if two keys would become equal."""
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


def is_writable(node: Any) -> bool:
    """Whether the tree is free of `Opaque` objects, which cannot be written to a new file."""
    if isinstance(node, dict | list | tuple | set | frozenset):
        return all(map(is_writable, node.items() if isinstance(node, dict) else node))
    return not isinstance(node, Opaque)


def equal(a: Any, b: Any) -> bool:
    """Compare two trees whose tensors have been loaded."""
    if torch.is_tensor(a) or torch.is_tensor(b):
        return torch.is_tensor(a) and torch.is_tensor(b) and torch.equal(a, b)
    in_a, in_b = dict(children(a)), dict(children(b))
    if not (in_a and in_b):
        return not (in_a or in_b) and a == b
    return in_a.keys() == in_b.keys() and all(equal(in_a[key], in_b[key]) for key in in_a)


def load_tensors(node: Any, load: Callable[[SavedTensor], Any] = SavedTensor.load) -> Any:
    if isinstance(node, dict):
        return type(node)({key: load_tensors(value, load) for key, value in node.items()})
    if isinstance(node, list | tuple):
        return type(node)(load_tensors(value, load) for value in node)
    return load(node) if isinstance(node, SavedTensor) else node


def load_numbers(node: Any) -> Any:
    """Like `load_tensors`, but a tensor with one element becomes a Python number."""
    return load_tensors(node, lambda x: x.load().item() if x.numel == 1 else x.load())


def unflatten(items: Iterable[tuple[Key, Any]]) -> Any:
    """Undo DCP's flattening. In DCP's keys, a number is always an index into a list."""
    branches: dict[Any, list[tuple[Key, Any]]] = {}
    for key, value in items:
        if not key:
            return value
        branches.setdefault(key[0], []).append((key[1:], value))
    if branches and all(isinstance(key, int) for key in branches):
        return [unflatten(branches[index]) for index in sorted(branches)]
    return {key: unflatten(branch) for key, branch in branches.items()}
