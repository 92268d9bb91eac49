"""Lists what this rank holds of the optimizers, and refuses state that would be left out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.optimizer import attach, checkpointable, default_hooks, wrappers
from fsdp_lowbit_state.packed.format.manifest import ParamGroup, optimizer_section
from fsdp_lowbit_state.packed.live.inventory import Inventory
from fsdp_lowbit_state.packed.live.shards import Shard
from fsdp_lowbit_state.schema import param_groups


class OptimizerShard(NamedTuple):
    """A shard of the model, and the place of its parameter in one optimizer."""

    section: str
    adapter: Adapter
    slot: Slot
    shard: Shard


def describe_groups(adapter: Adapter, optimizer_index: int) -> Iterator[ParamGroup]:
    algorithm = adapter.algorithm
    for position, group in enumerate(adapter.optimizer.param_groups):
        moments = algorithm.moment_names(group)
        settings = param_groups.to_portable(group, algorithm, adapter.flags)
        yield ParamGroup(algorithm.name, moments, optimizer_index, position, settings)


def adapters_of(optimizers: Sequence[Any]) -> list[Adapter]:
    adapters = [_checked_adapter(optimizer) for optimizer in optimizers]
    given = {id(adapter.optimizer) for adapter in adapters}
    for outer in (adapter.optimizer for adapter in adapters):
        for inner in wrappers.held_optimizers(outer):
            if wrappers.has_own_state(inner, outer) and id(wrappers.unwrap(inner)) not in given:
                raise CheckpointError(
                    f"{type(outer).__name__} keeps state in other optimizers, which would be left "
                    "out. Add them to the list of optimizers."
                )
    return adapters


def _checked_adapter(optimizer: Any) -> Adapter:
    wrappers.require_stateless_wrappers(optimizer)
    if not attach.is_portable(optimizer):
        optimizer = checkpointable.protect(optimizer)
    inner = wrappers.unwrap(optimizer)
    if keys := [key for key in inner.state if not isinstance(key, Tensor)]:
        raise CheckpointError(
            f"optimizer.state has the key {keys[0]!r}, which is not a parameter. Move it to extra."
        )
    definer = next(kind for kind in type(inner).__mro__ if "state_dict" in vars(kind))
    if definer not in (attach.Checkpointable, torch.optim.Optimizer):
        raise CheckpointError(
            f"{definer.__name__} has a state_dict of its own, whose additions would be lost. Move "
            "them to extra, or save the optimizer with torch.distributed.checkpoint."
        )
    return attach.adapter_of(inner)


def run_save_hooks(optimizer: Any) -> None:
    """Run the pre-hooks, and refuse any post-hook that changes the keys of an empty state dict."""
    for hook in _user_hooks(optimizer._optimizer_state_dict_pre_hooks):
        hook(optimizer)
    for hook in _user_hooks(optimizer._optimizer_state_dict_post_hooks):
        groups = [{**group, "params": []} for group in optimizer.param_groups]
        given: dict[str, Any] = {"state": {}, "param_groups": groups}
        keys = [path for path, _ in upstream.tree_leaves_with_path(given)]
        try:
            result = hook(optimizer, given) or given
            changes = [path for path, _ in upstream.tree_leaves_with_path(result)] != keys
        except LookupError:  # the hook needs the real state
            changes = True
        if changes:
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
            yield OptimizerShard(optimizer_section(uses[param]), adapter, slot, shard)
            uses[param] += 1
