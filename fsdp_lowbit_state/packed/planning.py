"""Decides who writes what, with work that grows with tensors plus ranks, not their product.

Each rank describes each of its sections without a word about which rank it is. Ranks that hold
the same tensors thus send the same bytes, which the coordinator reads once.
"""

import math
import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from xxhash import xxh3_64_intdigest

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed import values
from fsdp_lowbit_state.packed.manifest import MODEL, Entry, Group, Manifest, Runs, to_runs
from fsdp_lowbit_state.packed.shards import Shard

_SAMPLE_SIZE = 8
_DRIFT = 1e-3  # what kernels that are not deterministic may do to replicas under tensor parallelism


class Description(NamedTuple):
    """What one rank holds. It travels between the ranks of a job, and is never in a file."""

    sections: dict[str, bytes]
    holders: list[Runs]  # who has the pieces of this rank's replicas
    common: bytes
    samples: bytes = b""  # of the weights that may have replicas, for `check_replicas`


class Held(NamedTuple):
    shard: Shard
    group: int | None = None  # the index of its parameter group
    is_idle: bool = False  # this rank has no state for it, but another replica may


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
            (
                [part[:3] for part in shard.segments],
                holders(shard),
                shard.is_parameter,
                group,
                is_idle,
            )
            for shard, group, is_idle in shards
        ]
        described[section] = pack(rows)
    settings = [group._replace(settings=values.to_json(group.settings)) for group in groups]
    common = pack((settings, dict(aliases), list(object_keys), sorted(topology)))
    return Description(described, [to_runs(ranks) for ranks in index_of], common)


def merge(descriptions: Sequence[Description]) -> Manifest:
    """Make the manifest, which gives each piece to one of the ranks that hold it."""
    manifest = Manifest(len(descriptions))
    group_indices: dict[bytes, list[int]] = {}
    known_groups: dict[str, int] = {}
    alike: dict[tuple[str, bytes, bytes], list[int]] = defaultdict(list)
    for rank, description in enumerate(descriptions):
        for section, rows in description.sections.items():
            alike[section, rows, description.common].append(rank)
        if description.common not in group_indices:
            groups, aliases, keys, topology = unpack(description.common)
            manifest.topology = sorted({*manifest.topology, *topology})
            manifest.aliases |= aliases
            manifest.objects = dict.fromkeys(keys, rank) | manifest.objects
            labels = [repr(group) for group in groups]
            for label, group in zip(labels, groups, strict=True):
                if known_groups.setdefault(label, len(known_groups)) == len(manifest.groups):
                    manifest.groups.append(
                        group._replace(settings=values.from_json(group.settings))
                    )
            group_indices[description.common] = [known_groups[label] for label in labels]

    owners: dict[Runs, int] = {}
    idle: set[tuple[str, str]] = set()
    for (section, packed, common), ranks in alike.items():
        entries, rows = manifest.sections.setdefault(section, {}), unpack(packed)
        sizes = [sum(math.prod(shape) for _, shape, _ in row[0]) for row in rows]
        done, total = 0, sum(sizes) + 1
        for (segments, holders, is_parameter, group, is_idle), size in zip(
            rows, sizes, strict=True
        ):
            # The replicas share the parameters. Buffers may differ, and DDP goes by the first's.
            rank = ranks[(done + size // 2) * len(ranks) // total if is_parameter else 0]
            done += size
            owner = owners.setdefault(descriptions[rank].holders[holders], len(owners))
            group = None if group is None else group_indices[common][group]
            for name, shape, layout in segments:
                if name in entries and entries[name].shape != shape:
                    raise CheckpointError(_clash(name))
                if name not in entries or ((section, name) in idle and not is_idle):
                    entries[name] = Entry(shape, layout, owner, group)
                    (idle.add if is_idle else idle.discard)((section, name))
    manifest.owners = list(owners)
    return manifest


def is_owner(manifest: Manifest, section: str, shard: Shard, rank: int) -> bool:
    segment = shard.segments[0]
    entry = manifest.sections[section][segment.name]
    return entry.layout == segment.layout and manifest.owner(entry, shard.piece) == rank


def samples(weights: Iterable[tuple[Shard, str, Tensor]]) -> bytes:
    """A few values from all over each parameter, under a hash of its name and its piece."""
    found = {}
    for shard, name, weight in weights:
        if shard.is_parameter and weight.is_floating_point() and weight.is_contiguous():
            step = (weight.numel() // _SAMPLE_SIZE) | 1
            sample = weight.view(-1)[::step][:_SAMPLE_SIZE].tolist()
            found[_name_hash(name) << 32 | shard.piece] = tuple(sample)
    return pack(found)


def check_replicas(manifest: Manifest, descriptions: Sequence[Description]) -> None:
    """Refuse to save one copy of weights that have one name, but are not the same."""
    seen: dict[int, tuple[float, ...]] = {}
    for packed in dict.fromkeys(description.samples for description in descriptions):
        for key, sample in unpack(packed).items():
            if (first := seen.setdefault(key, sample)) == sample or len(first) != len(sample):
                continue
            if math.dist(first, sample) > _DRIFT * math.hypot(*first, *sample):
                names = (name for name in manifest.sections[MODEL] if _name_hash(name) == key >> 32)
                raise CheckpointError(_clash(next(names)))


def _name_hash(name: str) -> int:
    return xxh3_64_intdigest(name.encode())


def _clash(name: str) -> str:
    return (
        f"Two ranks hold different tensors called {name!r}, and only one could be saved. Give "
        "pipeline stages and experts their names in the whole model, or make them DTensors."
    )


def pack(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), level=1)


def unpack(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))
