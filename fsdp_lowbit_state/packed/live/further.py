"""Saves and loads the optimizers' further state. See Note [Bundles] in the package `further`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.adapters.base import Adapter
from fsdp_lowbit_state.further import bundles, fields, holders
from fsdp_lowbit_state.further.bundles import Bundle
from fsdp_lowbit_state.optimizer import additions, attach
from fsdp_lowbit_state.packed.format import records, stored_bundles
from fsdp_lowbit_state.packed.format.manifest import full_name
from fsdp_lowbit_state.packed.format.reader import Checkpoint
from fsdp_lowbit_state.packed.live.optimizers import OptimizerShard
from fsdp_lowbit_state.tensors import sharding
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment


def export_entry(
    item: OptimizerShard,
) -> tuple[dict[str, Any], dict[str, Moment], dict[str, Tensor]]:
    """Return all of a shard's state: its scalars, its moments, and the arrays of its bundle."""
    section, adapter, slot, shard = item
    scalars, moments = adapter.export_state(slot) if adapter.state(slot) else ({}, {})
    entry, bundle = adapter.further.export(slot.param, slot.group, slot.name, is_packed=True)
    own = {k: x for k, x in entry.items() if fields.is_moment(k, x, slot.param)}
    return (
        scalars | {name: value for name, value in entry.items() if name not in own},
        {**moments} | {name: PlainMoment(sharding.local(value)) for name, value in own.items()},
        stored_bundles.to_arrays(full_name(section, shard.name), bundle),
    )


def export_common(optimizers: Sequence[Any], adapters: Sequence[Adapter]) -> dict[str, Tensor]:
    """Run the optimizers' state-dict hooks, and return the state that belongs to no parameter."""
    arrays: dict[str, Tensor] = {}
    for name, optimizer in _additions_names(optimizers, adapters):
        if additions.may_add(optimizer):
            arrays |= stored_bundles.to_arrays(
                name, additions.bundle_of(optimizer, additions.find(optimizer))
            )
        else:
            for member in holders.members(optimizer):
                attach.run_save_pre_hooks(member)
    for name, adapter in _common_names(optimizers, adapters):
        has_groups = adapter in adapters or _shares_groups(adapter.optimizer, adapters)
        bundle = adapter.further.export_common(is_packed=True, has_groups=has_groups)
        arrays |= stored_bundles.to_arrays(name, bundle)
    return arrays


def _shares_groups(holder: Any, adapters: Sequence[Adapter]) -> bool:
    saved = {id(group) for adapter in adapters for group in adapter.optimizer.param_groups}
    return saved.issuperset(map(id, holder.param_groups))


def _position(optimizer: Any, adapters: Sequence[Adapter]) -> int:
    """The index of the first adapter within ``optimizer``, which is also in the saved groups."""
    members = set(map(id, holders.members(optimizer)))
    return next((i for i, x in enumerate(adapters) if id(x.optimizer) in members), len(adapters))


def _additions_names(
    optimizers: Sequence[Any], adapters: Sequence[Adapter]
) -> Iterator[tuple[str, Any]]:
    inner = {id(x) for optimizer in optimizers for x in holders.members(optimizer)[:-1]}
    for optimizer in (x for x in map(holders.unwrap, optimizers) if id(x) not in inner):
        yield stored_bundles.additions_name(_position(optimizer, adapters)), optimizer


def _common_names(
    optimizers: Sequence[Any], adapters: Sequence[Adapter]
) -> Iterator[tuple[str, Adapter]]:
    for index, adapter in enumerate(adapters):
        yield stored_bundles.common_name(index, 0), adapter
    listed = {id(adapter.optimizer) for adapter in adapters}
    for optimizer in optimizers:
        wrappers = (x for x in holders.members(optimizer) if id(x) not in listed)
        for depth, wrapper in enumerate(wrappers, start=1):
            name = stored_bundles.common_name(_position(wrapper, adapters), depth)
            yield name, attach.adapter_of(wrapper)


class FurtherPlan:
    """The further state that this rank loads. It is checked before anything is changed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        optimizers: Sequence[Any],
        adapters: Sequence[Adapter],
        rank: int,
    ) -> None:
        self._checkpoint, self._rank = checkpoint, rank
        self._entries: dict[tuple[Adapter, int], fields.Saved] = {}
        self._common = [
            (adapter, adapter.further.check_common(self._of_optimizer(name, adapter)))
            for name, adapter in _common_names(optimizers, adapters)
        ]
        self._additions = []
        for name, optimizer in _additions_names(optimizers, adapters):
            with (adapter := attach.adapter_of(optimizer)).further.loading():
                found = additions.values_in(optimizer, self._of_optimizer(name, adapter))
            self._additions.append((optimizer, found))

    def _of_optimizer(self, name: str, adapter: Adapter) -> list[Bundle]:
        shard = bundles.shard_of_all(adapter.further.scope.params)
        return stored_bundles.read(self._checkpoint, name, self._rank, shard)

    def match(
        self, item: OptimizerShard, names: Sequence[str], record: records.StoredRecord | None
    ) -> None:
        """Find and check a shard's further fields. Raises ``ValueError`` if they do not fit.

        Args:
            names: The saved names of the shard's segments.
            record: The record that has the shard's scalars.
        """
        section, adapter, slot, shard = item
        entry = {}
        if record is not None:
            entry = {name: _outline(slot.param, dtype) for name, dtype in record.dtypes.items()}
            entry = {k: x for k, x in (record.scalars | entry).items() if _is_further(adapter, k)}
        own = bundles.shard_of(slot.param)
        saved = [
            stored_bundles.read(self._checkpoint, full_name(section, x), self._rank, own)
            for x in names
        ]
        chosen = [fields.choose(slot.param, entry, {bundles.FIELDS: x}) for x in saved if x]
        found = (chosen[0] if chosen else fields.Saved(entry))._replace(is_packed=True)
        infos = self._checkpoint.manifest.sections.get(section, {})
        if entry and any(infos[x].layout != shard.segments[0].layout for x in names[:1]):
            self._require_equal_scalars(item, names)
        adapter.further.check(slot.param, slot.group, found)
        self._entries[adapter, slot.index] = found

    def _require_equal_scalars(self, item: OptimizerShard, names: Sequence[str]) -> None:
        """On another layout, a shard gets the scalars of any shard that it overlaps."""
        section, adapter, _, _ = item
        # torch's own optimizers have equal scalars, which spares opening every rank's files.
        select = self._checkpoint.select_first_element
        select = (
            self._checkpoint.select
            if adapter.further.scope.owners or adapter.is_portable
            else select
        )
        found = {stored.record for name in names for stored in select(section, name).stored}
        versions = [
            dict.fromkeys(record.fields) | {k: x for k, x in record.scalars.items() if k != "step"}
            for record in found
            if record.fields or record.scalars
        ]
        for key in sorted({key for own in versions for key in own if _is_further(adapter, key)}):
            values = [own.get(key, ()) for own in versions]
            # Earlier releases kept the factors of an unsharded parameter among the scalars.
            has_factor = any(isinstance(x, Tensor) and x.dim() for x in values)
            if has_factor or len({repr(x.item() if torch.is_tensor(x) else x) for x in values}) > 1:
                raise bundles.unshardable_error(key)

    def prepare_load(
        self, item: OptimizerShard, record: records.StoredRecord | None
    ) -> dict[str, Moment]:
        """Give the shard all of its new state, and return the moments that remain to be filled."""
        _, adapter, slot, _ = item
        moments: dict[str, Moment] = {}
        if record and (dtypes := own_part(adapter, record.dtypes)):
            moments |= adapter.prepare_load(slot, own_part(adapter, record.scalars), dtypes)
        else:
            adapter.reset_state(slot)
        saved = self._entries.get((adapter, slot.index), fields.Saved({}))
        values = adapter.further.restore(slot.param, slot.group, saved)
        empty = (name for name, value in saved.fields.items() if getattr(value, "is_meta", False))
        return moments | {name: PlainMoment(sharding.local(values[name])) for name in empty}

    def finish(self) -> None:
        """Restore the state that belongs to no parameter, and run the optimizers' load hooks."""
        for adapter, bundle in self._common:
            adapter.further.restore_common(bundle)
            attach.note_load(adapter.optimizer)
        for optimizer, found in self._additions:
            if found or additions.may_change_a_load(optimizer):
                additions.replay(optimizer, found)
            else:
                for member in holders.members(optimizer):
                    attach.run_load_post_hooks(member)


def own_part(adapter: Adapter, values: Mapping[str, Any]) -> dict[str, Any]:
    """The scalars or the moments of a record that the adapter describes."""
    return {key: value for key, value in values.items() if not _is_further(adapter, key)}


def _is_further(adapter: Adapter, key: str) -> bool:
    is_known = key == "step" or key in adapter.algorithm.accepted
    return not (adapter.is_portable and (is_known or adapter.describes(key)))


def _outline(param: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(sharding.local(param).shape, dtype=dtype, device="meta")
