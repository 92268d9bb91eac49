"""Puts our ``state_dict`` and ``load_state_dict`` into an optimizer that already exists.

We swap the optimizer's class for a subclass. Attributes on the instance would not do, because
Lightning's wrappers inherit from the class of the optimizer and call its methods on themselves.
``step`` is left alone, since a scheduler that was made earlier has already wrapped it.
"""

import functools
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter
from fsdp_lowbit_state.adapters.default import DefaultAdapter
from fsdp_lowbit_state.adapters.registry import Match, find_adapter
from fsdp_lowbit_state.optimizer import history, portable, restoring
from fsdp_lowbit_state.optimizer.wrappers import unwrap, wrapper_chain


class Checkpointable:
    """Takes the place of the library's two methods, and runs the user's hooks as torch does."""

    _match: ClassVar[Match]

    @torch.compiler.disable
    def state_dict(self) -> dict[str, Any]:
        optimizer = unwrap(self)
        for hook in optimizer._optimizer_state_dict_pre_hooks.values():
            hook(optimizer)
        state_dict = portable.state_dict(adapter_of(optimizer))
        return _apply_hooks(optimizer._optimizer_state_dict_post_hooks, optimizer, state_dict)

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        # `move_to_device` is bitsandbytes' argument. State always ends up where it is allocated.
        optimizer = unwrap(self)
        if hooks := optimizer._optimizer_load_state_dict_pre_hooks:
            state_dict = _apply_hooks(hooks, optimizer, dict(state_dict))
        restoring.load_state_dict(adapter_of(optimizer), state_dict)
        history.note_state(optimizer)
        for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
            hook(optimizer)


def swap_class(optimizer: Any, match: Match) -> None:
    """Make ``optimizer``, and the wrappers around it that inherit its methods, `Checkpointable`."""
    for layer in wrapper_chain(optimizer):
        if isinstance(layer, match.library_class) and not isinstance(layer, Checkpointable):
            original: Any = type(layer)
            layer.__class__ = _subclass(original, match)


def match_of(optimizer: Optimizer) -> Match | None:
    """The adapter that ``optimizer`` has been given, or else the one that it would get."""
    return optimizer._match if isinstance(optimizer, Checkpointable) else find_adapter(optimizer)


def adapter_of(optimizer: Any) -> Adapter:
    """The adapter of an optimizer, which may be inside wrappers."""
    inner = unwrap(optimizer)
    return inner._match.adapter_class(inner) if is_portable(inner) else DefaultAdapter(inner)


def is_portable(optimizer: Any) -> bool:
    """Whether the optimizer's state dict is ours. With the default adapter, it stays torch's."""
    return issubclass(type(unwrap(optimizer)), Checkpointable)


def is_protected(optimizer: Any) -> bool:
    """Whether ``optimizer`` was passed to `make_fsdp_checkpointable`."""
    return is_portable(optimizer) or getattr(unwrap(optimizer), "_is_protected", False) is True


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

    # Keep the class's name, in which transformers looks for "bitsandbytes".
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__reduce_ex__": reduce,
        "_match": match,
    }
    return type(original.__name__, tuple(bases), namespace)


def _new(original: type, match: Match) -> Any:
    return object.__new__(_subclass(original, match))


def _apply_hooks(hooks: Any, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    for hook in hooks.values():
        if (result := hook(optimizer, state_dict)) is not None:
            state_dict = result
    return state_dict
