"""The names of a live model's parameters, as checkpoints spell them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import copies
from fsdp_lowbit_state.schema import names, state_dicts
from fsdp_lowbit_state.schema.names import NameIndex


def name_of_key(model: nn.Module, key: str) -> str:
    """The name for a key of ``model.state_dict()``, which need not lead to an attribute."""
    is_ddp = isinstance(getattr(model, "_orig_mod", model), DistributedDataParallel)
    return names.without_inner_wrappers(key).removeprefix("module." if is_ddp else "")


def parameter_names(model: nn.Module) -> dict[Tensor, list[str]]:
    """The names of each parameter, starting with the one that checkpoints use.

    A tied parameter has several names, and a flat parameter has those of its parts.
    """
    found: dict[Tensor, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        found.setdefault(param, []).extend(sorted(upstream.get_fqns(model, name)))
    return found


def trained_names(model: nn.Module, optimizers: Iterable[Any]) -> dict[Tensor, list[str]]:
    """Like `parameter_names`, but a copy that an optimizer trains replaces its parameter."""
    trained = (param for own in optimizers for param in state_dicts.listed(own.param_groups))
    copy_of = {copies.in_model(param): param for param in trained}
    return {copy_of.get(param, param): own for param, own in parameter_names(model).items()}


def is_flat(param: Tensor) -> bool:
    return hasattr(param, "_fqns")


def fsdp1_units(model: nn.Module) -> dict[str, Any]:
    """The FSDP1 unit that each parameter's name belongs to. Empty for any other model."""
    return upstream.fsdp1_units(model) if FullyShardedDataParallel.fsdp_modules(model) else {}


class ParameterIndex(NameIndex):
    """Finds the parameters that saved names stand for.

    Attributes:
        keys: For each parameter, the names that its state goes under: one, or those of its parts.
        params: The parameter under each of those names.
    """

    def __init__(self, names: Mapping[Tensor, Sequence[str]]) -> None:
        self.keys = {param: own if is_flat(param) else own[:1] for param, own in names.items()}
        self.params = {key: param for param, keys in self.keys.items() for key in keys}
        super().__init__(self.params, {alias: own[0] for own in names.values() for alias in own})

    @classmethod
    def of(cls, model: nn.Module, optimizers: Iterable[Any] = ()) -> "ParameterIndex":
        return cls(trained_names(model, optimizers))
