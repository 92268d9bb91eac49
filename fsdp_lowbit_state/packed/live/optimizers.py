"""Lists what this rank holds of the optimizers, and of the optimizers inside them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.further import copies, holders
from fsdp_lowbit_state.optimizer import attach, checkpointable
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
        plain = adapter.further.plain_settings(group)
        settings = param_groups.to_portable(plain, algorithm, adapter.flags)
        yield ParamGroup(algorithm.name, moments, optimizer_index, position, settings)


def adapters_of(optimizers: Sequence[Any]) -> list[Adapter]:
    """The adapters of the optimizers that have entries. An inner one comes before its wrapper."""
    given = {id(holders.unwrap(optimizer)) for optimizer in optimizers}
    found: dict[int, Any] = {}
    for optimizer in optimizers:
        *inner, outer = checkpointable.protected_members(optimizer)
        found |= {id(x): x for x in (*(x for x in inner if id(x) not in given), outer)}
    return [
        adapter for adapter in map(attach.adapter_of, found.values()) if adapter.further.has_entries
    ]


def optimizer_shards(adapters: Sequence[Adapter], inventory: Inventory) -> Iterator[OptimizerShard]:
    uses: Counter[Tensor] = Counter()
    for adapter in adapters:
        for own, slot in {slot.param: slot for slot in slots(adapter.optimizer)}.items():
            param = copies.in_model(own)
            if (shard := inventory.shards.get(param) or inventory.unlisted.get(param)) is None:
                if not (param.requires_grad or adapter.optimizer.state.get(own)):
                    continue
                raise CheckpointError(
                    f"The optimizer's parameter {slot.name!r} (shape {list(param.shape)}) is not "
                    "in the model, so it has no name. Pass the whole model, as it is trained."
                )
            yield OptimizerShard(optimizer_section(uses[param]), adapter, slot, shard)
            uses[param] += 1
