"""Amends the private functions of torch that go around an optimizer's own two methods.

Each amendment applies to `Checkpointable` optimizers alone. Any other gets torch's function.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._optim_utils import _get_fqn_to_fsdp_param_info

from fsdp_lowbit_state import param_groups, portable, saved_state
from fsdp_lowbit_state.adapters.base import Adapter, slots
from fsdp_lowbit_state.algorithms import MASTER
from fsdp_lowbit_state.attach import adapter_of
from fsdp_lowbit_state.collective import failing_together
from fsdp_lowbit_state.moments import host_zeros
from fsdp_lowbit_state.patching import Patch, replaced


def _init_optim_state(original: Callable[..., None], optim: Any) -> None:
    """Skip the step by which ``get_state_dict`` makes an empty optimizer allocate its state.

    That step is counted, and so changes the run (pytorch#164929). We need none for a template.
    """
    if adapter_of(optim) is None:
        original(optim)


def _load_optim_state_dict(
    original: Callable[..., None], model: nn.Module, optimizers: Any, state_dict: Any, info: Any
) -> None:
    """Make ``set_state_dict`` hand over what was saved, and nothing else.

    It would unflatten by the keys of the live state, and so silently drop what it does not find
    there. And it would pour a full state dict into a template, whose values then stand in for any
    moment that is missing or has another name. And it would skip the state of frozen parameters.
    """
    for optimizer in optimizers:
        adapter = adapter_of(optimizer)
        if adapter is None:
            original(model, (optimizer,), state_dict, info)
            continue
        own, options = state_dict, dataclasses.replace(info, flatten_optimizer_state_dict=False)
        if own and "state" not in own:
            own = _unflatten(own, adapter, info.fqn_param_mapping)
        with thawed(optimizer, info.fqn_param_mapping, _names_with_state(own, info)):
            if info.broadcast_from_rank0 and not info.fsdp_modules:
                with failing_together():
                    own = _checked_for_broadcast(model, own, adapter, info)
                for slot in slots(optimizer):
                    if not slot.param.requires_grad:  # none was saved, so its own would stand in
                        portable.restore(adapter, slot, None)
            elif not info.fsdp_modules:
                # We cut our shards out of whole tensors ourselves, which keeps them off the GPU.
                options.full_state_dict = False
            original(model, (optimizer,), own, options)


@contextlib.contextmanager
def thawed(optimizer: Any, names_of: Any, with_state: set[str]) -> Iterator[None]:
    """Have frozen parameters that have saved state pass for trainable, so that it is loaded."""
    with contextlib.ExitStack() as stack:
        for slot in slots(optimizer):
            if not slot.param.requires_grad and not with_state.isdisjoint(names_of[slot.param]):
                stack.enter_context(replaced(slot.param, "requires_grad", True))
        yield


def _names_with_state(state_dict: Any, info: Any) -> set[str]:
    names = [{name for name, entry in (state_dict or {}).get("state", {}).items() if entry}]
    if info.broadcast_from_rank0:
        dist.broadcast_object_list(names, src=0)
    return names[0]


def _checked_for_broadcast(model: nn.Module, state_dict: Any, adapter: Adapter, info: Any) -> Any:
    if dist.get_rank() != 0:
        return {}
    if state_dict:
        state_dict = dcp_state_dict._split_optim_state_dict(
            model, adapter.optimizer, state_dict, info
        )
    shapes = {
        name: slot.param.shape
        for slot in slots(adapter.optimizer)
        for name in info.fqn_param_mapping[slot.param]
    }
    state_dict = portable.whole_state_dict(adapter, state_dict, shapes)
    if adapter.algorithm.has_masters:
        # Or the template's would stand in. Zeros load as "take them from the weights".
        for name in shapes.keys() & state_dict["state"].keys():
            state_dict["state"][name].setdefault(MASTER, host_zeros(shapes[name], torch.float32))
    return state_dict


def _unflatten(flat: Mapping[str, Any], adapter: Adapter, names_of: Any) -> dict[str, Any]:
    state, saved = param_groups.unflatten(flat)
    groups = []
    for group in adapter.optimizer.param_groups:
        names = [name for param in group["params"] for name in names_of[param] if name in saved]
        if group["params"]:
            settings = saved[names[0]] if names else {}
        else:  # flattening keeps nothing of an empty group
            settings = param_groups.to_portable(group, adapter.algorithm, adapter.flags)
        groups.append({**settings, "params": names})
    return {"state": state, "param_groups": groups}


def _optim_state_dict_to_load_impl(
    original: Callable[..., Any], optim_state_dict: Any, model: nn.Module, **kwargs: Any
) -> Any:
    """Check a full state dict, and make it portable, before FSDP1 cuts it into flat ranges.

    FSDP1 would cut a tensor of any shape, and cannot cut codes and scales.
    """
    if (adapter := adapter_of(kwargs.get("optim"))) is not None:
        units, group = _get_fqn_to_fsdp_param_info(model), kwargs.get("group")
        rank0_only = kwargs.get("rank0_only", False)
        with failing_together(group) if rank0_only else contextlib.nullcontext():
            if not rank0_only or dist.get_rank(group) == 0:
                if kwargs.get("full_state_dict", True):
                    shapes = _whole_shapes(units)
                    optim_state_dict = portable.whole_state_dict(adapter, optim_state_dict, shapes)
                optim_state_dict = _with_shared_steps(optim_state_dict, units, adapter)
    return original(optim_state_dict, model, **kwargs)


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

    Trained like that, those that are behind would have had zero gradients.
    """
    state = dict(state_dict["state"])
    if adapter.counts_by_group:  # later, a rank sees only the parameters that it has a shard of
        for group in state_dict["param_groups"]:
            _share_step(state, group["params"], "Each group of this optimizer")
    for unit in _each(units):
        if unit.state._use_orig_params:
            continue
        hint = " FSDP(use_orig_params=True) keeps a count for each parameter."
        _share_step(state, unit.param_indices, "A flat parameter", hint)
        if adapter.algorithm.has_masters:
            with saved_state.naming(next(iter(unit.param_indices)), unit.handle.flat_param.shape):
                saved_state.check_joined_masters(state.get(n, {}) for n in unit.param_indices)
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


def _optim_state_dict_impl(original: Callable[..., Any], **kwargs: Any) -> Any:
    """Let FSDP1 gather for an optimizer that has only some of a unit's parameters.

    Also give each part of a flat parameter its own ``step``. FSDP1 hands out one tensor, in which
    ``dcp.load`` would leave whichever count it read last.
    """
    if adapter_of(kwargs["optim"]) is None:
        return original(**kwargs)
    own = {slot.param for slot in slots(kwargs["optim"]) if slot.param.requires_grad}
    with contextlib.ExitStack() as stack:
        for unit in _each(_get_fqn_to_fsdp_param_info(kwargs["model"])):
            params = set(unit.handle.flat_param._params or ())
            for param in params - own if params & own else ():
                # FSDP1 accepts that a parameter has no state only if it is frozen.
                stack.enter_context(replaced(param, "requires_grad", False))
        state_dict = original(**kwargs)
    for entry in state_dict.get("state", {}).values():
        if isinstance(entry, dict) and isinstance(entry.get("step"), torch.Tensor):
            entry["step"] = entry["step"].clone()
    return state_dict


def _each(units: Mapping[str, Any]) -> Iterable[Any]:
    """FSDP1's units, once each, from its mapping of parameter names to them."""
    return {id(unit): unit for unit in units.values()}.values()


PATCHES = (
    Patch(FullyShardedDataParallel, "_optim_state_dict_impl", _optim_state_dict_impl),
    Patch(dcp_state_dict, "_init_optim_state", _init_optim_state),
    Patch(dcp_state_dict, "_load_optim_state_dict", _load_optim_state_dict),
    Patch(
        FullyShardedDataParallel, "_optim_state_dict_to_load_impl", _optim_state_dict_to_load_impl
    ),
)
