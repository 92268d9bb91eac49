"""Amends the private functions of torch that go around an optimizer's own two methods.

Each amendment applies to protected optimizers alone. Any other gets torch's function.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from fsdp_lowbit_state import (
    by_name,
    dcp_patches,
    fsdp1_patches,
    full_state,
    names,
    param_groups,
    saved_state,
    templates,
)
from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.attach import adapter_of, is_protected, unwrap
from fsdp_lowbit_state.collective import failing_together
from fsdp_lowbit_state.patching import Patch, instances


def _init_optim_state(original: Callable[..., None], optim: Any) -> None:
    """Skip the step by which ``get_state_dict`` makes an empty optimizer allocate its state.

    That step is counted, and so changes the run (pytorch#164929). An adapter needs none.
    """
    if adapter_of(optim) is None:
        original(optim)


def _get_optim_state_dict(
    original: Callable[..., Any], model: nn.Module, optimizers: Any, info: Any
) -> Any:
    """Mark the result as a template for DCP, and record the groups that flattening dissolves."""
    if not any(map(is_protected, optimizers)):
        return original(model, optimizers, info)
    nested = dataclasses.replace(info, flatten_optimizer_state_dict=False)
    state_dict = original(model, optimizers, nested)
    if not state_dict or not state_dict["param_groups"]:  # which only rank 0 may have
        return {} if info.flatten_optimizer_state_dict else state_dict
    groups = iter(state_dict["param_groups"])
    for optimizer in optimizers:
        own = [group for _, group in zip(optimizer.param_groups, groups, strict=False)]
        if is_protected(optimizer):
            templates.mark(own, templates.Origin(unwrap(optimizer), model, info.full_state_dict))
    if not info.flatten_optimizer_state_dict:
        return state_dict
    for group in state_dict["param_groups"]:
        group[param_groups.GROUP_KEY] = next(iter(group["params"]), None)
    return dcp_state_dict._flatten_optim_state_dict(state_dict)


def _load_optim_state_dict(
    original: Callable[..., None], model: nn.Module, optimizers: Any, state_dict: Any, info: Any
) -> None:
    """Make ``set_state_dict`` hand over what was saved, and nothing else.

    It would unflatten by the keys of the live state, and so silently drop what it does not find
    there. It would pour a full state dict into a template, whose values then stand in for any
    moment that is missing. It would skip the state of frozen parameters, and mix up empty groups.
    """
    protected = [optimizer for optimizer in optimizers if is_protected(optimizer)]
    if not protected:
        return original(model, optimizers, state_dict, info)

    group = _fsdp1_group(model, info)
    is_fsdp1_on_rank0 = info.fsdp_modules and info.full_state_dict and info.cpu_offload
    rank0_only = info.broadcast_from_rank0 or is_fsdp1_on_rank0
    index = names.Index(names.of_parameters(model))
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
        elif adapter_of(optimizer) is None:  # an adapter cuts its own shards out of whole tensors
            part = full_state.shard(part, optimizer, index)
        dcp_state_dict._state_dict_fn(optimizer, "load_state_dict")(state_dict=part)
    if others := tuple(optimizer for optimizer in optimizers if not is_protected(optimizer)):
        original(model, others, state_dict, info)


def _fsdp1_group(model: nn.Module, info: Any) -> dist.ProcessGroup | None:
    """The group on which torch would convert FSDP1's state. Older releases use the default."""
    find = getattr(dcp_state_dict, "_get_fsdp_process_group", None)
    return find(model, info) if find else None


def _split(
    state_dict: Any, optimizers: Sequence[Optimizer], index: names.Index, info: Any
) -> list[Mapping[str, Any]]:
    """Each optimizer's part of a state dict that may hold several."""
    if isinstance(state_dict, Mapping) and state_dict and "state" not in state_dict:
        state_dict = by_name.unflatten(state_dict, index)
    saved_state.saved_groups(state_dict)
    if not by_name.has_names(state_dict):
        return [state_dict] * len(optimizers)

    held = {slot.param for optimizer in optimizers for slot in slots(optimizer)}
    if info.strict and by_name.left_over(state_dict, held, index):
        # The same state dict may be passed to each of the model's optimizers in turn.
        for other in instances(Optimizer):
            held.update(p for group in vars(other).get("param_groups", ()) for p in group["params"])
        left_over = by_name.left_over(state_dict, held, index)
        by_name.refuse_left_over(left_over, "StateDictOptions(strict=False)")
    return [by_name.select(state_dict, x, index, strict=info.strict) for x in optimizers]


PATCHES = (
    Patch(dcp_state_dict, "_init_optim_state", _init_optim_state),
    Patch(dcp_state_dict, "_get_optim_state_dict", _get_optim_state_dict),
    Patch(dcp_state_dict, "_load_optim_state_dict", _load_optim_state_dict),
    *fsdp1_patches.PATCHES,
    *dcp_patches.PATCHES,
)
