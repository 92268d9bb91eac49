"""`enable` and `disable`, for optimizers that someone else's code creates."""

import importlib.util
from collections.abc import Callable
from typing import Any

import wrapt

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import LowBitStateError
from fsdp_lowbit_state.optimizer.checkpointable import (
    install_patches,
    make_fsdp_checkpointable,
    require_stock_routes,
)

# accelerate's names for the engines that keep and checkpoint optimizer state in their own way.
OTHER_ENGINES = ("DEEPSPEED", "MEGATRON_LM", "XLA")

_options: dict[str, bool] = {}  # for `make_fsdp_checkpointable`. Empty while we are disabled.


@upstream.prepare_optimizer.patch
def _prepare_optimizer(
    original: Callable[..., Any], self: Any, optimizer: Any, device_placement: Any = None
) -> Any:
    if self.distributed_type.name not in OTHER_ENGINES:
        make_fsdp_checkpointable(optimizer, **_options)
    return original(self, optimizer, device_placement)


def enable(*, packed: bool = False) -> None:
    """From now on, pass every optimizer that accelerate prepares to `make_fsdp_checkpointable`.

    That covers transformers' Trainer and all that is built on either. Calling it again only
    changes ``packed``, which is passed on.

    If the program imports Megatron-Core, this also mends its optimizer's checkpoints.

    Raises:
        LowBitStateError: Neither accelerate nor Megatron-Core is installed.
        UnsupportedVersionError: torch or accelerate lacks something that we need.
    """
    if not (importlib.util.find_spec("accelerate") or importlib.util.find_spec("megatron")):
        raise LowBitStateError(
            "enable() found nothing to switch on. Install accelerate or Megatron-Core. Without "
            "either, pass the optimizer to make_fsdp_checkpointable."
        )
    if importlib.util.find_spec("accelerate"):
        require_stock_routes()
        upstream.ENABLE.require()
        install_patches()  # Trainer loads a checkpoint's weights before it makes the optimizer
        upstream.ENABLE.install()
    _options["packed"] = packed
    # We do not import it ourselves, since that loads CUDA libraries and changes torch.
    wrapt.register_post_import_hook(_patch_megatron, "megatron.core")


def _patch_megatron(module: Any) -> None:
    if _options:
        upstream.MEGATRON.install()


def disable() -> None:
    """Undo `enable`. Optimizers that have been prepared in the meantime stay checkpointable."""
    _options.clear()
    upstream.ENABLE.uninstall()
    upstream.MEGATRON.uninstall()
