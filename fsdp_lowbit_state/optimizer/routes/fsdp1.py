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
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.optimizer import attach, by_name, parameters, portable, templates, wrappers
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.schema import rules, state_dicts


@upstream.fsdp1_gather.patch
def _optim_state_dict_impl(original: Callable[..., Any], **kwargs: Any) -> Any:
    """Let FSDP1 gather state for an optimizer that has only some of a unit's parameters.

    Also give each part of a flat parameter its own scalars. FSDP1 hands out one ``step`` tensor,
    in which ``dcp.load`` would leave whichever count it read last.
    """
    optimizer, model = kwargs["optim"], kwargs["model"]
    if not attach.is_protected(optimizer):
        return original(**kwargs)
    own = {slot.param for slot in slots(optimizer) if slot.param.requires_grad}
    # Schedule-free leaves empty entries for frozen parameters, which FSDP1 takes for state.
    frozen = {slot.index for slot in slots(optimizer) if slot.param not in own}
    local = kwargs["optim_state_dict"]
    state = {key: entry for key, entry in local["state"].items() if key not in frozen or entry}
    with contextlib.ExitStack() as stack:
        for unit in _distinct(upstream.fsdp1_units(model)):
            params = set(unit.handle.flat_param._params or ())
            for param in params - own if params & own else ():
                # FSDP1 accepts that a parameter has no state only if it is frozen.
                stack.enter_context(replaced(param, "requires_grad", False))
        state_dict = original(**kwargs | {"optim_state_dict": {**local, "state": state}})
    for name, entry in state_dict.get("state", {}).items():
        if isinstance(entry, dict):
            scalars = {k: x.clone() for k, x in entry.items() if type(x) is Tensor and not x.dim()}
            state_dict["state"][name] = entry | scalars
    origin = templates.Origin(
        wrappers.unwrap(optimizer), model, kwargs.get("full_state_dict", True)
    )
    templates.mark(state_dict.get("param_groups", ()), origin)
    return state_dict


@upstream.fsdp1_scatter.patch
def _optim_state_dict_to_load_impl(
    original: Callable[..., Any], optim_state_dict: Any, model: nn.Module, **kwargs: Any
) -> Any:
    """Check a state dict, and fit it to the optimizer, before FSDP1 cuts it into flat ranges.

    FSDP1 would cut a tensor of any shape, cannot cut codes and scales, and pairs groups by order.
    """
    if attach.is_protected(optimizer := kwargs.get("optim")):
        group, rank0_only = kwargs.get("group"), kwargs.get("rank0_only", False)
        with failing_together(group) if rank0_only else contextlib.nullcontext():
            if not rank0_only or dist.get_rank(group) == 0:
                is_full = kwargs.get("full_state_dict", True)
                optim_state_dict = _fit_to_optimizer(optim_state_dict, model, optimizer, is_full)
    return original(optim_state_dict, model, **kwargs)


def _fit_to_optimizer(
    state_dict: Any, model: nn.Module, optimizer: Any, is_full: bool
) -> dict[str, Any]:
    state_dicts.check_outline(state_dict)
    spelling, aliases = upstream.fsdp1_names(model), parameters.parameter_names(model)
    index = parameters.ParameterIndex(
        {p: own if parameters.is_flat(p) else own + aliases[p] for p, own in spelling.items()}
    )
    by_name.require_same_parameters(state_dict, optimizer, index)
    state_dict = by_name.select(state_dict, optimizer, index)

    units, state = upstream.fsdp1_units(model), state_dict["state"]
    shapes = _whole_shapes(units)
    if not attach.is_portable(optimizer):
        _check_shapes(state, shapes, units)
        return state_dict
    for keys in index.keys.values():  # the parts of a flat parameter must all have state, or none
        if any(key in state for key in keys):
            state |= {key: {} for key in keys if key not in state}
    if not is_full:
        shapes = {name: shape for name, shape in shapes.items() if state.get(name) == {}}
    adapter = attach.adapter_of(optimizer)
    state_dict = portable.whole_state_dict(adapter, state_dict, shapes)
    return _with_shared_steps(state_dict, units, adapter)


def _check_shapes(
    state: Mapping[str, Any], shapes: Mapping[str, torch.Size], units: Mapping[str, Any]
) -> None:
    for name in (name for name in state if name in shapes):
        if units[name].state.sharding_strategy == ShardingStrategy.NO_SHARD:
            continue
        for field, value in state[name].items():
            if isinstance(value, Tensor) and value.size() not in ((), shapes[name]):
                raise InvalidStateError(
                    f"Cannot load the state of parameter {name!r} (shape {list(shapes[name])}): "
                    f"{field!r} has the shape {list(value.size())}, and FSDP1 can shard only state "
                    "that is shaped like its parameter. Resume on the layout that saved it."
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
