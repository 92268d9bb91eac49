"""Rearranges a state dict that names its parameters, to fit the groups of a live optimizer."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state import names, param_groups
from fsdp_lowbit_state.errors import InvalidStateError

_REMEDY = "Build the model and the optimizer as they were when it was saved"


def has_names(state_dict: Mapping[str, Any]) -> bool:
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    return all(isinstance(key, str) for key in keys)


def select(
    state_dict: Mapping[str, Any], optimizer: Optimizer, index: names.Index, *, strict: bool
) -> dict[str, Any]:
    """Return the part of ``state_dict`` that is for ``optimizer``, in the order of its groups.

    Args:
        strict: Refuse a trainable parameter that was not saved.
    """
    saved, live = state_dict["param_groups"], optimizer.param_groups
    listed = {key: at for at, group in enumerate(saved) for key in group["params"]}
    position, state = index.rekey(listed), index.rekey(state_dict["state"])
    members = [[key for p in group["params"] for key in _keys(p, index)] for group in live]
    own = [key for keys in members for key in keys]
    absent = [key for key in own if key not in position and not state.get(key)]
    if strict and (absent := [key for key in absent if index.params[key].requires_grad]):
        raise InvalidStateError(
            f"The checkpoint lacks {len(absent)} of the optimizer's parameters, such as "
            f"{absent[:5]}. {_REMEDY}, or start those afresh with StateDictOptions(strict=False)."
        )

    sources = [[saved[position[key]] for key in keys if key in position] for keys in members]
    # An empty group is known only by its place. Other optimizers' groups may come before these.
    found = [(at, key) for at, keys in enumerate(members) for key in keys if key in position]
    first = next((position[key] - at for at, key in found), 0)
    for at, group in enumerate(saved, start=-first):
        if 0 <= at < len(live) and not group["params"] and not members[at]:
            sources[at] = [group]

    groups = [
        settings | {"params": keys} | {k: group[k] for k in group.keys() & {"param_names"}}
        for settings, keys, group in zip(
            param_groups.regroup(live, sources), members, live, strict=True
        )
    ]
    extras = {k: v for k, v in state_dict["state"].items() if k not in listed and not index.find(k)}
    return {"state": {k: state[k] for k in own if state.get(k)} | extras, "param_groups": groups}


def left_over(
    state_dict: Mapping[str, Any], held: Container[Tensor], index: names.Index
) -> list[str]:
    """The parameters of the model that have saved state, but are not among ``held``."""
    state = index.rekey(state_dict["state"])
    return [key for key, entry in state.items() if entry and index.params[key] not in held]


def refuse_left_over(keys: Sequence[str], option: str = "") -> None:
    if keys:
        raise InvalidStateError(
            f"The checkpoint has state for {len(keys)} parameters that the optimizer does not "
            f"hold, such as {list(keys[:5])}. {_REMEDY}, with every group that was added later"
            + (f", or drop that state with {option}." if option else ".")
        )


def in_live_order(state_dict: Mapping[str, Any], optimizer: Optimizer) -> Mapping[str, Any]:
    """Match by the optimizer's ``param_names``, if it has any and ``state_dict`` has the same.

    Under other names altogether, the state dict is returned as it is, and so loads by order.
    """
    live, saved = optimizer.param_groups, state_dict["param_groups"]
    params, own = _column(live, "params"), _column(live, "param_names")
    keys, given = _column(saved, "params"), _column(saved, "param_names")
    if not len(params) == len(own) == len({*own}):  # names within submodules may repeat
        return state_dict
    index = names.Index({param: [name] for param, name in zip(params, own, strict=True)})

    for labels in (keys, given):
        found = [index.find(label) for label in labels]
        if len(labels) != len(keys) or len(found) != len(own) or {*found} != {*own}:
            continue
        if _sizes(saved) == _sizes(live) and found == own:
            return state_dict
        name_of = dict(zip(map(str, keys), found, strict=True))  # DCP makes strings of numbers
        renamed = {
            "state": {name_of.get(str(k), k): entry for k, entry in state_dict["state"].items()},
            "param_groups": [g | {"params": [name_of[str(k)] for k in g["params"]]} for g in saved],
        }
        return {**state_dict, **select(renamed, optimizer, index, strict=True)}

    pairs = zip(given if len(given) == len(keys) else keys, own, strict=False)
    if moved := [label for label, name in pairs if index.find(label) not in (None, name)]:
        raise InvalidStateError(
            f"The state dict and the optimizer name different parameters, and have {moved[:5]} in "
            f"different places, so it can be loaded neither by name nor by order. {_REMEDY}."
        )
    return state_dict


def unflatten(flat: Mapping[str, Any], index: names.Index) -> dict[str, Any]:
    """Undo ``flatten_optimizer_state_dict``, for the parameters that ``index`` knows."""
    sections: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        if place := split_key(key, index):
            section, name, *outer, last = place
            node = sections[section].setdefault(name, {})
            for part in outer:
                node = node.setdefault(part, {})
            node[last] = value

    # Unless the groups were recorded, every parameter counts as a group of its own.
    groups: dict[str, dict[str, Any]] = defaultdict(lambda: {"params": []})
    for name, settings in sections["param_groups"].items():
        group = groups[settings.pop(param_groups.GROUP_KEY, name)]
        group |= settings | {"params": group["params"]}
        group["params"].append(name)
    return {"state": sections["state"], "param_groups": list(groups.values())}


def split_key(key: str, index: names.Index) -> tuple[str, ...] | None:
    """Split a flattened key into its section, a parameter's name and the path within its entry."""
    section, *parts = key.split(".")
    for end in range(len(parts) - 1, 0, -1) if section in ("state", "param_groups") else ():
        if index.find(name := ".".join(parts[:end])):
            return section, name, *parts[end:]
    return None


def _keys(param: Tensor, index: names.Index) -> Sequence[str]:
    if param not in index.keys:
        raise InvalidStateError(
            f"The optimizer has a parameter of shape {list(param.shape)} that is not in the model, "
            "so it has no name. Pass the whole model, as it is trained."
        )
    return index.keys[param]


def _column(groups: Iterable[Mapping[str, Any]], key: str) -> list[Any]:
    return [item for group in groups for item in group.get(key, ())]


def _sizes(groups: Iterable[Mapping[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
