"""Finds the hooks and overrides by which a model takes part in its own saving and loading."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardedStateDictConfig, StateDictType

from fsdp_lowbit_state.optimizer.parameters import name_of_key

# Hooks of these libraries only gather, shard, rename or read old files, so they can be skipped.
# The scales that bitsandbytes' hooks deal with are listed in `quantized`.
_LIBRARIES = ("torch.", "lightning.", "lightning_fabric.", "pytorch_lightning.", "bitsandbytes.")


def on_save(module: nn.Module) -> bool:
    """Whether the user has hooked or overridden ``state_dict`` of this very module."""
    hooks = (*module._state_dict_pre_hooks.values(), *module._state_dict_hooks.values())
    return _any_user_code([type(module).state_dict, *hooks])


def on_load(module: nn.Module) -> bool:
    """Whether the user has hooked or overridden ``load_state_dict`` of this very module."""
    before, after = module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    methods = (type(module).load_state_dict, type(module)._load_from_state_dict)
    return _any_user_code([*methods, *before.values(), *after.values()])


def _any_user_code(functions: Iterable[Any]) -> bool:
    for function in functions:
        function = getattr(function, "hook", function)  # inside torch's `_WrappedHook`
        function = getattr(function, "func", function)  # inside a `functools.partial`
        if not (getattr(function, "__module__", None) or "").startswith(_LIBRARIES):
            return True
    return False


def fsdp1_scopes(model: nn.Module, flattened: Iterable[str]) -> dict[str, nn.Module]:
    """The outermost modules with the user's hooks in an FSDP1 model, by their prefix.

    If any of them has flattened parameters, return the whole model, since only it can gather them.
    """
    scopes: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if (on_save(module) or on_load(module)) and not prefix.startswith(tuple(scopes)):
            scopes[prefix] = module
    prefixes = tuple(name_of_key(model, prefix) for prefix in scopes)
    is_sharded = any(name_of_key(model, name).startswith(prefixes) for name in flattened)
    return {"": model} if is_sharded else scopes


def sharded_state_dicts(module: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Have FSDP1 gather one unit at a time, and keep only this rank's shards, on the host."""
    if not FullyShardedDataParallel.fsdp_modules(module):
        return contextlib.nullcontext()
    kind, config = StateDictType.SHARDED_STATE_DICT, ShardedStateDictConfig(offload_to_cpu=True)
    return FullyShardedDataParallel.state_dict_type(module, kind, config)
