"""Patches accelerate's ``prepare``, ``save_state`` and ``load_state`` for our optimizers.

accelerate has no hook that runs before an FSDP optimizer is loaded, so we wrap its functions.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import accelerate
from accelerate.utils.constants import OPTIMIZER_NAME
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.tensor import DTensor

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.formats import unfinished
from fsdp_lowbit_state.further import holders
from fsdp_lowbit_state.integrations import accelerate_fsdp, folders, loading, switch
from fsdp_lowbit_state.optimizer import attach
from fsdp_lowbit_state.packed import api, catalog
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.storage.files import PathLike, local_path


@upstream.wrap_optimizer.patch
def _wrap_optimizer(
    original: Callable[..., None],
    self: Any,
    optimizer: Any,
    device_placement: bool = True,
    scaler: Any = None,
) -> None:
    """accelerate would place the state by moving a state dict, all in fp32, to the GPU."""
    if not attach.is_protected(optimizer):
        return original(self, optimizer, device_placement, scaler)
    original(self, optimizer, False, scaler)
    self.device_placement = device_placement
    for member in holders.members(optimizer) if device_placement else ():
        if holders.own_state(member):  # a load allocates beside each parameter
            attach.set_state(member, attach.get_state(member))


class _AnyIndex(list[nn.Module]):
    """accelerate takes the i-th model for the i-th optimizer, even if there is only one."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(min(index, len(self) - 1) if isinstance(index, int) else index)


@upstream.save_state.patch
def _save_state(
    original: Callable[..., Any],
    self: Any,
    output_dir: PathLike | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not accelerate_fsdp.has_protected_optimizer(self):
        return original(self, output_dir, *args, **kwargs)
    with _patched_for(self):
        # With automatic naming, accelerate picks a new folder and refuses one that exists.
        if output_dir is None or self.project_configuration.automatic_checkpoint_naming:
            return original(self, output_dir, *args, **kwargs)
        with unfinished.marked(folder := local_path(output_dir)):
            return original(self, str(folder), *args, **kwargs)


@upstream.load_state.patch
def _load_state(
    original: Callable[..., Any],
    self: Any,
    input_dir: PathLike | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not accelerate_fsdp.has_protected_optimizer(self):
        return original(self, input_dir, *args, **kwargs)
    if input_dir is not None:
        input_dir = str(folder := local_path(input_dir))
        unfinished.require_finished_on_all_ranks(folder)
    with _patched_for(self):
        return original(self, input_dir, *args, **kwargs)


@contextlib.contextmanager
def _patched_for(accelerator: Any) -> Iterator[None]:
    require_known_sharding(accelerator, accelerator._models, accelerator._optimizers)
    module = accelerate.accelerator
    save_rest = functools.partial(
        _save_accelerator_state, module.save_accelerator_state, accelerator._models
    )
    with (
        replaced(accelerator, "_models", _AnyIndex(accelerator._models)),
        replaced(module, "save_accelerator_state", save_rest),
    ):
        yield


def require_known_sharding(
    accelerator: Any, models: Sequence[nn.Module], optimizers: Sequence[Any]
) -> None:
    """Without a plugin, accelerate assumes that all ranks have rank 0's state."""
    if accelerator.distributed_type.name in ("FSDP", *switch.OTHER_ENGINES):
        return
    params: list[Any] = [param for model in models for param in model.parameters()]
    params += [slot.param for optimizer in optimizers for slot in slots(optimizer)]
    if any(map(_is_fsdp1, models)) or any(map(_is_sharded, params)):
        raise InvalidStateError(
            "The model is sharded, but the Accelerator has no fsdp_plugin, so its checkpoints "
            "would hold rank 0's weights and rank 0's optimizer state alone. Let the Accelerator "
            "shard the model, or use fsdp_lowbit_state.save and load."
        )


def _is_fsdp1(model: nn.Module) -> bool:
    units = FSDP.fsdp_modules(model)
    return any(unit.sharding_strategy != ShardingStrategy.NO_SHARD for unit in units)


def _is_sharded(param: Any) -> bool:
    return isinstance(param, DTensor) and any(
        not placement.is_replicate() and param.device_mesh.size(dim) > 1
        for dim, placement in enumerate(param.placements)
    )


def has_portable_state(optimizer: Any) -> bool:
    """Whether the state dict is sure to have torch's usual structure."""
    return attach.is_portable(optimizer) and not attach.has_own_methods(holders.unwrap(optimizer))


def save_packed_optimizers(optimizers: Any, models: Any, folder: Any) -> None:
    """Without FSDP, only the optimizers are packed. The weights stay in their usual files."""
    for index, optimizer in enumerate(optimizers):
        model = loading.owner(optimizer, models)
        api.save(accelerate_fsdp.optimizer_folder(folder, index), model, optimizer, weights="none")


def load_packed_optimizers(optimizers: Any, models: Any, folder: Any) -> None:
    for index, optimizer in enumerate(optimizers):
        model = loading.owner(optimizer, models)
        api.load(accelerate_fsdp.optimizer_folder(folder, index), model, optimizer, weights="none")


def _save_accelerator_state(
    original: Callable[..., Any],
    models: Any,
    output_dir: str,
    weights: Any,
    optimizers: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if folders.wants_packed(optimizers):
        save_packed_optimizers(optimizers, models, output_dir)
        return original(output_dir, weights, [], *args, **kwargs)
    location = original(output_dir, weights, optimizers, *args, **kwargs)
    if any(map(attach.is_protected, optimizers)):
        folders.remove_packed(accelerate_fsdp.optimizer_folder(output_dir))
    return location


@upstream.load_accelerator_state.patch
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
    """Without FSDP, keep the fp32 state off the GPU, and refuse a checkpoint that has none."""
    others = (schedulers, dataloaders, process_index, scaler)
    if not any(map(attach.is_protected, optimizers)):
        return original(input_dir, models, optimizers, *others, map_location, *args, **kwargs)
    if catalog.is_packed(accelerate_fsdp.optimizer_folder(input_dir)):
        load_packed_optimizers(optimizers, models, input_dir)
        optimizers = []
    with failing_together():
        for index, optimizer in enumerate(optimizers):
            if has_portable_state(optimizer):
                path = accelerate_fsdp.full_file(input_dir, OPTIMIZER_NAME, index)
                loading.require_state(optimizer, loading.read_file(path))
        return original(input_dir, models, optimizers, *others, "cpu", *args, **kwargs)
