"""Gives our methods to an optimizer that already exists, by swapping its class for a subclass.

Attributes on the instance would not do, because Lightning's wrappers inherit from the class of the
optimizer and call its methods on themselves. ``step`` is left alone, since a scheduler that was
made earlier has already wrapped it.
"""

import functools
from typing import Any

from fsdp_lowbit_state.adapters.registry import Match
from fsdp_lowbit_state.further import holders
from fsdp_lowbit_state.optimizer import attach, completing


def swap_class(optimizer: Any) -> None:
    """Swap the class of ``optimizer``, and of the frameworks' wrappers that inherit from it."""
    inner = holders.unwrap(optimizer)
    match, original = attach.match_of(inner), vars(type(inner)).get("_original", type(inner))
    needs_completing = bool(holders.held_by(inner)) or attach.has_own_methods(inner)
    for layer in holders.framework_chain(optimizer):
        own: Any = vars(type(layer)).get("_original", type(layer))
        if issubclass(own, original) and not hasattr(own, "_match"):
            layer.__class__ = _subclass(own, match, needs_completing)


def is_completed(optimizer: Any) -> bool:
    """Whether the optimizer has been found to hold others, or to have methods of its own."""
    return "load_state_dict" in vars(type(optimizer)) and "_original" in vars(type(optimizer))


@functools.cache
def _subclass(original: type, match: Match, is_completed: bool) -> type:
    # `Checkpointable` goes directly above the library's class, so that a subclass's overrides still
    # run and reach ours through `super()`. The adapter's mixin goes above everything.
    bases = [] if original is match.library_class else [original]
    if issubclass(original, match.library_class) and not holders.is_zero(original):
        bases.append(type("Checkpointable", (attach.Checkpointable, match.library_class), {}))
    if match.adapter_class.mixin is not None:
        bases.insert(0, match.adapter_class.mixin)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # pickle would look the class up by name, and find the original.
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _new, (original, match, is_completed), state

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        own_method = functools.partial(super(subclass, self).state_dict, *args, **kwargs)
        return completing.state_dict(holders.unwrap(self), own_method)

    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        def own_method(own: Any) -> None:
            super(subclass, self).load_state_dict(own, *args, **kwargs)

        completing.load_state_dict(holders.unwrap(self), own_method, state_dict)

    # Keep the class's name, in which transformers looks for "bitsandbytes".
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__reduce_ex__": reduce,
        "_match": match,
        "_original": original,
    }
    if is_completed:
        namespace |= {"state_dict": state_dict, "load_state_dict": load_state_dict}
    subclass: Any = type(original.__name__, tuple(bases), namespace)
    return subclass


def _new(original: type, match: Match, is_completed: bool = False) -> Any:
    return object.__new__(_subclass(original, match, is_completed))
