"""`enable` and `disable`, for optimizers that someone else's code creates."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import wrapt

from fsdp_lowbit_state.checkpointable import amend_libraries, make_fsdp_checkpointable
from fsdp_lowbit_state.errors import LowBitStateError
from fsdp_lowbit_state.patching import Patch

# accelerate's names for those that keep optimizer state, and checkpoint it, in their own way.
OTHER_ENGINES = ("DEEPSPEED", "MEGATRON_LM", "XLA")

_applied: list[Patch] = []
_is_enabled = False


def _prepare_optimizer(
    original: Callable[..., Any],
    self: Any,
    optimizer: Any,
    device_placement: Any = None,
    *,
    packed: bool,
) -> Any:
    if self.distributed_type.name not in OTHER_ENGINES:
        make_fsdp_checkpointable(optimizer, packed=packed)
    return original(self, optimizer, device_placement)


def enable(*, packed: bool = False) -> None:
    """From now on, pass every optimizer that accelerate prepares to `make_fsdp_checkpointable`.

    That covers transformers' Trainer and all that is built on either. Calling it again only
    changes ``packed``, which is passed on.

    If the program imports Megatron-Core, this also mends its optimizer's checkpoints.

    Raises:
        LowBitStateError: Neither accelerate nor Megatron-Core is installed.
    """
    global _is_enabled
    if not (importlib.util.find_spec("accelerate") or importlib.util.find_spec("megatron")):
        raise LowBitStateError(
            "enable() found nothing to switch on. Install accelerate or Megatron-Core. Without "
            "either, pass the optimizer to make_fsdp_checkpointable."
        )
    disable()
    _is_enabled = True
    if importlib.util.find_spec("accelerate"):
        from accelerate import Accelerator

        amend_libraries()  # Trainer loads a checkpoint's weights before it makes the optimizer
        _apply(Patch(Accelerator, "prepare_optimizer", partial(_prepare_optimizer, packed=packed)))
    # We do not import it ourselves, since that loads CUDA libraries and changes torch.
    wrapt.register_post_import_hook(_amend_megatron, "megatron.core")


def _amend_megatron(module: Any) -> None:
    if _is_enabled:
        from fsdp_lowbit_state.integrations.megatron import PATCHES

        _apply(*PATCHES)


def _apply(*patches: Patch) -> None:
    for patch in patches:
        patch.apply()
        _applied.append(patch)


def disable() -> None:
    """Undo `enable`. Optimizers that have been prepared in the meantime stay checkpointable."""
    global _is_enabled
    _is_enabled = False
    while _applied:
        _applied.pop().undo()
