"""`make_fsdp_checkpointable`, and the checks by which it refuses state that it cannot carry."""

import functools
import importlib
from typing import Any, TypeVar

import torch
import wrapt
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from fsdp_lowbit_state import attach, history, native, ordinary, portable, sharding
from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.errors import UnsupportedOptimizerError

OptimizerT = TypeVar("OptimizerT")

# Our module with the patches for each library, which apply once the program has imported it.
_AMENDMENTS = {
    "torch": "torch_patches",
    "accelerate": "integrations.accelerate",
    "bitsandbytes": "integrations.lightning_paging",
    "transformers.trainer": "integrations.transformers",
}

_HOOKS = ("_optimizer_step_post_hooks", "_optimizer_state_dict_pre_hooks")


def make_fsdp_checkpointable(optimizer: OptimizerT, *, packed: bool = False) -> OptimizerT:
    """Make ``optimizer`` safe to checkpoint under FSDP and DCP, in place, and return it.

    From now on ``state_dict()`` returns fp32 moments under torch's names, on the host, shaped and
    sharded like each parameter, and ``load_state_dict()`` requantizes them. Neither communicates.
    An optimizer that has no adapter but keeps ordinary tensors goes on working as it did.

    It may be called more than once, and before or after sharding, a scheduler or the first step.

    Args:
        optimizer: An optimizer, or accelerate's, Lightning's or Fabric's wrapper around one.
        packed: Have accelerate and Trainer write packed checkpoints instead of their own files.

    Raises:
        UnsupportedOptimizerError: The state cannot be carried. Where that only shows once there
            is state, the step that creates it raises this.
    """
    inner = attach.unwrap(optimizer)
    _check_optimizer(inner)
    _check_state(inner)
    if packed:
        attach.require_stateless_wrappers(optimizer)
    # Wrappers such as timm's Lookahead skip `Optimizer.__init__`, and do all their saving alone.
    if not all(hasattr(inner, name) for name in _HOOKS):
        if packed:
            raise UnsupportedOptimizerError(
                f"{type(inner).__name__} has a state_dict of its own, so it cannot be packed."
            )
        return optimizer

    if match := attach.match_of(inner):
        attach.attach(optimizer, match)
    if packed:
        inner.saves_packed = True
    inner._is_protected = True
    history.note_state(inner)
    amend_libraries()
    if not any(isinstance(hook, _Watch) for hook in inner._optimizer_step_post_hooks.values()):
        inner.register_step_post_hook(_Watch())
        if match is None:
            inner.register_state_dict_pre_hook(_check_state)
            ordinary.register_hooks(inner)
    return optimizer


@functools.cache
def amend_libraries() -> None:
    """Patch each library now if it has been imported, and otherwise when it is."""
    for library, module in _AMENDMENTS.items():
        wrapt.register_post_import_hook(functools.partial(_amend, module), library)


def _amend(module: str, library: Any) -> None:
    for patch in importlib.import_module(f"{__package__}.{module}").PATCHES:
        patch.apply()


def _check_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UnsupportedOptimizerError(f"Expected a torch.optim.Optimizer, but got a {name}.")
    held = [one for one in attach.held_optimizers(optimizer) if not attach.is_protected(one)]
    # Trainer's layer-wise optimizers and SAM leave theirs out of the state dict.
    leaves_them_out = type(optimizer).state_dict is Optimizer.state_dict and any(
        attach.has_own_state(one, optimizer) for one in held
    )
    # torchao's CPUOffloadOptimizer and torch's ZeroRedundancyOptimizer have low-bit state in it.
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
    adapter = match.adapter_class(optimizer) if match else None
    for slot in slots(optimizer):
        if not (state := optimizer.state.get(slot.param)):
            continue
        if adapter is not None:
            portable.live_moments(adapter, slot)
            continue
        for value in tree_leaves(state):
            if isinstance(value, Tensor) and not native.is_plain(shard := sharding.local(value)):
                why = f"its state is a {type(shard).__name__}, which no adapter can read"
                raise portable.unsupported(optimizer, slot, why)


class _Watch:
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
