"""`make_fsdp_checkpointable`, and the checks by which it refuses state that it cannot carry."""

import functools
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.adapters.default import DefaultAdapter
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import UnsupportedOptimizerError
from fsdp_lowbit_state.optimizer import attach, default_hooks, history, wrappers

OptimizerT = TypeVar("OptimizerT")

_HOOKS = ("_optimizer_step_post_hooks", "_optimizer_state_dict_pre_hooks")


def make_fsdp_checkpointable(optimizer: OptimizerT, *, packed: bool = False) -> OptimizerT:
    """Make ``optimizer`` safe to checkpoint under FSDP and DCP, in place, and return it.

    From now on ``state_dict()`` returns fp32 moments under torch's names, on the host, shaped and
    sharded like each parameter, and ``load_state_dict()`` requantizes them. Neither communicates.
    Any other optimizer keeps its own state dict, provided that its state is ordinary tensors.

    It may be called more than once, and before or after sharding, a scheduler or the first step.

    Args:
        optimizer: An optimizer, or accelerate's, Lightning's or Fabric's wrapper around one.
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
    inner = wrappers.unwrap(optimizer)
    _check_optimizer(inner)
    _check_state(inner)
    if packed:
        wrappers.require_stateless_wrappers(optimizer)
    # Wrappers such as timm's Lookahead skip `Optimizer.__init__`, and save everything themselves.
    if not all(hasattr(inner, name) for name in _HOOKS):
        if packed:
            raise UnsupportedOptimizerError(
                f"{type(inner).__name__} has a state_dict of its own, so it cannot be packed."
            )
        return optimizer

    if match := attach.match_of(inner):
        attach.swap_class(optimizer, match)
    if packed:
        inner.saves_packed = True
    inner._is_protected = True
    history.note_state(inner)
    install_patches()
    if not any(isinstance(hook, _StepHook) for hook in inner._optimizer_step_post_hooks.values()):
        inner.register_step_post_hook(_StepHook())
        if match is None:
            inner.register_state_dict_pre_hook(_check_state)
            default_hooks.register_hooks(inner)
    return optimizer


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


def _check_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UnsupportedOptimizerError(f"Expected a torch.optim.Optimizer, but got a {name}.")
    held = [
        inner for inner in wrappers.held_optimizers(optimizer) if not attach.is_protected(inner)
    ]
    # Trainer's layer-wise optimizers and SAM leave their inner optimizers out of the state dict.
    leaves_them_out = type(optimizer).state_dict is Optimizer.state_dict and any(
        wrappers.has_own_state(inner, optimizer) for inner in held
    )
    # torchao's CPUOffloadOptimizer and torch's ZeroRedundancyOptimizer may hold low-bit optimizers.
    if not hasattr(optimizer, "state") or leaves_them_out or any(map(_is_low_bit, held)):
        raise UnsupportedOptimizerError(
            f"Cannot checkpoint {name}: it keeps its state in other optimizers, in a layout of its "
            "own. Pass the inner optimizers to make_fsdp_checkpointable and checkpoint those, and "
            "leave sharding and CPU offload to FSDP."
        )


def _is_low_bit(optimizer: Optimizer) -> bool:
    match = attach.match_of(optimizer)
    return match is not None and match.library_class is not torch.optim.Adam


@torch.no_grad()
def _check_state(optimizer: Optimizer) -> None:
    match = attach.match_of(optimizer)
    adapter = (match.adapter_class if match else DefaultAdapter)(optimizer)
    for slot in slots(optimizer):
        if optimizer.state.get(slot.param):
            adapter.check_live_state(slot)


class _StepHook:
    """A step hook that checks new state, so that a refusal does not wait for the first save.

    It also notes which parameters are being trained.
    """

    def __init__(self) -> None:
        self._checked = 0

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        history.note_step(optimizer)
        if len(optimizer.state) != self._checked:
            _check_state(optimizer)
            self._checked = len(optimizer.state)
