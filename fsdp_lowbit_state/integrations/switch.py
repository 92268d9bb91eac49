"""`enable` and `disable`, for optimizers that someone else's code creates."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from fsdp_lowbit_state.checkpointable import make_fsdp_checkpointable
from fsdp_lowbit_state.errors import LowBitStateError
from fsdp_lowbit_state.patching import Patch

# accelerate's names for those that keep optimizer state, and checkpoint it, in their own way.
_OTHER_ENGINES = ("DEEPSPEED", "MEGATRON_LM", "XLA")

_applied: list[Patch] = []


def _prepare_optimizer(
    original: Callable[..., Any],
    self: Any,
    optimizer: Any,
    device_placement: Any = None,
    *,
    packed: bool,
) -> Any:
    if self.distributed_type.name not in _OTHER_ENGINES:
        make_fsdp_checkpointable(optimizer, packed=packed)
    return original(self, optimizer, device_placement)


def enable(*, packed: bool = False) -> None:
    """From now on, pass every optimizer that accelerate prepares to `make_fsdp_checkpointable`.

    That covers transformers' Trainer and all that is built on either. Calling it again only
    changes ``packed``, which is passed on.

    If the program has imported Megatron-Core, this also mends its optimizer's checkpoints.

    Raises:
        LowBitStateError: accelerate is not installed and Megatron-Core has not been imported.
    """
    disable()
    if importlib.util.find_spec("accelerate"):
        from accelerate import Accelerator

        prepare = partial(_prepare_optimizer, packed=packed)
        _applied.append(Patch(Accelerator, "prepare_optimizer", prepare))
    # Being installed is not enough: importing it loads CUDA libraries and changes torch.
    if "megatron.core" in sys.modules:
        from fsdp_lowbit_state.integrations.megatron import PATCHES

        _applied.extend(PATCHES)
    if not _applied:
        raise LowBitStateError(
            "enable() found nothing to switch on. Install accelerate, or call it after importing "
            "megatron.core. Without either, pass the optimizer to make_fsdp_checkpointable."
        )
    for patch in _applied:
        patch.apply()


def disable() -> None:
    """Undo `enable`. Optimizers that have been prepared in the meantime stay checkpointable."""
    while _applied:
        _applied.pop().undo()
