"""What parameters are called, once the wrappers around a model are taken out of their names."""

import re

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

EXTRA_STATE = "_extra_state"  # how a key ends that `get_extra_state` has filled

_INNER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER = re.compile(r"^(module\.|_forward_module\.)+")


def without_inner_wrappers(name: str) -> str:
    return _INNER.sub("", name)


def canonical(name: str) -> str:
    """A form in which names from differently wrapped models can be compared."""
    return _OUTER.sub("", without_inner_wrappers(name))


def of_key(model: nn.Module, key: str) -> str:
    """The name for a key of ``model.state_dict()``, which need not lead to an attribute."""
    is_ddp = isinstance(getattr(model, "_orig_mod", model), DistributedDataParallel)
    return without_inner_wrappers(key).removeprefix("module." if is_ddp else "")


def of_parameters(model: nn.Module, optimizer: Optimizer | None = None) -> dict[Tensor, list[str]]:
    """The names of each parameter, or of the optimizer's, the one that checkpoints use first.

    A tied parameter has several, and so has a flat one: those of its parts.
    """
    # Private, but it is how `get_state_dict` names parameters, and we must agree with that.
    # Imported here, since the command has no other use for DCP, which is slow to import.
    from torch.distributed.checkpoint.state_dict import _get_fqns

    found: dict[Tensor, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        found.setdefault(param, []).extend(sorted(_get_fqns(model, name)))
    if optimizer is None:
        return found
    return {p: found[p] for group in optimizer.param_groups for p in group["params"]}
