"""Splits a checkpoint's nested dicts into the optimizers, the weights and the other entries."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.parsing import optimizer_state
from fsdp_lowbit_state.formats.source import SavedOptimizer, Source
from fsdp_lowbit_state.formats.trees import Key
from fsdp_lowbit_state.schema import names, state_dicts
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_MODEL_KEY = re.compile(r"model(_state(_dict)?)?|state_dict|module|weights|net|network")
_FLAT_PREFIXES = ("state.", "param_groups.")


def add(source: Source, tree: Any, key: Key = ()) -> None:
    """Add the contents of ``tree``, which is at ``key`` in the checkpoint, to ``source``."""
    optimizers = dict(_find_optimizers(tree, key))
    source.optimizers += [_read_optimizer(source, *item) for item in optimizers.items()]
    taken = set(optimizers)
    source.models |= (models := dict(_find_models(tree, key, taken)))
    trained = names.NameIndex(str(name) for x in source.optimizers for name in x.parameters)

    def weights_score(key: Key) -> tuple[bool, int, bool]:
        last = trees.dotted(key[-1:])
        return bool(_MODEL_KEY.fullmatch(last)), len(trained.match(models[key])), "model" in last

    if not source.weights and (likely := [model for model in models if any(weights_score(model))]):
        best = max(likely, key=weights_score)
        source.weights, source.weights_key = models[best], best
        taken |= {(*best, name) for name in models[best]} if best == key else {best}
        if len(likely) > 1:
            source.notes.append(f"Of several models, {trees.dotted(best)!r} counts as the weights.")
    source.others.update(_other_entries(tree, key, taken))


def _find_optimizers(node: Any, key: Key) -> Iterator[tuple[Key, dict[str, Any]]]:
    fields = node if isinstance(node, dict) else {}
    entries = state.values() if isinstance(state := fields.get("state"), dict) else ()
    has_groups = isinstance(fields.get("param_groups"), list | tuple)
    if has_groups or any(map(optimizer_state.is_entry, entries)) or _flat_groups(fields):
        yield key, node
    else:
        for name, child in trees.children(node):
            yield from _find_optimizers(child, (*key, name))


def _flat_groups(state_dict: Mapping[Any, Any]) -> dict[str, Any]:
    return {key: x for key, x in state_dict.items() if str(key).startswith("param_groups.")}


def _read_optimizer(source: Source, key: Key, state_dict: dict[str, Any]) -> SavedOptimizer:
    if "param_groups" in state_dict or not (flat_groups := _flat_groups(state_dict)):
        return optimizer_state.read(source, key, state_dict)
    source.notes.append("The state dict is flattened, so groups with equal settings count as one.")
    rest = {k: x for k, x in state_dict.items() if not str(k).startswith(_FLAT_PREFIXES)}
    flat = {k: x for k, x in state_dict.items() if k not in rest}
    optimizer = optimizer_state.read(source, key, rest | _unflatten(flat))
    optimizer.flat_groups = flat_groups
    return optimizer


def _unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A flattened state dict has settings for each parameter. Group those with equal settings."""
    state_dict = state_dicts.unflatten(flat)
    groups: dict[str, dict[str, Any]] = {}
    for group in state_dict["param_groups"]:
        params = group.pop("params")
        text = repr(trees.load_tensors(group, lambda tensor: tensor.load().tolist()))
        first = groups.setdefault(text, optimizer_state.load_group(group) | {"params": []})
        first["params"] += params
    return state_dict | {"param_groups": list(groups.values())}


def _find_models(node: Any, key: Key, optimizers: set[Key]) -> Iterator[tuple[Key, dict[str, Any]]]:
    """Yield each dict of tensors outside the optimizers."""
    if key in optimizers:
        return
    children = dict(trees.children(node))
    tensors = {k: x for k, x in children.items() if type(k) is str and isinstance(x, SavedTensor)}
    holds_model = any(_MODEL_KEY.fullmatch(str(k)) and type(x) is dict for k, x in children.items())
    if tensors and not holds_model and not any(other[: len(key)] == key for other in optimizers):
        if len(model := {str(name): x for name, x in children.items()}) == len(children):
            yield key, model
        return
    if tensors:  # torchtitan saves the weights beside the optimizer, without a key of their own
        yield key, tensors
    for name, child in children.items():
        yield from _find_models(child, (*key, name), optimizers)


def _other_entries(node: Any, key: Key, taken: set[Key]) -> Iterator[tuple[Key, Any]]:
    """Yield the largest subtrees that contain none of the ``taken`` keys."""
    if key in taken:
        return
    if not any(other[: len(key)] == key for other in taken):
        yield key, node
    else:
        for name, child in trees.children(node):
            yield from _other_entries(child, (*key, name), taken)
