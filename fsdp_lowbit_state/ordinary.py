"""Hooks for an optimizer without an adapter, whose state dict stays the one that torch makes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state import by_name, history, saved_state, templates


def register_hooks(optimizer: Optimizer) -> None:
    optimizer.register_state_dict_post_hook(after_save, prepend=True)
    optimizer.register_load_state_dict_pre_hook(_before_load)
    optimizer.register_load_state_dict_post_hook(_after_load, prepend=True)


def after_save(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    templates.mark(state_dict["param_groups"], templates.Origin(optimizer))
    state_dict |= saved_state.shard_marks(optimizer)


def _before_load(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    saved_state.saved_groups(state_dict)
    saved_state.check_shard_marks(optimizer, state_dict)
    return dict(by_name.in_live_order(state_dict, optimizer))


def _after_load(optimizer: Optimizer) -> None:
    """torch keeps the tensors that it is given. Those of a mapped file die with the next save."""
    history.note_state(optimizer)
    for entry in optimizer.state.values():
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if _is_borrowed(value):
                entry[key] = value.clone()


def _is_borrowed(value: Any) -> bool:
    is_dense = type(value) is Tensor and not value.is_sparse
    return is_dense and value.is_cpu and not value.untyped_storage().resizable()
