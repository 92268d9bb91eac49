"""Hooks for an optimizer with the default adapter, whose state dict stays torch's own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.optimizer import by_name, history, restoring, templates
from fsdp_lowbit_state.schema import rules, state_dicts


def register_hooks(optimizer: Optimizer) -> None:
    optimizer.register_state_dict_post_hook(_after_save, prepend=True)
    optimizer.register_load_state_dict_pre_hook(_before_load)
    optimizer.register_load_state_dict_post_hook(_after_load, prepend=True)


def _after_save(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    templates.mark(state_dict["param_groups"], templates.Origin(optimizer))
    state_dict |= restoring.shard_marks(optimizer)


def _before_load(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    state_dicts.check_outline(state_dict)
    for key in state_dicts.listed(state_dict["param_groups"]):
        entry = state_dict["state"].get(key)
        for problem in rules.check_not_quantized(entry if isinstance(entry, Mapping) else {}):
            # torch would cast the codes to floats.
            raise InvalidStateError(f"Cannot load the state of parameter {key!r}: {problem}")
    restoring.check_shard_marks(optimizer, state_dict)
    return dict(by_name.in_live_order(state_dict, optimizer))


def _after_load(optimizer: Optimizer) -> None:
    """Copy any state that is still mapped from a file, which the next save may overwrite."""
    history.note_state(optimizer)
    for entry in optimizer.state.values():
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if _is_mapped(value):
                entry[key] = value.clone()


def _is_mapped(value: Any) -> bool:
    is_dense = type(value) is Tensor and not value.is_sparse
    return is_dense and value.is_cpu and not value.untyped_storage().resizable()
