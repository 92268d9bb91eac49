"""Matches what this rank holds to a checkpoint's pieces, before anything is changed."""

from collections.abc import Sequence
from typing import Any

import torch

from fsdp_lowbit_state import names, param_groups, saved_state
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.packed import layout, manifest, stored, values
from fsdp_lowbit_state.packed.arguments import State
from fsdp_lowbit_state.packed.datafile import as_bytes
from fsdp_lowbit_state.packed.manifest import MODEL, Group, full_name
from fsdp_lowbit_state.packed.optimizers import Access, Trained
from fsdp_lowbit_state.packed.records import VALUES, StoredRecord
from fsdp_lowbit_state.packed.shards import Shard
from fsdp_lowbit_state.packed.transfer import Wanted

_REMEDY = "Build the model and the optimizers as they were when it was saved."


class Matcher:
    """Raises `InvalidStateError` on whatever does not fit.

    Args:
        saved_rank: Whose versions to take of what differed between the ranks, if not the first's.

    Attributes:
        claimed: The saved tensors that have been matched, by section and name.
    """

    def __init__(self, checkpoint: stored.Checkpoint, saved_rank: int | None) -> None:
        self._checkpoint, self._manifest = checkpoint, checkpoint.manifest
        self._saved_rank, self._lacks_own_version = saved_rank, saved_rank is None
        self._spelling = {
            (section, names.canonical(name)): name
            for section, entries in self._manifest.sections.items()
            for name in entries
        }
        self._aliases = {names.canonical(k): v for k, v in self._manifest.aliases.items()}
        self._numbered: dict[tuple[str, str], str] = {}
        self._takers: dict[tuple[str, str, str], str] = {}  # so that one does not fill two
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

    def weights(self, state: State) -> dict[Shard, list[Wanted]]:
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
                raise InvalidStateError(f"It has no {segment.name!r} in the {section}. {_REMEDY}")
            if (shape := self._manifest.sections[section][name].shape) != segment.shape:
                if shape == manifest.NO_SHAPE:
                    raise InvalidStateError(
                        f"It has neither state nor a shape for {name!r}, so under FSDP1 it needs "
                        "use_orig_params=True."
                    )
                hint = " If a buffer gets its shape in the first forward pass, run one before."
                raise InvalidStateError(
                    f"{name!r} was saved with the shape {list(shape)}, but now has "
                    f"{list(segment.shape)}. {_REMEDY}{'' if shard.is_parameter else hint}"
                )
            form = (section, name, names.canonical(segment.name))
            if (other := self._takers.setdefault(form, segment.name)) != segment.name:
                raise InvalidStateError(
                    f"Its {name!r} could be either {other!r} or {segment.name!r}. {_REMEDY}"
                )
            self.claimed.add((section, name))
            start = segment.start
            for box in segment.layout.boxes(segment.shape, shard.piece):
                wanted.append(Wanted(name, box, start, self._pieces(section, name, box)))
                start += layout.numel(box)
        return wanted

    def _pieces(self, section: str, name: str, box: layout.Box) -> list[stored.Piece]:
        if self._saved_rank is not None and full_name(section, name) in self._manifest.differing:
            own = self._checkpoint.version(self._saved_rank, section, name)
            if same := [piece for piece in own if piece.box == box]:
                return same
            self._lacks_own_version = True
        return self._checkpoint.pieces(section, name, box)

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
        self, accesses: Sequence[Access], trained: Sequence[Trained]
    ) -> dict[Access, list[dict[str, Any]]]:
        """A group takes the settings that its parameters had. An empty one goes by its position."""
        sources: dict[tuple[Access, int], list[dict[str, Any]]] = {
            (access, position): []
            for access in accesses
            for position in range(len(access.optimizer.param_groups))
        }
        for item in trained:
            sources[item.access, item.slot.group_index] += [g.settings for g in self._groups(item)]
        taken = {id(settings) for own in sources.values() for settings in own}
        unused = [group for group in self._manifest.groups if id(group.settings) not in taken]
        for (access, position), own in sources.items():
            place = (accesses.index(access), position)
            kind = (access.algorithm, access.optimizer.param_groups[position])
            same = [g for g in unused if (g.optimizer, g.position) == place and g.is_of(*kind)]
            if same and not own:
                own.append(same[0].settings)

        live = [access.optimizer.param_groups[position] for access, position in sources]
        chosen = param_groups.regroup(live, list(sources.values()))
        updates: dict[Access, list[dict[str, Any]]] = {access: [] for access in accesses}
        for ((access, position), own), settings in zip(sources.items(), chosen, strict=True):
            updates[access].append(
                saved_state.read_group(access, position, settings) if own else {}
            )
        return updates

    def objects(
        self, state: State, rank: int, world_size: int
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
        groups = []
        for name in filter(None, saved_names):
            group = self._manifest.groups[entries[name].group or 0]
            if full_name(item.section, name) in self._manifest.differing:
                group = self._own_groups.get((group.optimizer, group.position), group)
            groups.append(group)
        return groups


def _require_equal(shard: Shard, wanted: Sequence[Wanted]) -> None:
    """Refuse to load a model whose quantization differs in what it cannot load."""
    live = shard.tensor.reshape(-1)
    for name, box, start, pieces in wanted:
        for saved in stored.chunks(pieces, VALUES, box, live.dtype):
            own = live[start : (start := start + len(saved))].cpu()
            if not torch.equal(as_bytes(own), as_bytes(saved)):
                raise InvalidStateError(
                    f"The model cannot load {name!r}, and its own differs from the saved one. "
                    "Build it from the base weights that it was saved with."
                )
