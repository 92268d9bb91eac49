"""Patches ``get_state_dict`` and ``set_state_dict``, for protected optimizers alone."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import instances
from fsdp_lowbit_state.optimizer import attach, by_name, parameters, templates, wrappers
from fsdp_lowbit_state.optimizer.routes import full_state
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.schema import param_groups, state_dicts


@upstream.init_optim_state.patch
def _init_optim_state(original: Callable[..., None], optim: Any) -> None:
    """Skip the step that allocates state. A portable state dict is complete without it."""
    if not attach.is_portable(optim):
        original(optim)


@upstream.get_optim_state_dict.patch
def _get_optim_state_dict(
    original: Callable[..., Any], model: nn.Module, optimizers: Any, info: Any
) -> Any:
    """Mark the result as a template for DCP, and record the groups that flattening dissolves."""
    if not any(map(attach.is_protected, optimizers)):
        return original(model, optimizers, info)
    nested = dataclasses.replace(info, flatten_optimizer_state_dict=False)
    state_dict = original(model, optimizers, nested)
    if not state_dict or not state_dict["param_groups"]:  # only rank 0 may get a full state dict
        return {} if info.flatten_optimizer_state_dict else state_dict
    groups = iter(state_dict["param_groups"])
    for optimizer in optimizers:
        own = [group for _, group in zip(optimizer.param_groups, groups, strict=False)]
        if attach.is_protected(optimizer):
            templates.mark(
                own, templates.Origin(wrappers.unwrap(optimizer), model, info.full_state_dict)
            )
    if not info.flatten_optimizer_state_dict:
        return state_dict
    for group in state_dict["param_groups"]:
        group[param_groups.GROUP_KEY] = next(iter(group["params"]), None)
    return upstream.flatten(state_dict)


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
    index = parameters.ParameterIndex.of(model)
    with failing_together(group) if rank0_only else contextlib.nullcontext():
        if rank0_only and dist.get_rank(group) != 0:
            parts: list[Any] = [{} for _ in protected]
        else:
            parts = _split(state_dict, protected, index, info)

    for optimizer, part in zip(protected, parts, strict=True):
        if info.fsdp_modules:
            with info.fsdp_context():
                part = FullyShardedDataParallel.optim_state_dict_to_load(
                    model, optimizer, part, group=group
                )
        elif info.broadcast_from_rank0:
            part = full_state.broadcast(part, optimizer, index)
        elif not attach.is_portable(optimizer):  # a portable load cuts out its own shards
            part = full_state.shard(part, optimizer, index)
        upstream.state_dict_method(optimizer, "load_state_dict")(state_dict=part)
    if others := tuple(optimizer for optimizer in optimizers if not attach.is_protected(optimizer)):
        original(model, others, state_dict, info)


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
