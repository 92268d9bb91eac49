"""`convert`: from any checkpoint to a torch file, a DCP folder, a packed one or safetensors."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import bulk_reads, newest, trees
from fsdp_lowbit_state.formats.readers import frameworks
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.formats.writers import packed_writer, torch_writer
from fsdp_lowbit_state.packed.format import writer
from fsdp_lowbit_state.runtime.interruptions import gc_paused
from fsdp_lowbit_state.schema.rules import Problem
from fsdp_lowbit_state.storage import files, local, staging
from fsdp_lowbit_state.tools import destination_checks, export, metadata_checks, verification

Target = Literal["torch", "dcp", "packed", "safetensors"]
_RESERVED_DCP_KEY = re.compile(r"model|optimizer(_\d+)?")


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`.

    Attributes:
        source: The checkpoint that was read, which may be below the path that was passed.
        left_out: The parts of the source that were not written.
        problems: Warnings about the source. None of them is an error.
    """

    source: str
    destination: str
    format: str
    bytes: int
    left_out: list[str]
    problems: list[Problem]
    notes: list[str]


@gc_paused()
def convert(
    source: files.PathLike,
    destination: files.PathLike,
    *,
    to: Target,
    optimizer: str | None = None,
    dtype: str | torch.dtype | None = None,
    config: files.PathLike | None = None,
    max_shard_size: str | int | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Conversion:
    """Verify a checkpoint, and write it in another format. The source is never changed.

    Args:
        to: ``"torch"`` writes one optimizer's portable state to a file. ``"dcp"`` and ``"packed"``
            write a folder, with the weights and the other entries too. ``"safetensors"`` writes the
            weights and their config, in a folder that ``from_pretrained`` loads.
        optimizer: The key of the only optimizer to convert, if the checkpoint has several.
        dtype: For safetensors, the dtype to which floating-point weights are cast.
        config: For safetensors, a folder with the model's config, if the checkpoint has none.
        max_shard_size: For safetensors, the most bytes in one file. By default ``"5GB"``.
        overwrite: Replace a file at ``destination``, or a folder that holds only a checkpoint.
        progress: Show a progress bar, if the standard error is a terminal.

    Raises:
        CheckpointError: The source is bad, or writing failed. The destination is then unchanged.
    """
    if to not in get_args(Target):
        raise CheckpointError(f"Expected to= one of {get_args(Target)}, but got {to!r}.")
    if to == "safetensors":
        options = export.Options.parse(dtype, max_shard_size, config)
        return _export(source, destination, options, optimizer, overwrite, progress)
    if (dtype, config, max_shard_size) != (None, None, None):
        raise CheckpointError("--dtype, --config and --max-shard-size need --to safetensors.")
    saved, target = newest.open_checkpoint(source), _absolute(destination)
    destination_checks.check(target, saved, overwrite)
    metadata_checks.require_usable(saved, metadata_checks.problems(saved))
    if saved.unknown_settings:
        raise CheckpointError(f"Cannot convert {str(saved.path)!r}. {saved.unknown_settings}")
    needs_one = to == "torch" or optimizer is not None or not saved.optimizers
    left_out = _keep_one_optimizer(saved, optimizer) if needs_one else []
    of_order = metadata_checks.order_problems(saved, saved.optimizers[0]) if to == "torch" else []
    metadata_checks.require_usable(saved, of_order)
    if to == "packed":
        frameworks.use_adapter_file(saved)
    is_copy = to == saved.format == "packed" and not left_out
    left_out += [] if is_copy else _drop_unwritable(saved, to)
    problems = verification.problems(saved, progress) + of_order
    metadata_checks.require_usable(saved, problems)

    large = [*saved.moments(), *saved.weight_tensors().values()]
    with staging.staged(target) as new, bulk_reads.progress_bar("writing", large, progress) as bar:
        if to == "torch":
            torch_writer.write(new, saved.optimizers[0], bar.update)
        elif to == "dcp":
            from fsdp_lowbit_state.formats.writers import dcp_writer  # importing DCP takes a second

            dcp_writer.write(new, saved, bar.update)
            saved.notes += dcp_writer.notes(saved)
        elif is_copy:
            writer.copy(local.open_storage(saved.path), local.open_storage(new))
        else:
            packed_writer.write(local.open_storage(new), saved, bar.update)
            if not saved.weights:
                saved.notes.append('The checkpoint has no weights. Load it with weights="none".')
        size = _size(new)
        destination_checks.check(target, saved, overwrite)  # it may have changed meanwhile
    return Conversion(str(saved.path), str(destination), to, size, left_out, problems, saved.notes)


def _export(
    source: files.PathLike,
    destination: files.PathLike,
    options: export.Options,
    optimizer: str | None,
    overwrite: bool,
    progress: bool,
) -> Conversion:
    saved, target = newest.open_checkpoint(source, needs_optimizer=False), _absolute(destination)
    if optimizer is not None:
        _keep_one_optimizer(saved, optimizer)
    plan = export.Export(saved, options)
    destination_checks.check(target, saved, overwrite, plan.companions)
    with staging.staged(target) as new:
        plan.write(new, progress)
        size = _size(new)
        destination_checks.check(target, saved, overwrite, plan.companions)
    paths = str(saved.path), str(destination)
    return Conversion(*paths, "safetensors", size, plan.left_out, [], saved.notes)


def _absolute(destination: files.PathLike) -> Path:
    return Path(os.path.abspath(files.local_path(destination)))


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _keep_one_optimizer(saved: Source, label: str | None) -> list[str]:
    """Keep one optimizer, and make its model the weights. Return the other optimizers' labels."""
    chosen = saved.choose_optimizer(label)
    rest = [optimizer.label for optimizer in saved.optimizers if optimizer is not chosen]
    saved.optimizers = [chosen]
    if rest and saved.models.keys() - {saved.weights_key} and chosen.model_key != saved.weights_key:
        saved.others |= {saved.weights_key: saved.weights} if saved.weights else {}
        saved.weights = {}
        if (key := chosen.model_key) in saved.others:
            del saved.others[key]
            saved.weights, saved.weights_key = saved.models[key], key
            saved.notes.append(f"The weights are the optimizer's model, {trees.dotted(key)!r}.")
        else:
            saved.notes.append("The optimizer's model is unknown, so no model is used as weights.")
    return rest


def _drop_unwritable(saved: Source, to: Target) -> list[str]:
    """Remove from ``saved`` what the target format cannot hold, and return the removed names."""

    def fits(key: trees.Key, value: Any) -> bool:
        if to == "dcp":
            return saved.format == "dcp" or not _RESERVED_DCP_KEY.fullmatch(trees.dotted(key[:1]))
        size = sum(tensor.nbytes for tensor in trees.tensors(value))
        return to == "packed" and size <= packed_writer.MAX_OBJECT_BYTES

    weights = {k: x for k, x in saved.weights.items() if to != "torch" and trees.is_writable(x)}
    others = {k: x for k, x in saved.others.items() if trees.is_writable(x) and fits(k, x)}
    lost_weights = [name for name in saved.weights if name not in weights]
    left_out = ["the weights"] if to == "torch" and lost_weights else lost_weights
    left_out += [trees.dotted(key) for key in saved.others if key not in others]
    left_out += [f"other ranks' versions of {name}" for name in saved.differing_values]
    saved.weights, saved.others = weights, others
    return left_out + saved.ignored_files
