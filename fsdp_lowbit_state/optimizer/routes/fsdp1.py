"""Patches how FSDP1 gathers and cuts up the state dict of a protected optimizer."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import ShardingStrategy

from fsdp_lowbit_state.adapters.base import Adapter, slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.further import bundles, holders
from fsdp_lowbit_state.optimizer import attach, by_name, parameters, portable, restoring, templates
from fsdp_lowbit_state.optimizer.routes import fsdp1_fields, members
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.schema import rules, state_dicts


@upstream.fsdp1_gather.patch
def _optim_state_dict_impl(original: Callable[..., Any], **kwargs: Any) -> Any:
    """Gather the state of an optimizer, of the wrappers around it and of those inside it."""
    if not attach.is_protected(optimizer := kwargs["optim"]):
        return original(**kwargs)
    levels, given = [], kwargs["optim_state_dict"]
    for own in members.by_level(optimizer):
        joined: dict[str, Any] = {"state": {}, "param_groups": []}
        for member in own.values():
            local = given if member is holders.unwrap(optimizer) else member.state_dict()
            gathered = _gather(original, kwargs | {"optim": member, "optim_state_dict": local})
            joined["state"] |= gathered.get("state", {})
            joined["param_groups"] += gathered.get("param_groups", ())
        levels.append(joined if joined["param_groups"] else {})
    return members.join_levels(levels)


def _gather(original: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """Let FSDP1 gather state for an optimizer that has state for only some of a unit's parameters.

    Also give each part of a flat parameter its own scalars. FSDP1 hands out one ``step`` tensor,
    in which ``dcp.load`` would leave whichever count it read last.
    """
    optimizer, model = kwargs["optim"], kwargs["model"]
    is_full = kwargs.get("full_state_dict", True)
    local = members.with_common_state_inside(
        optimizer, kwargs["optim_state_dict"], fsdp1_fields.process_groups(model), only_entries=True
    )
    local = members.with_additions_inside(optimizer, local)
    further = fsdp1_fields.Gather(attach.adapter_of(optimizer), model, local["state"])
    own = {slot.param for slot in slots(optimizer)} - further.stateless
    with contextlib.ExitStack() as stack:
        for unit in _distinct(upstream.fsdp1_units(model)):
            params = set(unit.handle.flat_param._params or ())
            for param in params - own if params & own else ():
                # FSDP1 accepts that a parameter has no state only if it is frozen.
                stack.enter_context(replaced(param, "requires_grad", False))
        state_dict = original(**kwargs | {"optim_state_dict": {**local, "state": further.state}})
    state = further.complete(state_dict.get("state", {}), is_full)
    if not state_dict:  # only rank 0 may get a full state dict
        return state_dict
    for name, entry in state.items():
        if isinstance(entry, dict):
            scalars = {k: x.clone() for k, x in entry.items() if type(x) is Tensor and not x.dim()}
            state[name] = entry | scalars
    templates.mark(state_dict["param_groups"], templates.Origin(optimizer, model, is_full))
    return state_dict | {"state": state}


@upstream.fsdp1_scatter.patch
def _optim_state_dict_to_load_impl(
    original: Callable[..., Any], optim_state_dict: Any, model: nn.Module, **kwargs: Any
) -> Any:
    """Check a state dict, and fit it to the optimizer, before FSDP1 cuts it into flat ranges.

    FSDP1 would cut a tensor of any shape, cannot cut codes and scales, and pairs groups by order.
    """
    if not attach.is_protected(optimizer := kwargs.get("optim")):
        return original(optim_state_dict, model, **kwargs)
    group, rank0_only = kwargs.get("group"), kwargs.get("rank0_only", False)
    levels, is_full = members.by_level(optimizer), kwargs.get("full_state_dict", True)
    parts: dict[str, Any] = {}
    aside: dict[str, Any] = {}
    with failing_together(group) if rank0_only else contextlib.nullcontext():
        for level, own in enumerate(levels) if not rank0_only or dist.get_rank(group) == 0 else ():
            saved = members.level_of(optim_state_dict, level, own.values())
            if saved is None and level:
                continue
            state_dicts.check_outline(saved)
            members.require_all_levels(saved.get(state_dicts.HELD, ()), len(levels))
            index = _index_of(model)
            by_name.require_same_parameters(saved, own.values(), index)
            for key, member in own.items():
                parts[key], aside[key] = _fit_to_optimizer(saved, model, member, index, is_full)
    if rank0_only:
        aside = fsdp1_fields.from_first_rank(aside, group)

    local, by_key = {}, {key: member for own in levels for key, member in own.items()}
    for key, member in ((key, by_key[key]) for key in aside):
        own_part = original(parts.get(key, optim_state_dict), model, **kwargs | {"optim": member})
        fsdp1_fields.put_back(attach.adapter_of(member), model, own_part["state"], aside[key])
        local[key] = members.with_additions_outside(member, own_part)
        if member is holders.unwrap(optimizer):
            return local[key]
    return {state_dicts.HELD: local}


def _index_of(model: nn.Module) -> parameters.ParameterIndex:
    spelling, aliases = upstream.fsdp1_names(model), parameters.parameter_names(model)
    return parameters.ParameterIndex(
        {p: own if parameters.is_flat(p) else own + aliases[p] for p, own in spelling.items()}
    )


def _fit_to_optimizer(
    state_dict: Any,
    model: nn.Module,
    optimizer: Any,
    index: parameters.ParameterIndex,
    is_full: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the state dict for FSDP1 to cut, and the fields that must go past it."""
    state_dict = by_name.select(state_dict, optimizer, index)
    units, state = upstream.fsdp1_units(model), state_dict["state"]
    shapes, adapter = _whole_shapes(units), attach.adapter_of(optimizer)
    _check_shapes(adapter, state, shapes, units)
    if adapter.is_portable:
        for keys in index.keys.values():  # the parts of a flat parameter all have state, or none
            if any(key in state for key in keys):
                state |= {key: {} for key in keys if key not in state}
        if not is_full:
            shapes = {name: shape for name, shape in shapes.items() if state.get(name) == {}}
        state_dict = portable.whole_state_dict(adapter, state_dict, shapes)
        state_dict = _with_shared_steps(state_dict, units, adapter)
    return state_dict, fsdp1_fields.set_aside(adapter, state_dict["state"], list(units))


def _check_shapes(
    adapter: Adapter,
    state: Mapping[str, Any],
    shapes: Mapping[str, torch.Size],
    units: Mapping[str, Any],
) -> None:
    for name in (name for name in state if name in shapes):
        if units[name].state.sharding_strategy == ShardingStrategy.NO_SHARD:
            continue
        with rules.naming_parameter(name, shapes[name]):
            for field, value in restoring.split_entry(adapter, state[name])[1].items():
                allowed = ((), shapes[name]) if isinstance(value, Tensor) else ((),)
                for tensor in filter(torch.is_tensor, upstream.tree_leaves(value)):
                    if tensor.size() not in allowed and not bundles.parse_key(field):
                        raise ValueError(
                            f"{field!r} has the shape {list(tensor.size())}, and FSDP1 can shard "
                            "only state that is shaped like its parameter. Resume on the layout "
                            "that saved it."
                        )


def _whole_shapes(units: Mapping[str, Any]) -> dict[str, torch.Size]:
    return {
        name: unit.handle.flat_param._shapes[unit.param_indices[name]]
        for name, unit in units.items()
        if unit.state._fsdp_extension is None  # under tensor parallelism they are not whole
    }


def _with_shared_steps(
    state_dict: Any, units: Mapping[str, Any], adapter: Adapter
) -> dict[str, Any]:
    """Give the parameters that will have one step count the highest of theirs.

    Had they shared the count all along, those that are behind would have had zero gradients.
    """
    state = dict(state_dict["state"])
    if adapter.counts_by_group:  # later, a rank sees only the parameters that it has a shard of
        for group in state_dict["param_groups"]:
            _share_step(state, group["params"], "Each group of this optimizer")
    for unit in _distinct(units):
        if unit.state._use_orig_params:
            continue
        hint = " FSDP(use_orig_params=True) keeps a count for each parameter."
        _share_step(state, unit.param_indices, "A flat parameter", hint)
        parts = [state.get(name, {}) for name in unit.param_indices]
        with rules.naming_parameter(next(iter(unit.param_indices)), unit.handle.flat_param.shape):
            rules.enforce(rules.check_joined_parts(adapter.algorithm, parts))
    return {**state_dict, "state": state}


def _share_step(state: dict[str, Any], names: Iterable[str], owner: str, hint: str = "") -> None:
    steps = {name: state[name]["step"] for name in names if "step" in state.get(name, {})}
    step = max(steps.values(), default=0)
    if behind := [name for name in steps if 0 < steps[name] < step]:
        warnings.warn(
            f"{owner} has one step count, so {behind} move on to step {int(step)}.{hint}",
            stacklevel=1,
        )
    state |= {name: {**state[name], "step": step} for name in steps}


def _distinct(units: Mapping[str, Any]) -> Iterable[Any]:
    """FSDP1's units, once each, from its mapping of parameter names to them."""
    return {id(unit): unit for unit in units.values()}.values()
