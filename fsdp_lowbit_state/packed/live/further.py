"""Saves and loads the optimizers' further state. See Note [Bundles] in the package `further`."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.adapters.base import Adapter
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import bundles, fields, holders
from fsdp_lowbit_state.further.bundles import Bundle
from fsdp_lowbit_state.optimizer import additions, attach
from fsdp_lowbit_state.packed.format import reader, records, stored_bundles, strides
from fsdp_lowbit_state.packed.format.manifest import full_name
from fsdp_lowbit_state.packed.format.reader import Checkpoint
from fsdp_lowbit_state.packed.live.optimizers import OptimizerShard
from fsdp_lowbit_state.tensors import sharding
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor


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
    """The further state that this rank loads. It is checked before anything is changed.

    Attributes:
        bundled: The section and the saved name of each entry with more than moments and scalars.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        optimizers: Sequence[Any],
        adapters: Sequence[Adapter],
        rank: int,
    ) -> None:
        self._checkpoint, self._rank = checkpoint, rank
        self._entries: dict[tuple[Adapter, int], fields.Saved] = {}
        self.bundled: set[tuple[str, str]] = set()
        self._common = [
            (adapter, adapter.further.check_common(self._of_optimizer(name, adapter)))
            for name, adapter in _common_names(optimizers, adapters)
        ]
        self._additions = []
        for name, optimizer in _additions_names(optimizers, adapters):
            with (adapter := attach.adapter_of(optimizer)).further.loading():
                found = additions.values_in(optimizer, self._of_optimizer(name, adapter))
            found += _beside_inner(checkpoint, name, optimizer)
            self._additions.append((optimizer, found + checkpoint.additions(name)))

    def _of_optimizer(self, name: str, adapter: Adapter) -> list[Bundle]:
        shard = bundles.shard_of_all(adapter.further.scope.params)
        found = self._checkpoint.further(name, self._rank, shard).bundles
        return [bundle for own in found.values() for bundle in own]

    def can_resize(self, section: str, name: str) -> bool:
        """Whether all of a parameter's saved state is moments and scalars."""
        record = reader.leading_record(self._checkpoint.select_first_element(section, name))
        stored = self._checkpoint.further(full_name(section, name))
        has_values = any(x.tensors for own in stored.bundles.values() for x in own)
        return not (has_values or stored.fields or (record and _factors(record.scalars)))

    def match(
        self, item: OptimizerShard, names: Sequence[str], record: records.StoredRecord | None
    ) -> None:
        """Find and check a shard's further fields. Raises ``ValueError`` if they do not fit.

        Args:
            names: The saved names of the shard's segments.
            record: The record that has the shard's scalars.
        """
        section, adapter, slot, shard = item
        own_shard, entry = bundles.shard_of(slot.param), {}
        if record is not None:
            moments = {name: _outline(slot.param, dtype) for name, dtype in record.dtypes.items()}
            entry = {k: x for k, x in (record.scalars | moments).items() if not adapter.can_load(k)}
        parts = [
            self._checkpoint.further(full_name(section, x), self._rank, own_shard) for x in names
        ]
        if not (entry or any(part.fields or part.bundles for part in parts)):
            self._entries[adapter, slot.index] = fields.Saved({})
            return
        if record and own_shard == bundles.WHOLE and not any(part.bundles for part in parts):
            entry |= _strided_moments(record, entry, slot.param)

        saved, *_ = [fields.choose(slot.param, entry | x.fields, x.bundles) for x in parts]
        saved = saved._replace(is_packed=parts[0].is_packed)
        described = {name for bundle in saved.bundles for name in bundle.nodes}
        if self._checkpoint.manifest.sections[section][names[0]].layout != shard.segments[0].layout:
            for key in (key for part in parts for key in part.fields if key not in described):
                raise bundles.unshardable_error(key)
            self._require_equal_scalars(item, names)
        adapter.further.check(slot.param, slot.group, _with_tensors(saved, _meta))
        self._entries[adapter, slot.index] = saved
        self.bundled.update((section, name) for name in names if saved.bundles or parts[0].fields)

    def _require_equal_scalars(self, item: OptimizerShard, names: Sequence[str]) -> None:
        """On another layout, a shard gets the scalars of any shard that it overlaps."""
        section, adapter, _, _ = item
        # torch's own optimizers have equal scalars, which spares opening every rank's files.
        is_torch = not (adapter.further.scope.owners or adapter.is_portable)
        select = self._checkpoint.select_first_element if is_torch else self._checkpoint.select
        found = {stored.record for name in names for stored in select(section, name).stored}
        versions = [dict.fromkeys(x.fields) | x.scalars for x in found if x.fields or x.scalars]
        keys = {key for own in versions for key in own if not adapter.can_load(key)} - {"step"}
        for key in sorted(keys):
            values = [own.get(key, ()) for own in versions]
            if _factors({key: values[0]}) or len({fields.spelling(x) for x in values}) > 1:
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
        if (saved := self._entries.get((adapter, slot.index))) is None:
            # A new parameter keeps what the optimizer's constructor gave it, such as a seed.
            if adapter.further.live.fields(slot.param, slot.group).get("step"):
                adapter.further.live.clear(slot.param, slot.group)
            return moments
        values = adapter.further.restore(slot.param, slot.group, _with_tensors(saved, strides.load))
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
    return {key: value for key, value in values.items() if adapter.can_load(key)}


def _strided_moments(
    record: records.StoredRecord, names: Container[str], param: Tensor
) -> dict[str, Any]:
    """Another format's moments that are loaded whole, since a fill would lose their strides."""
    found = {name: x for name, x in record.fields.items() if name in names}
    return {k: x for k, x in found.items() if strides.is_strided(x) and x.shape == param.shape}


def _beside_inner(checkpoint: Checkpoint, name: str, optimizer: Any) -> additions.Additions:
    """A wrapper's own method may put its state beside its inner optimizer's state dict."""
    keys = checkpoint.keys_beside(name)
    is_wrapper = keys and holders.held_by(optimizer) and additions.may_add(optimizer)
    if not is_wrapper or additions.keeps_structure(optimizer):
        return []
    # One known key shows that the dict is the wrapper's. What is still empty is not found.
    if not any(path in keys for path, _ in additions.find(optimizer)):
        return []
    return [(path, checkpoint.object(key)) for path, key in keys.items()]


def _factors(scalars: Mapping[str, Any]) -> list[str]:
    """Format versions 1 and 2 keep the factors of an unsharded parameter among its scalars."""
    return [key for key, value in scalars.items() if isinstance(value, Tensor) and value.dim()]


def _outline(param: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(sharding.local(param).shape, dtype=dtype, device="meta")


def _meta(tensor: SavedTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _with_tensors(saved: fields.Saved, load: Callable[[SavedTensor], Tensor]) -> fields.Saved:
    """Another format's fields stay in their file until their parameter's turn."""
    found = saved.fields and upstream.tree_map_only(SavedTensor, load, saved.fields)
    return saved._replace(fields=found)
