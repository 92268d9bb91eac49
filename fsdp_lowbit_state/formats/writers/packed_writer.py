"""Writes a `Source` as a packed checkpoint. Codes and scales are copied without decoding."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

import fsdp_lowbit_state
from fsdp_lowbit_state.formats import bulk_reads, trees
from fsdp_lowbit_state.formats.huggingface import configs, tied_weights
from fsdp_lowbit_state.formats.source import Parameter, SavedOptimizer, Source, require_unused_key
from fsdp_lowbit_state.formats.writers import packed_checks
from fsdp_lowbit_state.packed.format import datafile, manifest, records, values, writer
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.schema import algorithms, names, param_groups, state_dicts
from fsdp_lowbit_state.storage.protocol import Storage
from fsdp_lowbit_state.tensors import layout, moments
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

MAX_OBJECT_BYTES = 1 << 26  # an object is serialized in memory


def write(storage: Storage, source: Source, advance: bulk_reads.Advance) -> None:
    packed_checks.check(source)
    plan = Plan(source, advance)
    plan.manifest.aliases = _tied_weights(source)
    for name, value in source.weights.items():
        if not isinstance(value, SavedTensor) or name.endswith(names.EXTRA_STATE):
            plan.add_object(f"module/{name}", value)
        elif name not in plan.manifest.aliases:
            plan.add(manifest.MODEL, name, value.shape, {records.VALUES: value}, {})
    plan.mark_trained(source)
    for index, optimizer in enumerate(source.optimizers):
        plan.add_optimizer(index, optimizer)
    for key, value in source.others.items():
        plan.add_object("extra/" + trees.dotted(key), value)

    plan.manifest.topology = [manifest.CONVERTED + source.format, *source.topology]
    # Converting an old checkpoint into a run's folder must not make it the newest.
    plan.manifest.committed_ns = max(status.modified_ns for status in source.file_statuses())
    plan.manifest.versions = {"fsdp_lowbit_state": fsdp_lowbit_state.__version__}
    plan.write(storage, bulk_reads.thread_count(trees.tensors([source.moments(), source.weights])))


class Plan:
    """The manifest and the records to write. Tensors are not read until they are written."""

    def __init__(self, source: Source, advance: bulk_reads.Advance) -> None:
        self.manifest = manifest.Manifest(1)
        self._is_from_packed, self._advance = "packed" in source.format, advance
        self._records: list[list[records.Record]] = [[]]  # by rank
        self._objects: dict[str, torch.Tensor] = {}

    def add_object(self, key: str, value: Any) -> None:
        require_unused_key(key, self._objects)
        self._objects[key] = values.to_bytes(key, trees.load_tensors(value))
        self.manifest.objects[key] = 0

    def mark_trained(self, source: Source) -> None:
        """Mark the weights that ``weights="trainable"`` loads even if they are frozen."""
        trained = {x.weight for own in source.optimizers for x in own.parameters.values()}
        trained.update(source.adapter_weights)
        infos = self.manifest.sections.get(manifest.MODEL, {})
        for name, info in infos.items():
            infos[name] = info._replace(is_trained=source.weights[name] in trained)

    def add_optimizer(self, index: int, optimizer: SavedOptimizer) -> None:
        # The algorithm is a guess, unless the state has the native layout of a known library.
        is_guess = not (optimizer.library or optimizer.is_quantized)
        numbers = {key: number for number, key in enumerate(state_dicts.listed(optimizer.groups))}
        for position, group in enumerate(optimizer.groups):
            self.manifest.groups.append(_group(optimizer, index, position, is_guess))
            for key in dict.fromkeys(group["params"]):
                parameter = optimizer.parameters[key]
                name = key if isinstance(key, str) else manifest.numbered(index, numbers[key])
                earlier = {k for k, saved in self.manifest.sections.items() if name in saved}
                section = manifest.optimizer_section(len(earlier - {manifest.MODEL}))
                scalars = _scalars(optimizer, parameter, is_guess)
                shape = manifest.NO_SHAPE if parameter.shape is None else parameter.shape
                self.add_state(section, name, shape, parameter, scalars)

    def add_state(
        self, section: str, name: str, shape: Any, parameter: Parameter, scalars: Any
    ) -> None:
        self.add(section, name, shape, parameter.moments, scalars)

    def add(self, section: str, name: str, shape: Any, fields: Any, scalars: Any) -> None:
        """Add a weight, or a parameter's state. ``fields`` maps names to saved tensors."""
        grid = _grid(shape, fields)
        if (owners := (range(grid.count),)) not in self.manifest.owners:
            self.manifest.owners.append(owners)
        group = None if section == manifest.MODEL else len(self.manifest.groups) - 1
        entry = manifest.TensorInfo(shape, grid, self.manifest.owners.index(owners), group)
        self.manifest.sections.setdefault(section, {})[name] = entry

        self._records += [[] for _ in range(grid.count - len(self._records))]
        parts = {key: {p.box: x.part(p) for p in x.pieces} for key, x in fields.items()}
        for rank in range(grid.count):
            for box in grid.boxes(shape, rank):
                metas, readers = {}, []
                for key, tensor in fields.items():
                    metas[key], more = self._describe(parts[key][box] if grid.cuts else tensor)
                    readers += more
                record = records.Record(section, {name: 0}, layout.numel(box), scalars, metas)
                record.sources = dict(zip(record.arrays, readers, strict=True))
                self._records[rank].append(record)

    def _describe(self, tensor: SavedTensor) -> tuple[moments.Moment, list[Any]]:
        """Return the stored form on the meta device, and for each array a function to read it."""
        meta = partial(torch.empty, device="meta")
        codec = tensor.precisions[0].codec if len(tensor.pieces) == 1 else None
        if codec is None or (self._is_from_packed and not _has_own_blocks(tensor)):
            tensor = tensor.to(stored_dtype(tensor))
            plain = moments.PlainMoment(meta(tensor.shape, dtype=tensor.dtype))
            return plain, [partial(bulk_reads.chunks, tensor, self._advance)]
        codes = meta(codec.code_bytes(tensor.numel), dtype=torch.uint8)
        scales = meta(codec.block_count(tensor.numel), dtype=torch.float32)
        read = partial(self._read_array, tensor)
        readers = [partial(read, "codes", len(codes)), partial(read, "scales", len(scales))]
        return moments.QuantizedMoment(codes, scales, codec, tensor.shape), readers

    def _read_array(self, tensor: SavedTensor, array: str, size: int) -> Iterator[torch.Tensor]:
        for start in range(0, size, datafile.SLICE_BYTES):
            # Opening the piece again for each slice frees the memory of the previous slice.
            moment, stop = tensor.pieces[0].open(True), min(start + datafile.SLICE_BYTES, size)
            if isinstance(moment, records.StoredMoment):
                yield moment.file.read(f"{moment.key}/{array}", start, stop)
            else:
                yield getattr(moment, array).reshape(-1)[start:stop]
        self._advance(tensor.numel if array == "codes" else 0)

    def write(self, storage: Storage, thread_count: int) -> None:
        with contextlib.closing(writer.Transaction(storage)) as transaction:
            by_rank = [
                writer.plan_files(transaction.generation, rank, x, {} if rank else self._objects)
                for rank, x in enumerate(self._records)
            ]
            tasks = [partial(file.write, storage) for files in by_rank for file in files]
            written = iter(threads.run_all(tasks, thread_count))
            self.manifest.files = [[next(written) for _ in files] for files in by_rank]
            self.manifest.world_size = len(by_rank)
            transaction.commit(self.manifest)


def _group(
    optimizer: SavedOptimizer, index: int, position: int, is_guess: bool
) -> manifest.ParamGroup:
    group, algorithm = optimizer.groups[position], optimizer.algorithm or algorithms.UNKNOWN
    settings = param_groups.to_portable(group, algorithm, frozenset())
    if "step" in group and "bias_correction" in group:  # marks the group's step as FusedAdam's
        settings["bias_correction"] = group["bias_correction"]
    signature = algorithms.signature(group) if is_guess else ()
    description = f"one with the settings {', '.join(signature)}"
    name = algorithm.name if optimizer.algorithm else description
    return manifest.ParamGroup(
        name, algorithm.moment_names(group), index, position, settings, signature
    )


def _scalars(optimizer: SavedOptimizer, parameter: Parameter, is_guess: bool) -> dict[str, Any]:
    algorithm, step = optimizer.algorithm, parameter.step
    if algorithm and not parameter.moments:
        return {}
    if is_guess and parameter.saved_step is not None:
        step = parameter.saved_step
    elif step is None and algorithm and not algorithm.counts_steps:
        step = 1
    return parameter.scalars | ({} if step is None else {"step": step})


def _has_own_blocks(tensor: SavedTensor) -> bool:
    """False for a part of FSDP1's flat parameter, whose blocks run across several tensors."""
    (piece,) = tensor.pieces
    return piece.open(False).shape.numel() == layout.numel(piece.box) == tensor.numel


def stored_dtype(tensor: SavedTensor) -> torch.dtype:
    dtypes = {precision.dtype for precision in tensor.precisions}
    is_one_float_type = len(dtypes) == 1 and all(dtype.is_floating_point for dtype in dtypes)
    return dtypes.pop() if is_one_float_type else tensor.dtype


def _grid(shape: layout.Shape, fields: Mapping[str, SavedTensor]) -> layout.Grid:
    """Keep the sharding of quantized moments, since each shard has its own blocks."""
    quantized = [x for x in fields.values() if any(p.codec for p in x.precisions)]
    grid = layout.Grid(quantized[0].cuts() if quantized else ())
    boxes = {box for piece in range(grid.count) for box in grid.boxes(shape, piece)}
    is_regular = all({piece.box for piece in x.pieces} == boxes for x in fields.values())
    return grid if is_regular else layout.Grid()


def _tied_weights(source: Source) -> dict[str, str]:
    """Map the extra names of each tied weight to one name, preferably the optimizer's.

    Equal values alone are no tie: an export would leave out one name, and a load would share state.
    """
    trained = {name for optimizer in source.optimizers for name in optimizer.parameters}
    weights = {
        k: x for k, x in source.weight_tensors().items() if not k.endswith(names.EXTRA_STATE)
    }
    ties: dict[str, list[str]] = {}
    for alias, name in tied_weights.aliases(weights, configs.Configs(), trained).items():
        ties.setdefault(name, [name]).append(alias)
    aliases: dict[str, str] = {}
    for tied in ties.values():
        first, *rest = sorted(tied, key=lambda name: name not in trained)
        aliases |= {name: first for name in rest if name not in trained}
    return aliases
