"""Rearranges a state dict that names its parameters, to fit the groups of a live optimizer."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.optimizer.parameters import ParameterIndex
from fsdp_lowbit_state.schema import param_groups, state_dicts


def select(
    state_dict: Mapping[str, Any], optimizer: Optimizer, index: ParameterIndex
) -> dict[str, Any]:
    """Return the part of ``state_dict`` that is for ``optimizer``, in the order of its groups."""
    saved, live = state_dict["param_groups"], optimizer.param_groups
    listed = {key: at for at, group in enumerate(saved) for key in group["params"]}
    position, state = index.rekey(listed), index.rekey(state_dict["state"])
    members = [[key for p in group["params"] for key in keys_of(p, index)] for group in live]

    sources = [[saved[position[key]] for key in keys if key in position] for keys in members]
    # An empty group is known only by its place. Other optimizers' groups may come before these.
    found = [(at, key) for at, keys in enumerate(members) for key in keys if key in position]
    first = next((position[key] - at for at, key in found), 0)
    for at, group in enumerate(saved, start=-first):
        if 0 <= at < len(live) and not group["params"] and not members[at]:
            sources[at] = [group]

    settings = param_groups.regroup(live, sources)
    groups = [
        own | {"params": keys} | {k: group[k] for k in group.keys() & {"param_names"}}
        for own, keys, group in zip(settings, members, live, strict=True)
    ]
    entries = {key: state[key] for keys in members for key in keys if state.get(key)}
    extras = {k: v for k, v in state_dict["state"].items() if k not in listed and k not in index}
    return {"state": entries | extras, "param_groups": groups}


def missing(
    state_dict: Mapping[str, Any], params: Iterable[Tensor], index: ParameterIndex
) -> list[str]:
    """The names of the trainable ``params`` that were not saved."""
    with_state = [key for key, x in state_dict["state"].items() if isinstance(x, Mapping) and x]
    saved = set(
        index.match([*state_dicts.listed(state_dict["param_groups"]), *with_state]).values()
    )
    return [key for p in params if p.requires_grad for key in keys_of(p, index) if key not in saved]


def unexpected(
    state_dict: Mapping[str, Any], params: Container[Tensor], index: ParameterIndex
) -> list[str]:
    """The names of the model's parameters that have saved state, but are not among ``params``."""
    state = index.rekey(state_dict["state"])
    return [key for key, entry in state.items() if entry and index.params[key] not in params]


def require_same_parameters(
    state_dict: Mapping[str, Any], optimizers: Iterable[Optimizer], index: ParameterIndex
) -> None:
    """For a state dict that must be these optimizers' alone."""
    held = dict.fromkeys(p for own in optimizers for p in state_dicts.listed(own.param_groups))
    known = index.match(listed := state_dicts.listed(state_dict["param_groups"]))
    strangers = [key for key in listed if key not in known and state_dict["state"].get(key)]
    refuse_mismatch(
        missing(state_dict, held, index), unexpected(state_dict, held, index) + strangers
    )


def refuse_mismatch(missing: Sequence[str], unexpected: Sequence[str], option: str = "") -> None:
    """Raise if any names are given. ``option`` is how the user can allow the mismatch."""
    text = ""
    if missing:
        text += f" It lacks {len(missing)} of the optimizer's parameters, such as {missing[:5]}."
    if unexpected:
        text += (
            f" It has state for {len(unexpected)} parameters that the optimizer does not hold, "
            f"such as {unexpected[:5]}."
        )
    if text:
        allow = f", or load only what matches with {option}" if option else ""
        raise InvalidStateError(
            f"The checkpoint does not match the optimizer.{text} Give the optimizer the parameters "
            f"that it had at the save, including any group that was added during training{allow}."
        )


def in_live_order(state_dict: Mapping[str, Any], optimizer: Optimizer) -> Mapping[str, Any]:
    """Match by the optimizer's ``param_names``, if it has any and ``state_dict`` has the same.

    Under other names altogether, the state dict is returned as it is, and so loads by order.
    """
    live, saved = optimizer.param_groups, state_dict["param_groups"]
    params, own = state_dicts.listed(live), state_dicts.listed(live, "param_names")
    keys, given = state_dicts.listed(saved), state_dicts.listed(saved, "param_names")
    if not len(params) == len(own) == len({*own}):  # names within submodules may repeat
        return state_dict
    index = ParameterIndex({param: [name] for param, name in zip(params, own, strict=True)})

    for labels in (keys, given):
        found: list[Any] = list(map(index.match(labels).get, labels))
        if len(labels) != len(keys) or len(found) != len(own) or {*found} != {*own}:
            continue
        if found == own and [len(g["params"]) for g in saved] == [len(g["params"]) for g in live]:
            return state_dict
        renamed = state_dicts.renamed(state_dict, dict(zip(keys, found, strict=True)))
        return {**state_dict, **select(renamed, optimizer, index)}

    matches = index.match(labels := given if len(given) == len(keys) else keys)
    if moved := [x for x, name in zip(labels, own, strict=False) if matches.get(x, name) != name]:
        raise InvalidStateError(
            f"The state dict and the optimizer name different parameters, and have {moved[:5]} in "
            "different places, so it can be loaded neither by name nor by order. Give the "
            "optimizer the parameters that it had at the save."
        )
    return state_dict


def keys_of(param: Tensor, index: ParameterIndex) -> Sequence[str]:
    if param not in index.keys:
        raise InvalidStateError(
            f"The optimizer has a parameter of shape {list(param.shape)} that is not in the model, "
            "so it has no name. Pass the whole model, as it is trained."
        )
    return index.keys[param]
