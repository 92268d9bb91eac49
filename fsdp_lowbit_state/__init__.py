"""Makes low-bit optimizers safe to checkpoint under FSDP and torch.distributed.checkpoint."""

import importlib
from typing import TYPE_CHECKING, Any

from fsdp_lowbit_state.errors import InvalidStateError, LowBitStateError, UnsupportedOptimizerError

if TYPE_CHECKING:
    from fsdp_lowbit_state.adapters import Adapter, register_adapter
    from fsdp_lowbit_state.checkpointable import make_fsdp_checkpointable
    from fsdp_lowbit_state.integrations.switch import disable, enable

__all__ = [
    "Adapter",
    "InvalidStateError",
    "LowBitStateError",
    "UnsupportedOptimizerError",
    "disable",
    "enable",
    "make_fsdp_checkpointable",
    "register_adapter",
]

# Resolved on first use, since importing DCP takes a second.
_MODULES = {
    "Adapter": "adapters",
    "disable": "integrations.switch",
    "enable": "integrations.switch",
    "make_fsdp_checkpointable": "checkpointable",
    "register_adapter": "adapters",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
