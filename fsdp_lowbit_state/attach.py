"""Puts our ``state_dict`` and ``load_state_dict`` into an optimizer that already exists.

We swap the optimizer's class for a subclass. Attributes on the instance would not do, because
Lightning's wrappers inherit from the class of the optimizer and call its methods on themselves.
``step`` is left alone, since a scheduler that was made earlier has already taken hold of it.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from fsdp_lowbit_state import history, portable
from fsdp_lowbit_state.adapters import Adapter
from fsdp_lowbit_state.adapters.registry import Match, find_adapter
from fsdp_lowbit_state.errors import UnsupportedOptimizerError
from fsdp_lowbit_state.patching import replaced


class Checkpointable:
    """Takes the place of the library's two methods, and runs the user's hooks as torch does."""

    _match: ClassVar[Match]

    @torch.compiler.disable
    def state_dict(self) -> dict[str, Any]:
        optimizer = unwrap(self)
        for hook in optimizer._optimizer_state_dict_pre_hooks.values():
            hook(optimizer)
        state_dict = portable.state_dict(self._match.adapter_class(optimizer))
        return _passed_through(optimizer._optimizer_state_dict_post_hooks, optimizer, state_dict)

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        # `move_to_device` is bitsandbytes' argument. State always ends up where it is allocated.
        optimizer = unwrap(self)
        if hooks := optimizer._optimizer_load_state_dict_pre_hooks:
            state_dict = _passed_through(hooks, optimizer, dict(state_dict))
        portable.load_state_dict(self._match.adapter_class(optimizer), state_dict)
        history.note_state(optimizer)
        for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
            hook(optimizer)


def attach(optimizer: Any, match: Match) -> None:
    """Make ``optimizer``, and the wrappers around it that inherit its methods, `Checkpointable`."""
    for layer in layers(optimizer):
        if isinstance(layer, match.library_class) and not isinstance(layer, Checkpointable):
            original: Any = type(layer)
            layer.__class__ = _subclass(original, match)


def match_of(optimizer: Optimizer) -> Match | None:
    """The adapter that ``optimizer`` has been given, or else the one that it would get."""
    return optimizer._match if isinstance(optimizer, Checkpointable) else find_adapter(optimizer)


def adapter_of(optimizer: Any) -> Adapter | None:
    """The adapter of a `Checkpointable` optimizer, which may be inside wrappers."""
    inner = unwrap(optimizer)
    return inner._match.adapter_class(inner) if issubclass(type(inner), Checkpointable) else None


def is_protected(optimizer: Any) -> bool:
    """Whether ``optimizer`` was passed to `make_fsdp_checkpointable`. It may have no adapter."""
    inner = unwrap(optimizer)
    return issubclass(type(inner), Checkpointable) or getattr(inner, "_is_protected", False) is True


def layers(optimizer: Any) -> Iterator[Any]:
    """Yield ``optimizer`` and whatever it wraps, outermost first."""
    yield optimizer
    inner = getattr(optimizer, "optimizer", None)
    if isinstance(optimizer, Optimizer) and isinstance(inner, Optimizer):
        yield from layers(inner)


def unwrap(optimizer: Any) -> Any:
    *_, inner = layers(optimizer)
    return inner


def held_optimizers(optimizer: Any) -> list[Optimizer]:
    """The optimizers among an optimizer's attributes."""
    members = [x for key, x in vars(optimizer).items() if key not in ("state", "param_groups")]
    return [member for member in tree_leaves(members) if isinstance(member, Optimizer)]


def has_own_state(held: Optimizer, holder: Optimizer) -> bool:
    return getattr(held, "state", held) is not getattr(holder, "state", holder)


def stateful_wrapper(optimizer: Any) -> Any | None:
    """A wrapper around the optimizer that keeps state of its own, as Lookahead does."""
    for wrapper, inner in itertools.pairwise(layers(optimizer)):
        # The frameworks' wrappers inherit the optimizer's class, or pass everything on to it.
        if isinstance(wrapper, type(inner)) or type(wrapper).__name__ == "AcceleratedOptimizer":
            continue
        has_own = vars(wrapper).get("state", inner.state) is not inner.state
        if has_own or _adds_to_state_dict(wrapper, inner):
            return wrapper
    return None


def _adds_to_state_dict(wrapper: Any, inner: Any) -> bool:
    """Tried on an empty state dict, since the real one is as large as fp32 state."""
    try:
        with replaced(inner, "state_dict", lambda: {"state": {}, "param_groups": []}):
            return bool(wrapper.state_dict() != inner.state_dict())
    except (LookupError, AttributeError):  # it needs the real one, or has no method of its own
        return True


def require_stateless_wrappers(optimizer: Any) -> None:
    """For a route that saves only the innermost optimizer."""
    if (wrapper := stateful_wrapper(optimizer)) is not None:
        raise UnsupportedOptimizerError(
            f"{type(wrapper).__name__} keeps state of its own beside the optimizer that it wraps, "
            "and this kind of checkpoint would lose it. Save the wrapper's state_dict() with "
            "torch.save. Or pass its .optimizer here, and save the wrapper's own state yourself."
        )


@functools.cache
def _subclass(original: type, match: Match) -> type:
    # Our methods go directly above the library's, so that a subclass's overrides still run and
    # reach ours through `super()`. The adapter's mixin goes above everything.
    bases = [type("Checkpointable", (Checkpointable, match.library_class), {})]
    if original is not match.library_class:
        bases.insert(0, original)
    if match.adapter_class.mixin is not None:
        bases.insert(0, match.adapter_class.mixin)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # pickle would look the class up by name, and find the original.
        return _new, (original, match), self.__getstate__()

    # Others go by the name: transformers looks for "bitsandbytes" in it.
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__reduce_ex__": reduce,
        "_match": match,
    }
    return type(original.__name__, tuple(bases), namespace)


def _new(original: type, match: Match) -> Any:
    return object.__new__(_subclass(original, match))


def _passed_through(hooks: Any, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    for hook in hooks.values():
        if (result := hook(optimizer, state_dict)) is not None:
            state_dict = result
    return state_dict
