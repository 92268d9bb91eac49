"""Adds to an optimizer's own state dict the state that it leaves out.

That is the state of the optimizers inside it, as in SAM and Trainer's layer-wise optimizers, or its
own state, if it never calls torch's method. It goes under the key `HELD`.

An optimizer's own methods may go through its fields, and would fail on a bundle. So where there are
bundles, those methods run on a view of the live state, as they do for a packed checkpoint.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.further import bundles, holders, places
from fsdp_lowbit_state.optimizer import additions, attach, restoring
from fsdp_lowbit_state.schema import state_dicts
from fsdp_lowbit_state.schema.state_dicts import HELD

_BY_PATH = "additions_by_path"  # what an optimizer's own method adds, if not as keys at the top


def state_dict(optimizer: Any, own_method: Callable[[], Any]) -> Any:
    if _may_hide_bundles(optimizer):
        usual = attach.get_state(optimizer)
        if _has_bundles(usual) and additions.keeps_structure(optimizer):
            return usual | as_keys(additions.find(optimizer))
    with attach.noting_calls() as reached:
        own = own_method()
    if holders.is_zero(optimizer) or not isinstance(own, Mapping):
        return own
    left_out = {
        str(index): attach.get_state(member)
        for index, member in enumerate(holders.members(optimizer))
        if id(member) not in reached and attach.is_stateful(member)
    }
    return {**own, HELD: left_out} if left_out else own


def load_state_dict(optimizer: Any, own_method: Callable[[Any], None], state_dict: Any) -> None:
    """The state dict may also have `HELD` alone, as FSDP1's routes make it."""
    if _may_hide_bundles(optimizer) and _has_bundles(state_dict) and HELD not in state_dict:
        return load_usual(optimizer, state_dict, always_replays=True)
    members, name, held = holders.members(optimizer), type(optimizer).__name__, {}
    if isinstance(state_dict, Mapping) and HELD in state_dict:
        state_dict = dict(state_dict)
        held = {key: own for key, own in state_dict.pop(HELD).items() if own}
    if unknown := held.keys() - set(map(str, range(len(members)))):
        raise InvalidStateError(
            f"The state dict has state for {len(unknown)} optimizers that {name} does not hold. "
            "Build the optimizer as it was saved."
        )
    if state_dict or not held:
        not_held = (x for index, x in enumerate(members[:-1]) if str(index) not in held)
        inner = [member for member in not_held if not holders.held_by(member)]
        owner = holders.state_owner(optimizer)
        if any(x is not owner for x in inner) and not attach.has_own_methods(optimizer):
            raise InvalidStateError(
                f"The state dict lacks the state of the optimizers inside {name}, which would "
                "silently start afresh. Was it saved without this package? Then load only the "
                "weights of that checkpoint."
            )
        with attach.noting_calls() as reached:
            if _must_hide_entries(optimizer, state_dict):
                attach.set_state(owner, state_dict)
                with additions.viewing(owner) as view:
                    own_method({**state_dict, **view.state_dict()})
            else:
                own_method(state_dict)
        # ZeroRedundancyOptimizer copies the saved entries straight into its inner optimizer.
        for member in (member for member in inner if id(member) not in reached):
            attach.set_state(member, Optimizer.state_dict(member))
    for key, own in held.items():
        load_usual(members[int(key)], own)


def usual_state_dict(optimizer: Any, origin: Any) -> dict[str, Any]:
    """The optimizer's own state in torch's usual structure, whatever its own method returns."""
    found = additions.find(optimizer) if attach.has_own_methods(optimizer) else []
    return attach.get_state(optimizer, origin) | ({_BY_PATH: tuple(found)} if found else {})


def as_keys(found: additions.Additions) -> dict[str, Any]:
    """The additions as keys at the top of a state dict, from where `load_usual` takes them."""
    deeper = tuple((path, value) for path, value in found if len(path) != 1)
    on_top = {path[0]: value for path, value in found if len(path) == 1}
    return on_top | ({_BY_PATH: deeper} if deeper else {})


def load_usual(optimizer: Any, state_dict: Any, always_replays: bool = False) -> None:
    """Load a state dict of torch's usual structure, and then give the optimizer its additions."""
    attach.set_state(optimizer, state_dict)
    on_top = state_dict.keys() - {*restoring.USUAL_KEYS, _BY_PATH}
    found = [*(((key,), state_dict[key]) for key in on_top), *state_dict.get(_BY_PATH, ())]
    if found or always_replays:
        additions.replay(optimizer, found)


def _may_hide_bundles(optimizer: Any) -> bool:
    is_alone = not (holders.held_by(optimizer) or additions.is_viewed(optimizer))
    return is_alone and not attach.is_portable(optimizer)


def _must_hide_entries(holder: Any, state_dict: Any) -> bool:
    """Whether a holder's own method would find other fields in the entries than it has live."""
    if not holders.held_by(holder) or holders.is_zero(holder) or additions.is_viewed(holder):
        return False
    owner = holders.state_owner(holder)
    is_usual = state_dicts.is_state_dict(state_dict)
    is_changed = _has_bundles(state_dict) or (is_usual and attach.is_portable(owner))
    return is_changed and attach.has_own_methods(holder) and additions.is_on_top(holder, owner)


def _has_bundles(state_dict: Any) -> bool:
    is_usual = state_dicts.is_state_dict(state_dict)
    entries = (
        (x for x in state_dict["state"].values() if isinstance(x, Mapping)) if is_usual else ()
    )
    return any(bundles.parse_key(key) or places.is_elsewhere(key) for x in entries for key in x)
