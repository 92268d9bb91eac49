"""Mends the checkpoints of Megatron-Core's DistributedOptimizer, which offers no hook for it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.package_info import VERSION
from torch import Tensor

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.patching import Patch, replaced

# Whole numbers that exceed every weight by this much are remainders, which reach 32,768.
_FAR_FROM_WEIGHTS = 256


def _set_state(
    original: Callable[..., None], self: DistributedOptimizer, param: Tensor, saved: dict[str, Any]
) -> None:
    # `dp_reshardable` leaves a bool named "padding" among the tensors, and FusedAdam fails on it.
    # 0.17.0 skips what is no tensor in this same method, so the filter can go with 0.16.
    tensors = {key: value for key, value in saved.items() if isinstance(value, Tensor)}
    tensors["param"] = _checked_master(self, param, tensors["param"])
    original(self, param, tensors)


def _checked_master(optimizer: DistributedOptimizer, param: Tensor, master: Tensor) -> Tensor:
    """Return ``master`` as the optimizer keeps it, or refuse it if it is of the other kind.

    `fully_reshardable` saves int16 remainders as fp32, and up to 0.21 does not cast them back.
    Nothing in a checkpoint says which kind it holds, so only the values can.
    """
    if not master.is_floating_point():
        return master
    remainders = master.to(torch.int16)
    is_whole = torch.equal(remainders.to(master.dtype), master)
    keeps_remainders = getattr(optimizer.optimizer, "store_param_remainders", False)
    if keeps_remainders and param.dtype == torch.bfloat16:
        if not is_whole:
            raise _other_kind(param, "whole master weights", "remainders", setting=False)
        return remainders
    if is_whole and master.abs().max() > param.abs().max().item() + _FAR_FROM_WEIGHTS:
        raise _other_kind(param, "remainders", "whole master weights", setting=True)
    return master


def _other_kind(param: Tensor, found: str, expected: str, *, setting: bool) -> InvalidStateError:
    return InvalidStateError(
        f"The checkpoint holds {found} for a parameter of shape {tuple(param.shape)}, but the "
        f"optimizer keeps {expected}. Resume with use_precision_aware_optimizer=True and "
        f"store_param_remainders={setting} in its OptimizerConfig."
    )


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


_FIXES: dict[str, Callable[..., Any]] = {"_set_main_param_and_optimizer_states": _set_state}
if VERSION[:3] < (0, 20, 1):
    _FIXES["sharded_param_state_fully_reshardable"] = _cut_into_parameters

# A release from before one of these methods does not have its fault either.
PATCHES = tuple(
    Patch(DistributedOptimizer, name, around)
    for name, around in _FIXES.items()
    if hasattr(DistributedOptimizer, name)
)
