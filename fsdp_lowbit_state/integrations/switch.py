"""`enable` and `disable`, for optimizers that someone else's code creates."""

from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate import Accelerator, DistributedType

from fsdp_lowbit_state.checkpointable import make_fsdp_checkpointable
from fsdp_lowbit_state.patching import Patch

# These keep optimizer state, and checkpoint it, in their own way.
_OTHER_ENGINES = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


def _prepare_optimizer(
    original: Callable[..., Any],
    self: Accelerator,
    optimizer: Any,
    device_placement: Any = None,
    *,
    packed: bool,
) -> Any:
    if self.distributed_type not in _OTHER_ENGINES:
        make_fsdp_checkpointable(optimizer, packed=packed)
    return original(self, optimizer, device_placement)


_PATCHES = {
    packed: Patch(Accelerator, "prepare_optimizer", partial(_prepare_optimizer, packed=packed))
    for packed in (False, True)
}


def enable(*, packed: bool = False) -> None:
    """From now on, pass every optimizer that accelerate prepares to `make_fsdp_checkpointable`.

    That covers transformers' Trainer and all that is built on either. Calling it again only
    changes ``packed``, which is passed on.
    """
    disable()
    _PATCHES[packed].apply()


def disable() -> None:
    """Undo `enable`. Optimizers that have been prepared in the meantime stay checkpointable."""
    for patch in _PATCHES.values():
        patch.undo()
