"""Finds the adapter for an optimizer."""

import pkgutil
from typing import NamedTuple

from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter
from fsdp_lowbit_state.adapters.default import DefaultAdapter
from fsdp_lowbit_state.compat import upstream

# For the classes whose full names start like this, a base class and its adapter. The adapter goes
# by name, so that its library is imported only by those who use it.
_BUILT_IN = {
    "torch.": (upstream.torch_adam, "torch_adam:TorchAdamAdapter"),
    "torchao.": (upstream.torchao_adam, "torchao:TorchAOAdapter"),
    "bitsandbytes.": (upstream.bnb_optimizer, "bitsandbytes:BitsAndBytesAdapter"),
    "bitsandbytes.optim.lars.PytorchLARS": (upstream.bnb_lars, "bitsandbytes:PytorchLARSAdapter"),
    "transformer_engine.": (upstream.fused_adam, "transformer_engine:FusedAdamAdapter"),
    "flashoptim.": (upstream.flash_optimizer, "flashoptim:FlashOptimAdapter"),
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

    def make_adapter(self, optimizer: Optimizer) -> Adapter:
        adapter = self.adapter_class(optimizer)
        adapter.library_class = self.library_class
        return adapter


DEFAULT = Match(Optimizer, DefaultAdapter)


def find_adapter(optimizer: Optimizer) -> Match | None:
    """Raises `UnsupportedVersionError` if the optimizer's library is not as its adapter expects."""
    for base in type(optimizer).__mro__:
        adapter_class = _registered.get(base) or _built_in(base)
        if adapter_class is not None and adapter_class.handles(optimizer):
            return Match(base, adapter_class)
    return None


def _built_in(base: type) -> type[Adapter] | None:
    for prefix, (entry, name) in _BUILT_IN.items():
        if f"{base.__module__}.{base.__name__}".startswith(prefix) and entry.value is base:
            entry.feature.install()
            return pkgutil.resolve_name(f"{__package__}.{name}")
    return None
