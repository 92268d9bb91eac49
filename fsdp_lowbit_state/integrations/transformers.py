"""Patches Trainer's resume for our optimizers. Under FSDP it leaves the files to accelerate."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import StateDictType
from transformers import trainer

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.formats import unfinished
from fsdp_lowbit_state.integrations import (
    accelerate,
    accelerate_fsdp,
    folders,
    loading,
    transformers_configs,
)
from fsdp_lowbit_state.optimizer.attach import is_protected
from fsdp_lowbit_state.packed.catalog import is_packed
from fsdp_lowbit_state.runtime.collective import failing_together


@upstream.load_optimizer.patch
def _load_optimizer_and_scheduler(
    original: Callable[..., None], self: Any, checkpoint: str | None
) -> None:
    """Trainer would skip both if a file is missing, and under DDP read the state onto the GPU."""
    if checkpoint is None or not is_protected(self.optimizer) or self.is_deepspeed_enabled:
        return original(self, checkpoint)
    folder = Path(checkpoint)
    with failing_together():
        unfinished.require_finished(folder)
        if not (folder / trainer.SCHEDULER_NAME).is_file():
            raise InvalidStateError(
                f"{str(folder)!r} lacks the optimizer's or the scheduler's state, so resuming "
                "would silently start both afresh. Was it saved with save_only_model=True? To go "
                "on from its weights alone, load them with from_pretrained and do not resume."
            )
    with failing_together():
        if self.is_fsdp_enabled:
            plugin = self.accelerator.state.fsdp_plugin
            trainer.load_fsdp_optimizer(
                plugin, self.accelerator, self.optimizer, self.model, checkpoint
            )
        elif is_packed(accelerate_fsdp.optimizer_folder(folder)):
            accelerate.load_packed_optimizers([self.optimizer], [self.model], folder)
        else:
            state_dict = loading.read_file(folder / trainer.OPTIMIZER_NAME)
            if accelerate.has_portable_state(self.optimizer):
                loading.require_state(self.optimizer, state_dict)
            self.optimizer.load_state_dict(state_dict)
        self.lr_scheduler.load_state_dict(loading.read_file(folder / trainer.SCHEDULER_NAME))


@upstream.save_optimizer.patch
def _save_optimizer_and_scheduler(
    original: Callable[..., None], self: Any, output_dir: str
) -> None:
    if not is_protected(self.optimizer) or self.is_fsdp_enabled or self.is_deepspeed_enabled:
        original(self, output_dir)
    elif folders.wants_packed([self.optimizer]):
        accelerate.save_packed_optimizers([self.optimizer], [self.model], output_dir)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, trainer.SCHEDULER_NAME))
    else:
        original(self, output_dir)
        folders.remove_packed(accelerate_fsdp.optimizer_folder(output_dir))


@upstream.save_checkpoint.patch
def _save_checkpoint(
    original: Callable[..., None], self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> None:
    if not is_protected(self.optimizer):
        return original(self, model, trial, *args, **kwargs)
    accelerate.require_known_sharding(self.accelerator, [self.model], [self.optimizer])
    name = f"{trainer.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
    folder = Path(self._get_output_dir(trial=trial), name)
    pushes: list[str] = []
    with (
        unfinished.marked(folder),
        failing_together(),
        # Collectives follow `save_model`, and would wait for a rank 0 that has failed in it.
        replaced(self, "save_model", functools.partial(_save_model, self, folder, self.save_model)),
        replaced(self, "_push_from_checkpoint", pushes.append),
    ):
        original(self, model, trial, *args, **kwargs)
    with failing_together():  # wait until every rank has removed its marker, before any upload
        pass
    for pushed in pushes:
        self._push_from_checkpoint(pushed)


def _save_model(
    self: Any, folder: Path, original: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    with failing_together():
        original(*args, **kwargs)
        # Trainer writes the configs together with the whole weights, and so not for sharded ones.
        if self.is_fsdp_enabled and self.args.should_save:
            state_dict_type = self.accelerator.state.fsdp_plugin.state_dict_type
            if state_dict_type != StateDictType.FULL_STATE_DICT:
                transformers_configs.save(self, folder)


@upstream.load_from_checkpoint.patch
def _load_from_checkpoint(
    original: Callable[..., None], self: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any
) -> None:
    unfinished.require_finished(Path(resume_from_checkpoint))
    original(self, resume_from_checkpoint, *args, **kwargs)
