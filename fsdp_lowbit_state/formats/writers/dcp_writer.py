"""Writes a folder that stock ``dcp.load`` reads on any layout, a slab of a tensor at a time."""

import functools
import itertools
import math
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import numpy
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.formats import sizes, trees
from fsdp_lowbit_state.formats.readers.dcp import METADATA
from fsdp_lowbit_state.formats.source import (
    Key,
    SavedOptimizer,
    Source,
    dotted,
    optimizer_key,
    refuse_taken,
)
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.schema import algorithms, param_groups
from fsdp_lowbit_state.storage.files import sync
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.layout import Box, Shape
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_SLAB = 1 << 21  # elements
# What the template of torch's Adam asks for. AdamW sets `decoupled_weight_decay` itself.
_ADAM_FLAGS = dict.fromkeys([*sorted(param_groups.TORCH_FLAGS), "maximize"], False) | {
    "foreach": None,
    "fused": None,
}


class _Item(NamedTuple):
    place: MetadataIndex
    value: Any
    box: Box | None = None


def notes(source: Source) -> Iterator[str]:
    """What the program that loads the folder has to know."""
    model, *optimizers = (repr(dotted(key)) for key in _keys(source))
    weights = f", and the weights under {model}" if source.weights else ""
    yield f"The optimizer is under the key {' and '.join(optimizers)}{weights}."
    if not all(one.has_names for one in source.optimizers):
        yield (
            "Without names it does not fit a template from get_state_dict. Use the state_dict() of "
            "an optimizer passed to make_fsdp_checkpointable, or convert it to packed instead."
        )
    if unknown := [
        n for one in source.optimizers for n, p in one.parameters.items() if p.shape is None
    ]:
        yield f"Take {unknown!r:.200} out of the template's state: they have none, and no shape."
    if source.weights and any(path.suffix == ".safetensors" for path in source.files):
        yield "A tied weight may be there under only one name. Take the others out of the template."


def _keys(source: Source) -> list[Key]:
    """Where the weights go, and then each optimizer."""
    if source.keeps_keys:
        return [source.weights_key, *(optimizer.key for optimizer in source.optimizers)]
    return [("model",), *map(optimizer_key, range(len(source.optimizers)))]


def write(folder: Path, source: Source, advance: Callable[[int], object]) -> None:
    metadata = dcp.Metadata({}, planner_data={}, storage_data={})
    items: list[_Item] = []

    def add(start: Key, path: Any, value: Any) -> None:
        key = (*start, *path[1:])
        refuse_taken(name := dotted(key), metadata.planner_data)
        metadata.planner_data[name] = key
        if isinstance(value, torch.Tensor):
            value = SavedTensor.of(value)
        if not isinstance(value, SavedTensor):
            metadata.state_dict_metadata[name] = dcp.BytesStorageMetadata()
            items.append(_Item(MetadataIndex(name), value))
            return
        chunks = []
        for box in _slabs(value.shape):
            offsets = torch.Size(side.start for side in box)
            chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(layout.sizes(box))))
            items.append(_Item(MetadataIndex(name, offsets), value, box))
        metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(
            TensorProperties(value.dtype), torch.Size(value.shape), chunks
        )

    parts = [source.weights, *map(_state_dict, source.optimizers)]
    sizes.check_tensors(source, trees.tensors(parts))  # now with the zeros of missing state
    for key, tree in (*source.others.items(), *zip(_keys(source), parts, strict=True)):
        upstream.traverse({"": tree}, functools.partial(add, key), _is_tensor)

    folder.mkdir()
    nbytes = {i: (item.box and layout.numel(item.box) * 4) or 0 for i, item in enumerate(items)}
    tasks = [
        functools.partial(
            _write_file, folder / f"__0_{n}.distcp", [items[i] for i in sorted(part)], advance
        )
        for n, part in enumerate(threads.balance_by_size(nbytes))
    ]
    for written in threads.run_all(tasks, threads.CORES):
        metadata.storage_data.update(written)
    (folder / METADATA).write_bytes(pickle.dumps(metadata))
    sync(folder / METADATA)
    sync(folder)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, SavedTensor | torch.Tensor)


def _state_dict(optimizer: SavedOptimizer) -> dict[str, Any]:
    """DCP loads by the keys of a template, so all that any template has must be there."""
    state_dict = optimizer.state_dict()
    # torch's flags would say that its Adam had saved the masters, and so that they are stale.
    has_masters = any(algorithms.MASTER in p.moments for p in optimizer.parameters.values())
    for group in state_dict["param_groups"]:
        if optimizer.algorithm == algorithms.ADAM and not has_masters:
            group.update(_ADAM_FLAGS | group)
        if optimizer.has_names:
            group["param_names"] = group["params"]
        names = optimizer.algorithm.moment_names(group) if optimizer.algorithm else ()
        for name in group["params"]:
            shape = optimizer.parameters[name].shape
            if names and shape is not None and not state_dict["state"].get(name):
                zeros = dict.fromkeys(names, SavedTensor(shape, torch.float32))
                state_dict["state"][name] = {"step": torch.tensor(0.0, device="cpu"), **zeros}
    return state_dict


def _slabs(shape: Shape) -> Iterator[Box]:
    """Cut a tensor into boxes that are each a range of its elements."""
    if math.prod(shape) <= _SLAB:
        yield layout.whole(shape)
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= _SLAB)
    rows, rest = _SLAB // math.prod(shape[dim + 1 :]), layout.whole(shape[dim + 1 :])
    for *outer, start in itertools.product(*layout.whole(shape[:dim]), range(0, shape[dim], rows)):
        yield (*(range(i, i + 1) for i in outer), range(shape[dim])[start : start + rows], *rest)


def _write_file(
    path: Path, items: list[_Item], advance: Callable[[int], object]
) -> dict[MetadataIndex, Any]:
    written = {}
    # One for all slabs, since torch 2.9 leaves whatever it saves in a reference cycle.
    buffer = numpy.empty(_SLAB * torch.complex128.itemsize, numpy.uint8)
    with open(path, "xb") as file:
        for index, value, box in items:
            start = file.tell()
            if box is None:
                _save(trees.with_tensors(value), file)
            elif not value.pieces:  # zeros, which need take no space
                zero = torch.zeros((), dtype=value.dtype, device="cpu")
                _save(zero.expand(layout.sizes(box)), file)
            else:
                slab = torch.from_numpy(buffer[: layout.numel(box) * value.dtype.itemsize])
                slab = slab.view(value.dtype).view(layout.sizes(box))
                _save(value.read_box(box, slab), file)
                advance(layout.numel(box))
            written[index] = upstream.storage_info(path.name, start, file.tell() - start)
        file.flush()
        os.fsync(file.fileno())
    return written


def _save(value: Any, file: BinaryIO) -> None:
    """Like ``torch.save``, which would turn a failed write's error into a ``RuntimeError``."""
    errors: list[BaseException] = []

    def write(data: bytes) -> None:
        try:
            file.write(data)
        except BaseException as error:  # also the SystemExit of a signal
            errors.append(error)

    sink: Any = SimpleNamespace(write=write, flush=lambda: None)
    torch.save(value, sink)
    if errors:
        raise errors[0]
