"""`convert`: from any checkpoint to a torch file, a DCP folder or a packed checkpoint."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.newest import open_checkpoint
from fsdp_lowbit_state.formats.source import Key, Source, dotted
from fsdp_lowbit_state.formats.writers import packed_writer, torch_writer
from fsdp_lowbit_state.packed.format import writer
from fsdp_lowbit_state.runtime.interruptions import gc_paused
from fsdp_lowbit_state.schema.rules import Problem
from fsdp_lowbit_state.storage import staging
from fsdp_lowbit_state.storage.files import PathLike, local_path
from fsdp_lowbit_state.storage.local import open_storage
from fsdp_lowbit_state.tools import common, placing, structure, verification

Target = Literal["torch", "dcp", "packed"]
_DCP_KEYS = re.compile(r"model|optimizer(_\d+)?")


@dataclass(frozen=True)
class Conversion:
    """What `convert` has done.

    Attributes:
        source: The checkpoint that was read, which may lie under the path that was given.
        left_out: What the source has and the destination has not.
        problems: Doubts about the source, none of which is an error.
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
    source: PathLike,
    destination: PathLike,
    *,
    to: Target,
    optimizer: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Conversion:
    """Verify a checkpoint, and write it in another format. The source is never changed.

    Args:
        to: ``"torch"`` writes one optimizer's portable state to a file. ``"dcp"`` and ``"packed"``
            write a folder, with the weights and the other entries too.
        optimizer: The key of the only one to convert, in a checkpoint that has several.
        overwrite: Replace a file at ``destination``, or a folder that holds only a checkpoint.
        progress: Show a progress bar, if the standard error is a terminal.

    Raises:
        CheckpointError: The source is bad, or the destination cannot be written. That is then as
            it was.
    """
    if to not in ("torch", "dcp", "packed"):
        raise CheckpointError(f"to must be 'torch', 'dcp' or 'packed', not {to!r}.")
    saved, target = open_checkpoint(source), Path(os.path.abspath(local_path(destination)))
    placing.check(target, saved, overwrite)
    common.refuse(saved, structure.problems(saved))
    if saved.unknown_settings:
        raise CheckpointError(f"Cannot convert {str(saved.path)!r}. {saved.unknown_settings}")
    is_one = to == "torch" or optimizer is not None or not saved.optimizers
    left_out = _choose(saved, optimizer) if is_one else []
    of_order = structure.problems_of_order(saved, saved.optimizers[0]) if to == "torch" else []
    common.refuse(saved, of_order)
    is_copy = to == saved.format == "packed" and not left_out
    left_out += [] if is_copy else _leave_out(saved, to)
    common.refuse(saved, problems := verification.problems(saved, progress))

    notes = common.notes(saved)
    problems += of_order
    tensors = [*saved.moments(), *saved.weight_tensors().values()]
    with staging.staged(target) as staged, common.progress_bar("writing", tensors, progress) as bar:
        if to == "torch":
            torch_writer.write(staged, saved.optimizers[0], bar.update)
        elif to == "dcp":
            from fsdp_lowbit_state.formats.writers import dcp_writer  # importing DCP takes a second

            dcp_writer.write(staged, saved, bar.update)
            notes += dcp_writer.notes(saved)
        elif is_copy:
            writer.copy(open_storage(saved.path), open_storage(staged))
        else:
            packed_writer.write(open_storage(staged), saved, bar.update)
            notes += [] if saved.weights else ['It has no weights: load it with weights="none".']
        size = sum(path.stat().st_size for path in (staged, *staged.glob("*")) if path.is_file())
        placing.check(target, saved, overwrite)
    return Conversion(str(saved.path), str(destination), to, size, left_out, problems, notes)


def _choose(saved: Source, label: str | None) -> list[str]:
    """Keep one optimizer, with the model that it trains as the weights, and name the others."""
    chosen = common.only(saved, label)
    rest = [one.label for one in saved.optimizers if one is not chosen]
    saved.optimizers = [chosen]
    if rest and saved.models.keys() - {saved.weights_key} and chosen.model_key != saved.weights_key:
        saved.others |= {saved.weights_key: saved.weights} if saved.weights else {}
        saved.weights = {}
        if (key := chosen.model_key) in saved.others:
            del saved.others[key]
            saved.weights, saved.weights_key = saved.models[key], key
            saved.notes.append(f"The weights are those under {dotted(key)!r}, which it trains.")
        else:
            saved.notes.append("It cannot be told which model it trains, so none is the weights.")
    return rest


def _leave_out(saved: Source, to: Target) -> list[str]:
    """Take out of ``saved`` what will not be written, and name it."""

    def fits(key: Key, value: Any) -> bool:
        size = sum(tensor.nbytes for tensor in trees.tensors(value))
        is_free = saved.keeps_keys or not _DCP_KEYS.fullmatch(dotted(key[:1]))
        has_room = is_free if to == "dcp" else size <= packed_writer.MAX_OBJECT_BYTES
        return to != "torch" and trees.is_plain(value) and has_room

    left_out = []
    if to == "torch" and saved.weights:
        left_out.append("the weights")
        saved.weights = {}
    left_out += [name for name, value in saved.weights.items() if not trees.is_plain(value)]
    saved.weights = {name: x for name, x in saved.weights.items() if trees.is_plain(x)}
    left_out += [dotted(key) for key, x in saved.others.items() if not fits(key, x)]
    saved.others = {key: value for key, value in saved.others.items() if fits(key, value)}
    left_out += [f"other ranks' versions of {name}" for name in saved.other_versions]
    return left_out + saved.unread
