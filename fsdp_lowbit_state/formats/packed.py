"""Reads a packed checkpoint as the other formats are read."""

import functools
from pathlib import Path
from typing import Any

import torch

from fsdp_lowbit_state import algorithms
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import archive
from fsdp_lowbit_state.formats.source import Parameter, SavedOptimizer, Source, optimizer_key
from fsdp_lowbit_state.formats.tensors import Piece, SavedTensor
from fsdp_lowbit_state.packed import layout, manifest, stored
from fsdp_lowbit_state.packed.manifest import MODEL
from fsdp_lowbit_state.packed.records import VALUES


def read(folder: Path) -> Source:
    checkpoint = stored.Checkpoint(folder)
    saved = checkpoint.manifest
    files = [folder / manifest.NAME, *(folder / i.name for infos in saved.files for i in infos)]
    source = Source(folder, "packed", files, world_size=saved.world_size)
    source.topology, source.versions = saved.topology, saved.versions

    for name, entry in saved.sections.get(MODEL, {}).items():
        pieces = checkpoint.pieces(MODEL, name, layout.whole(entry.shape))
        source.weights[name] = _tensor(entry.shape, pieces, VALUES)
    ties = {alias: name for alias, name in saved.aliases.items() if name in source.weights}
    source.weights |= {alias: source.weights[name] for alias, name in ties.items()}
    source.optimizers = _optimizers(checkpoint)
    _add_objects(source, checkpoint)
    _add_other_versions(source, checkpoint)
    return source


def _add_other_versions(source: Source, checkpoint: stored.Checkpoint) -> None:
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


def _tensor(shape: layout.Shape, pieces: list[stored.Piece], field: str) -> SavedTensor:
    def piece(box: layout.Box, moment: Any, start: int) -> Piece:
        return Piece(box, lambda verified: moment, start, (moment.dtype, moment.codec))

    own = [(p.box, p.record.fields[field], p.start) for p in pieces if field in p.record.fields]
    dtypes = [moment.dtype for _, moment, _ in own] or [torch.float32]
    return SavedTensor(
        shape, functools.reduce(torch.promote_types, dtypes), [piece(*p) for p in own]
    )


def _optimizers(checkpoint: stored.Checkpoint) -> list[SavedOptimizer]:
    saved = checkpoint.manifest
    optimizers: dict[int, SavedOptimizer] = {}
    groups: dict[int, dict[str, Any]] = {}
    for index, group in sorted(enumerate(saved.groups), key=lambda item: item[1][2:4]):
        key = optimizer_key(group.optimizer)
        algorithm = algorithms.with_moments(group.moments)
        own = optimizers.setdefault(group.optimizer, SavedOptimizer(key, "", algorithm, [], {}))
        settings = {
            name: value.item() if torch.is_tensor(value) and value.numel() == 1 else value
            for name, value in group.settings.items()
        }
        groups[index] = settings | {"params": []}
        own.groups.append(groups[index])

    for section, entries in saved.sections.items():
        for name, entry in entries.items():
            if entry.group is None:
                continue
            parameter = Parameter(shape=None if entry.shape == manifest.NO_SHAPE else entry.shape)
            pieces = checkpoint.pieces(section, name, layout.whole(entry.shape))
            if record := stored.newest(pieces):
                parameter.scalars = dict(record.scalars)
                if "step" in record.scalars:
                    parameter.step = int(parameter.scalars.pop("step"))
                parameter.moments = {k: _tensor(entry.shape, pieces, k) for k in record.fields}
            own_name = manifest.unnumbered(name)
            groups[entry.group]["params"].append(own_name)
            optimizers[saved.groups[entry.group].optimizer].parameters[own_name] = parameter
    return list(optimizers.values())


def _add_objects(source: Source, checkpoint: stored.Checkpoint) -> None:
    saved = checkpoint.manifest
    found: dict[str, list[Any]] = {key: [] for key in saved.objects}
    for rank in range(saved.world_size):
        for file in checkpoint.files(rank, "the list of objects"):
            for key in found.keys() & file.arrays.keys():
                array = file.arrays[key]
                source.checks.append(functools.partial(file.verify, key))
                found[key].append(archive.load(file.path, array.offset, array.nbytes))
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
