"""Looks through the wrappers around an optimizer, and finds state that they keep."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.errors import UnsupportedOptimizerError


def wrapper_chain(optimizer: Any) -> Iterator[Any]:
    """Yield ``optimizer`` and whatever it wraps, outermost first."""
    yield optimizer
    inner = getattr(optimizer, "optimizer", None)
    if isinstance(optimizer, Optimizer) and isinstance(inner, Optimizer):
        yield from wrapper_chain(inner)


def unwrap(optimizer: Any) -> Any:
    *_, inner = wrapper_chain(optimizer)
    return inner


def held_optimizers(optimizer: Any) -> list[Optimizer]:
    """The optimizers among an optimizer's attributes."""
    members = [x for key, x in vars(optimizer).items() if key not in ("state", "param_groups")]
    return [member for member in upstream.tree_leaves(members) if isinstance(member, Optimizer)]


def has_own_state(held: Optimizer, holder: Optimizer) -> bool:
    return getattr(held, "state", held) is not getattr(holder, "state", holder)


def stateful_wrapper(optimizer: Any) -> Any | None:
    """A wrapper around the optimizer that keeps state of its own, as Lookahead does."""
    for wrapper, inner in itertools.pairwise(wrapper_chain(optimizer)):
        # The frameworks' wrappers inherit the optimizer's class, or pass everything on to it.
        if isinstance(wrapper, type(inner)) or type(wrapper).__name__ == "AcceleratedOptimizer":
            continue
        has_own = vars(wrapper).get("state", inner.state) is not inner.state
        if has_own or _adds_to_state_dict(wrapper, inner):
            return wrapper
    return None


def _adds_to_state_dict(wrapper: Any, inner: Any) -> bool:
    """Try the wrapper on an empty state dict, since the real one would take fp32 memory."""
    try:
        with replaced(inner, "state_dict", lambda: {"state": {}, "param_groups": []}):
            return bool(wrapper.state_dict() != inner.state_dict())
    except (LookupError, AttributeError):  # it needs the real one, or has no method of its own
        return True


def require_stateless_wrappers(optimizer: Any) -> None:
    """Refuse a wrapper with state, where only the innermost optimizer would be saved."""
    if (wrapper := stateful_wrapper(optimizer)) is not None:
        raise UnsupportedOptimizerError(
            f"{type(wrapper).__name__} keeps state of its own beside the optimizer that it wraps, "
            "and this kind of checkpoint would lose it. Save the wrapper's state_dict() with "
            "torch.save. Or pass its .optimizer here, and save the wrapper's own state yourself."
        )
