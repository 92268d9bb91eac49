"""Converts live state, or a library's own full state dict, to portable state.

Portable state has torch's names, is fp32, and is shaped and sharded like each parameter. It lies
on the host, and shares no memory with the live state: ``dcp.load`` writes straight into it before
anything is checked, and ``dcp.async_save`` reads it while training goes on.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import bundles
from fsdp_lowbit_state.optimizer import restoring, templates
from fsdp_lowbit_state.schema import algorithms, flashoptim, param_groups, rules
from fsdp_lowbit_state.tensors import sharding
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment, host_zeros, to_host


@torch.no_grad()
def state_dict(adapter: Adapter, origin: Any) -> dict[str, Any]:
    """Return the optimizer's state dict, marked as a template of ``origin``.

    With an adapter, a trainable parameter that has no state yet gets step 0, zero moments, and its
    weights as the master. That loads as no state again, and gives DCP a complete template.
    """
    optimizer, further = adapter.optimizer, adapter.further
    # As in torch, a parameter that is listed twice goes by its last index.
    slot_of = {slot.param: slot for slot in slots(optimizer)}
    state: dict[Any, Any] = {}
    for param, slot in slot_of.items():
        has_moments = adapter.is_portable and (param.requires_grad or adapter.state(slot))
        fields, bundle = further.export(param, slot.group, slot.name)
        fields = _detached(adapter, fields | bundles.to_keys(bundles.FIELDS, bundle))
        if entry := (_export(adapter, slot) if has_moments else {}) | fields:
            state[slot.index] = entry
    if (bundle := further.export_common()) and slot_of:
        put_common(adapter, state, bundle)
    if not (bundle and "state:" in bundle.nodes):
        state |= copy.deepcopy(further.live.other_keys())

    groups = []
    for group in optimizer.param_groups:
        settings = further.plain_settings(group)
        if adapter.is_portable:
            settings = param_groups.to_state_dict(settings, adapter.algorithm, adapter.flags)
        groups.append(settings | {"params": [slot_of[param].index for param in group["params"]]})
    templates.mark(groups, templates.Origin(origin))
    return {"state": state, "param_groups": groups} | restoring.shard_marks(optimizer)


def put_common(adapter: Adapter, state: dict[Any, Any], bundle: bundles.Bundle | None) -> None:
    """Of a state dict, torch's routes carry only the entries. Any entry will do for the bundle."""
    slot_of = {slot.param: slot for slot in slots(adapter.optimizer)}
    by_index = {slot.index: slot for slot in slot_of.values()}
    index = next((key for key in state if key in by_index), None)
    if index is None:
        index = min(by_index, key=lambda index: not by_index[index].param.requires_grad)
    keys = _detached(adapter, bundles.to_keys(bundles.COMMON, bundle))
    state[index] = state.get(index, {}) | keys


def _detached(adapter: Adapter, fields: dict[str, Any]) -> dict[str, Any]:
    """Copy further state to the host if it is part of portable state. torch itself copies none."""

    def to_cpu(tensor: Tensor) -> Tensor:
        return sharding.sharded_like(tensor, sharding.local(tensor).to("cpu", copy=True))

    convert = to_cpu if adapter.is_portable else lambda x: x.detach() if x.requires_grad else x
    return upstream.tree_map_only(Tensor, convert, fields) if fields else fields


@torch.no_grad()
def whole_state_dict(
    adapter: Adapter, state_dict: Mapping[str, Any], shapes: Mapping[str, torch.Size]
) -> dict[str, Any]:
    """Check a full state dict, keyed by name, and make it portable before torch shards it.

    Args:
        shapes: The whole shape of each parameter. State under any other key is passed on as it is.
    """
    groups = restoring.matching_groups(adapter, state_dict)
    flashoptim.note_shard_counts(state := dict(state_dict["state"]))
    note = {param_groups.NATIVE_MASTERS_KEY: True}
    groups = [{**x, **note} if restoring.has_native_masters(x, state) else x for x in groups]
    for group, live_group in zip(groups, adapter.optimizer.param_groups, strict=True):
        for name in group["params"]:
            if name not in state or name not in shapes:
                continue
            param = torch.empty(shapes[name], device="meta")
            with rules.naming_parameter(name, param.shape):
                own, further = restoring.split_entry(adapter, state[name])
                entry = restoring.read_entry(own, group, live_group, param, adapter.algorithm)
            if entry is None:
                state[name] = {"step": _step_tensor(0)} | _zeros(adapter, live_group, param)
            else:
                moments = {key: _as_portable(moment) for key, moment in entry.moments.items()}
                state[name] = {"step": _step_tensor(entry.step)} | moments
            state[name] |= further
    restoring.read_settings(adapter, groups)
    return {"state": state, "param_groups": groups}


def _export(adapter: Adapter, slot: Slot) -> dict[str, Tensor]:
    if adapter.state(slot):
        (shared, moments), dtype = adapter.export_state(slot), _portable_dtype(slot.param)
        step, shards = shared["step"], {name: to_host(x, dtype) for name, x in moments.items()}
    else:
        step, shards = 0, _zeros(adapter, slot.group, slot.param)
        if adapter.algorithm.has_masters:
            weights = sharding.local(slot.param)
            shards[algorithms.MASTER] = host_zeros(weights.shape, _portable_dtype(weights))
            if not weights.is_meta:
                PlainMoment(shards[algorithms.MASTER]).fill(PlainMoment(weights))
    return {"step": _step_tensor(step)} | {
        name: sharding.sharded_like(slot.param, shard) for name, shard in shards.items()
    }


def _as_portable(moment: Moment) -> Tensor:
    if isinstance(moment, PlainMoment):
        return moment.values.to(_portable_dtype(moment.values))
    return to_host(moment, torch.float32)


def _zeros(adapter: Adapter, group: Mapping[str, Any], param: Tensor) -> dict[str, Tensor]:
    shape, dtype = sharding.local(param).shape, _portable_dtype(param)
    return {name: host_zeros(shape, dtype) for name in adapter.algorithm.required(group)}


def _portable_dtype(param: Tensor) -> torch.dtype:
    """fp32, unless that would lose bits of a float64 or complex parameter's state."""
    return torch.promote_types(param.dtype, torch.float32)


def _step_tensor(step: float) -> Tensor:
    return torch.tensor(step, dtype=torch.float32, device="cpu")
