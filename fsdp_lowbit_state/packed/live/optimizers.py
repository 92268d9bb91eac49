"""Lists what this rank holds of the optimizers, and refuses state that would be left out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.optimizer import default_hooks
from fsdp_lowbit_state.optimizer.attach import Checkpointable, adapter_of, is_portable
from fsdp_lowbit_state.optimizer.checkpointable import protect
from fsdp_lowbit_state.optimizer.wrappers import (
    has_own_state,
    held_optimizers,
    require_stateless_wrappers,
    unwrap,
)
from fsdp_lowbit_state.packed.format.manifest import Group, optimizer_section
from fsdp_lowbit_state.packed.live.inventory import Inventory
from fsdp_lowbit_state.packed.live.shards import Shard
from fsdp_lowbit_state.schema import param_groups


class OptimizerShard(NamedTuple):
    """A shard of the model, in one of the optimizers."""

    section: str
    adapter: Adapter
    slot: Slot
    shard: Shard


def describe_groups(adapter: Adapter, optimizer_index: int) -> list[Group]:
    algorithm = adapter.algorithm
    return [
        Group(
            algorithm.name,
            algorithm.moment_names(group),
            optimizer_index,
            position,
            param_groups.to_portable(group, algorithm, adapter.flags),
        )
        for position, group in enumerate(adapter.optimizer.param_groups)
    ]


def _checked_adapter(optimizer: Any) -> Adapter:
    require_stateless_wrappers(optimizer)
    inner = unwrap(optimizer if is_portable(optimizer) else protect(optimizer))
    if own_keys := [key for key in inner.state if not isinstance(key, Tensor)]:
        raise CheckpointError(
            f"optimizer.state has the key {own_keys[0]!r}, which is no parameter. Move it to extra."
        )
    definer = next(kind for kind in type(inner).__mro__ if "state_dict" in vars(kind))
    if definer not in (Checkpointable, torch.optim.Optimizer):
        raise CheckpointError(
            f"{definer.__name__} has a state_dict of its own, whose additions would be lost. Move "
            "them to extra, or save it with torch.distributed.checkpoint."
        )
    return adapter_of(inner)


def run_save_hooks(optimizer: Any) -> None:
    """The later hooks get a state dict without state, to show whether they would add to it."""
    for hook in _user_hooks(optimizer._optimizer_state_dict_pre_hooks):
        hook(optimizer)
    for hook in _user_hooks(optimizer._optimizer_state_dict_post_hooks):
        groups = [{**group, "params": []} for group in optimizer.param_groups]
        given: dict[str, Any] = {"state": {}, "param_groups": groups}
        keys = [path for path, _ in upstream.tree_leaves_with_path(given)]
        try:
            result = hook(optimizer, given) or given
            adds = [path for path, _ in upstream.tree_leaves_with_path(result)] != keys
        except LookupError:  # it needs the state
            adds = True
        if adds:
            raise CheckpointError(
                f"The optimizer's state-dict hook {_name_of(hook)} changes the state dict, which a "
                "packed checkpoint would lose. Move its additions to extra, or save the optimizer "
                "with torch.distributed.checkpoint."
            )


def require_no_load_pre_hooks(optimizer: Any) -> None:
    for hook in _user_hooks(optimizer._optimizer_load_state_dict_pre_hooks):
        raise CheckpointError(
            f"The optimizer's hook {_name_of(hook)} expects a state dict, which a packed load does "
            "not make. Remove the hook, or load through PackedReader."
        )


def run_load_post_hooks(optimizer: Any) -> None:
    for hook in _user_hooks(optimizer._optimizer_load_state_dict_post_hooks):
        hook(optimizer)


def _user_hooks(hooks: Mapping[int, Any]) -> list[Any]:
    """Leave out our own hooks, which are for stock state dicts."""
    return [h for h in hooks.values() if getattr(h, "__module__", None) != default_hooks.__name__]


def _name_of(hook: Any) -> str:
    return getattr(hook, "__qualname__", type(hook).__name__)


def adapters_of(optimizers: Sequence[Any]) -> list[Adapter]:
    adapters = [_checked_adapter(optimizer) for optimizer in optimizers]
    given = {id(adapter.optimizer) for adapter in adapters}
    for adapter in adapters:
        held = [
            one
            for one in held_optimizers(adapter.optimizer)
            if has_own_state(one, adapter.optimizer)
        ]
        if not given.issuperset(id(unwrap(one)) for one in held):
            raise CheckpointError(
                f"{type(adapter.optimizer).__name__} keeps state in other optimizers, which would "
                "be left out. Pass those in the list of optimizers."
            )
    return adapters


def optimizer_shards(adapters: Sequence[Adapter], inventory: Inventory) -> Iterator[OptimizerShard]:
    uses: Counter[Tensor] = Counter()
    for adapter in adapters:
        for param, slot in {slot.param: slot for slot in slots(adapter.optimizer)}.items():
            if (shard := inventory.shards.get(param) or inventory.unlisted.get(param)) is None:
                if not (param.requires_grad or adapter.optimizer.state.get(param)):
                    continue
                raise CheckpointError(
                    f"The optimizer's parameter {slot.name!r} (shape {list(param.shape)}) is not "
                    "in the model, so it has no name. Pass the whole model, as it is trained."
                )
            section = optimizer_section(uses[param])
            uses[param] += 1
            yield OptimizerShard(section, adapter, slot, shard)
