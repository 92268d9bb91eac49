"""Matches what this rank holds to a checkpoint's pieces, before anything is changed."""

from collections.abc import Sequence
from typing import Any

import torch

from fsdp_lowbit_state.adapters.base import Adapter
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.optimizer import restoring
from fsdp_lowbit_state.optimizer.parameters import is_flat
from fsdp_lowbit_state.packed.format import manifest, values
from fsdp_lowbit_state.packed.format.datafile import as_bytes
from fsdp_lowbit_state.packed.format.manifest import MODEL, Group, full_name
from fsdp_lowbit_state.packed.format.reader import Checkpoint, Selection, leading_record
from fsdp_lowbit_state.packed.format.records import VALUES, StoredRecord
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.live.filling import Wanted
from fsdp_lowbit_state.packed.live.inventory import Inventory
from fsdp_lowbit_state.packed.live.optimizers import OptimizerShard
from fsdp_lowbit_state.packed.live.shards import Shard
from fsdp_lowbit_state.schema import param_groups, rules
from fsdp_lowbit_state.schema.names import NameIndex
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.layout import Box


class Matcher:
    """Raises `InvalidStateError` on whatever does not fit.

    Args:
        saved_rank: Whose versions to take of what differed between the ranks, if not the first's.

    Attributes:
        claimed: The saved tensors that have been matched, by section and name.
    """

    def __init__(
        self, checkpoint: Checkpoint, inventory: Inventory, saved_rank: int | None
    ) -> None:
        self._checkpoint, self._manifest = checkpoint, checkpoint.manifest
        self._saved_rank, self._lacks_own_version = saved_rank, saved_rank is None
        shards = (*inventory.shards.values(), *inventory.unlisted.values())
        live_names = [segment.name for shard in shards for segment in shard.segments]
        self._saved_names = {
            (section, live): saved
            for section, entries in self._manifest.sections.items()
            for live, saved in NameIndex(entries, self._manifest.aliases).match(live_names).items()
        }
        self._own_groups = {
            (group.optimizer, group.position): group
            for group, runs in zip(self._manifest.groups, self._manifest.group_ranks, strict=False)
            if saved_rank is not None and any(saved_rank in run for run in runs)
        }
        self.claimed: set[tuple[str, str]] = set()

    def has_own_versions(self) -> bool:
        """Whether this rank holds just what it held of the tensors that differed between ranks."""
        if self._saved_rank is None or self._lacks_own_version:
            return False
        if not self._manifest.differing:
            return True
        sections = {section for section, _ in self.claimed}
        held = self._checkpoint.records(self._saved_rank, "its own versions")
        return self.claimed.issuperset(
            key for key, record in held.items() if record.boxes and key[0] in sections
        )

    def weights(self, state: Arguments) -> dict[Shard, list[Wanted]]:
        """The model's tensors that are to be loaded, with their pieces."""
        inventory, asked_for, found = state.inventory, set(state.weights), {}
        entries = self._manifest.sections.get(MODEL, {})
        for shard in inventory.shards.values():
            saved_names = [self._saved_name(MODEL, part.name) for part in shard.segments]
            # It may have been frozen since the save, or before it.
            was_trained = any(entries[name].is_trained for name in saved_names if name)
            if shard not in asked_for and not (was_trained and state.which_weights == "trainable"):
                self.claimed.update((MODEL, name) for name in saved_names if name)
            elif any(saved_names) or shard.segments[0].name not in inventory.optional:
                found[shard] = self.shard(MODEL, shard)

        for codes, scales in inventory.scales.items():
            # Without its scales, a weight is right only over the base that it was saved from.
            fixed = scales.fixed if scales.absmax in found else [codes]
            for shard in found.keys() & fixed:
                _require_equal(shard, found[shard])
        return found

    def shard(self, section: str, shard: Shard) -> list[Wanted]:
        wanted = []
        for segment in shard.segments:
            if (name := self._saved_name(section, segment.name)) is None:
                raise InvalidStateError(
                    f"The checkpoint has no {segment.name!r} in the {section}. {_advice(section)}"
                )
            if (shape := self._manifest.sections[section][name].shape) != segment.shape:
                if shape == manifest.NO_SHAPE:
                    raise InvalidStateError(
                        f"It has neither state nor a shape for {name!r}, so under FSDP1 it needs "
                        "use_orig_params=True."
                    )
                hint = " If a buffer gets its shape in the first forward pass, run one before."
                raise InvalidStateError(
                    f"{name!r} was saved with the shape {list(shape)}, but now has "
                    f"{list(segment.shape)}. Build the model with the saved sizes."
                    + ("" if shard.is_parameter else hint)
                )
            self.claimed.add((section, name))
            start = segment.start
            for box in segment.layout.boxes(segment.shape, shard.piece):
                wanted.append(Wanted(start, self._select(section, name, box)))
                start += layout.numel(box)
        return wanted

    def _select(self, section: str, name: str, box: Box) -> Selection:
        if self._saved_rank is not None and full_name(section, name) in self._manifest.differing:
            for selection in self._checkpoint.select_version(self._saved_rank, section, name):
                if selection.box == box:
                    return selection
            self._lacks_own_version = True
        return self._checkpoint.select(section, name, box)

    def match_by_order(self, adapters: Sequence[Adapter], items: Sequence[OptimizerShard]) -> None:
        """Match by order the parameters that were converted from a checkpoint without names."""
        for item in items:
            saved = manifest.numbered(adapters.index(item.adapter), item.slot.index)
            if saved not in self._manifest.sections.get(item.section, {}):
                continue
            if is_flat(item.slot.param):
                raise InvalidStateError(
                    "It numbers its parameters instead of naming them, so under FSDP1 it needs "
                    "use_orig_params=True."
                )
            self._saved_names[item.section, item.shard.segments[0].name] = saved

    def state(self, item: OptimizerShard) -> tuple[list[Wanted], StoredRecord | None]:
        """Also return the record that gives the step, or None if there is no state yet."""
        first, groups = item.shard.segments[0], self._groups(item)
        if not groups and not item.slot.param.requires_grad:
            return [], None
        name = self._saved_name(item.section, first.name) or first.name
        entry = self._manifest.sections.get(item.section, {}).get(name)
        if entry and entry.shape == manifest.NO_SHAPE != first.shape and len(groups) == 1:
            return [], None
        wanted = self.shard(item.section, item.shard)
        selections = [part.selection for part in wanted]
        # An empty shard of a DTensor counts steps like the others, and so does mere padding.
        counts_steps = isinstance(first.layout, layout.Grid) or item.shard.tensor.numel()
        if not wanted and (counts_steps or item.adapter.counts_by_group):
            selections = [self._checkpoint.select_first_element(item.section, name)]
        found = {stored.record for selection in selections for stored in selection.stored}
        with rules.naming_parameter(first.name, first.shape):
            live = (item.adapter.algorithm, item.slot.group)
            if others := {group.algorithm for group in groups if not group.is_of(*live)}:
                raise ValueError(
                    f"it is the state of another algorithm, {min(others)!r}. Build the "
                    "optimizer that saved it, or pass none to load only the weights."
                )
            for record in (record for record in found if record.fields):
                rules.enforce(
                    item.adapter.check_saved_state(item.slot, record.scalars, record.dtypes)
                )
            rules.enforce(rules.check_joined_parts(live[0], (record.fields for record in found)))
        return wanted, leading_record(*selections)

    def settings(
        self, adapters: Sequence[Adapter], items: Sequence[OptimizerShard]
    ) -> dict[Adapter, list[dict[str, Any]]]:
        """A group takes the settings that its parameters had. An empty one goes by its position."""
        sources: dict[tuple[Adapter, int], list[dict[str, Any]]] = {
            (adapter, position): []
            for adapter in adapters
            for position in range(len(adapter.optimizer.param_groups))
        }
        for item in items:
            sources[item.adapter, item.slot.group_index] += [g.settings for g in self._groups(item)]
        taken = {id(settings) for own in sources.values() for settings in own}
        unused = [group for group in self._manifest.groups if id(group.settings) not in taken]
        for (adapter, position), own in sources.items():
            place = (adapters.index(adapter), position)
            kind = (adapter.algorithm, adapter.optimizer.param_groups[position])
            same = [g for g in unused if (g.optimizer, g.position) == place and g.is_of(*kind)]
            if same and not own:
                own.append(same[0].settings)

        live = [adapter.optimizer.param_groups[position] for adapter, position in sources]
        chosen = param_groups.regroup(live, list(sources.values()))
        updates: dict[Adapter, list[dict[str, Any]]] = {adapter: [] for adapter in adapters}
        for ((adapter, position), own), settings in zip(sources.items(), chosen, strict=True):
            updates[adapter].append(
                restoring.read_group(adapter, position, settings) if own else {}
            )
        return updates

    def objects(
        self, state: Arguments, rank: int, world_size: int
    ) -> tuple[dict[str, dict[str, Any]], list[str]]:
        """Read the saved objects of each kind, and list those that are skipped."""
        given = state.objects
        found: dict[str, dict[str, Any]] = {kind: {} for kind in given}
        skipped = []
        for key in self._manifest.objects:
            kind, _, name = key.partition("/")
            if kind == "extra" or (kind == "module" and name in given[kind]):
                is_own = self._saved_rank is not None and key in self._manifest.differing
                is_own = is_own and self._checkpoint.has_object(key, rank)
                found[kind][name] = self._checkpoint.object(key, rank if is_own else None)
            elif kind == "per_rank" and self._manifest.world_size != world_size:
                skipped.append(name)
            elif kind == "per_rank" and self._checkpoint.has_object(key, rank):
                found[kind][name] = self._checkpoint.object(key, rank)
        for kind, targets in given.items():
            for name in (
                targets.keys() - found[kind].keys() - {*(skipped if kind == "per_rank" else ())}
            ):
                is_required = kind == "module" and name not in state.inventory.optional
                if is_required or values.is_stateful(targets[name]):
                    raise InvalidStateError(
                        f"The checkpoint has no {name!r} in its {kind} state. {_advice(kind)}"
                    )
        return found, skipped

    def _saved_name(self, section: str, name: str) -> str | None:
        return self._saved_names.get((section, name))

    def _groups(self, item: OptimizerShard) -> list[Group]:
        entries = self._manifest.sections.get(item.section, {})
        saved_names = (self._saved_name(item.section, part.name) for part in item.shard.segments)
        groups = []
        for name in filter(None, saved_names):
            group = self._manifest.groups[entries[name].group or 0]
            if full_name(item.section, name) in self._manifest.differing:
                group = self._own_groups.get((group.optimizer, group.position), group)
            groups.append(group)
        return groups


def _advice(section: str) -> str:
    if section in (MODEL, "module"):
        return "Check that this is the same model, and pass the weights= argument of the save."
    if section in ("extra", "per_rank"):
        return f"Leave it out of {section}, or use the key that it was saved under."
    return "Give the optimizer the parameters that it had at the save, or pass no optimizer."


def _require_equal(shard: Shard, wanted: Sequence[Wanted]) -> None:
    """Refuse to load a model whose quantization differs in what it cannot load."""
    live = shard.tensor.reshape(-1)
    for start, selection in wanted:
        for saved in selection.tensor(VALUES, live.dtype).chunks(selection.box):
            own = live[start : (start := start + len(saved))].cpu()
            if not torch.equal(as_bytes(own), as_bytes(saved)):
                raise InvalidStateError(
                    f"The model cannot load {selection.name!r}, and its own differs from the saved "
                    "one. Build it from the base weights that it was saved with."
                )
