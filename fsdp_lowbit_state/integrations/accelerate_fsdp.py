"""Patches the four functions by which accelerate, and so Trainer, save and load under FSDP."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate.utils import fsdp_utils
from accelerate.utils.constants import FSDP_MODEL_NAME, OPTIMIZER_NAME
from accelerate.utils.modeling import is_peft_model
from torch import nn
from torch.distributed.fsdp import StateDictType
from torch.serialization import safe_globals

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.formats.readers.four_bit_scales import file_in as scales_file_in
from fsdp_lowbit_state.further.holders import unwrap
from fsdp_lowbit_state.integrations import folders, four_bit_scales, loading, peft
from fsdp_lowbit_state.optimizer import attach, history
from fsdp_lowbit_state.packed import api, catalog
from fsdp_lowbit_state.runtime.collective import failing_together


def has_protected_optimizer(accelerator: Any) -> bool:
    return any(map(attach.is_protected, accelerator._optimizers))


def _model_folder(folder: Any, index: int) -> Path:
    """accelerate's folder for sharded weights. We put a packed model and its optimizers there."""
    return Path(folder, f"{FSDP_MODEL_NAME}_{index}")


def _optimizers_of(accelerator: Any, model: nn.Module) -> list[Any]:
    return [one for one in accelerator._optimizers if loading.trains(one, model)]


def _weights(model: nn.Module, adapter_only: bool) -> api.Weights:
    return "trainable" if adapter_only and is_peft_model(model) else "all"


def _uses_dcp(use_dcp: bool = True) -> bool:
    """Parse the arguments after ``adapter_only``. accelerate 1.11 has none."""
    return use_dcp


def _gathers_adapters(fsdp_plugin: Any, model: nn.Module, adapter_only: bool) -> bool:
    is_full = fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT
    return is_full and fsdp_plugin.fsdp_version == 2 and adapter_only and is_peft_model(model)


def _trainable_only() -> contextlib.AbstractContextManager[None]:
    """Do what ``adapter_only`` does in accelerate 1.16. In 1.11 it saves only rank 0's shards.

    The load is then not strict, so call `require_adapters` first.
    """
    prepare = fsdp_utils._prepare_sd_options

    def prepare_options(*args: Any) -> Any:
        return dataclasses.replace(prepare(*args), ignore_frozen_params=True, strict=False)

    return replaced(fsdp_utils, "_prepare_sd_options", prepare_options)


@upstream.save_fsdp_model.patch
def _save_fsdp_model(
    original: Callable[..., None],
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    output_dir: str,
    model_index: int = 0,
    adapter_only: bool = False,
    *args: Any,
    **kwargs: Any,
) -> None:
    save = functools.partial(original, fsdp_plugin, accelerator, model, output_dir, model_index)
    folder = _model_folder(output_dir, model_index)
    if not has_protected_optimizer(accelerator):
        save(adapter_only, *args, **kwargs)
    elif folders.wants_packed(accelerator._optimizers):
        optimizers = _optimizers_of(accelerator, model)
        api.save(folder, model, optimizers, weights=_weights(model, adapter_only))
    else:
        is_gathered = _gathers_adapters(fsdp_plugin, model, adapter_only)
        with (
            failing_together(),
            _trainable_only() if is_gathered else contextlib.nullcontext(),
            history.temporarily_trainable(model) if is_gathered else contextlib.nullcontext(),
        ):
            save(adapter_only and not is_gathered, *args, **kwargs)
            folders.remove_packed(folder)
        if _weights(model, adapter_only) == "all":
            with failing_together():
                four_bit_scales.save(scales_file_in(output_dir, model_index), model)


@upstream.save_fsdp_optimizer.patch
def _save_fsdp_optimizer(
    original: Callable[..., None],
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    if not has_protected_optimizer(accelerator):
        original(fsdp_plugin, accelerator, optimizer, model, *args, **kwargs)
        return
    model = loading.owner(optimizer, [model, *accelerator._models])
    if not folders.wants_packed(accelerator._optimizers):  # packed state is saved with its model
        with failing_together():
            original(fsdp_plugin, accelerator, optimizer, model, *args, **kwargs)


@upstream.load_fsdp_model.patch
def _load_fsdp_model(
    original: Callable[..., Any],
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    input_dir: str,
    model_index: int = 0,
    adapter_only: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    load = functools.partial(original, fsdp_plugin, accelerator, model, input_dir, model_index)
    if not has_protected_optimizer(accelerator):
        return load(adapter_only, *args, **kwargs)
    if catalog.is_packed(folder := _model_folder(input_dir, model_index)):
        return api.load(folder, model, weights=_weights(model, adapter_only))
    use_dcp = _uses_dcp(*args, **kwargs)
    is_gathered = _gathers_adapters(fsdp_plugin, model, adapter_only)
    # A rank that failed to read its file would leave the others waiting.
    with failing_together():
        if fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT:
            if accelerator.is_main_process or not accelerator.is_fsdp2:
                weights = loading.read_file(full_file(input_dir, FSDP_MODEL_NAME, model_index))
                if is_gathered:
                    peft.require_adapters(model, weights)
        elif not use_dcp:
            _read_rank_file(input_dir, FSDP_MODEL_NAME, model_index)
    is_fsdp1_lora = adapter_only and not accelerator.is_fsdp2 and is_peft_model(model)
    scales = scales_file_in(input_dir, model_index)
    has_base = _weights(model, adapter_only) == "all"
    with (
        four_bit_scales.restoring(scales, model) if has_base else contextlib.nullcontext(),
        contextlib.nullcontext() if use_dcp else allowing_sharded_tensors(),
        peft.restoring_adapters(model) if is_fsdp1_lora else contextlib.nullcontext(),
        _trainable_only() if is_gathered else contextlib.nullcontext(),
    ):
        return load(adapter_only and not is_gathered, *args, **kwargs)


@upstream.load_fsdp_optimizer.patch
def _load_fsdp_optimizer(
    original: Callable[..., None],
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    input_dir: str,
    optimizer_index: int = 0,
    adapter_only: bool = False,
    *args: Any,
    **kwargs: Any,
) -> None:
    if has_protected_optimizer(accelerator):
        model = loading.owner(optimizer, [model, *accelerator._models])
        models = enumerate(accelerator._models)
        index = next((i for i, one in models if loading.trains(optimizer, one)), 0)
        if catalog.is_packed(folder := _model_folder(input_dir, index)):
            optimizers = _optimizers_of(accelerator, model)
            if unwrap(optimizer) is unwrap(optimizers[0]):  # the first call loads them all
                api.load(folder, model, optimizers, weights="none")
            return
    if not attach.is_protected(optimizer):
        where = (input_dir, optimizer_index, adapter_only)
        return original(fsdp_plugin, accelerator, optimizer, model, *where, *args, **kwargs)

    if fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT:
        broadcast, state_dict = fsdp_plugin.optim_state_dict_config.rank0_only, None
        with failing_together():
            if accelerator.is_main_process or not broadcast:
                path = full_file(input_dir, OPTIMIZER_NAME, optimizer_index)
                state_dict = loading.read_file(path)
        loading.load_state_dict(model, optimizer, state_dict, is_full=True, broadcast=broadcast)
    elif _uses_dcp(*args, **kwargs):
        folder = optimizer_folder(input_dir, optimizer_index)
        if folder.name == folder.parent.name:  # accelerate accepts that folder itself
            folder = folder.parent
        loading.load_folder(model, optimizer, folder, "optimizer")
    else:
        with failing_together():
            state_dict = _read_rank_file(input_dir, OPTIMIZER_NAME, optimizer_index)
        loading.load_state_dict(model, optimizer, state_dict)


def full_file(folder: Any, stem: str, index: int) -> Path:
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


def allowing_sharded_tensors() -> safe_globals:
    """Let ``weights_only`` read FSDP1's sharded state dicts, which are made of plain records."""
    outer, nested, *others = (entry.value for entry in upstream.sharded_tensor_classes)

    def get_nested_class(owner: Any, name: Any) -> type:
        """pickle reaches a nested class through ``getattr``, which must reach nothing else."""
        if owner is not outer or name != nested.__name__:
            raise ValueError(f"the file asks for the attribute {name!r}")
        return nested

    return safe_globals([outer, nested, *others, (get_nested_class, "builtins.getattr")])


def optimizer_folder(folder: Any, index: int = 0) -> Path:
    return Path(folder, f"{OPTIMIZER_NAME}_{index}")
