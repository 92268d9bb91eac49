"""Live state to portable state and back. Nothing here communicates.

Portable state has torch's names, is fp32, and is shaped and sharded like each parameter. It lies
on the host, and shares nothing with the live state: ``dcp.load`` writes straight into it before
anything is checked, and ``dcp.async_save`` reads it while training goes on.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state import param_groups, saved_state, sharding, templates
from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.algorithms import MASTER
from fsdp_lowbit_state.errors import UnsupportedOptimizerError
from fsdp_lowbit_state.moments import Moment, PlainMoment, host_zeros, to_host


@torch.no_grad()
def state_dict(adapter: Adapter) -> dict[str, Any]:
    """Return the optimizer's portable state.

    A trainable parameter that has no state yet gets step 0, zero moments and its weights for a
    master, which load as no state again. So a new optimizer gives the template that DCP needs.
    """
    optimizer = adapter.optimizer
    # As in torch, a parameter that is listed twice goes by its last index.
    slot_of = {slot.param: slot for slot in slots(optimizer)}
    state: dict[Any, Any] = {
        slot.index: _export(adapter, slot)
        for slot in slot_of.values()
        if slot.param.requires_grad or adapter.state(slot)
    }
    state |= {k: copy.deepcopy(v) for k, v in optimizer.state.items() if not isinstance(k, Tensor)}
    groups = [
        param_groups.to_state_dict(group, adapter.algorithm, adapter.flags)
        | {"params": [slot_of[param].index for param in group["params"]]}
        for group in optimizer.param_groups
    ]
    templates.mark(groups, templates.Origin(optimizer))
    return {"state": state, "param_groups": groups} | saved_state.shard_marks(optimizer)


@torch.no_grad()
def load_state_dict(adapter: Adapter, state_dict: Mapping[str, Any]) -> None:
    """Check all of ``state_dict``, and only then replace the optimizer's state with it."""
    saved = saved_state.read(adapter, state_dict)
    optimizer = adapter.optimizer
    param_groups.update(optimizer.param_groups, saved.settings)
    for slot, entry in saved.entries:
        restore(adapter, slot, entry)
        if entry and MASTER in entry.moments and saved.native_masters[slot.group_index]:
            adapter.doubt_master(slot)
    for key in [key for key in optimizer.state if not isinstance(key, Tensor)]:
        del optimizer.state[key]
    optimizer.state.update(saved.extras)


@torch.no_grad()
def whole_state_dict(
    adapter: Adapter, state_dict: Mapping[str, Any], shapes: Mapping[str, torch.Size]
) -> dict[str, Any]:
    """Check a full state dict, keyed by name, and make it portable before torch shards it.

    Args:
        shapes: The whole shape of each parameter. State under any other key is passed on as it is.
    """
    groups = saved_state.matching_groups(adapter, state_dict)
    state = dict(state_dict["state"])
    by_text, note = (
        {str(key): x for key, x in state.items()},
        {param_groups.NATIVE_MASTERS_KEY: True},
    )
    groups = [{**x, **note} if saved_state.has_native_masters(x, by_text) else x for x in groups]
    for group, live_group in zip(groups, adapter.optimizer.param_groups, strict=True):
        for name in group["params"]:
            if name not in state or name not in shapes:
                continue
            param = torch.empty(shapes[name], device="meta")
            with saved_state.naming(name, param.shape):
                entry = saved_state.read_entry(
                    state[name], group, live_group, param, adapter.algorithm
                )
            step, moments = entry or _no_state(adapter, live_group, param)
            state[name] = {"step": _step_tensor(step)} | {
                key: _as_portable(moment) for key, moment in moments.items()
            }
    saved_state.read_settings(adapter, groups)
    return {"state": state, "param_groups": groups}


def live_moments(adapter: Adapter, slot: Slot) -> Mapping[str, Moment]:
    """View the moments of a parameter that has state, and refuse it if that is not all of it."""
    expected = adapter.algorithm.moment_names(slot.group)
    try:
        moments = adapter.moments(slot)
        if set(moments) != set(expected):
            raise ValueError(f"expected the moments {list(expected)}, but found {list(moments)}")
    except ValueError as error:
        raise unsupported(adapter.optimizer, slot, str(error)) from None
    return moments


def unsupported(optimizer: Any, slot: Slot, why: str) -> UnsupportedOptimizerError:
    return UnsupportedOptimizerError(
        f"Cannot checkpoint {type(optimizer).__name__} because of parameter "
        f"{slot.name!r} (shape {list(slot.param.shape)}): {why}. "
        "Use a supported optimizer, or describe this one with register_adapter."
    )


def restore(adapter: Adapter, slot: Slot, entry: saved_state.Entry | None) -> None:
    """Replace one parameter's state, in buffers that the optimizer allocates."""
    if entry is None and adapter.can_free(slot):
        adapter.clear(slot)
        return
    step, sources = entry or _no_state(adapter, slot.group, slot.param)
    for name, moment in reallocate(adapter, slot, MASTER in sources).items():
        moment.fill(sources[name], keep_positive=name in adapter.algorithm.second_moments)
    adapter.set_step(slot, step)


def reallocate(adapter: Adapter, slot: Slot, has_master: bool = True) -> Mapping[str, Moment]:
    """Give a parameter the buffers that the optimizer would, and return those to be filled."""
    if adapter.can_free(slot):
        # Dropped rather than reused, since a load without us may have left any type here.
        adapter.clear(slot)
        adapter.allocate(slot)
    moments = dict(adapter.moments(slot))
    if MASTER in moments and not has_master:
        del moments[MASTER]
        adapter.take_master_from_weights(slot)
    return moments


def _export(adapter: Adapter, slot: Slot) -> dict[str, Tensor]:
    if adapter.state(slot):
        dtype, moments = _portable_dtype(slot.param), live_moments(adapter, slot)
        step, shards = adapter.get_step(slot), {k: to_host(m, dtype) for k, m in moments.items()}
    else:
        step, shards = 0, _zeros(adapter, slot.group, slot.param)
        if adapter.algorithm.has_masters:
            weights = sharding.local(slot.param)
            shards[MASTER] = host_zeros(weights.shape, _portable_dtype(weights))
            if not weights.is_meta:
                PlainMoment(shards[MASTER]).fill(PlainMoment(weights))
    return {"step": _step_tensor(step)} | {
        name: sharding.sharded_like(slot.param, shard) for name, shard in shards.items()
    }


def _as_portable(moment: Moment) -> Tensor:
    if isinstance(moment, PlainMoment):
        return moment.values.to(_portable_dtype(moment.values))
    return to_host(moment, torch.float32)


def _zeros(adapter: Adapter, group: Mapping[str, Any], param: Tensor) -> dict[str, Tensor]:
    shape, dtype = sharding.local(param).shape, _portable_dtype(param)
    names = adapter.algorithm.moment_names(group)
    return {name: host_zeros(shape, dtype) for name in names if name != MASTER}


def _no_state(adapter: Adapter, group: Mapping[str, Any], param: Tensor) -> saved_state.Entry:
    zeros = _zeros(adapter, group, param)
    return saved_state.Entry(0, {name: PlainMoment(values) for name, values in zeros.items()})


def _portable_dtype(param: Tensor) -> torch.dtype:
    """fp32, unless that would lose bits of a float64 or complex parameter's state."""
    return torch.promote_types(param.dtype, torch.float32)


def _step_tensor(step: float) -> Tensor:
    return torch.tensor(step, dtype=torch.float32, device="cpu")
