"""Matches what this rank holds to a checkpoint's pieces, from the manifest and headers alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fsdp_lowbit_state import names, saved_state
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.packed import layout, manifest, stored, values
from fsdp_lowbit_state.packed.manifest import MODEL, Group
from fsdp_lowbit_state.packed.optimizers import Access, Trained
from fsdp_lowbit_state.packed.records import StoredRecord
from fsdp_lowbit_state.packed.shards import Shard
from fsdp_lowbit_state.packed.transfer import Wanted

_REMEDY = "Build the model and the optimizers as they were when it was saved."


class Matcher:
    """Raises `InvalidStateError` on whatever does not fit.

    Attributes:
        claimed: The saved tensors that have been matched, by section and name.
    """

    def __init__(self, checkpoint: stored.Checkpoint) -> None:
        self._checkpoint, self._manifest = checkpoint, checkpoint.manifest
        self._spelling = {
            (section, names.canonical(name)): name
            for section, entries in self._manifest.sections.items()
            for name in entries
        }
        self._aliases = {names.canonical(k): v for k, v in self._manifest.aliases.items()}
        self._numbered: dict[tuple[str, str], str] = {}
        self.claimed: set[tuple[str, str]] = set()

    def shard(self, section: str, shard: Shard) -> list[Wanted]:
        wanted = []
        for segment in shard.segments:
            if (name := self._saved_name(section, segment.name)) is None:
                raise InvalidStateError(f"It has no {segment.name!r} in the {section}. {_REMEDY}")
            if (shape := self._manifest.sections[section][name].shape) != segment.shape:
                if shape == manifest.NO_SHAPE:
                    raise InvalidStateError(
                        f"It has neither state nor a shape for {name!r}, so under FSDP1 it needs "
                        "use_orig_params=True."
                    )
                raise InvalidStateError(
                    f"{name!r} was saved with the shape {list(shape)}, but now has "
                    f"{list(segment.shape)}. {_REMEDY}"
                )
            self.claimed.add((section, name))
            start = segment.start
            for box in segment.layout.boxes(segment.shape, shard.piece):
                wanted.append(Wanted(name, box, start, self._checkpoint.pieces(section, name, box)))
                start += layout.numel(box)
        return wanted

    def pass_over(self, shard: Shard) -> None:
        """Note that the caller has a place for a weight, and does not want it loaded."""
        saved_names = (self._saved_name(MODEL, part.name) for part in shard.segments)
        self.claimed.update((MODEL, name) for name in saved_names if name)

    def number(self, accesses: Sequence[Access], trained: Sequence[Trained]) -> None:
        """Match by order the parameters that were converted from a checkpoint without names."""
        for item in trained:
            saved = manifest.numbered(accesses.index(item.access), item.slot.index)
            if saved not in self._manifest.sections.get(item.section, {}):
                continue
            if hasattr(item.slot.param, "_fqns"):
                raise InvalidStateError(
                    "It numbers its parameters instead of naming them, so under FSDP1 it needs "
                    "use_orig_params=True."
                )
            self._numbered[item.section, item.shard.segments[0].name] = saved

    def state(self, item: Trained) -> tuple[list[Wanted], StoredRecord | None]:
        """Also return the record that gives the step, or None if there is no state yet."""
        first, groups = item.shard.segments[0], self._groups(item)
        if not groups and not item.slot.param.requires_grad:
            return [], None
        name = self._saved_name(item.section, first.name) or first.name
        entry = self._manifest.sections.get(item.section, {}).get(name)
        if entry and entry.shape == manifest.NO_SHAPE != first.shape and len(groups) == 1:
            return [], None
        wanted = self.shard(item.section, item.shard)
        pieces = [piece for part in wanted for piece in part.pieces]
        # An empty shard of a DTensor counts steps like the others, and so does mere padding.
        counts_steps = isinstance(first.layout, layout.Grid) or item.shard.tensor.numel()
        if not wanted and (counts_steps or item.access.counts_by_group):
            pieces = self._checkpoint.first_piece(item.section, name)
        with saved_state.naming(first.name, torch.Size(first.shape)):
            live = (item.access.algorithm, item.slot.group)
            if others := {group.algorithm for group in groups if not group.is_of(*live)}:
                raise ValueError(
                    f"it is the state of another algorithm, {min(others)!r}. Build the "
                    "optimizer that saved it, or pass none to load only the weights."
                )
            for record in {piece.record for piece in pieces if piece.record.fields}:
                item.access.check(item.slot, record.scalars, set(record.fields))
            if item.access.algorithm.has_masters:
                saved_state.check_joined_masters(piece.record.fields for piece in pieces)
        return wanted, stored.newest(pieces)

    def settings(
        self, access: Access, index: int, trained: Sequence[Trained]
    ) -> Iterator[dict[str, Any]]:
        """A group takes the settings that its parameters had. An empty one goes by its position."""
        for position in range(len(access.optimizer.param_groups)):
            own = (t for t in trained if t.access is access and t.slot.group_index == position)
            saved = list({id(group): group for t in own for group in self._groups(t)}.values())
            if len({repr(values.to_json(group.settings)) for group in saved}) > 1:
                raise InvalidStateError(
                    f"Cannot load parameter group {position}: its parameters were saved with "
                    f"different settings. {_REMEDY}"
                )
            live = (access.algorithm, access.optimizer.param_groups[position])
            saved += [
                group
                for group in self._manifest.groups
                if (group.optimizer, group.position) == (index, position) and group.is_of(*live)
            ]
            yield saved_state.read_group(access, position, saved[0].settings) if saved else {}

    def objects(
        self, given: dict[str, dict[str, Any]], rank: int, world_size: int
    ) -> tuple[dict[str, dict[str, Any]], list[str]]:
        """Read the saved objects of each kind, and list those that are skipped."""
        found: dict[str, dict[str, Any]] = {kind: {} for kind in given}
        skipped = []
        for key in self._manifest.objects:
            kind, _, name = key.partition("/")
            if kind == "extra" or (kind == "module" and name in given[kind]):
                found[kind][name] = self._checkpoint.object(key)
            elif kind == "per_rank" and self._manifest.world_size != world_size:
                skipped.append(name)
            elif kind == "per_rank" and self._checkpoint.has_object(key, rank):
                found[kind][name] = self._checkpoint.object(key, rank)
        for kind, targets in given.items():
            for name in (
                targets.keys() - found[kind].keys() - {*(skipped if kind == "per_rank" else ())}
            ):
                if kind == "module" or values.is_stateful(targets[name]):
                    raise InvalidStateError(f"It has no {name!r} in its {kind} state. {_REMEDY}")
        return found, skipped

    def _saved_name(self, section: str, name: str) -> str | None:
        if (section, name) in self._numbered:
            return self._numbered[section, name]
        if section == MODEL and name not in self._manifest.sections.get(MODEL, {}):
            name = self._manifest.aliases.get(name, name)
        for candidate in (name, self._aliases.get(names.canonical(name), name)):
            if candidate in self._manifest.sections.get(section, {}):
                return candidate
            if found := self._spelling.get((section, names.canonical(candidate))):
                return found
        return None

    def _groups(self, item: Trained) -> list[Group]:
        entries = self._manifest.sections.get(item.section, {})
        saved_names = (self._saved_name(item.section, part.name) for part in item.shard.segments)
        return [self._manifest.groups[entries[name].group or 0] for name in saved_names if name]
