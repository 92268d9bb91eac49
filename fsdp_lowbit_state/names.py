"""What parameters are called, once the wrappers around a model are taken out of their names."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

EXTRA_STATE = "_extra_state"  # how a key ends that `get_extra_state` has filled

_T = TypeVar("_T")

_INNER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER = re.compile(r"^(module\.|_forward_module\.)+")


def without_inner_wrappers(name: str) -> str:
    return _INNER.sub("", name)


def canonical(name: str) -> str:
    """A form in which names from differently wrapped models can be compared."""
    return _OUTER.sub("", without_inner_wrappers(name))


def unwrappings(names: Collection[str]) -> Iterator[dict[str, str]]:
    """Map one model's names to themselves, and then to their forms with fewer and fewer wrappers.

    An outer prefix is taken out only if all the names have it, since a model may have a part called
    "module". No two names are ever given the same form.
    """
    yield {name: name for name in names}
    forms = {name: without_inner_wrappers(name) for name in names}
    while len(set(forms.values())) == len(forms):
        yield forms
        prefixes = {"".join(form.partition(".")[:2]) for form in forms.values()}
        if len(prefixes) != 1 or not _OUTER.fullmatch(prefix := prefixes.pop()):
            return
        forms = {name: form.removeprefix(prefix) for name, form in forms.items()}


def match(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Map each of ``names`` to the one of ``others`` that is the same but for wrappers, if any.

    Unlike a dict by `canonical` name, this keeps ``fc.weight`` and ``module.fc.weight`` apart.
    """
    pairs = itertools.product(_indices(names), _indices(others))
    matches = ({own[form]: other[form] for form in own if form in other} for own, other in pairs)
    return max(matches, key=len)


def _indices(names: Collection[str]) -> list[dict[str, str]]:
    """Each way to look the names up that keeps them apart, the most literal first."""
    found: list[dict[str, str]] = []
    for forms in (*unwrappings(names), {name: canonical(name) for name in names}):
        index = {form: name for name, form in forms.items()}
        if len(index) == len(forms) and index not in found:
            found.append(index)
    return found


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


class Index:
    """Finds the parameter that a saved name stands for, whatever wrappers its model had.

    Args:
        names: As `of_parameters` returns them.

    Attributes:
        keys: For each parameter, the names that its state goes under: one, or those of its parts.
        params: The parameter under each of those names.
    """

    def __init__(self, names: Mapping[Tensor, Sequence[str]]) -> None:
        self.keys = {p: own if hasattr(p, "_fqns") else own[:1] for p, own in names.items()}
        self.params = {key: param for param, keys in self.keys.items() for key in keys}
        self._exact = {name: own[0] for own in names.values() for name in own}
        self._exact |= {key: key for key in self.params}
        self._loose: dict[str, str | None] = {}
        for name, key in self._exact.items():
            if self._loose.setdefault(canonical(name), key) != key:
                self._loose[canonical(name)] = None  # it could be either parameter

    def find(self, name: object) -> str | None:
        """The key in `params` that ``name`` stands for, if there is one."""
        if not isinstance(name, str):
            return None
        return self._exact.get(name) or self._loose.get(canonical(name))

    def rekey(self, by_name: Mapping[Any, _T]) -> dict[str, _T]:
        """Keep what belongs to a parameter, under its key. The exact spelling wins."""
        found = {key: value for name, value in by_name.items() if (key := self.find(name))}
        return found | {name: value for name, value in by_name.items() if name in self.params}
