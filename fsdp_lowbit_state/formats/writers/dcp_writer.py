"""Writes a folder that stock ``dcp.load`` reads on any layout, one chunk of a tensor at a time."""

import functools
import itertools
import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.formats import bulk_reads, size_limits, trees
from fsdp_lowbit_state.formats.readers.dcp import METADATA
from fsdp_lowbit_state.formats.source import SavedOptimizer, Source, default_key, require_unused_key
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.schema import algorithms, param_groups
from fsdp_lowbit_state.storage.files import sync
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_CHUNK_ELEMENTS = 1 << 21
# A template from torch's Adam has these keys. AdamW sets `decoupled_weight_decay` itself.
_ADAM_FLAGS: dict[str, Any] = dict.fromkeys([*sorted(param_groups.TORCH_FLAGS), "maximize"], False)
_ADAM_FLAGS.update(foreach=None, fused=None)
_Item = tuple[MetadataIndex, Any, layout.Box | None]  # a box of a tensor, or any other value


def notes(source: Source) -> Iterator[str]:
    """What the user needs to know in order to load the folder."""
    model, *optimizers = (repr(trees.dotted(key)) for key in _keys(source))
    weights = f", and the weights under {model}" if source.weights else ""
    yield f"The optimizer is under the key {' and '.join(optimizers)}{weights}."
    if not all(optimizer.has_names for optimizer in source.optimizers):
        yield (
            "A template from get_state_dict needs names. Load into the state_dict() of an "
            "optimizer passed to make_fsdp_checkpointable, or convert with --to packed instead."
        )
    if names := [n for x in source.optimizers for n, p in x.parameters.items() if p.shape is None]:
        yield f"Remove {names!r:.200} from the template's state: they have no saved state or shape."
    if source.weights and any(path.suffix == ".safetensors" for path in source.files):
        yield "A tied weight may be saved under one name. Remove its other names from the template."


def _keys(source: Source) -> list[trees.Key]:
    """The key of the weights, and then of each optimizer. A DCP source keeps its own keys."""
    if source.format == "dcp":
        return [source.weights_key, *(optimizer.key for optimizer in source.optimizers)]
    return [("model",), *map(default_key, range(len(source.optimizers)))]


def write(folder: Path, source: Source, advance: bulk_reads.Advance) -> None:
    metadata = dcp.Metadata({}, planner_data={}, storage_data={})
    items: list[_Item] = []

    def add(prefix: trees.Key, path: Any, value: Any) -> None:
        key = (*prefix, *path[1:])
        require_unused_key(name := trees.dotted(key), metadata.planner_data)
        metadata.planner_data[name] = key
        value = SavedTensor.of(value) if isinstance(value, torch.Tensor) else value
        if not isinstance(value, SavedTensor):
            metadata.state_dict_metadata[name] = dcp.BytesStorageMetadata()
            items.append((MetadataIndex(name), value, None))
            return
        chunks = []
        for box in _chunk_boxes(value.shape):
            offsets = torch.Size(side.start for side in box)
            chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(layout.sizes(box))))
            items.append((MetadataIndex(name, offsets), value, box))
        metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(
            TensorProperties(value.dtype), torch.Size(value.shape), chunks
        )

    parts = [source.weights]
    for optimizer in source.optimizers:
        state_dict = _state_dict(optimizer)
        if source.format == "dcp" and optimizer.flat_groups:
            state_dict = _flattened(state_dict["state"], "state") | optimizer.flat_groups
        parts.append(state_dict)
    # Check the sizes again, since parameters without state have now been given zeros.
    size_limits.check(source.path, trees.tensors(parts), source.stored_bytes())
    for key, tree in (*source.others.items(), *zip(_keys(source), parts, strict=True)):
        visit = functools.partial(add, key)
        upstream.traverse({"": tree}, visit, lambda x: isinstance(x, SavedTensor | torch.Tensor))

    folder.mkdir()
    nbytes = {i: 4 * layout.numel(box) if box else 0 for i, (_, _, box) in enumerate(items)}
    files = ([items[i] for i in sorted(part)] for part in threads.balance_by_size(nbytes))
    tasks = [functools.partial(_write_file, folder, n, x, advance) for n, x in enumerate(files)]
    for written in threads.run_all(tasks, threads.CORES):
        metadata.storage_data.update(written)
    (folder / METADATA).write_bytes(pickle.dumps(metadata))
    sync(folder / METADATA)
    sync(folder)


def _state_dict(optimizer: SavedOptimizer) -> dict[str, Any]:
    """Add every key that a template may have, since DCP fails on a key that was not saved."""
    state_dict = optimizer.state_dict()
    # A load ignores master weights beside torch's flags, since torch's Adam never updates them.
    has_masters = any(algorithms.MASTER in p.moments for p in optimizer.parameters.values())
    for group in state_dict["param_groups"]:
        if optimizer.algorithm == algorithms.ADAM and not has_masters:
            group.update(_ADAM_FLAGS | group)
        if optimizer.has_names:
            group["param_names"] = group["params"]
        moments = optimizer.algorithm.moment_names(group) if optimizer.algorithm else ()
        for name in group["params"]:
            shape = optimizer.parameters[name].shape
            if moments and shape is not None and not state_dict["state"].get(name):
                zeros = dict.fromkeys(moments, SavedTensor(shape, torch.float32))
                state_dict["state"][name] = {"step": torch.tensor(0.0, device="cpu"), **zeros}
    return state_dict


def _flattened(node: Any, key: str) -> dict[str, Any]:
    """Join the keys of nested dicts, as ``flatten_optimizer_state_dict`` does."""
    if not isinstance(node, dict):
        return {key: node}
    return {k: x for name in node for k, x in _flattened(node[name], f"{key}.{name}").items()}


def _chunk_boxes(shape: layout.Shape) -> Iterator[layout.Box]:
    """Cut a tensor into boxes that each hold a contiguous range of its elements."""
    if math.prod(shape) <= _CHUNK_ELEMENTS:
        yield layout.whole(shape)
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= _CHUNK_ELEMENTS)
    rows, rest = _CHUNK_ELEMENTS // math.prod(shape[dim + 1 :]), layout.whole(shape[dim + 1 :])
    for *outer, start in itertools.product(*layout.whole(shape[:dim]), range(0, shape[dim], rows)):
        yield (*(range(i, i + 1) for i in outer), range(shape[dim])[start : start + rows], *rest)


def _write_file(folder: Path, number: int, items: list[_Item], advance: bulk_reads.Advance) -> Any:
    """Write one data file, and return its part of the metadata's ``storage_data``."""
    name, written = f"__0_{number}.distcp", {}
    # All chunks share one buffer, since torch 2.9 leaves whatever it saves in a reference cycle.
    buffer = numpy.empty(_CHUNK_ELEMENTS * torch.complex128.itemsize, numpy.uint8)
    with open(folder / name, "xb") as file:
        for index, value, box in items:
            start = file.tell()
            if box is None:
                _save(trees.load_tensors(value), file)
            elif not value.pieces:  # all zeros, which take no space as an expanded tensor
                zero = torch.zeros((), dtype=value.dtype, device="cpu")
                _save(zero.expand(layout.sizes(box)), file)
            else:
                chunk = torch.from_numpy(buffer[: layout.numel(box) * value.dtype.itemsize])
                _save(value.read_box(box, chunk.view(value.dtype).view(layout.sizes(box))), file)
                advance(layout.numel(box))
            written[index] = upstream.storage_info(name, start, file.tell() - start)
    sync(folder / name)
    return written


def _save(value: Any, file: BinaryIO) -> None:
    """Like ``torch.save``, but without turning a failed write's error into a ``RuntimeError``."""
    errors: list[BaseException] = []

    def write(data: bytes) -> None:
        try:
            file.write(data)
        except BaseException as error:  # including the SystemExit that a signal handler raises
            errors.append(error)

    sink: Any = SimpleNamespace(write=write, flush=lambda: None)
    torch.save(value, sink)
    if errors:
        raise errors[0]
