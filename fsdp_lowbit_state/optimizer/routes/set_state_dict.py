"""Patches ``get_state_dict`` and ``set_state_dict``, for protected optimizers alone."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import instances
from fsdp_lowbit_state.further import counters, holders
from fsdp_lowbit_state.optimizer import attach, by_name, history, parameters, templates
from fsdp_lowbit_state.optimizer.routes import exchange, full_state, members
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.schema import param_groups, state_dicts


@upstream.init_optim_state.patch
def _init_optim_state(original: Callable[..., None], optim: Any) -> None:
    """Take torch's step with ``lr=0`` only where it gives a new optimizer its state.

    Without that state, ``dcp.load`` completes the template from the checkpoint's metadata.
    """
    if not attach.is_protected(optim):
        return original(optim)
    if attach.is_portable(optim) or not _is_new(optim):
        return
    groups = [dict(group) for group in optim.param_groups]
    try:
        original(optim)
    except Exception:  # schedule-free must be in train mode, and others need a closure
        for group, before in zip(optim.param_groups, groups, strict=True):
            group.clear()
            group.update(before)
        for slot in slots(optim):
            slot.param.grad = None
        optim.state.clear()


def _is_new(optimizer: Any) -> bool:
    """torch looks only at ``optimizer.state``, and would step one with its state elsewhere."""
    optimizer = holders.unwrap(optimizer)
    if isinstance(optimizer, members.Bare) or vars(optimizer).get("_is_held") or optimizer.state:
        return False
    further = attach.adapter_of(optimizer).further
    return not getattr(further.export_common(), "tensors", ()) and not any(
        history.was_trained(slot.param) or further.live.fields(slot.param, slot.group)
        for slot in slots(optimizer)
    )


@upstream.get_optim_state_dict.patch
def _get_optim_state_dict(
    original: Callable[..., Any], model: nn.Module, optimizers: Any, info: Any
) -> Any:
    """Include wrappers and bundles, mark the result as a template, and record flattened groups."""
    if not (info.handle_optim and any(map(attach.is_protected, optimizers))):
        return original(model, optimizers, info)
    nested = dataclasses.replace(info, flatten_optimizer_state_dict=False)
    without_fsdp1 = functools.partial(_get_without_fsdp1, is_flat=info.flatten_optimizer_state_dict)
    levels = []
    for own in members.all_by_level(optimizers):
        get = original if info.fsdp_modules else without_fsdp1
        state_dict = get(model, tuple(own), nested)
        groups = iter(state_dict.get("param_groups", ()))  # only rank 0 may get a full state dict
        for optimizer in own:
            taken = [group for _, group in zip(optimizer.param_groups, groups, strict=False)]
            if attach.is_protected(optimizer):
                templates.mark(taken, templates.Origin(optimizer, model, info.full_state_dict))
        levels.append(state_dict)
    if info.flatten_optimizer_state_dict:
        levels[0] = _flattened(levels[0]) if levels[0] else {}
    return members.join_levels(levels)


@torch.no_grad()
def _get_without_fsdp1(
    model: nn.Module, optimizers: Sequence[Any], info: Any, is_flat: bool
) -> Any:
    """torch's own function fails on any key of the state that is not a model's parameter."""
    index = parameters.ParameterIndex.of(model, optimizers)
    joined: dict[str, Any] = {"state": {}, "param_groups": []}
    for optimizer in optimizers:
        upstream.init_optim_state(optimizer)
        own = upstream.state_dict_method(optimizer, "state_dict")()
        mesh_groups = _mesh_groups(optimizer)
        if attach.is_protected(optimizer):
            must_compare = counters.changes_settings(attach.adapter_of(optimizer).further.scope)
            own = members.with_common_state_inside(
                optimizer, own, mesh_groups if must_compare else (), only_entries=is_flat
            )
        own = members.with_additions_inside(optimizer, own)
        name_of = {slot.index: by_name.keys_of(slot.param, index)[0] for slot in slots(optimizer)}
        own = state_dicts.renamed(own, name_of)
        if info.full_state_dict and mesh_groups:
            own["state"] = exchange.with_all_bundles(own["state"], mesh_groups)
        joined["state"] |= own["state"]
        joined["param_groups"] += own["param_groups"]
    return upstream.gather_or_offload(joined, info)


def _mesh_groups(optimizer: Any) -> list[dist.ProcessGroup]:
    """This rank's group in each dimension of the largest mesh that a parameter is on."""
    meshes = [x.param.device_mesh for x in slots(optimizer) if isinstance(x.param, DTensor)]
    return max(meshes, key=lambda mesh: mesh.size()).get_all_groups() if meshes else []


def _flattened(state_dict: dict[str, Any]) -> dict[str, Any]:
    """torch flattens the groups. It would refuse lists, strings and None in the state."""
    for group in state_dict["param_groups"]:
        group[param_groups.GROUP_KEY] = next(iter(group["params"]), None)
    return dict(_flat_items("state", state_dict["state"])) | upstream.flatten(
        state_dict | {"state": {}}
    )


def _flat_items(prefix: str, node: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict | list | tuple):
        yield prefix, node
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _flat_items(f"{prefix}.{key}", child)


@upstream.load_optim_state_dict.patch
def _load_optim_state_dict(
    original: Callable[..., None], model: nn.Module, optimizers: Any, state_dict: Any, info: Any
) -> None:
    """Make ``set_state_dict`` hand over what was saved, and nothing else.

    torch unflattens by the keys of the live state, and silently drops the other keys. It copies a
    full state dict into a template, whose stale values then replace any missing moment. It also
    skips the state of frozen parameters, and mixes up empty groups.
    """
    protected = [optimizer for optimizer in optimizers if attach.is_protected(optimizer)]
    if not protected:
        return original(model, optimizers, state_dict, info)

    group = upstream.fsdp1_group(model, info) if upstream.fsdp1_group.applies() else None
    is_fsdp1_on_rank0 = info.fsdp_modules and info.full_state_dict and info.cpu_offload
    rank0_only = info.broadcast_from_rank0 or is_fsdp1_on_rank0
    levels = members.all_by_level(protected)
    for level, own in enumerate(levels):
        index = parameters.ParameterIndex.of(model, own)
        parts: list[Any] = [{} for _ in own]
        is_saved = [True]
        with failing_together(group) if rank0_only else contextlib.nullcontext():
            if not rank0_only or dist.get_rank(group) == 0:
                if info.strict and isinstance(state_dict, Mapping):
                    members.require_all_levels(state_dict.get(state_dicts.HELD, ()), len(levels))
                is_saved = [(saved := members.level_of(state_dict, level, own)) is not None]
                parts = _split(saved, own, index, info) if is_saved[0] or not level else parts
        if rank0_only and level:
            dist.broadcast_object_list(is_saved, group=group, group_src=0)
        for optimizer, part in zip(own, parts, strict=True) if is_saved[0] else ():
            _load(model, optimizer, part, index, info, group)
    if others := tuple(optimizer for optimizer in optimizers if not attach.is_protected(optimizer)):
        original(model, others, state_dict, info)


def _load(
    model: nn.Module,
    optimizer: Any,
    part: Any,
    index: parameters.ParameterIndex,
    info: Any,
    group: dist.ProcessGroup | None,
) -> None:
    if info.fsdp_modules:
        with info.fsdp_context():
            part = FullyShardedDataParallel.optim_state_dict_to_load(
                model, optimizer, part, group=group
            )
    else:
        if info.broadcast_from_rank0:
            part = full_state.broadcast(part, optimizer, index)
        elif not attach.is_portable(optimizer):  # a portable load cuts out its own shards
            part = full_state.shard(part, optimizer, index)
        part = members.with_additions_outside(optimizer, part)
    upstream.state_dict_method(optimizer, "load_state_dict")(state_dict=part)


def _split(
    state_dict: Any, optimizers: Sequence[Optimizer], index: parameters.ParameterIndex, info: Any
) -> list[Mapping[str, Any]]:
    """Each optimizer's part of a state dict that may hold several."""
    if isinstance(state_dict, Mapping) and state_dict and "state" not in state_dict:
        state_dict = state_dicts.unflatten(state_dict, index)
    state_dicts.check_outline(state_dict)
    if not state_dicts.has_names(state_dict):
        return [state_dict] * len(optimizers)

    if info.strict:
        held = dict.fromkeys(slot.param for optimizer in optimizers for slot in slots(optimizer))
        missing = by_name.missing(state_dict, held, index)
        unexpected = by_name.unexpected(state_dict, held, index)
        if unexpected:
            # The same state dict may be passed to each of the model's optimizers in turn.
            for other in instances(Optimizer):
                held |= dict.fromkeys(state_dicts.listed(vars(other).get("param_groups", ())))
            unexpected = by_name.unexpected(state_dict, held, index)
        by_name.refuse_mismatch(missing, unexpected, "StateDictOptions(strict=False)")
    return [by_name.select(state_dict, optimizer, index) for optimizer in optimizers]
