"""Amends accelerate's ``prepare``, ``save_state`` and ``load_state`` for our optimizers.

accelerate has no hook that runs before an FSDP optimizer is loaded, so we wrap its functions.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.constants import FSDP_MODEL_NAME, OPTIMIZER_NAME
from accelerate.utils.modeling import is_peft_model
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType

from fsdp_lowbit_state.attach import adapter_of
from fsdp_lowbit_state.collective import failing_together
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.integrations import loading
from fsdp_lowbit_state.integrations.peft import restoring_adapters
from fsdp_lowbit_state.integrations.sharded_tensors import allowing_sharded_tensors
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


def _uses_ours(accelerator: Any) -> bool:
    return any(adapter_of(optimizer) for optimizer in accelerator._optimizers)


class _AnyIndex(list[nn.Module]):
    """accelerate takes the i-th model for the i-th optimizer, even if there is only one."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(min(index, len(self) - 1) if isinstance(index, int) else index)


def _save_or_load_state(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not _uses_ours(self):
        return original(self, *args, **kwargs)
    if self.distributed_type != accelerate.DistributedType.FSDP and any(
        map(_is_fsdp1, self._models)
    ):
        raise InvalidStateError(
            "The model is sharded by FSDP1, but the Accelerator has no fsdp_plugin, so its "
            "checkpoints hold rank 0's optimizer state alone. Let the Accelerator shard the model."
        )
    with replaced(self, "_models", _AnyIndex(self._models)):
        return original(self, *args, **kwargs)


def _is_fsdp1(model: nn.Module) -> bool:
    units = FSDP.fsdp_modules(model)
    return any(unit.sharding_strategy != ShardingStrategy.NO_SHARD for unit in units)


def _save_fsdp_model(
    original: Callable[..., None], fsdp_plugin: Any, accelerator: Any, *args: Any, **kwargs: Any
) -> None:
    if not _uses_ours(accelerator):
        return original(fsdp_plugin, accelerator, *args, **kwargs)
    with failing_together():
        original(fsdp_plugin, accelerator, *args, **kwargs)


def _save_fsdp_optimizer(
    original: Callable[..., None],
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    if _uses_ours(accelerator):
        model = loading.owner(optimizer, [model, *accelerator._models])
    _save_fsdp_model(original, fsdp_plugin, accelerator, optimizer, model, *args, **kwargs)


def _load_fsdp_model(
    original: Callable[..., Any],
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    input_dir: str,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> Any:
    load = functools.partial(
        original, fsdp_plugin, accelerator, model, input_dir, model_index, adapter_only, use_dcp
    )
    if not _uses_ours(accelerator):
        return load()
    # A rank that failed to read its file would leave the others waiting.
    with failing_together():
        if fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT:
            if accelerator.is_main_process or not accelerator.is_fsdp2:
                loading.read_file(_full_file(input_dir, FSDP_MODEL_NAME, model_index))
        elif not use_dcp:
            _read_rank_file(input_dir, FSDP_MODEL_NAME, model_index)
    is_fsdp1_lora = adapter_only and not accelerator.is_fsdp2 and is_peft_model(model)
    with (
        contextlib.nullcontext() if use_dcp else allowing_sharded_tensors(),
        restoring_adapters(model) if is_fsdp1_lora else contextlib.nullcontext(),
    ):
        return load()


def _load_fsdp_optimizer(
    original: Callable[..., None],
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    input_dir: str,
    optimizer_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    if _uses_ours(accelerator):
        model = loading.owner(optimizer, [model, *accelerator._models])
    if adapter_of(optimizer) is None:
        where = (input_dir, optimizer_index, adapter_only, use_dcp)
        return original(fsdp_plugin, accelerator, optimizer, model, *where)

    if fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT:
        broadcast, state_dict = fsdp_plugin.optim_state_dict_config.rank0_only, None
        with failing_together():
            if accelerator.is_main_process or not broadcast:
                path = _full_file(input_dir, OPTIMIZER_NAME, optimizer_index)
                state_dict = loading.read_file(path)
        loading.load_full(model, optimizer, state_dict, broadcast=broadcast)
    elif use_dcp:
        folder, name = Path(input_dir), f"{OPTIMIZER_NAME}_{optimizer_index}"
        folder = folder if folder.name == name else folder / name
        loading.load_folder(model, optimizer, folder, "optimizer")
    else:
        with failing_together():
            state_dict = _read_rank_file(input_dir, OPTIMIZER_NAME, optimizer_index)
        loading.load_sharded(model, optimizer, state_dict)


def _full_file(folder: Any, stem: str, index: int) -> Path:
    return Path(folder, f"{stem}_{index}.bin" if index else f"{stem}.bin")


def _read_rank_file(folder: Any, stem: str, index: int) -> Any:
    own, beyond = (
        Path(folder, f"{stem}_{index}_rank{rank}.bin")
        for rank in (dist.get_rank(), dist.get_world_size())
    )
    if beyond.exists() or not own.exists():
        raise InvalidStateError(
            f"{str(folder)!r} does not have one {stem} file for each of {dist.get_world_size()} "
            "ranks. With use_dcp=False, resume on as many ranks as saved it."
        )
    with allowing_sharded_tensors():
        return loading.read_file(own)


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
    own = (input_dir, models, optimizers, schedulers, dataloaders, process_index, scaler)
    if not any(adapter_of(optimizer) for optimizer in optimizers):
        return original(*own, map_location, *args, **kwargs)
    with failing_together():
        for index, optimizer in enumerate(optimizers):
            if adapter_of(optimizer):
                path = _full_file(input_dir, OPTIMIZER_NAME, index)
                loading.require_state(optimizer, loading.read_file(path))
        return original(*own, "cpu", *args, **kwargs)


def fsdp_patches(module: Any) -> list[Patch]:
    """For a module that has imported accelerate's four FSDP functions by name."""
    arounds = (_save_fsdp_model, _save_fsdp_optimizer, _load_fsdp_model, _load_fsdp_optimizer)
    return [Patch(module, around.__name__.lstrip("_"), around) for around in arounds]


PATCHES = (
    Patch(AcceleratedOptimizer, "__init__", _wrap_optimizer),
    Patch(accelerate.Accelerator, "save_state", _save_or_load_state),
    Patch(accelerate.Accelerator, "load_state", _save_or_load_state),
    Patch(accelerate.accelerator, "load_accelerator_state", _load_accelerator_state),
    *fsdp_patches(accelerate.accelerator),
    *fsdp_patches(accelerate.utils),
)
