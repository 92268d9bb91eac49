"""Collects the bundles of all the shards, which a full state dict must hold."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fsdp_lowbit_state.further import bundles


def from_all_ranks(value: Any, groups: Iterable[dist.ProcessGroup]) -> list[Any]:
    """Gather ``value`` over a mesh, given this rank's group in each of the mesh's dimensions."""
    values = [value]
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, values, group)
        values = [item for own in gathered for item in own]
    return values


def with_all_bundles(
    state: Mapping[Any, Any], groups: Sequence[dist.ProcessGroup]
) -> dict[Any, Any]:
    """Add the other ranks' bundles to entries that go by name. One entry travels at a time."""
    own = {name: _shard_keys(entry) for name, entry in state.items()}
    state, listed = dict(state), [name for name, keys in own.items() if keys]
    for name in sorted({name for names in from_all_ranks(listed, groups) for name in names}):
        on_the_host = {key: value.to("cpu", copy=True) for key, value in own.get(name, {}).items()}
        for keys in from_all_ranks(on_the_host, groups):
            state[name] = state.get(name, {}) | keys
    return state


def _shard_keys(entry: Any) -> dict[str, Tensor]:
    parsed = {key: bundles.parse_key(key) for key in entry} if isinstance(entry, Mapping) else {}
    return {key: entry[key] for key, found in parsed.items() if found and found[1] != bundles.WHOLE}
