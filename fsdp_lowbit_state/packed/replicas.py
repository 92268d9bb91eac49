"""Only one replica of a parameter is saved, so a sample must show that the others are the same."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed import planning
from fsdp_lowbit_state.packed.manifest import Manifest
from fsdp_lowbit_state.packed.shards import Shard

_SAMPLE_SIZE = 8
_DRIFT = 1e-3  # what kernels that are not deterministic may do to replicas under tensor parallelism


def samples(shards: Iterable[Shard], world_size: int) -> bytes:
    """Values and a tolerance for each that may have replicas, by its name's hash and its piece."""
    found = {}
    for shard in shards:
        weight = shard.tensor
        if len(shard.ranks) < world_size and shard.is_parameter and weight.is_floating_point():
            tolerance = max(_DRIFT, torch.finfo(weight.dtype).eps)
            found[_hash(shard.segments[0].name), shard.piece] = (_sample(weight), tolerance)
    return planning.pack(found)


def check(manifest: Manifest, descriptions: Sequence[planning.Description]) -> None:
    seen: dict[tuple[int, int], list[float]] = {}
    for packed in dict.fromkeys(description.samples for description in descriptions):
        for key, (sample, tolerance) in planning.unpack(packed).items():
            if (first := seen.setdefault(key, sample)) == sample or len(first) != len(sample):
                continue
            if math.dist(first, sample) > tolerance * math.hypot(*first, *sample):
                names = (name for entries in manifest.sections.values() for name in entries)
                raise CheckpointError(planning.clash(next(n for n in names if _hash(n) == key[0])))


def _sample(weight: Tensor) -> list[float]:
    step = (weight.numel() // _SAMPLE_SIZE) | 1
    if weight.is_contiguous():
        return weight.view(-1)[::step][:_SAMPLE_SIZE].tolist()
    places = torch.arange(0, weight.numel(), step, device=weight.device)[:_SAMPLE_SIZE]
    return weight.take(places).tolist()


def _hash(name: str) -> int:
    return xxh3_64_intdigest(name.encode())
