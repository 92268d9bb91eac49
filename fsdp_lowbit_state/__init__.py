"""Makes low-bit optimizers safe to checkpoint under FSDP and torch.distributed.checkpoint."""

import importlib
from typing import TYPE_CHECKING, Any

from fsdp_lowbit_state.errors import (
    CheckpointError,
    InvalidStateError,
    LowBitStateError,
    UnsupportedOptimizerError,
    UnsupportedVersionError,
)

if TYPE_CHECKING:
    from fsdp_lowbit_state.adapters import Adapter, register_adapter
    from fsdp_lowbit_state.formats.newest import latest
    from fsdp_lowbit_state.integrations.switch import disable, enable
    from fsdp_lowbit_state.optimizer.checkpointable import make_fsdp_checkpointable
    from fsdp_lowbit_state.packed.api import async_save, save
    from fsdp_lowbit_state.packed.dcp_reader import PackedReader
    from fsdp_lowbit_state.packed.loading import LoadReport
    from fsdp_lowbit_state.resuming.api import load

__version__ = "0.5.0"
__all__ = [
    "Adapter",
    "CheckpointError",
    "InvalidStateError",
    "LoadReport",
    "LowBitStateError",
    "PackedReader",
    "UnsupportedOptimizerError",
    "UnsupportedVersionError",
    "async_save",
    "disable",
    "enable",
    "latest",
    "load",
    "make_fsdp_checkpointable",
    "register_adapter",
    "save",
]

# Resolved on first use, since importing DCP takes a second.
_MODULES = {
    "adapters": ("Adapter", "register_adapter"),
    "optimizer.checkpointable": ("make_fsdp_checkpointable",),
    "formats.newest": ("latest",),
    "integrations.switch": ("disable", "enable"),
    "packed.api": ("async_save", "save"),
    "resuming.api": ("load",),
    "packed.loading": ("LoadReport",),
    "packed.dcp_reader": ("PackedReader",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
