"""Reads a packed checkpoint as the other formats are read."""

import functools
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.readers import archive
from fsdp_lowbit_state.formats.readers.byte_ranges import ByteRange
from fsdp_lowbit_state.formats.source import Parameter, SavedOptimizer, Source, optimizer_key
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.packed.format.datafile import DataFile
from fsdp_lowbit_state.packed.format.manifest import MODEL
from fsdp_lowbit_state.packed.format.reader import Checkpoint, leading_record
from fsdp_lowbit_state.packed.format.records import VALUES
from fsdp_lowbit_state.schema import algorithms
from fsdp_lowbit_state.storage.local import open_storage


def read(folder: Path) -> Source:
    checkpoint = Checkpoint(open_storage(folder))
    saved = checkpoint.manifest
    files = [folder / name for name in (manifest.NAME, *saved.file_names())]
    source = Source(folder, "packed", files, world_size=saved.world_size)
    source.topology, source.versions = saved.topology, saved.versions

    for name in saved.sections.get(MODEL, {}):
        source.weights[name] = checkpoint.select(MODEL, name).tensor(VALUES)
    ties = {alias: name for alias, name in saved.aliases.items() if name in source.weights}
    source.weights |= {alias: source.weights[name] for alias, name in ties.items()}
    source.optimizers = _optimizers(checkpoint)
    _add_objects(source, checkpoint)
    _add_other_versions(source, checkpoint)
    return source


def _add_other_versions(source: Source, checkpoint: Checkpoint) -> None:
    """See Note [Replicas that differ]."""
    saved = checkpoint.manifest
    for rank in range(saved.world_size) if saved.differing else ():
        own = set(checkpoint.records(rank, "its versions").values())
        moments = (moment for record in own if record.boxes for moment in record.fields.values())
        for moment in moments:
            source.checks += [functools.partial(moment.file.verify, key) for key in moment.arrays]
    source.other_versions = sorted(saved.with_several_versions())
    if source.other_versions:
        source.notes.append(
            f"{len(source.other_versions)} values, such as {source.other_versions[0]!r}, differed "
            "between the ranks. Only a load on the same layout gets each rank's own back."
        )


def _optimizers(checkpoint: Checkpoint) -> list[SavedOptimizer]:
    saved = checkpoint.manifest
    optimizers: dict[int, SavedOptimizer] = {}
    groups: dict[int, dict[str, Any]] = {}
    for index, group in sorted(enumerate(saved.groups), key=lambda item: item[1][2:4]):
        key = optimizer_key(group.optimizer)
        algorithm = algorithms.with_moments(group.moments)
        own = optimizers.setdefault(group.optimizer, SavedOptimizer(key, "", algorithm, [], {}))
        groups[index] = group.plain_settings() | {"params": []}
        own.groups.append(groups[index])

    for section, entries in saved.sections.items():
        for name, entry in entries.items():
            if entry.group is None:
                continue
            parameter = Parameter(shape=None if entry.shape == manifest.NO_SHAPE else entry.shape)
            if record := leading_record(selection := checkpoint.select(section, name)):
                parameter.scalars = dict(record.scalars)
                if "step" in record.scalars:
                    parameter.step = int(parameter.scalars.pop("step"))
                parameter.moments = {k: selection.tensor(k) for k in record.fields}
            own_name = manifest.unnumbered(name)
            groups[entry.group]["params"].append(own_name)
            optimizers[saved.groups[entry.group].optimizer].parameters[own_name] = parameter
    return list(optimizers.values())


def _bytes_of(file: DataFile, key: str) -> ByteRange:
    def fetch(start: int, size: int) -> memoryview:
        return file.read(key, start, start + size).numpy().data

    return ByteRange(file.path, fetch, 0, file.arrays[key].nbytes)


def _add_objects(source: Source, checkpoint: Checkpoint) -> None:
    saved = checkpoint.manifest
    found: dict[str, list[Any]] = {key: [] for key in saved.objects}
    for rank in range(saved.world_size):
        for file in checkpoint.files(rank, "the list of objects"):
            for key in found.keys() & file.arrays.keys():
                source.checks.append(functools.partial(file.verify, key))
                found[key].append(archive.load(_bytes_of(file, key)))
    for key, values in found.items():
        kind, _, name = key.partition("/")
        if not values:
            raise CheckpointError(f"{str(source.path)!r} has a gap: no file has {key!r}.")
        if kind == "per_rank":
            source.others[kind, name] = values
        elif kind == "extra":
            source.others[name,] = values[0]
        elif source.weights:
            source.weights[name] = values[0]
