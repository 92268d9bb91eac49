"""Remembers which parameters have been trained, since freezing one does not undo its training."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from fsdp_lowbit_state.further.copies import in_model

# An attribute, because a weak reference would keep `Module.to` from swapping the parameter.
_MARK = "_was_trained"


def was_trained(param: Tensor) -> bool:
    return _MARK in vars(param)


def mark_trained(params: Iterable[Tensor]) -> None:
    for param in params:
        vars(param)[_MARK] = True


@contextlib.contextmanager
def temporarily_trainable(model: nn.Module) -> Iterator[None]:
    """Unfreeze the parameters that were trained, for a library that saves only trainable ones."""
    model.state_dict()  # after an evaluation, this makes FSDP2 put its sharded parameters back
    frozen = [p for p in model.parameters() if was_trained(p) and not p.requires_grad]
    for param in frozen:
        param.requires_grad_(True)
    try:
        yield
    finally:
        for param in frozen:
            param.requires_grad_(False)


def note_step(optimizer: Any) -> None:
    params = (param for group in optimizer.param_groups for param in group["params"])
    mark_trained(in_model(param) for param in params if param.grad is not None)


def note_state(optimizer: Any) -> None:
    """Mark the parameters with state, which may have been trained before our hook was added."""
    state = getattr(optimizer, "state", {})
    params = (key for key, own in state.items() if not isinstance(own, dict) or own)
    mark_trained(in_model(param) for param in params if isinstance(param, Tensor))
