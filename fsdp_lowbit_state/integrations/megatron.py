"""Fixes the checkpoints of Megatron-Core's DistributedOptimizer, which offers no hook for it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.strategies.torch import MCoreLoadPlanner
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.optimizer.routes.dcp_load import raising_refusals

# Whole numbers that exceed every weight by this much are remainders, which reach 32,768.
_FAR_FROM_WEIGHTS = 256
# A shifted master is recognised by this many of its first elements, among this many weights.
_PROBE, _FARTHEST_SHIFT = 32, 1 << 18


@upstream.megatron_set_state.patch
def _set_state(
    original: Callable[..., None], self: DistributedOptimizer, param: Tensor, saved: dict[str, Any]
) -> None:
    # `dp_reshardable` leaves a bool named "padding" among the tensors, and FusedAdam fails on it.
    # 0.17.0 skips what is no tensor in this same method, so the filter can go with 0.16.
    tensors = {key: value for key, value in saved.items() if isinstance(value, Tensor)}
    tensors["param"] = _checked_master(self, param, tensors["param"])
    original(self, param, tensors)


def _checked_master(optimizer: DistributedOptimizer, param: Tensor, master: Tensor) -> Tensor:
    """Return ``master`` in the optimizer's dtype, or refuse a mix-up of masters and remainders.

    `fully_reshardable` saves int16 remainders as fp32, and up to 0.21 does not cast them back.
    Nothing in such a checkpoint says which kind it holds, so only the values can.
    """
    if not master.is_floating_point():
        return master
    remainders = master.to(torch.int16)
    is_whole = torch.equal(remainders.to(master.dtype), master)
    keeps_remainders = getattr(optimizer.optimizer, "store_param_remainders", False)
    if keeps_remainders and param.dtype == torch.bfloat16:
        if not is_whole:
            raise _other_kind(_describe(param), has_remainders=False)
        return remainders
    if is_whole and master.abs().max() > param.abs().max().item() + _FAR_FROM_WEIGHTS:
        raise _other_kind(_describe(param), has_remainders=True)
    return master


@upstream.megatron_plan.patch
def _plan_load(original: Callable[..., Any], self: MCoreLoadPlanner) -> Any:
    """Refuse a mix-up of masters and remainders in `dp_reshardable`, which a read would cast."""
    for tensor in self.shapes_validation_sharded_tensors:
        saved = self.metadata.state_dict_metadata.get(tensor.key)
        if saved and ".gbuf_idx_" in tensor.key and tensor.key.endswith(".param"):
            has_remainders = saved.properties.dtype == torch.int16
            if has_remainders != (tensor.dtype == torch.int16):
                raise _other_kind(repr(tensor.key), has_remainders=has_remainders)
    return original(self)


def _describe(param: Tensor) -> str:
    return f"a parameter of shape {tuple(param.shape)}"


def _other_kind(where: str, *, has_remainders: bool) -> InvalidStateError:
    kinds = ("remainders", "whole master weights")
    found, expected = kinds if has_remainders else reversed(kinds)
    return InvalidStateError(
        f"The checkpoint holds {found} for {where}, but the optimizer keeps {expected}. Resume "
        f"with use_precision_aware_optimizer=True and store_param_remainders={has_remainders} in "
        "its OptimizerConfig."
    )


@upstream.megatron_load.patch
def _load_parameters(
    original: Callable[..., None], self: DistributedOptimizer, state_dict: dict[Any, Any]
) -> None:
    """Refuse state that was saved out of place, which `_cut_into_parameters` prevents."""
    params = (param for buffer in self.buffers for param in buffer.param_index_map)
    for index, param in enumerate(params):
        entry = state_dict.get(index, {})
        if shift := _shift(entry.get("param", entry.get("fp32_param")), param):
            raise InvalidStateError(
                f"The master weights and the moments of {_describe(param)} were saved {shift} "
                "elements out of place, as Megatron-Core before 0.20.1 does if a bucket ends in "
                "padding. Resume from the model's weights alone, or from a checkpoint that was "
                "saved after fsdp_lowbit_state.enable()."
            )
    original(self, state_dict)


@torch.no_grad()
def _shift(master: Tensor | None, param: Tensor) -> int:
    """How far into the weights ``master`` really begins. 0 also if it is not found there."""
    if master is None or type(param.data) is not Tensor or param.dim() < 2:
        return 0  # quantized weights are too coarse to compare, and a vector's values too alike
    probe, weights = master.flatten()[:_PROBE].float(), param.flatten()[:_FARTHEST_SHIFT]
    if len(probe) < _PROBE or not probe.any():
        return 0
    windows = weights.to(probe.device, torch.float32).unfold(0, _PROBE, 1)
    if torch.allclose(windows[0], probe, rtol=2**-7):
        return 0
    return int(torch.isclose(windows, probe, rtol=2**-7).all(1).int().argmax())


@upstream.megatron_save.patch
def _cut_into_parameters(
    original: Callable[..., Any], self: DistributedOptimizer, *args: Any, **kwargs: Any
) -> Any:
    """Save each parameter's own state, and not a stretch that runs into its neighbour's.

    `fully_reshardable` joins the buckets without the padding at their ends, and then cuts at
    offsets that count it. 0.20.1 subtracts that padding in this same method.
    """
    with contextlib.ExitStack() as stack:
        for buffer in self.buffers:
            stack.enter_context(replaced(buffer, "param_index_map", _unpadded_ranges(buffer)))
        return original(self, *args, **kwargs)


def _unpadded_ranges(buffer: Any) -> dict[Tensor, tuple[int, int, int]]:
    padding = [bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets]
    # All are said to be in bucket 0, so a backport of the fix finds nothing left to subtract.
    return {
        param: (start - sum(padding[:bucket]), end - sum(padding[:bucket]), 0)
        for param, (start, end, bucket) in buffer.param_index_map.items()
    }


upstream.megatron_read.patch(raising_refusals)
