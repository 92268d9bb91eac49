"""Decides which rank writes which piece, in time that grows with tensors plus ranks.

A rank's description of a section does not depend on which rank it is. Ranks that hold the same
tensors therefore send the same bytes, and the first rank unpacks those bytes only once.
"""

import math
import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format import manifest, values
from fsdp_lowbit_state.packed.format.manifest import Difference, Manifest, RankRanges, TensorInfo
from fsdp_lowbit_state.packed.live.shards import Shard


class LocalShard(NamedTuple):
    """A shard of this rank in one section. ``group`` and ``is_trained`` are as in `TensorInfo`."""

    section: str
    shard: Shard
    group: int | None = None
    is_idle: bool = False  # this rank has no state for the shard, but another replica may have
    is_trained: bool | None = None


class _Summary(NamedTuple):
    """A `LocalShard`, without anything that depends on the rank."""

    infos: dict[str, TensorInfo]  # whose indices refer to the rank's own holders and groups
    is_parameter: bool
    is_idle: bool


class RankDescription(NamedTuple):
    """What a rank tells the first rank about the state that it holds."""

    sections: dict[str, bytes]  # each a packed list of `_Summary`
    holders: list[RankRanges]  # the lists of ranks over which its tensors are sharded
    metadata: bytes  # its parameter groups, aliases, object keys and topology, packed
    folder_name: str  # the rest of the path may depend on the host
    digests: bytes = b""  # see `replicas.digests`


def describe(shards: Sequence[LocalShard], metadata: bytes, folder_name: str) -> RankDescription:
    # Shards share their tuples of ranks. Hash each tuple only once, since it may be long.
    tuples = {id(local.shard.ranks): local.shard.ranks for local in shards}
    holders: dict[tuple[int, ...], int] = {}
    indices = {key: holders.setdefault(ranks, len(holders)) for key, ranks in tuples.items()}
    sections = defaultdict(list)
    for section, shard, group, is_idle, is_trained in shards:
        shared = (indices[id(shard.ranks)], group, is_trained)
        infos = {part.name: TensorInfo(part.shape, part.layout, *shared) for part in shard.segments}
        sections[section].append(_Summary(infos, shard.is_parameter, is_idle))
    packed = {section: pack(summaries) for section, summaries in sections.items()}
    return RankDescription(packed, list(map(manifest.to_ranges, holders)), metadata, folder_name)


def merge(descriptions: Sequence[RankDescription], differing: Mapping[str, Difference]) -> Manifest:
    """Make the manifest, which assigns each piece to one of the ranks that hold it.

    Args:
        differing: The objects and shards, by their first name, whose replicas' bytes differ.
    """
    new = Manifest(len(descriptions), differing=dict(differing))
    equal_ranks: dict[tuple[str, bytes, bytes], list[int]] = defaultdict(list)
    for rank, description in enumerate(descriptions):
        for section, packed in description.sections.items():
            equal_ranks[section, packed, description.metadata].append(rank)
    group_indices = _merge_metadata(new, descriptions)
    settings = [repr(values.to_json(group.settings)) for group in new.groups]

    owners: dict[RankRanges, int] = {}
    is_idle: dict[tuple[str, str], bool] = {}  # whether a tensor's owners so far have no state
    for (section, packed, metadata), ranks in equal_ranks.items():
        infos = new.sections.setdefault(section, {})
        for shard, rank in _balance(unpack(packed), ranks):
            first_name, first = next(iter(shard.infos.items()))
            difference = differing.get(manifest.full_name(section, first_name))
            # Buffers and differing tensors all come from one replica, so that they fit together.
            writer = descriptions[rank if shard.is_parameter and not difference else ranks[0]]
            owner = owners.setdefault(writer.holders[first.owners], len(owners))
            group = None if first.group is None else group_indices[metadata][first.group]
            for name, described in shard.infos.items():
                info = described._replace(owners=owner, group=group)
                if name in infos and _disagree(name, infos[name], info, settings):
                    difference = "state"
                if name not in infos or (is_idle[section, name] and not shard.is_idle):
                    infos[name], is_idle[section, name] = info, shard.is_idle
                elif info.is_trained:  # under FSDP1, only the ranks with elements of it know
                    infos[name] = infos[name]._replace(is_trained=True)
                if difference:
                    is_weight = section == manifest.MODEL and shard.is_parameter
                    key = manifest.full_name(section, name)
                    new.differing[key] = "weights" if is_weight else difference
    new.owners = list(owners)
    return new


def _disagree(name: str, first: TensorInfo, other: TensorInfo, settings: Sequence[str]) -> bool:
    """Whether two ranks differ in a tensor's layout or settings, which digests do not cover."""
    if first.shape != other.shape:
        raise CheckpointError(
            f"Two ranks hold different tensors called {name!r}, with the shapes "
            f"{list(first.shape)} and {list(other.shape)}. Give pipeline stages and experts their "
            "names in the whole model, or make them DTensors."
        )
    if first.layout != other.layout:
        return True
    return first.group is not None and settings[first.group] != settings[other.group or 0]


def _merge_metadata(new: Manifest, described: Sequence[RankDescription]) -> dict[bytes, list[int]]:
    """Add the ranks' metadata to the manifest. For each, return its groups' indices there."""
    equal_ranks: dict[bytes, list[int]] = defaultdict(list)
    for rank, description in enumerate(described):
        equal_ranks[description.metadata].append(rank)
    indices: dict[bytes, list[int]] = {}
    known: dict[str, int] = {}
    group_ranks: dict[int, list[int]] = defaultdict(list)
    for metadata, ranks in equal_ranks.items():
        groups, aliases, keys, topology = unpack(metadata)
        new.topology = sorted({*new.topology, *topology})
        new.aliases |= aliases
        new.objects = dict.fromkeys(keys, ranks[0]) | new.objects
        indices[metadata] = [known.setdefault(repr(group), len(known)) for group in groups]
        for index, group in zip(indices[metadata], groups, strict=True):
            if index == len(new.groups):
                new.groups.append(group._replace(settings=values.from_json(group.settings)))
            group_ranks[index] += ranks
    new.group_ranks = [manifest.to_ranges(sorted(ranks)) for ranks in group_ranks.values()]
    return indices


def _balance(shards: Sequence[_Summary], ranks: Sequence[int]) -> Iterator[tuple[_Summary, int]]:
    """Assign each shard to a rank, so that the ranks get about equal numbers of elements."""
    sizes = [sum(math.prod(info.shape) for info in shard.infos.values()) for shard in shards]
    done, total = 0, sum(sizes) + 1
    for shard, size in zip(shards, sizes, strict=True):
        yield shard, ranks[(done + size // 2) * len(ranks) // total]
        done += size


def pack(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), level=1)


def unpack(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))
