"""Turns the whole tensors of an optimizer's state dict into this rank's shards, without FSDP1."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import bundles
from fsdp_lowbit_state.optimizer import parameters, portable
from fsdp_lowbit_state.optimizer.attach import adapter_of, is_portable
from fsdp_lowbit_state.optimizer.routes import placeholders
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.schema import state_dicts
from fsdp_lowbit_state.tensors import sharding


def broadcast(
    state_dict: Mapping[str, Any], optimizer: Any, index: parameters.ParameterIndex
) -> dict[str, Any]:
    """Send rank 0's ``state_dict`` one tensor at a time. Each rank keeps only its shard."""
    outline: list[Any] = [None]
    with failing_together():
        if dist.get_rank() == 0:
            if is_portable(optimizer):
                shapes = {k: p.shape for k, p in _params(state_dict, optimizer, index).items()}
                state_dict = portable.whole_state_dict(adapter_of(optimizer), state_dict, shapes)
            state = upstream.tree_map_only(Tensor, _outline, state_dict["state"])
            outline = [{"state": state, "param_groups": state_dict["param_groups"]}]
    dist.broadcast_object_list(outline, src=0)

    def fetch(tensor: Tensor) -> Tensor:
        if not tensor.dim():
            return tensor
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=upstream.collective_device())
        dist.broadcast(whole if tensor.is_meta else whole.copy_(tensor), src=0)
        return whole

    return shard(state_dict if dist.get_rank() == 0 else outline[0], optimizer, index, fetch)


def shard(
    state_dict: Mapping[str, Any],
    optimizer: Any,
    index: parameters.ParameterIndex,
    fetch: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> dict[str, Any]:
    """Cut this rank's shards out of the whole tensors, and put them on the host."""
    params, state = _params(state_dict, optimizer, index), state_dict["state"]
    shapes = (
        (params[key], field, tensor.shape)
        for key in state.keys() & params.keys()
        for field, value in (state[key].items() if isinstance(state[key], Mapping) else ())
        if not any(map(bundles.parse_key, state[key]))  # a bundle tells the placements itself
        for tensor in upstream.tree_leaves(value)
        if isinstance(tensor, Tensor) and not isinstance(tensor, DTensor)
    )
    allocate_if_needed(optimizer, shapes)

    def convert(param: Tensor | None, path: placeholders.KeyPath, value: Any) -> Any:
        if type(value) is dict:
            return {key: convert(param, (*path, key), x) for key, x in value.items()}
        if type(value) in (list, tuple):
            return type(value)(convert(param, (*path, i), x) for i, x in enumerate(value))
        if not isinstance(value, Tensor) or isinstance(value, DTensor):
            return value
        whole = fetch(value)
        like = placeholders.sharding_example(optimizer, param, path, whole.shape)
        if not isinstance(like, DTensor):
            return whole if whole is value else whole.cpu()
        part = sharding.cut_shard(whole, like)
        return sharding.sharded_like(like, part.new_empty(part.shape, device="cpu").copy_(part))

    return {**state_dict, "state": {k: convert(params.get(k), (), x) for k, x in state.items()}}


def allocate_if_needed(optimizer: Any, saved: Iterable[tuple[Tensor, Any, torch.Size]]) -> None:
    """Let torch allocate the state, if only that shows how a saved tensor must be sharded.

    Args:
        saved: The parameter, the field and the shape of each tensor in the saved state.
    """
    if not is_portable(optimizer) and any(
        isinstance(param, DTensor) and field != "step" and shape != param.shape
        for param, field, shape in saved
    ):
        upstream.init_optim_state(optimizer)


def _params(
    state_dict: Mapping[str, Any], optimizer: Any, index: parameters.ParameterIndex
) -> dict[Any, Tensor]:
    """The parameter under each key of the state. Numbers go by order, as in torch."""
    if state_dicts.has_names(state_dict):
        return index.params
    keys = state_dicts.listed(state_dict["param_groups"])
    return {key: slot.param for key, slot in zip(keys, slots(optimizer), strict=False)}


def _outline(tensor: Tensor) -> Tensor:
    return tensor.to("meta" if tensor.dim() else "cpu")
