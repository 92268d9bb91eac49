"""`make_fsdp_checkpointable`, and the checks by which it refuses state that it cannot carry."""

import functools
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import UnsupportedOptimizerError
from fsdp_lowbit_state.further import copies, holders, places
from fsdp_lowbit_state.optimizer import attach, history, subclasses

OptimizerT = TypeVar("OptimizerT")


def make_fsdp_checkpointable(optimizer: OptimizerT, *, packed: bool = False) -> OptimizerT:
    """Make ``optimizer`` safe to checkpoint under FSDP and DCP, in place, and return it.

    For a low-bit optimizer or an Adam, ``state_dict()`` now returns fp32 moments under torch's
    names, on the host, shaped and sharded like each parameter, and ``load_state_dict()``
    requantizes them. Any other optimizer's state dict keeps its own fields, and gains what a resume
    would otherwise lose. Neither method communicates.

    It may be called more than once, and before or after sharding, a scheduler or the first step.

    Args:
        optimizer: An optimizer, or any wrapper around one. The optimizers inside it are included.
        packed: Have accelerate and Trainer write packed checkpoints instead of their own files.

    Raises:
        UnsupportedOptimizerError: The state cannot be carried. Where that only shows once there
            is state, the step that creates it raises this.
        UnsupportedVersionError: torch or the optimizer's library lacks something that we need.
    """
    require_stock_routes()
    return protect(optimizer, packed=packed)


def protect(optimizer: OptimizerT, *, packed: bool = False) -> OptimizerT:
    """Check everything, and only then change the optimizer and patch the libraries."""
    upstream.OPTIMIZERS.require()
    has_groups = isinstance(optimizer, Optimizer) and hasattr(optimizer, "param_groups")
    if not (has_groups or places.is_optimizer(optimizer)):
        name = type(optimizer).__name__
        raise UnsupportedOptimizerError(
            f"Expected a torch.optim.Optimizer, but got a {name}. A wrapper must itself "
            "have param_groups, step and state_dict."
        )
    members = holders.members(optimizer)
    for member in members:
        _check_state(member)

    subclasses.swap_class(optimizer)
    for member in members:
        subclasses.swap_class(member)
        copies.link(member, holders.held_by(member))
        if member is not members[-1]:
            member._is_held = True
        if packed:
            member.saves_packed = True
        hooks = vars(member).get("_optimizer_step_post_hooks")
        if hooks is not None and not any(isinstance(x, _StepHook) for x in hooks.values()):
            member.register_step_post_hook(_StepHook())
    for member in members:
        history.note_state(member)
    install_patches()
    return optimizer


def protected_members(optimizer: Any) -> list[Any]:
    """An optimizer and all that it holds. A wrapper may have been added since `protect`."""
    members = holders.members(optimizer)
    is_new = len(members) > 1 and not subclasses.is_completed(members[-1])
    if is_new or not all(hasattr(type(member), "_match") for member in members):
        protect(optimizer)
    return members


def require_stock_routes() -> None:
    upstream.STATE_DICTS.require()
    upstream.DCP_LOAD.require()


@functools.cache
def install_patches() -> None:
    """Patch torch now, and each framework as soon as the program has imported it."""
    for feature in (upstream.STATE_DICTS, upstream.DCP_LOAD, upstream.FSDP1):
        feature.install()
    upstream.ACCELERATE.install_after_import("accelerate")
    upstream.TRAINER.install_after_import("transformers.trainer")
    for entry in upstream.move_optimizer:
        entry.feature.install_after_import(entry.path.partition(":")[0])


@torch.no_grad()
def _check_state(optimizer: Any) -> None:
    adapter = attach.adapter_of(optimizer)
    for slot in slots(optimizer):
        if adapter.state(slot):
            adapter.check_live_state(slot)
        adapter.further.export(slot.param, slot.group, slot.name)
    adapter.further.export_common()


class _StepHook:
    """A step hook that checks new state, so that a refusal does not wait for the first save.

    It also notes which parameters are being trained.
    """

    def __init__(self) -> None:
        self._checked = -1

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        history.note_step(optimizer)
        if (size := len(getattr(optimizer, "state", ()))) != self._checked:
            _check_state(optimizer)
            self._checked = size
