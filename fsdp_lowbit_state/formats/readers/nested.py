"""Finds the optimizers and the weights among the nested dicts of a checkpoint."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.readers import archive, optimizer_state
from fsdp_lowbit_state.formats.source import Key, Source, dotted
from fsdp_lowbit_state.schema import state_dicts
from fsdp_lowbit_state.schema.names import NameIndex
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_MODEL_KEY = re.compile(r"model(_state(_dict)?)?|state_dict|module|weights|net|network")


def read_torch_file(path: Path) -> Source:
    add(source := Source(path, "torch", [path]), archive.load(path))
    return require_optimizer(source)


def add(source: Source, tree: Any, key: Key = ()) -> None:
    """Sort what ``tree`` holds into the optimizers, the weights and the others of ``source``."""
    found = dict(_optimizers(source, tree, key))
    source.optimizers += [optimizer_state.read(source, *item) for item in found.items()]
    taken, models = set(found), dict(_tensor_dicts(tree, key, set(found)))
    source.models |= models
    trained = NameIndex(str(name) for one in source.optimizers for name in one.parameters)

    def likeness(key: Key) -> tuple[bool, int, bool]:
        last = dotted(key[-1:])
        known = len(trained.match(models[key]))
        return bool(_MODEL_KEY.fullmatch(last)), known, "model" in last

    if models and not source.weights and any(likeness(best := max(models, key=likeness))):
        source.weights, source.weights_key = models[best], best
        taken |= {(*best, name) for name in models[best]} if best == key else {best}
        if sum(any(likeness(other)) for other in models) > 1:
            source.notes.append(f"Of its several models, {dotted(best)!r} counts as the weights.")
    source.others |= _rest(tree, key, taken)


def require_optimizer(source: Source) -> Source:
    if not source.optimizers:
        raise CheckpointError(
            f"{str(source.path)!r} holds no optimizer: nothing in it has 'state' or "
            "'param_groups'. Give the optimizer's file, or the folder of the whole checkpoint."
        )
    return source


def _optimizers(source: Source, node: Any, key: Key) -> Iterator[tuple[Key, Mapping[str, Any]]]:
    if isinstance(node, dict):
        state = node.get("state")
        entries = state.values() if isinstance(state, dict) else ()
        if isinstance(node.get("param_groups"), list | tuple) or any(
            map(optimizer_state.is_entry, entries)
        ):
            yield key, node
            return
        if any(isinstance(name, str) and name.startswith("param_groups.") for name in node):
            source.notes.append("It is flattened, so groups that had equal settings are now one.")
            yield key, _regrouped(node)
            return
    for name, child in trees.children(node):
        yield from _optimizers(source, child, (*key, name))


def _regrouped(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A flattened state dict has settings for each parameter. Equal ones make a group."""
    state_dict = state_dicts.unflatten(flat)
    groups: dict[str, dict[str, Any]] = {}
    for group in state_dict["param_groups"]:
        params = group.pop("params")
        text = repr(trees.with_tensors(group, lambda tensor: tensor.load().tolist()))
        groups.setdefault(text, trees.with_numbers(group) | {"params": []})["params"] += params
    return state_dict | {"param_groups": list(groups.values())}


def _tensor_dicts(node: Any, key: Key, taken: set[Key]) -> Iterator[tuple[Key, dict[str, Any]]]:
    if key in taken:
        return
    tensors = {
        name: value
        for name, value in trees.children(node)
        if isinstance(name, str) and isinstance(value, SavedTensor)
    }
    has_optimizer = any(other[: len(key)] == key for other in taken)
    if tensors and has_optimizer:  # torchtitan has the weights there, with no key of their own
        yield key, tensors
    elif tensors and len(model := {str(name): x for name, x in node.items()}) == len(node):
        yield key, model
    if has_optimizer or not tensors:
        for name, child in trees.children(node):
            yield from _tensor_dicts(child, (*key, name), taken)


def _rest(node: Any, key: Key, taken: set[Key]) -> dict[Key, Any]:
    if key in taken:
        return {}
    if not any(other[: len(key)] == key for other in taken):
        return {key: node}
    children = trees.children(node)
    return {k: v for name, child in children for k, v in _rest(child, (*key, name), taken).items()}
