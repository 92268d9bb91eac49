"""Our ``state_dict`` and ``load_state_dict``, and the adapter that an optimizer has been given."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter
from fsdp_lowbit_state.adapters.registry import DEFAULT, Match, find_adapter
from fsdp_lowbit_state.further import classes, copies, holders
from fsdp_lowbit_state.further.holders import unwrap
from fsdp_lowbit_state.optimizer import history, portable, restoring

_listeners: list[set[int]] = []  # see `noting_calls`


class Checkpointable:
    """Takes the place of the library's two methods, and runs the user's hooks as torch does."""

    @torch.compiler.disable
    def state_dict(self) -> dict[str, Any]:
        optimizer = unwrap(self)
        run_save_pre_hooks(optimizer)
        state_dict = get_state(holders.state_owner(optimizer))
        return _apply_hooks("_optimizer_state_dict_post_hooks", optimizer, state_dict)

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        # `move_to_device` is bitsandbytes' argument. State always ends up where it is allocated.
        optimizer = unwrap(self)
        state_dict = _apply_hooks("_optimizer_load_state_dict_pre_hooks", optimizer, state_dict)
        set_state(holders.state_owner(optimizer), state_dict)
        run_load_post_hooks(optimizer)


def get_state(optimizer: Any, origin: Any = None) -> dict[str, Any]:
    """The state dict of one optimizer, without the hooks, the overrides and those that it holds."""
    _note_call(optimizer)
    if stand_in := vars(optimizer).get("_stand_in_methods"):
        return stand_in.state_dict()
    return portable.state_dict(adapter_of(optimizer), origin or optimizer)


def set_state(optimizer: Any, state_dict: Any) -> None:
    _note_call(optimizer)
    if stand_in := vars(optimizer).get("_stand_in_methods"):
        return stand_in.load_state_dict(state_dict)
    restoring.load_state_dict(adapter_of(optimizer), state_dict)
    note_load(optimizer)


def note_load(optimizer: Any) -> None:
    history.note_state(optimizer)
    copies.refresh_copies(optimizer)


def run_save_pre_hooks(optimizer: Any) -> None:
    for hook in _hooks(optimizer, "_optimizer_state_dict_pre_hooks"):
        hook(optimizer)


def run_load_post_hooks(optimizer: Any) -> None:
    for hook in _hooks(optimizer, "_optimizer_load_state_dict_post_hooks"):
        hook(optimizer)


def is_stateful(member: Any) -> bool:
    """Whether a member can have state. That does not depend on how far it has trained."""
    if not holders.held_by(member):
        return True
    further = adapter_of(member).further
    trains = any(param.requires_grad for param in further.scope.params)
    return trains and (further.has_entries or classes.changes_attributes(further.scope.owners))


def has_own_methods(optimizer: Any) -> bool:
    """Whether the user's classes override ``state_dict`` or ``load_state_dict``."""
    covered = (*match_of(optimizer).library_class.__mro__, Checkpointable)
    own = (x for x in type(optimizer).__mro__ if x not in covered and "_original" not in vars(x))
    return any(vars(base).keys() & {"state_dict", "load_state_dict"} for base in own)


def match_of(optimizer: Any) -> Match:
    """The adapter that ``optimizer`` has been given, or else the one that it would get."""
    return getattr(type(optimizer), "_match", None) or find_adapter(optimizer) or DEFAULT


def adapter_of(optimizer: Any) -> Adapter:
    """The adapter of an optimizer, which may be inside a framework's wrappers."""
    inner = unwrap(optimizer)
    inner = vars(inner).get("_stands_for", inner)
    return match_of(inner).make_adapter(inner)


def is_portable(optimizer: Any) -> bool:
    """Whether the optimizer is protected, and an adapter gives its moments portable names."""
    inner = unwrap(optimizer)
    inner = getattr(inner, "__dict__", {}).get("_stands_for", inner)
    return getattr(type(inner), "_match", DEFAULT) != DEFAULT


def saves_packed(optimizer: Any) -> bool:
    return any(vars(member).get("saves_packed") for member in holders.members(optimizer))


def is_protected(optimizer: Any) -> bool:
    """Whether ``optimizer``, or one that it wraps, was passed to `make_fsdp_checkpointable`."""
    if hasattr(type(optimizer), "_match"):
        return True
    inner = getattr(optimizer, "optimizer", None)
    return isinstance(optimizer, Optimizer) and isinstance(inner, Optimizer) and is_protected(inner)


@contextlib.contextmanager
def noting_calls() -> Iterator[set[int]]:
    """Collect the ids of the optimizers that `get_state` or `set_state` is called for."""
    _listeners.append(reached := set[int]())
    try:
        yield reached
    finally:
        _listeners.pop()


def _note_call(optimizer: Any) -> None:
    for reached in _listeners:
        reached.add(id(optimizer))


def _hooks(optimizer: Any, kind: str) -> list[Any]:
    """A wrapper that skips ``Optimizer.__init__`` has no hooks."""
    return list(vars(optimizer).get(kind, {}).values())


def _apply_hooks(kind: str, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    if hooks := _hooks(optimizer, kind):
        state_dict = dict(state_dict)
    for hook in hooks:
        if (result := hook(optimizer, state_dict)) is not None:
            state_dict = result
    return state_dict
