"""Matches what this rank holds to a checkpoint's pieces, before anything is changed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fsdp_lowbit_state.adapters.base import Adapter
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.further import bytecode, counters, holders
from fsdp_lowbit_state.optimizer import restoring
from fsdp_lowbit_state.packed.format import datafile, manifest, reader, records, values
from fsdp_lowbit_state.packed.format.manifest import MODEL, full_name
from fsdp_lowbit_state.packed.format.reader import Checkpoint, Selection
from fsdp_lowbit_state.packed.live import further, naming, optimizers, ordering, shards
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.live.changes import Changes, Key, Options
from fsdp_lowbit_state.packed.live.quantized import checks
from fsdp_lowbit_state.schema import param_groups, rules
from fsdp_lowbit_state.tensors import layout

_WEIGHTS_HINT = (
    "If only some of the weights were saved, pass the weights= argument of the save: for peft's "
    'adapters, weights="trainable".'
)
_NO_WEIGHTS = 'The checkpoint has no weights. To load only the optimizer, pass weights="none".'
_NO_OPTIMIZER_HINT = "It was saved without an optimizer, so pass none."
_BUFFER_HINT = "If a buffer gets its shape in the first forward pass, run that pass first."
_OBJECT_HINT = (
    "Leave a missing object out of extra and per_rank, or use the key that it was saved under."
)
_FSDP1_ADVICE = "Under FSDP1, load this checkpoint with use_orig_params=True."


class LoadPlan:
    """Where each value that this rank loads is stored.

    Differences in names, shapes and groups go into ``changes``, since only all the ranks together
    can judge them. Any other mismatch raises `InvalidStateError`.

    Args:
        own_versions: Whether to load this rank's own version of values that differed between
            replicas, rather than the first replica's. See Note [Replicas that differ].

    Attributes:
        matched: The section and name of each saved tensor that this rank has a place for.
        states: Each optimizer shard, its selections, and the record that has its scalars.
        partial: The section and shard of each tensor that has elements which were not saved.
        skipped: The keys of the objects that cannot be loaded. See `LoadReport`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        args: Arguments,
        adapters: list[Adapter],
        own_versions: bool,
        options: Options,
    ) -> None:
        self._checkpoint, self._saved, self._args = checkpoint, checkpoint.manifest, args
        self._own_versions, self._lacks_own_version = own_versions, not own_versions
        self._own_groups = {
            (group.optimizer, group.position): group
            for group, ranges in zip(self._saved.groups, self._saved.group_ranks, strict=False)
            if own_versions and any(args.rank in ranks for ranks in ranges)
        }
        self._options = options
        self._names = naming.SavedNames(self._saved, args.inventory, options.rename)
        self._saved_names = self._names.of
        self.changes = Changes(labels=dict(self._names.renamed))
        self.matched: set[Key] = set()
        self.partial: set[tuple[str, shards.Shard]] = set()
        of_model = {name: x for (section, name), x in self._saved_names.items() if section == MODEL}
        checks.prepare_load(checkpoint, args, of_model)
        self.weights = self._match_weights()
        items = list(optimizers.optimizer_shards(adapters, args.inventory))
        self._match_twins()
        by_order = ordering.OrderMatcher(checkpoint, args, self._names, self.changes)
        for index, adapter in enumerate(adapters):
            by_order.match(index, [x for x in items if x.adapter is adapter], options.strict)
        self._assume_shapes(items, of_model)
        self.further = further.FurtherPlan(checkpoint, args.optimizers, adapters, args.rank)
        self._sharing = {x: _names_sharing_state(x, args.optimizers) for x in adapters}
        self.states = [(item, *self._match_state(item)) for item in items]
        self.settings = self._match_settings(adapters, items)
        self.objects: dict[str, dict[str, Any]] = {kind: {} for kind in args.objects}
        self.skipped: list[str] = []
        self._read_objects()

    def unmatched_versions(self) -> set[Key] | None:
        """The differing tensors that this rank saved and has no place for.

        None unless it holds the same boxes of the other differing tensors as it did at the save.
        """
        if self._lacks_own_version or not self._saved.differing:
            return None if self._lacks_own_version else set()
        sections = {section for section, _ in self.matched}
        own_records = self._checkpoint.records(self._args.rank, "this rank's versions")
        saved = {key for key, record in own_records.items() if record.boxes and key[0] in sections}
        return saved - self.matched

    def _assume_shapes(
        self, items: Sequence[optimizers.OptimizerShard], weight_of: Mapping[str, str]
    ) -> None:
        """State that tells no shape gets that of the saved weight, or else of the live one."""
        weights = self._saved.sections.get(MODEL, {})
        for section, _, _, shard in items:
            for segment in shard.segments:
                name = self._saved_names.get((section, segment.name))
                if name and self._checkpoint.lacks_shape(section, name):
                    weight = weight_of.get(segment.name)
                    shape = weights[weight].shape if weight else segment.shape
                    self._checkpoint.assume_shape(section, name, shape)

    def _match_weights(self) -> dict[shards.Shard, list[Selection]]:
        args, requested, found = self._args, set(self._args.weights), {}
        # Otherwise the saved moments would be loaded beside weights that they do not belong to.
        if requested and not self._options.strict and not self._saved.sections.get(MODEL):
            raise InvalidStateError(_NO_WEIGHTS)
        for shard in args.inventory.shards.values():
            saved_names = self._saved_names_of(MODEL, shard)
            # A parameter that was trained before the save is loaded even if it is frozen now.
            was_trained = any(self._saved.sections[MODEL][name].is_trained for name in saved_names)
            if shard not in requested and not (was_trained and args.trainable_only):
                self.matched.update((MODEL, name) for name in saved_names)
            elif saved_names or shard.name not in args.inventory.optional:
                found[shard] = self._match_shard(MODEL, shard)
        return found

    def _match_twins(self) -> None:
        """A weight that is tied now may have been saved under two names, if with equal values."""
        for (section, live), twins in self._names.twins.items():
            if section == MODEL and (name := self._saved_names.get((MODEL, live))):
                self.matched.update((MODEL, twin) for twin in twins)
                own = [x for parts in self.weights.values() for x in parts if x.name == name]
                for twin in twins:
                    if not all(self._is_saved_as(twin, selection) for selection in own):
                        self.changes.unexpected.add((MODEL, twin))

    def _is_saved_as(self, name: str, selection: Selection) -> bool:
        if self._saved.sections[MODEL][name].shape != selection.shape:
            return False
        both = (selection, self._checkpoint.select(MODEL, name, selection.box))
        chunks = (map(datafile.as_bytes, x.tensor(records.VALUES).chunks(x.box)) for x in both)
        return all(map(torch.equal, *chunks))

    def _match_shard(self, section: str, shard: shards.Shard) -> list[Selection]:
        selections = []
        for segment in shard.segments:
            if (name := self._match_segment(section, shard, segment)) is None:
                self._note_missing(section, segment.name)
                self.partial.add((section, shard))
                continue
            self.matched.add((section, name))
            start, shape = segment.start, self._saved.sections[section][name].shape
            for box in shard.boxes(segment):
                saved = (
                    box if shape == segment.shape else layout.intersection(box, layout.whole(shape))
                )
                if saved != box:
                    self.partial.add((section, shard))
                if saved == box or layout.numel(saved):
                    selection = self._select(section, name, saved)
                    selections.append(selection._replace(target_start=start, target_box=box))
                start += layout.numel(box)
        return selections

    def _match_segment(
        self, section: str, shard: shards.Shard, segment: shards.Segment
    ) -> str | None:
        """The name of the saved tensor, if any of that tensor fits."""
        if (name := self._saved_names.get((section, segment.name))) is None:
            return None
        if (shape := self._saved.sections[section][name].shape) == segment.shape:
            return name
        if shape == manifest.NO_SHAPE and section != MODEL:
            raise InvalidStateError(f"{name!r} has no saved shape. {_FSDP1_ADVICE}")
        self.changes.resized[section, name] = (shape, segment.shape)
        if not shard.is_parameter:
            self.changes.hints.add(_BUFFER_HINT)
        holds_codes = shard.is_parameter and shard.tensor.itemsize == 1
        if len(shape) == len(segment.shape) and not holds_codes:
            return name
        del self._saved_names[section, segment.name]
        return None

    def _note_missing(self, section: str, name: str) -> None:
        self.changes.missing.add(full_name(section, name))
        if section in (MODEL, "module"):
            self.changes.hints.add(_WEIGHTS_HINT)
        elif section in ("extra", "per_rank"):
            self.changes.hints.add(_OBJECT_HINT)
        elif not self._saved.groups:
            self.changes.hints.add(_NO_OPTIMIZER_HINT)

    def _select(self, section: str, name: str, box: layout.Box) -> Selection:
        if self._own_versions and full_name(section, name) in self._saved.differing:
            for selection in self._checkpoint.select_version(self._args.rank, section, name):
                if selection.box == box:
                    return selection
            self._lacks_own_version = True
        return self._checkpoint.select(section, name, box)

    def _match_state(
        self, item: optimizers.OptimizerShard
    ) -> tuple[list[Selection], records.StoredRecord | None]:
        section, adapter, slot, shard = item
        first, groups = shard.segments[0], self._saved_groups(item)
        if not groups and not slot.param.requires_grad:
            return [], None
        name = self._saved_names.get((section, first.name), first.name)
        info = self._saved.sections.get(section, {}).get(name)
        if info and info.shape == manifest.NO_SHAPE != first.shape and len(groups) == 1:
            return [], None
        selections = sources = self._match_shard(section, shard)
        if not (saved_names := self._saved_names_of(section, shard)):
            return [], None
        # An empty shard of a DTensor still counts steps, and so does a shard that is all padding.
        counts_steps = isinstance(first.layout, layout.Grid) or shard.tensor.numel()
        if not selections and (counts_steps or adapter.counts_by_group):
            sources = [self._checkpoint.select_first_element(section, saved_names[0])]
        found = {stored.record for selection in sources for stored in selection.stored}
        if self._drop_state_of_another_shape(item, saved_names):
            return [], None
        with rules.naming_parameter(first.name, first.shape):
            for group in (x for x in groups if x.algorithm not in self._sharing[adapter]):
                if not group.matches(adapter.algorithm, slot.group, _gained_keys(adapter)):
                    raise ValueError(
                        f"the saved state is of another algorithm, {group.algorithm!r}. Build the "
                        "optimizer that saved it, or pass no optimizer to load only the weights."
                    )
            for record in found:
                if dtypes := further.own_part(adapter, record.dtypes):
                    scalars = further.own_part(adapter, record.scalars)
                    rules.enforce(adapter.check_saved_state(slot, scalars, dtypes))
            rules.enforce(rules.check_joined_parts(adapter.algorithm, (x.fields for x in found)))
            leading = reader.leading_record(*sources)
            self.further.match(item, saved_names, leading)
        return selections, leading

    def _drop_state_of_another_shape(
        self, item: optimizers.OptimizerShard, saved_names: Sequence[str]
    ) -> bool:
        """State such as Adafactor's factors cannot be resized, so its parameter starts fresh."""
        keys = {(item.section, name) for name in saved_names}
        for key in filter(self.changes.resized.__contains__, keys):
            if not self.further.can_resize(*key):
                self.matched -= keys
                for segment in item.shard.segments:
                    self._note_missing(item.section, segment.name)
                return True
        return False

    def _match_settings(
        self, adapters: Sequence[Adapter], items: Sequence[optimizers.OptimizerShard]
    ) -> dict[Adapter, list[dict[str, Any]]]:
        """A group takes its parameters' saved settings. An empty group is matched by position."""
        live = {
            (adapter, position): group
            for adapter in adapters
            for position, group in enumerate(adapter.optimizer.param_groups)
        }
        sources: dict[tuple[Adapter, int], list[dict[str, Any]]] = {key: [] for key in live}
        for item in items:
            saved_groups = self._saved_groups(item)
            sources[item.adapter, item.slot.group_index] += [g.settings for g in saved_groups]
        taken = {id(settings) for own in sources.values() for settings in own}
        unused = [group for group in self._saved.groups if id(group.settings) not in taken]
        has_new_parameters = {
            (item.adapter, item.slot.group_index)
            for item in items
            if (item.section, item.shard) in self.partial
        }
        for (adapter, position), own in sources.items():
            if (adapter, position) in has_new_parameters:
                continue
            place = (adapters.index(adapter), position)
            for group in (group for group in unused if (group.optimizer, group.position) == place):
                gained = _gained_keys(adapter)
                if not own and group.matches(adapter.algorithm, live[adapter, position], gained):
                    own.append(group.settings)

        try:
            chosen = param_groups.regroup(list(live.values()), list(sources.values()))
        except InvalidStateError as conflict:
            chosen = param_groups.regroup(list(live.values()), list(sources.values()), strict=False)
            if self._options.settings == "saved":
                self.changes.conflicts.add(str(conflict))
        updates: dict[Adapter, list[dict[str, Any]]] = {adapter: [] for adapter in adapters}
        for ((adapter, position), own), settings in zip(sources.items(), chosen, strict=True):
            update = restoring.read_group(adapter, position, settings) if own else {}
            if self._options.settings == "current":
                update = counters.only_counters(adapter.optimizer, live[adapter, position], update)
            updates[adapter].append(update)
        return updates

    def _read_objects(self) -> None:
        args, checkpoint = self._args, self._checkpoint
        for key in self._saved.objects:
            kind, _, name = key.partition("/")
            name = self._names.new(name) if kind == "module" else name
            if kind == "extra" and checkpoint.is_skipped(key, name in args.objects[kind]):
                self.skipped.append(name)
            elif kind == "extra" or (kind == "module" and name in args.objects[kind]):
                is_own = self._own_versions and key in self._saved.differing
                rank = args.rank if is_own and checkpoint.has_object(key, args.rank) else None
                self.objects[kind][name] = checkpoint.object(key, rank)
            elif kind == "per_rank" and self._saved.world_size != args.world_size:
                self.skipped.append(name)
            elif kind == "per_rank" and checkpoint.has_object(key, args.rank):
                self.objects[kind][name] = checkpoint.object(key, args.rank)
        for kind, targets in args.objects.items():
            for name in targets.keys() - self.objects[kind].keys():
                is_skipped = kind == "per_rank" and name in self.skipped
                is_required = kind == "module" and name not in args.inventory.optional
                if is_required or (values.is_stateful(targets[name]) and not is_skipped):
                    self._note_missing(kind, name)

    def _saved_names_of(self, section: str, shard: shards.Shard) -> list[str]:
        found = (self._saved_names.get((section, segment.name)) for segment in shard.segments)
        return [name for name in found if name]

    def _saved_groups(self, item: optimizers.OptimizerShard) -> list[manifest.ParamGroup]:
        groups = []
        for name in self._saved_names_of(item.section, item.shard):
            group = self._saved.groups[self._saved.sections[item.section][name].group or 0]
            if full_name(item.section, name) in self._saved.differing:
                group = self._own_groups.get((group.optimizer, group.position), group)
            groups.append(group)
        return groups


def _names_sharing_state(adapter: Adapter, optimizers: Sequence[Any]) -> set[str]:
    """Format versions 1 and 2 name the algorithm of a base optimizer after a holder such as SAM."""
    members = (x for optimizer in optimizers for x in holders.members(optimizer))
    others = (x for x in members if x is not adapter.optimizer)
    return {type(x).__name__ for x in others if holders.state_owner(x) is adapter.optimizer}


def _gained_keys(adapter: Adapter) -> frozenset[str]:
    """The keys that an optimizer without an adapter may add to its groups while it trains."""
    return frozenset(
        () if adapter.is_portable else bytecode.keys(adapter.further.scope.owners).used
    )
