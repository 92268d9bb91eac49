"""Finds the optimizers inside other optimizers."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import classes
from fsdp_lowbit_state.further.places import is_optimizer

_FRAMEWORKS = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"}
_NO_OPTIMIZERS_IN = ("state", "param_groups", "defaults", "_stands_for", "_bare")


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of accelerate, Lightning and Fabric."""
    *_, inner = framework_chain(optimizer)
    return inner


def framework_chain(optimizer: Any) -> Iterator[Any]:
    """Yield the frameworks' wrappers around an optimizer, and then that optimizer."""
    yield optimizer
    is_wrapper = not _FRAMEWORKS.isdisjoint(map(classes.package_of, type(optimizer).__mro__))
    if is_wrapper and is_optimizer(inner := getattr(optimizer, "optimizer", None)):
        yield from framework_chain(inner)


def held_by(optimizer: Any) -> list[Any]:
    """The optimizers among an optimizer's attributes."""
    values = [x for key, x in vars(optimizer).items() if key not in _NO_OPTIMIZERS_IN]
    leaves = (
        x for x in upstream.tree_leaves(values) if not isinstance(x, Tensor | int | float | str)
    )
    found = (unwrap(leaf) for leaf in leaves if leaf is not None and is_optimizer(leaf))
    return list({id(x): x for x in found if x is not optimizer}.values())


def members(optimizer: Any, _seen: set[int] | None = None) -> list[Any]:
    """An optimizer and all that it holds. Each comes after those inside it."""
    seen, optimizer = set() if _seen is None else _seen, unwrap(optimizer)
    if id(optimizer) in seen:
        return []
    seen.add(id(optimizer))
    return [*(x for held in held_by(optimizer) for x in members(held, seen)), optimizer]


def own_state(optimizer: Any) -> Any:
    """The optimizer's ``state``, or None if it has none or only passes on another optimizer's."""
    state = vars(optimizer).get("state")
    if not (held := held_by(optimizer)):
        return getattr(optimizer, "state", None)
    is_shared = any(state is getattr(inner, "state", None) for inner in held)
    return None if is_shared or is_zero(optimizer) else state


def state_owner(optimizer: Any) -> Any:
    """The optimizer itself, or an inner one whose state and groups it shares, as SAM does."""
    state, groups = getattr(optimizer, "state", None), list(map(id, optimizer.param_groups))
    for inner in held_by(optimizer):
        if state is getattr(inner, "state", ()) and groups == list(map(id, inner.param_groups)):
            return state_owner(inner)
    return optimizer


def is_zero(optimizer: Any) -> bool:
    """Whether this is a ZeroRedundancyOptimizer, or its class.

    Its inner optimizer has only this rank's parameters, and its own ``state`` stays empty. Its
    ``state_dict`` returns what all the ranks have sent beforehand, and fails without that.
    """
    return hasattr(optimizer, "consolidate_state_dict")
