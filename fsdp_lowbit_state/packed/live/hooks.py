"""Finds the hooks and overrides by which a model takes part in its own saving and loading."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardedStateDictConfig, StateDictType

from fsdp_lowbit_state.optimizer.parameters import name_of_key

# Theirs only gather, shard, rename or read older files, which a packed checkpoint does not need.
_WRAPPERS = ("torch.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def on_save(module: nn.Module) -> bool:
    """Whether the user's code takes part in this module's own share of ``state_dict``."""
    hooks = (*module._state_dict_pre_hooks.values(), *module._state_dict_hooks.values())
    return _any_user_code([type(module).state_dict, *hooks])


def on_load(module: nn.Module) -> bool:
    """The same for ``load_state_dict``."""
    return _any_user_code(
        [
            type(module).load_state_dict,
            type(module)._load_from_state_dict,
            *module._load_state_dict_pre_hooks.values(),
            *module._load_state_dict_post_hooks.values(),
        ]
    )


def _any_user_code(functions: Iterable[Any]) -> bool:
    for function in functions:
        function = getattr(function, "hook", function)  # inside torch's `_WrappedHook`
        function = getattr(function, "func", function)  # inside a `functools.partial`
        if not (getattr(function, "__module__", None) or "").startswith(_WRAPPERS):
            return True
    return False


def fsdp1_scopes(model: nn.Module, flattened: Iterable[str]) -> dict[str, nn.Module]:
    """The modules, by prefix, whose state dicts run all of the user's hooks in an FSDP1 model.

    That is the whole model if a module with hooks has flattened parameters, which must be gathered.
    """
    scopes: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if (on_save(module) or on_load(module)) and not prefix.startswith(tuple(scopes)):
            scopes[prefix] = module
    prefixes = tuple(name_of_key(model, prefix) for prefix in scopes)
    is_sharded = any(name_of_key(model, name).startswith(prefixes) for name in flattened)
    return {"": model} if is_sharded else scopes


@contextlib.contextmanager
def sharded_state_dicts(module: nn.Module) -> Iterator[None]:
    """Have FSDP1 gather one unit at a time, and keep only this rank's shards, on the host."""
    if not FullyShardedDataParallel.fsdp_modules(module):
        yield
        return
    config = ShardedStateDictConfig(offload_to_cpu=True)
    with FullyShardedDataParallel.state_dict_type(module, StateDictType.SHARDED_STATE_DICT, config):
        yield
