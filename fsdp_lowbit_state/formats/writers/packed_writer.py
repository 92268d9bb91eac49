"""Writes a packed checkpoint from any other. Codes and scales are copied as they are."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import fsdp_lowbit_state
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.source import (
    Parameter,
    SavedOptimizer,
    Source,
    dotted,
    refuse_taken,
    thread_count,
)
from fsdp_lowbit_state.formats.writers import packable
from fsdp_lowbit_state.packed.format import datafile, manifest, records, values, writer
from fsdp_lowbit_state.packed.format.manifest import MODEL, Manifest, ParamGroup, TensorInfo
from fsdp_lowbit_state.packed.format.records import Record
from fsdp_lowbit_state.packed.format.writer import Transaction
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.schema import algorithms, names, param_groups
from fsdp_lowbit_state.storage.protocol import Storage
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.codecs import Codec
from fsdp_lowbit_state.tensors.layout import Grid, Shape
from fsdp_lowbit_state.tensors.moments import PlainMoment, QuantizedMoment
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

MAX_OBJECT_BYTES = 1 << 26  # an object is put together in memory
_Contents = Callable[[], Iterator[Tensor]]


def write(storage: Storage, source: Source, advance: Callable[[int], object]) -> None:
    for optimizer in source.optimizers:
        packable.check(source, optimizer)
    plan = _Plan(advance)
    plan.manifest.aliases = _ties(source)
    for name, value in source.weights.items():
        if not isinstance(value, SavedTensor) or name.endswith(names.EXTRA_STATE):
            plan.add_object(f"module/{name}", value)
        elif name not in plan.manifest.aliases:
            plan.add(MODEL, name, value.shape, {records.VALUES: value}, {})
    for index, optimizer in enumerate(source.optimizers):
        plan.add_optimizer(index, optimizer)
    for key, value in source.others.items():
        plan.add_object("extra/" + dotted(key), value)

    plan.manifest.topology = [manifest.CONVERTED + source.format, *source.topology]
    # Converting an old checkpoint into a run's folder must not make it the newest.
    plan.manifest.committed_ns = max(status.modified_ns for status in source.file_statuses())
    plan.manifest.versions = {"fsdp_lowbit_state": fsdp_lowbit_state.__version__}
    plan.write(storage, thread_count([*source.moments(), *source.weight_tensors().values()]))


class _Plan:
    """A manifest, and records that are only described until they are written."""

    def __init__(self, advance: Callable[[int], object]) -> None:
        self.manifest = Manifest(1)
        self._advance = advance
        self._records: list[list[Record]] = [[]]  # by rank
        self._objects: dict[str, Tensor] = {}
        self._uses: Counter[str] = Counter()

    def add_object(self, key: str, value: Any) -> None:
        refuse_taken(key, self._objects)
        self._objects[key] = values.to_bytes(key, trees.with_tensors(value))
        self.manifest.objects[key] = 0

    def add_optimizer(self, index: int, optimizer: SavedOptimizer) -> None:
        # Only a library's own layout shows that the optimizer has an adapter.
        is_guess = not (optimizer.library or optimizer.has_codes)
        listed = (key for group in optimizer.groups for key in group["params"])
        numbers = {key: number for number, key in enumerate(listed)}
        for position, group in enumerate(optimizer.groups):
            self.manifest.groups.append(_group(optimizer, index, position, is_guess))
            for key in dict.fromkeys(group["params"]):
                parameter = optimizer.parameters[key]
                name = key if isinstance(key, str) else manifest.numbered(index, numbers[key])
                section = manifest.optimizer_section(self._uses[name])
                self._uses[name] += 1
                scalars = _scalars(optimizer, parameter, is_guess)
                shape = manifest.NO_SHAPE if parameter.shape is None else parameter.shape
                self.add(section, name, shape, parameter.moments, scalars)

    def add(
        self, section: str, name: str, shape: Shape, fields: Mapping[str, SavedTensor], scalars: Any
    ) -> None:
        grid = _grid(shape, fields)
        owners = (range(grid.count),)
        if owners not in self.manifest.owners:
            self.manifest.owners.append(owners)
        group = None if section == MODEL else len(self.manifest.groups) - 1
        entry = TensorInfo(shape, grid, self.manifest.owners.index(owners), group)
        self.manifest.sections.setdefault(section, {})[name] = entry

        self._records += [[] for _ in range(grid.count - len(self._records))]
        parts = {key: {p.box: x.part(p) for p in x.pieces} for key, x in fields.items()}
        for rank in range(grid.count):
            for box in grid.boxes(shape, rank):
                own = {key: parts[key][box] for key in fields} if grid.cuts else fields
                described = {key: _described(tensor) for key, tensor in own.items()}
                record = Record(section, {name: 0}, layout.numel(box), scalars, described)
                contents = [fetch for x in own.values() for fetch in self._fetchers(x)]
                record.sources = dict(zip(record.arrays, contents, strict=True))
                self._records[rank].append(record)

    def _fetchers(self, tensor: SavedTensor) -> list[_Contents]:
        def values() -> Iterator[Tensor]:
            for chunk in tensor.to(_stored_dtype(tensor)).chunks():
                yield chunk
                self._advance(len(chunk))

        def raw(array: str, size: int) -> Iterator[Tensor]:
            # Opened afresh for each slice, which gives back the memory of the one before.
            for start in range(0, size, datafile.SLICE_BYTES):
                whole = getattr(tensor.pieces[0].open(True), array).reshape(-1)
                yield whole[start : start + datafile.SLICE_BYTES]
            self._advance(tensor.numel if array == "codes" else 0)

        if codec := _codec(tensor):
            return [
                functools.partial(raw, "codes", codec.code_bytes(tensor.numel)),
                functools.partial(raw, "scales", codec.block_count(tensor.numel)),
            ]
        return [values]

    def write(self, storage: Storage, thread_limit: int) -> None:
        with contextlib.closing(Transaction(storage)) as transaction:
            files = [
                writer.plan_files(transaction.generation, rank, own, {} if rank else self._objects)
                for rank, own in enumerate(self._records)
            ]
            tasks = [functools.partial(file.write, storage) for own in files for file in own]
            written = iter(threads.run_all(tasks, thread_limit))
            self.manifest.files = [[next(written) for _ in own] for own in files]
            self.manifest.world_size = len(files)
            transaction.commit(self.manifest)


def _group(optimizer: SavedOptimizer, index: int, position: int, is_guess: bool) -> ParamGroup:
    group, algorithm = optimizer.groups[position], optimizer.algorithm or algorithms.UNKNOWN
    settings = param_groups.to_portable(group, algorithm, frozenset())
    if "step" in group and "bias_correction" in group:  # by which a load knows FusedAdam's step
        settings["bias_correction"] = group["bias_correction"]
    signature = algorithms.signature(group) if is_guess else ()
    name = (
        algorithm.name if optimizer.algorithm else f"one with the settings {', '.join(signature)}"
    )
    return ParamGroup(name, algorithm.moment_names(group), index, position, settings, signature)


def _scalars(optimizer: SavedOptimizer, parameter: Parameter, is_guess: bool) -> dict[str, Any]:
    algorithm, step = optimizer.algorithm, parameter.step
    if algorithm and not parameter.moments:
        return {}
    if is_guess and parameter.saved_step is not None:
        step = parameter.saved_step
    elif step is None and algorithm and not algorithm.counts_steps:
        step = 1
    return parameter.scalars | ({} if step is None else {"step": step})


def _codec(tensor: SavedTensor) -> Codec | None:
    """That of its codes, if they can be copied as they are."""
    return tensor.precisions[0].codec if len(tensor.pieces) == 1 else None


def _stored_dtype(tensor: SavedTensor) -> torch.dtype:
    dtypes = {precision.dtype for precision in tensor.precisions}
    is_narrow = len(dtypes) == 1 and all(dtype.is_floating_point for dtype in dtypes)
    return dtypes.pop() if is_narrow else tensor.dtype


def _described(tensor: SavedTensor) -> PlainMoment | QuantizedMoment:
    def empty(shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    if (codec := _codec(tensor)) is None:
        return PlainMoment(empty(tensor.shape, _stored_dtype(tensor)))
    codes = empty(codec.code_bytes(tensor.numel), torch.uint8)
    scales = empty(codec.block_count(tensor.numel), torch.float32)
    return QuantizedMoment(codes, scales, codec, tensor.shape)


def _grid(shape: Shape, fields: Mapping[str, SavedTensor]) -> Grid:
    """The cuts that quantized moments have, without which their blocks would break."""
    quantized = [x for x in fields.values() if any(p.codec for p in x.precisions)]
    grid = Grid(quantized[0].cuts() if quantized else ())
    boxes = {box for piece in range(grid.count) for box in grid.boxes(shape, piece)}
    is_regular = all({piece.box for piece in x.pieces} == boxes for x in fields.values())
    return grid if is_regular else Grid()


def _ties(source: Source) -> dict[str, str]:
    """A state dict has a tied weight under each of its names, of which the optimizer uses one."""
    trained = {name for optimizer in source.optimizers for name in optimizer.parameters}
    ties, seen = {}, dict[Any, list[str]]()
    weights = source.weight_tensors()
    for name in sorted(weights, key=lambda name: name not in trained):
        if not (tensor := weights[name]).numel or name.endswith(names.EXTRA_STATE):
            continue
        start = datafile.as_bytes(tensor.read(0, min(tensor.numel, 64))).numpy().tobytes()
        alike = seen.setdefault((tensor.shape, tensor.dtype, start), [])
        is_own = name in trained or not alike
        if not is_own and (same := next((o for o in alike if tensor.equals(weights[o])), None)):
            ties[name] = same
        else:
            alike.append(name)
    return ties
