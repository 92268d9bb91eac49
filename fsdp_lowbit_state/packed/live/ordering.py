"""Matches optimizer state that was saved without names, as ``optimizer.state_dict()`` is.

If the optimizer still lists the saved parameters, their positions are enough. Otherwise the saved
weights supply the names: a group lists its parameters in the model's order, so the n-th state of
some shape belongs to the n-th weight of that shape.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.optimizer import parameters
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.packed.format.manifest import MODEL, NO_SHAPE
from fsdp_lowbit_state.packed.format.reader import Checkpoint
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.live.changes import Changes
from fsdp_lowbit_state.packed.live.naming import SavedNames
from fsdp_lowbit_state.packed.live.optimizers import OptimizerShard
from fsdp_lowbit_state.tensors.layout import Shape

_AMBIGUOUS = (
    "The optimizer's state was saved without names, and its order and shapes do not tell which "
    "parameters it belongs to. Load the checkpoint into the model and the groups that saved it, "
    "under FSDP1 with use_orig_params=True, and save it with fsdp_lowbit_state.save, which records "
    "the names. Or pass no optimizer."
)
_ASSUMED = (
    "The optimizer's state was saved without names, so it is matched by its order. That is right "
    "only if the optimizer still lists the saved parameters in the saved order."
)


class _Entry(NamedTuple):
    """A parameter in a saved or a live optimizer."""

    name: str
    shape: Shape
    group: int


class OrderMatcher:
    """Adds the numbered parameters of a checkpoint to ``saved_names``."""

    def __init__(
        self, checkpoint: Checkpoint, args: Arguments, saved_names: SavedNames, changes: Changes
    ) -> None:
        self._checkpoint, saved = checkpoint, checkpoint.manifest
        self._saved, self._args, self._names, self._changes = saved, args, saved_names, changes
        self._weights = saved.sections.get(MODEL, {})
        self._weight_of = {name: x for (kind, name), x in saved_names.of.items() if kind == MODEL}

    def match(self, index: int, items: Sequence[OptimizerShard], strict: bool) -> None:
        """Match the parameters of the optimizer with this index."""
        section = manifest.optimizer_section(0)
        infos = self._saved.sections.get(section, {})
        prefix = manifest.numbered(index, 0).removesuffix("0")
        saved = [_Entry(k, x.shape, x.group or 0) for k, x in infos.items() if k.startswith(prefix)]
        if not saved:
            return
        # A position means nothing in a flat parameter, or after parameters have swapped names.
        renamed = self._names.renamed
        moved = (old in renamed and old in self._weight_of for old in self._weight_of.values())
        has_positions = not any(moved) and not any(parameters.is_flat(x.slot.param) for x in items)
        live = self._live_entries(items, saved) if has_positions else None
        lacks_shapes = any(self._checkpoint.lacks_shape(section, x.name) for x in saved)
        can_use_shapes = not lacks_shapes and self._is_in_model_order(items)
        weights = self._by_shape(saved) if can_use_shapes else None
        has_same_groups = live and _group_sizes(live) == _group_sizes(saved)
        has_state = lacks_shapes or any(entry.shape != NO_SHAPE for entry in saved)

        if live and (has_same_groups or not weights):
            found = {ours.name: theirs.name for ours, theirs in zip(live, saved, strict=True)}
            if has_state and not weights and not (strict and has_same_groups):
                self._changes.doubts.add(_ASSUMED)
        elif weights:
            found = {x: weights[old] for x, old in self._weight_of.items() if old in weights}
            self._changes.labels |= {name: self._names.new(old) for old, name in weights.items()}
        elif strict and has_positions:  # the error will list whatever does not fit
            self._changes.hints.add(_AMBIGUOUS)
            found = {x.shard.name: manifest.numbered(index, x.slot.index) for x in items}
            found = {name: number for name, number in found.items() if number in infos}
        elif has_state:
            raise InvalidStateError(_AMBIGUOUS)
        else:
            return
        own = {segment.name for item in items for segment in item.shard.segments}
        self._names.of |= {(section, name): x for name, x in found.items() if name in own}
        self._changes.labels |= {number: name for name, number in found.items()}

    def _live_entries(
        self, items: Sequence[OptimizerShard], saved: Sequence[_Entry]
    ) -> list[_Entry] | None:
        """The live parameters that line up with the saved ones: all, or all but the new ones."""
        live = [_Entry(x.shard.name, x.shard.segments[0].shape, x.slot.group_index) for x in items]

        def fits(ours: _Entry, theirs: _Entry) -> bool:
            if theirs.shape == NO_SHAPE:
                return True
            if not self._weights:  # the number of rows may have changed
                return len(ours.shape) == len(theirs.shape) and ours.shape[1:] == theirs.shape[1:]
            weight = self._weight_of.get(ours.name)
            return weight is not None and self._weights[weight].shape == theirs.shape

        for entries in (live, [entry for entry in live if entry.name in self._weight_of]):
            if len(entries) == len(saved) and all(map(fits, entries, saved)):
                return entries
        return None

    def _by_shape(self, saved: Sequence[_Entry]) -> dict[str, str] | None:
        """The numbered parameter for each saved weight that has state. None unless that is sure."""
        states: dict[Shape, list[_Entry]] = defaultdict(list)
        for entry in saved:
            states[entry.shape].append(entry)
        states.pop(NO_SHAPE, None)
        weights: dict[Shape, list[str]] = defaultdict(list)
        for name in self._saved_parameters():
            weights[self._weights[name].shape].append(name)

        place, loaded = self._places(), set(self._weight_of.values())
        found: dict[_Entry, str] = {}
        for shape, entries in states.items():
            rivals = weights[shape]
            if len(rivals) != len(entries) or len({entry.group for entry in entries}) > 1:
                return None
            if len(rivals) > 1 and not loaded.isdisjoint(rivals):
                if not all(name in place for name in rivals):
                    return None
                rivals.sort(key=place.__getitem__)
            found |= dict(zip(entries, rivals, strict=True))

        listed = [(x.group, place[found[x]]) for x in saved if x in found and found[x] in place]
        is_in_order = all(a < b for a, b in itertools.pairwise(listed))
        return {name: entry.name for entry, name in found.items()} if is_in_order else None

    def _is_in_model_order(self, items: Sequence[OptimizerShard]) -> bool:
        """If the live groups are not in the model's order, the saved groups may not be either."""
        position = {name: index for index, name in enumerate(self._live_names)}
        unflattened = (x for x in items if not parameters.is_flat(x.slot.param))
        listed = [(x.slot.group_index, position.get(x.shard.name, 0)) for x in unflattened]
        return listed == sorted(listed)

    def _saved_parameters(self) -> list[str]:
        """The saved weights, without buffers and without the further names of tied weights."""
        shards = self._args.inventory.shards.values()
        buffers = {x.name.rpartition(".")[2] for x in shards if not x.is_parameter}
        buffers -= {y.name.rpartition(".")[2] for x in shards if x.is_parameter for y in x.segments}
        twins = {name for own in self._names.twins.values() for name in own}
        return [x for x in self._weights if x not in twins and x.rpartition(".")[2] not in buffers]

    def _places(self) -> dict[str, list[tuple[int, int]]]:
        """Keys that sort the saved weights into their model's order, which files do not keep.

        A removed weight has a place if it differs from a live one only in numbers, as layers do.
        """
        ranks: dict[tuple[str, ...], int] = {}
        for name in filter(self._weight_of.__contains__, self._live_names):
            old = self._weight_of[name]
            for path, _ in _levels(name if old in self._weight_of else old):
                ranks.setdefault(path, len(ranks))
        levels = {name: _levels(name) for name in self._weights}
        return {
            name: [(ranks[path], number) for path, number in own]
            for name, own in levels.items()
            if all(path in ranks for path, _ in own)
        }

    @functools.cached_property
    def _live_names(self) -> list[str]:
        """In the order of ``named_parameters`` without FSDP1, which lists them by unit."""
        modules: dict[str, int] = {}
        for model in self._args.models:
            for path, _ in model.named_modules():
                name = parameters.name_of_key(model, f"{path}.").removesuffix(".")
                modules.setdefault(name, len(modules))
        live = (x.name for shard in self._args.inventory.shards.values() for x in shard.segments)
        return sorted(live, key=lambda name: modules.get(name.rpartition(".")[0], 0))


def _group_sizes(entries: Sequence[_Entry]) -> list[int]:
    return list(Counter(entry.group for entry in entries).values())


def _levels(name: str) -> list[tuple[tuple[str, ...], int]]:
    """For each component of a name, the path to it without numbers, and the component's number."""
    parts = name.split(".")
    pattern = tuple("#" if part.isdecimal() else part for part in parts)
    return [(pattern[: i + 1], int(x) if x.isdecimal() else 0) for i, x in enumerate(parts)]
