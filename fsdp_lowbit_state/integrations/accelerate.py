"""Amends accelerate's ``prepare``, ``save_state`` and ``load_state`` for our optimizers.

accelerate has no hook that runs before an FSDP optimizer is loaded, so we wrap its functions.
"""

import functools
from collections.abc import Callable
from typing import Any

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.constants import OPTIMIZER_NAME
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy

from fsdp_lowbit_state.attach import adapter_of
from fsdp_lowbit_state.collective import failing_together
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.integrations import loading, packed
from fsdp_lowbit_state.integrations.accelerate_fsdp import (
    fsdp_patches,
    full_file,
    is_ours,
    optimizer_folder,
    uses_ours,
)
from fsdp_lowbit_state.packed import api, manifest
from fsdp_lowbit_state.patching import Patch, replaced


def _wrap_optimizer(
    original: Callable[..., None],
    self: Any,
    optimizer: Any,
    device_placement: bool = True,
    scaler: Any = None,
) -> None:
    """accelerate would place the state by moving a state dict, all in fp32, to the GPU."""
    if adapter_of(optimizer) is None:
        return original(self, optimizer, device_placement, scaler)
    original(self, optimizer, False, scaler)
    self.device_placement = device_placement
    if device_placement and optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())  # allocates beside each parameter


class _AnyIndex(list[nn.Module]):
    """accelerate takes the i-th model for the i-th optimizer, even if there is only one."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(min(index, len(self) - 1) if isinstance(index, int) else index)


def _save_or_load_state(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not uses_ours(self):
        return original(self, *args, **kwargs)
    if self.distributed_type != accelerate.DistributedType.FSDP and any(
        map(_is_fsdp1, self._models)
    ):
        raise InvalidStateError(
            "The model is sharded by FSDP1, but the Accelerator has no fsdp_plugin, so its "
            "checkpoints hold rank 0's optimizer state alone. Let the Accelerator shard the model."
        )
    module = accelerate.accelerator
    save_rest = functools.partial(
        _save_accelerator_state, module.save_accelerator_state, self._models
    )
    with (
        replaced(self, "_models", _AnyIndex(self._models)),
        replaced(module, "save_accelerator_state", save_rest),
    ):
        return original(self, *args, **kwargs)


def _is_fsdp1(model: nn.Module) -> bool:
    units = FSDP.fsdp_modules(model)
    return any(unit.sharding_strategy != ShardingStrategy.NO_SHARD for unit in units)


def save_packed_optimizers(optimizers: Any, models: Any, folder: Any) -> None:
    """Without FSDP, only the optimizers are packed. The weights stay in their usual files."""
    for index, optimizer in enumerate(optimizers):
        model = loading.owner(optimizer, models)
        api.save(optimizer_folder(folder, index), model, optimizer, weights="none")


def load_packed_optimizers(optimizers: Any, models: Any, folder: Any) -> None:
    for index, optimizer in enumerate(optimizers):
        model = loading.owner(optimizer, models)
        api.load(optimizer_folder(folder, index), model, optimizer, weights="none")


def _save_accelerator_state(
    original: Callable[..., Any],
    models: Any,
    output_dir: str,
    weights: Any,
    optimizers: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if packed.is_wanted(optimizers):
        save_packed_optimizers(optimizers, models, output_dir)
        return original(output_dir, weights, [], *args, **kwargs)
    location = original(output_dir, weights, optimizers, *args, **kwargs)
    if any(map(is_ours, optimizers)):
        packed.retire(optimizer_folder(output_dir))
    return location


def _load_accelerator_state(
    original: Callable[..., Any],
    input_dir: str,
    models: Any,
    optimizers: Any,
    schedulers: Any,
    dataloaders: Any,
    process_index: int,
    scaler: Any,
    map_location: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Without FSDP, keep the fp32 state off the GPU, and see that there is some."""
    others = (schedulers, dataloaders, process_index, scaler)
    if not any(map(is_ours, optimizers)):
        return original(input_dir, models, optimizers, *others, map_location, *args, **kwargs)
    if manifest.is_in(optimizer_folder(input_dir)):
        load_packed_optimizers(optimizers, models, input_dir)
        optimizers = []
    with failing_together():
        for index, optimizer in enumerate(optimizers):
            if adapter_of(optimizer):
                path = full_file(input_dir, OPTIMIZER_NAME, index)
                loading.require_state(optimizer, loading.read_file(path))
        return original(input_dir, models, optimizers, *others, "cpu", *args, **kwargs)


PATCHES = (
    Patch(AcceleratedOptimizer, "__init__", _wrap_optimizer),
    Patch(accelerate.Accelerator, "save_state", _save_or_load_state),
    Patch(accelerate.Accelerator, "load_state", _save_or_load_state),
    Patch(accelerate.accelerator, "load_accelerator_state", _load_accelerator_state),
    *fsdp_patches(accelerate.accelerator),
    *fsdp_patches(accelerate.utils),
)
