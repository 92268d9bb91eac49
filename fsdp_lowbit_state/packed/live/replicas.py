"""Detects replicas that differ at a save, and decides what a load on another layout gets.

Note [Replicas that differ]
Ranks that hold the same piece of a tensor usually hold the same bytes, so only one rank writes it.
Local SGD, per-rank tables and batch norm under DDP break that rule, so a save compares digests.
Where the digests differ, each rank also writes its own version. A load on the same layout gives
each rank its own version. Any other layout gets the first replica's, and the report says so.
"""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from xxhash import xxh3_64

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.packed.format import datafile, reader
from fsdp_lowbit_state.packed.format.manifest import MODEL, Difference, full_name
from fsdp_lowbit_state.packed.format.records import VALUES, Record
from fsdp_lowbit_state.packed.live import planning
from fsdp_lowbit_state.runtime import threads

_DRIFT = 1e-3  # how far nondeterministic kernels may move replicas apart under tensor parallelism
_IDLE = 0  # the digest of a replica that has no optimizer state


def digests(
    records: Mapping[Record, planning.LocalShard], objects: Mapping[str, Tensor], world_size: int
) -> bytes:
    """A digest of each record and object that other ranks may hold too, by name and piece."""
    tasks = {}
    for record, local in records.items():
        if len(local.shard.ranks) < world_size:
            key = full_name(record.section, local.shard.name)
            tasks[key, local.shard.piece] = functools.partial(_record_digest, record, local.is_idle)
    for key, data in objects.items():
        if world_size > 1 and not key.startswith("per_rank/"):
            tasks[key, 0] = functools.partial(_digest, "", [data])
    found = threads.run_all(list(tasks.values()), threads.CORES)
    return planning.pack(dict(zip(tasks, found, strict=True)))


def _record_digest(record: Record, is_idle: bool) -> int:
    dtypes = {key: array.dtype for key, array in record.arrays.items()}
    description = repr((record.starts, record.scalars, dtypes))
    return _IDLE if is_idle else _digest(description, record.arrays.values())


def _digest(description: str, arrays: Iterable[Tensor]) -> int:
    digest = xxh3_64(description.encode())
    for array in arrays:
        for data in datafile.host_slices(array):
            digest.update(data)
    return digest.intdigest()


def differences(descriptions: Sequence[planning.RankDescription]) -> dict[str, Difference]:
    """The names under which the ranks hold different bytes."""
    seen: dict[tuple[str, int], set[int]] = defaultdict(set)
    for packed in dict.fromkeys(description.digests for description in descriptions):
        for key, digest in planning.unpack(packed).items():
            seen[key].add(digest)
    found: dict[str, Difference] = {}
    for (name, _), versions in seen.items():
        if len(versions - {_IDLE}) > 1:
            found[name] = "state"
        elif len(versions) > 1:
            found.setdefault(name, "idle")
    return found


def warn_of_first_replica(names: Sequence[str]) -> None:
    warnings.warn(
        f"{len(names)} saved values, such as {names[0]!r}, differed between the ranks that saved "
        "them. This load takes the first replica's values. Only the same layout restores them all.",
        stacklevel=1,
    )


def require_close_weights(
    checkpoint: reader.Checkpoint, names: Iterable[str], saved_ranks: Iterable[int]
) -> None:
    """Refuse to replace some ranks' weights by the first replica's, unless they merely drifted."""
    differing = checkpoint.manifest.differing
    names = [name for name in names if differing.get(full_name(MODEL, name)) == "weights"]
    for rank in saved_ranks:
        for name in names:
            for own in checkpoint.select_version(rank, MODEL, name):
                if not _is_close(own, checkpoint.select(MODEL, name, own.box)):
                    raise InvalidStateError(
                        f"The {checkpoint.manifest.world_size} saving ranks held different "
                        f"tensors called {name!r}, and on another layout all but one would be "
                        "lost. Load on the layout of the save. To change the layout, give "
                        "pipeline stages and experts their names in the whole model, make them "
                        "DTensors, or average the replicas before the save."
                    )


def _is_close(own: reader.Selection, first: reader.Selection) -> bool:
    dtype = own.tensor(VALUES).dtype
    tolerance = max(_DRIFT, torch.finfo(dtype).eps) if dtype.is_floating_point else 0
    wide = torch.complex128 if dtype.is_complex else torch.float64
    distance = size = 0.0
    versions = (version.tensor(VALUES, wide).chunks(own.box) for version in (own, first))
    for ours, theirs in zip(*versions, strict=True):
        is_same = torch.isclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
        distance += float((ours - theirs).masked_fill_(is_same, 0).norm()) ** 2
        size += float(theirs.nan_to_num(0, 0, 0).norm()) ** 2
    return math.sqrt(distance) <= tolerance * math.sqrt(size)
