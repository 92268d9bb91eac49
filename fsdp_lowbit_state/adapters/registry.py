"""Finds the adapter for an optimizer."""

import pkgutil
from typing import NamedTuple

from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter

# By name on both sides, so that a library is imported only by those who use it.
_BUILT_IN = {
    "torch.optim.adam.Adam": "torch_adam:TorchAdamAdapter",
    "torchao.optim.adam._AdamBase": "torchao:TorchAOAdapter",
    "bitsandbytes.optim.optimizer.Optimizer8bit": "bitsandbytes:BitsAndBytesAdapter",
    "bitsandbytes.optim.lars.PytorchLARS": "bitsandbytes:PytorchLARSAdapter",
    "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam": (
        "transformer_engine:FusedAdamAdapter"
    ),
}
_registered: dict[type, type[Adapter]] = {}


def register_adapter(optimizer_class: type[Optimizer], adapter_class: type[Adapter]) -> None:
    """Make `make_fsdp_checkpointable` use ``adapter_class`` for a class and its subclasses.

    The adapter of the nearest base class is used, and a registered one before a built-in one.
    """
    for given, base in ((optimizer_class, Optimizer), (adapter_class, Adapter)):
        if not (isinstance(given, type) and issubclass(given, base)):
            raise TypeError(f"expected a subclass of {base.__name__}, but got {given!r}")
    _registered[optimizer_class] = adapter_class


class Match(NamedTuple):
    library_class: type  # the base class of the optimizer that the adapter was registered for
    adapter_class: type[Adapter]


def find_adapter(optimizer: Optimizer) -> Match | None:
    for base in type(optimizer).__mro__:
        adapter_class = _registered.get(base)
        if adapter_class is None and (name := _BUILT_IN.get(f"{base.__module__}.{base.__name__}")):
            adapter_class = pkgutil.resolve_name(f"{__package__}.{name}")
        if adapter_class is not None and adapter_class.handles(optimizer):
            return Match(base, adapter_class)
    return None
