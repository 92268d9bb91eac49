"""Presents a packed checkpoint as a `Source`."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.parsing import byte_ranges, optimizer_state, torch_archive
from fsdp_lowbit_state.formats.source import Parameter, SavedOptimizer, Source, default_key
from fsdp_lowbit_state.packed.format import datafile, manifest, reader, records, stored_bundles
from fsdp_lowbit_state.schema import algorithms
from fsdp_lowbit_state.storage.local import open_storage


def read(folder: Path) -> Source:
    checkpoint = reader.Checkpoint(open_storage(folder))
    saved = checkpoint.manifest
    files = [folder / name for name in (manifest.NAME, *saved.file_names())]
    source = Source(folder, "packed", files, world_size=saved.world_size)
    source.topology, source.versions = saved.topology, saved.versions

    for name in saved.sections.get(manifest.MODEL, {}):
        source.weights[name] = checkpoint.select(manifest.MODEL, name).tensor(records.VALUES)
    weights = source.weights
    aliases = {alias: weights[name] for alias, name in saved.aliases.items() if name in weights}
    if any(line.startswith(manifest.CONVERTED) for line in saved.topology):
        # Release 0.2.0 made aliases of all equal weights, so these may not be tied.
        aliases = {alias: dataclasses.replace(tensor) for alias, tensor in aliases.items()}
    weights |= aliases
    source.optimizers = _read_optimizers(checkpoint)
    if any(map(stored_bundles.is_of_a_wrapper, stored_bundles.names(saved))):
        source.ignored_files.append("the attributes of a wrapper around the optimizer")
    _add_objects(source, checkpoint)
    _add_differing_values(source, checkpoint)
    return source


def _add_differing_values(source: Source, checkpoint: reader.Checkpoint) -> None:
    """Have every rank's version verified. See Note [Replicas that differ]."""
    saved = checkpoint.manifest
    for rank in range(saved.world_size) if saved.differing else ():
        stored = set(checkpoint.records(rank, "its versions").values())
        for field in (x for record in stored if record.boxes for x in record.fields.values()):
            source.extra_checks += [functools.partial(field.file.verify, k) for k in field.arrays]
    source.differing_values = names = sorted(saved.with_several_versions())
    if names:
        source.notes.append(
            f"{len(names)} values, such as {names[0]!r}, differed between the ranks. Only a load "
            "on the same layout gives each rank its own version back."
        )


def _read_optimizers(checkpoint: reader.Checkpoint) -> list[SavedOptimizer]:
    saved = checkpoint.manifest
    groups: list[Any] = [group.plain_settings() | {"params": []} for group in saved.groups]
    optimizers: dict[int, SavedOptimizer] = {}
    for _, _, index in sorted((x.optimizer, x.position, i) for i, x in enumerate(saved.groups)):
        group = saved.groups[index]
        key, algorithm = default_key(group.optimizer), algorithms.with_moments(group.moments)
        optimizer = optimizers.setdefault(group.optimizer, SavedOptimizer(key, [], {}, algorithm))
        optimizer.groups.append(groups[index])

    bundled = stored_bundles.by_entry(checkpoint)
    for section, entries in saved.sections.items():
        for name, entry in entries.items():
            if entry.group is None:
                continue
            parameter = Parameter(shape=None if entry.shape == manifest.NO_SHAPE else entry.shape)
            if record := reader.leading_record(selection := checkpoint.select(section, name)):
                parameter.scalars = dict(record.scalars)
                if "step" in record.scalars:
                    parameter.step = int(step := parameter.scalars.pop("step"))
                    parameter.saved_step = None if saved.groups[entry.group].moments else step
                parameter.moments = {field: selection.tensor(field) for field in record.fields}
            parameter.bundles = bundled.get((section, name), {})
            groups[entry.group]["params"].append(listed_as := manifest.unnumbered(name))
            optimizers[saved.groups[entry.group].optimizer].parameters[listed_as] = parameter
    for optimizer in filter(optimizer_state.has_further_fields, optimizers.values()):
        optimizer.algorithm = None
    return list(optimizers.values())


def _load_object(file: datafile.DataFile, key: str) -> Any:
    def fetch(start: int, size: int) -> memoryview:
        return file.read(key, start, start + size).numpy().data

    return torch_archive.load(byte_ranges.ByteRange(file.path, fetch, 0, file.arrays[key].nbytes))


def _add_objects(source: Source, checkpoint: reader.Checkpoint) -> None:
    found: dict[str, list[Any]] = {
        key: [] for key in checkpoint.manifest.objects if not manifest.is_bundle(key)
    }
    for rank in range(checkpoint.manifest.world_size):
        for file in checkpoint.files(rank, "the list of objects"):
            for key in found.keys() & file.arrays.keys():
                source.extra_checks.append(functools.partial(file.verify, key))
                found[key].append(_load_object(file, key))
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
