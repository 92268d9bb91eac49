"""Amends Trainer's resume for our optimizers. Under FSDP it leaves the files to accelerate."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import trainer

from fsdp_lowbit_state.collective import failing_together
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.integrations import accelerate, loading, packed
from fsdp_lowbit_state.integrations.accelerate_fsdp import fsdp_patches, is_ours, optimizer_folder
from fsdp_lowbit_state.packed import manifest
from fsdp_lowbit_state.patching import Patch


def _load_optimizer_and_scheduler(
    original: Callable[..., None], self: Any, checkpoint: str | None
) -> None:
    """Trainer would skip both if a file is missing, and under DDP read the state onto the GPU."""
    if checkpoint is None or not is_ours(self.optimizer) or self.is_deepspeed_enabled:
        return original(self, checkpoint)
    folder = Path(checkpoint)
    with failing_together():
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
        elif manifest.is_in(optimizer_folder(folder)):
            accelerate.load_packed_optimizers([self.optimizer], [self.model], folder)
        else:
            state_dict = loading.read_file(folder / trainer.OPTIMIZER_NAME)
            self.optimizer.load_state_dict(loading.require_state(self.optimizer, state_dict))
        self.lr_scheduler.load_state_dict(loading.read_file(folder / trainer.SCHEDULER_NAME))


def _save_optimizer_and_scheduler(
    original: Callable[..., None], self: Any, output_dir: str
) -> None:
    if not is_ours(self.optimizer) or self.is_fsdp_enabled or self.is_deepspeed_enabled:
        original(self, output_dir)
    elif packed.is_wanted([self.optimizer]):
        accelerate.save_packed_optimizers([self.optimizer], [self.model], output_dir)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, trainer.SCHEDULER_NAME))
    else:
        original(self, output_dir)
        packed.retire(optimizer_folder(output_dir))


def _save_checkpoint(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    with failing_together() if is_ours(self.optimizer) else contextlib.nullcontext():
        original(self, *args, **kwargs)


def _save_model(
    original: Callable[..., None], self: Any, output_dir: Any = None, _internal_call: bool = False
) -> None:
    """Within a checkpoint, collectives follow that would wait for a rank 0 that has failed."""
    if _internal_call:
        return _save_checkpoint(original, self, output_dir, _internal_call)
    original(self, output_dir, _internal_call)


PATCHES = (
    Patch(trainer.Trainer, "_save_optimizer_and_scheduler", _save_optimizer_and_scheduler),
    Patch(trainer.Trainer, "_save_checkpoint", _save_checkpoint),
    Patch(trainer.Trainer, "save_model", _save_model),
    Patch(trainer.Trainer, "_load_optimizer_and_scheduler", _load_optimizer_and_scheduler),
    *fsdp_patches(trainer),
)
