"""`enable` and `disable`, for optimizers that someone else's code creates."""

from collections.abc import Callable
from typing import Any

from accelerate import Accelerator, DistributedType

from fsdp_lowbit_state.checkpointable import make_fsdp_checkpointable
from fsdp_lowbit_state.patching import Patch

# These keep optimizer state, and checkpoint it, in their own way.
_OTHER_ENGINES = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


def _prepare_optimizer(
    original: Callable[..., Any], self: Accelerator, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    if self.distributed_type not in _OTHER_ENGINES:
        make_fsdp_checkpointable(optimizer)
    return original(self, optimizer, *args, **kwargs)


_PATCH = Patch(Accelerator, "prepare_optimizer", _prepare_optimizer)


def enable() -> None:
    """From now on, pass every optimizer that accelerate prepares to `make_fsdp_checkpointable`.

    That covers transformers' Trainer and all that is built on either. Calling it again does
    nothing.
    """
    _PATCH.apply()


def disable() -> None:
    """Undo `enable`. Optimizers that have been prepared in the meantime stay checkpointable."""
    _PATCH.undo()
