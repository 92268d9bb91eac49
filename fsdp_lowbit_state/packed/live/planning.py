"""Decides who writes what, with work that grows with tensors plus ranks, not their product.

Each rank describes each of its sections without a word about which rank it is. Ranks that hold
the same tensors thus send the same bytes, which the coordinator reads once.
"""

import math
import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format import values
from fsdp_lowbit_state.packed.format.manifest import (
    MODEL,
    Difference,
    Group,
    Manifest,
    Runs,
    TensorInfo,
    full_name,
    to_runs,
)
from fsdp_lowbit_state.packed.live.shards import Shard
from fsdp_lowbit_state.tensors.layout import Layout, Shape


class Description(NamedTuple):
    """What one rank holds. It travels between the ranks of a job, and is never in a file."""

    sections: dict[str, bytes]
    holders: list[Runs]  # who has the pieces of this rank's replicas
    common: bytes
    digests: bytes = b""  # of all that may have replicas: see `replicas`
    folder_name: str = ""  # the rest of the path may depend on the host


class _Row(NamedTuple):
    """A shard, as all the ranks that have one like it describe it."""

    segments: list[tuple[str, Shape, Layout]]
    holders: int  # the index among those of the rank's description
    is_parameter: bool
    group: int | None
    is_idle: bool
    is_trained: bool | None


class Held(NamedTuple):
    shard: Shard
    group: int | None = None  # the index of its parameter group
    is_idle: bool = False  # this rank has no state for it, but another replica may
    is_trained: bool | None = None  # as in `TensorInfo`


def describe(
    sections: Mapping[str, Iterable[Held]],
    groups: Sequence[Group],
    aliases: Mapping[str, str],
    object_keys: Iterable[str],
    topology: Iterable[str],
) -> Description:
    index_of: dict[tuple[int, ...], int] = {}
    known: dict[int, int] = {}  # by identity first, since hashing a long list of ranks takes time

    def holders(shard: Shard) -> int:
        if id(shard.ranks) not in known:
            known[id(shard.ranks)] = index_of.setdefault(shard.ranks, len(index_of))
        return known[id(shard.ranks)]

    described = {}
    for section, shards in sections.items():
        rows = [
            _Row(
                [part[:3] for part in shard.segments],
                holders(shard),
                shard.is_parameter,
                group,
                is_idle,
                is_trained,
            )
            for shard, group, is_idle, is_trained in shards
        ]
        described[section] = pack(rows)
    settings = [group._replace(settings=values.to_json(group.settings)) for group in groups]
    common = pack((settings, dict(aliases), list(object_keys), sorted(topology)))
    return Description(described, [to_runs(ranks) for ranks in index_of], common)


def merge(descriptions: Sequence[Description], differing: Mapping[str, Difference]) -> Manifest:
    """Make the manifest, which gives each piece to one of the ranks that hold it.

    Args:
        differing: The objects and shards, by their first name, whose replicas' bytes differ.
    """
    manifest = Manifest(len(descriptions), differing=dict(differing))
    alike: dict[tuple[str, bytes, bytes], list[int]] = defaultdict(list)
    for rank, description in enumerate(descriptions):
        for section, rows in description.sections.items():
            alike[section, rows, description.common].append(rank)
    group_indices = _merge_common(manifest, descriptions)
    settings = [repr(values.to_json(group.settings)) for group in manifest.groups]

    owners: dict[Runs, int] = {}
    idle: set[tuple[str, str]] = set()
    for (section, packed, common), ranks in alike.items():
        entries = manifest.sections.setdefault(section, {})
        for row, rank in _shared_out(unpack(packed), ranks):
            difference = differing.get(full_name(section, row.segments[0][0]))
            # Buffers and whatever differs come from one replica, so that they fit together.
            writer = descriptions[rank if row.is_parameter and not difference else ranks[0]]
            owner = owners.setdefault(writer.holders[row.holders], len(owners))
            group = None if row.group is None else group_indices[common][row.group]
            for name, shape, layout in row.segments:
                entry = TensorInfo(shape, layout, owner, group, row.is_trained)
                if name in entries and _disagree(name, entries[name], entry, settings):
                    difference = "state"
                if name not in entries or ((section, name) in idle and not row.is_idle):
                    entries[name] = entry
                    (idle.add if row.is_idle else idle.discard)((section, name))
                elif row.is_trained:  # under FSDP1, only ranks with elements of it can know
                    entries[name] = entries[name]._replace(is_trained=True)
                if difference:
                    is_weight = section == MODEL and row.is_parameter
                    manifest.differing[full_name(section, name)] = (
                        "weights" if is_weight else difference
                    )
    manifest.owners = list(owners)
    return manifest


def _disagree(name: str, first: TensorInfo, other: TensorInfo, settings: Sequence[str]) -> bool:
    """Whether two ranks differ in what digests cannot show."""
    if first.shape != other.shape:
        raise CheckpointError(
            f"Two ranks hold different tensors called {name!r}, with the shapes "
            f"{list(first.shape)} and {list(other.shape)}. Give pipeline stages and experts their "
            "names in the whole model, or make them DTensors."
        )
    is_in_groups = first.group is not None  # as `other` then is
    return first.layout != other.layout or (
        is_in_groups and settings[first.group or 0] != settings[other.group or 0]
    )


def _merge_common(
    manifest: Manifest, descriptions: Sequence[Description]
) -> dict[bytes, list[int]]:
    """Add all but the tensors, and return where the groups of each kind of rank have gone."""
    alike: dict[bytes, list[int]] = defaultdict(list)
    for rank, description in enumerate(descriptions):
        alike[description.common].append(rank)
    indices: dict[bytes, list[int]] = {}
    known: dict[str, int] = {}
    group_ranks: dict[int, list[int]] = defaultdict(list)
    for common, ranks in alike.items():
        groups, aliases, keys, topology = unpack(common)
        manifest.topology = sorted({*manifest.topology, *topology})
        manifest.aliases |= aliases
        manifest.objects = dict.fromkeys(keys, ranks[0]) | manifest.objects
        for group in groups:
            if known.setdefault(repr(group), len(known)) == len(manifest.groups):
                manifest.groups.append(group._replace(settings=values.from_json(group.settings)))
            group_ranks[known[repr(group)]] += ranks
        indices[common] = [known[repr(group)] for group in groups]
    manifest.group_ranks = [to_runs(tuple(sorted(ranks))) for ranks in group_ranks.values()]
    return indices


def _shared_out(rows: Sequence[_Row], ranks: Sequence[int]) -> Iterator[tuple[_Row, int]]:
    """Give each of the ranks about as many elements."""
    sizes = [sum(math.prod(shape) for _, shape, _ in row.segments) for row in rows]
    done, total = 0, sum(sizes) + 1
    for row, size in zip(rows, sizes, strict=True):
        yield row, ranks[(done + size // 2) * len(ranks) // total]
        done += size


def is_owner(manifest: Manifest, section: str, shard: Shard, rank: int) -> bool:
    segment = shard.segments[0]
    entry = manifest.sections[section][segment.name]
    return entry.layout == segment.layout and manifest.owner(entry, shard.piece) == rank


def pack(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), level=1)


def unpack(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))
