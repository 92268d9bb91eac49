"""Matches what this rank holds to a checkpoint's pieces, before anything is changed."""

from collections.abc import Sequence
from typing import Any

from fsdp_lowbit_state.adapters.base import Adapter
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.optimizer import parameters, restoring
from fsdp_lowbit_state.packed.format import manifest, reader, records, values
from fsdp_lowbit_state.packed.format.manifest import MODEL, full_name
from fsdp_lowbit_state.packed.format.reader import Checkpoint, Selection
from fsdp_lowbit_state.packed.live import optimizers, shards
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.live.quantized import checks
from fsdp_lowbit_state.schema import names, param_groups, rules
from fsdp_lowbit_state.tensors import layout

_ADVICE = {
    MODEL: "Check that this is the same model, and pass the weights= argument of the save.",
    "optimizer": "Give the optimizer the parameters that it had at the save, or pass no optimizer.",
    "extra": "Leave it out of extra, or use the key that it was saved under.",
    "per_rank": "Leave it out of per_rank, or use the key that it was saved under.",
}
_FSDP1_ADVICE = "Under FSDP1, load this checkpoint with use_orig_params=True."


class LoadPlan:
    """Where each value that this rank loads is stored. Raises `InvalidStateError` on a mismatch.

    Args:
        own_versions: Whether to load this rank's own version of values that differed between
            replicas, rather than the first replica's. See Note [Replicas that differ].

    Attributes:
        matched: The section and name of each saved tensor that this rank has a place for.
        states: Each optimizer shard, its selections, and the record that has its scalars.
        skipped: The keys of ``per_rank``, if they were saved on another number of ranks.
    """

    def __init__(
        self, checkpoint: Checkpoint, args: Arguments, adapters: list[Adapter], own_versions: bool
    ) -> None:
        self._checkpoint, self._saved, self._args = checkpoint, checkpoint.manifest, args
        self._own_versions, self._lacks_own_version = own_versions, not own_versions
        self._own_groups = {
            (group.optimizer, group.position): group
            for group, ranges in zip(self._saved.groups, self._saved.group_ranks, strict=False)
            if own_versions and any(args.rank in ranks for ranks in ranges)
        }
        live_shards = (*args.inventory.shards.values(), *args.inventory.unlisted.values())
        live_names = [segment.name for shard in live_shards for segment in shard.segments]
        self._saved_names = {
            (section, live): saved
            for section, infos in self._saved.sections.items()
            for live, saved in names.NameIndex(infos, self._saved.aliases).match(live_names).items()
        }
        self.matched: set[tuple[str, str]] = set()
        of_model = {name: x for (section, name), x in self._saved_names.items() if section == MODEL}
        checks.prepare_load(checkpoint, args, of_model)
        self.weights = self._match_weights()
        items = list(optimizers.optimizer_shards(adapters, args.inventory))
        for item in items:
            self._match_by_order(item, adapters.index(item.adapter))
        self.states = [(item, *self._match_state(item)) for item in items]
        self.settings = self._match_settings(adapters, items)
        self.objects: dict[str, dict[str, Any]] = {kind: {} for kind in args.objects}
        self.skipped: list[str] = []
        self._read_objects()

    def has_own_versions(self) -> bool:
        """Whether this rank holds the same boxes of the differing tensors as it did at the save."""
        if self._lacks_own_version or not self._saved.differing:
            return not self._lacks_own_version
        sections = {section for section, _ in self.matched}
        own_records = self._checkpoint.records(self._args.rank, "this rank's versions")
        return self.matched.issuperset(
            key for key, record in own_records.items() if record.boxes and key[0] in sections
        )

    def _match_weights(self) -> dict[shards.Shard, list[Selection]]:
        args, requested, found = self._args, set(self._args.weights), {}
        for shard in args.inventory.shards.values():
            saved_names = self._saved_names_of(MODEL, shard)
            # A parameter that was trained before the save is loaded even if it is frozen now.
            was_trained = any(self._saved.sections[MODEL][name].is_trained for name in saved_names)
            if shard not in requested and not (was_trained and args.trainable_only):
                self.matched.update((MODEL, name) for name in saved_names)
            elif saved_names or shard.name not in args.inventory.optional:
                found[shard] = self._match_shard(MODEL, shard)
        return found

    def _match_shard(self, section: str, shard: shards.Shard) -> list[Selection]:
        selections = []
        for segment in shard.segments:
            if (name := self._saved_names.get((section, segment.name))) is None:
                advice = _ADVICE[section.partition(".")[0]]
                if section != MODEL and not self._saved.groups:
                    advice = "It was saved without an optimizer, so pass none."
                raise _missing_error(segment.name, section, advice)
            if (shape := self._saved.sections[section][name].shape) != segment.shape:
                if shape == manifest.NO_SHAPE:
                    raise InvalidStateError(f"{name!r} has no saved shape. {_FSDP1_ADVICE}")
                hint = " If a buffer gets its shape in the first forward pass, run that pass first."
                raise InvalidStateError(
                    f"{name!r} was saved with the shape {list(shape)}, but now has "
                    f"{list(segment.shape)}. Build the model with the saved sizes."
                    + ("" if shard.is_parameter else hint)
                )
            self.matched.add((section, name))
            start = segment.start
            for box in shard.boxes(segment):
                selections.append(self._select(section, name, box)._replace(target_start=start))
                start += layout.numel(box)
        return selections

    def _select(self, section: str, name: str, box: layout.Box) -> Selection:
        if self._own_versions and full_name(section, name) in self._saved.differing:
            for selection in self._checkpoint.select_version(self._args.rank, section, name):
                if selection.box == box:
                    return selection
            self._lacks_own_version = True
        return self._checkpoint.select(section, name, box)

    def _match_by_order(self, item: optimizers.OptimizerShard, optimizer_index: int) -> None:
        """Match a parameter by its number, if it was converted from a checkpoint without names."""
        numbered = manifest.numbered(optimizer_index, item.slot.index)
        if numbered in self._saved.sections.get(item.section, {}):
            if parameters.is_flat(item.slot.param):
                raise InvalidStateError(f"The saved parameters have no names. {_FSDP1_ADVICE}")
            self._saved_names[item.section, item.shard.name] = numbered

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
        # An empty shard of a DTensor still counts steps, and so does a shard that is all padding.
        counts_steps = isinstance(first.layout, layout.Grid) or shard.tensor.numel()
        if not selections and (counts_steps or adapter.counts_by_group):
            sources = [self._checkpoint.select_first_element(section, name)]
        found = {stored.record for selection in sources for stored in selection.stored}
        with rules.naming_parameter(first.name, first.shape):
            for group in groups:
                if not group.matches(adapter.algorithm, slot.group):
                    raise ValueError(
                        f"the saved state is of another algorithm, {group.algorithm!r}. Build the "
                        "optimizer that saved it, or pass no optimizer to load only the weights."
                    )
            for record in (record for record in found if record.fields):
                rules.enforce(adapter.check_saved_state(slot, record.scalars, record.dtypes))
            rules.enforce(rules.check_joined_parts(adapter.algorithm, (x.fields for x in found)))
        return selections, reader.leading_record(*sources)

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
        for (adapter, position), own in sources.items():
            place = (adapters.index(adapter), position)
            for group in (group for group in unused if (group.optimizer, group.position) == place):
                if not own and group.matches(adapter.algorithm, live[adapter, position]):
                    own.append(group.settings)

        chosen = param_groups.regroup(list(live.values()), list(sources.values()))
        updates: dict[Adapter, list[dict[str, Any]]] = {adapter: [] for adapter in adapters}
        for ((adapter, position), own), settings in zip(sources.items(), chosen, strict=True):
            update = restoring.read_group(adapter, position, settings) if own else {}
            updates[adapter].append(update)
        return updates

    def _read_objects(self) -> None:
        args, checkpoint = self._args, self._checkpoint
        for key in self._saved.objects:
            kind, _, name = key.partition("/")
            if kind == "extra" or (kind == "module" and name in args.objects[kind]):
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
                    raise _missing_error(name, f"{kind} state", _ADVICE.get(kind, _ADVICE[MODEL]))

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


def _missing_error(name: str, where: str, advice: str) -> InvalidStateError:
    return InvalidStateError(f"The checkpoint has no {name!r} in the {where}. {advice}")
