"""Refuses a destination at which `convert` would destroy more than one old checkpoint."""

import os
from collections.abc import Collection
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.huggingface import configs
from fsdp_lowbit_state.formats.readers import dcp
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.formats.writers import safetensors_writer
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.storage import local, staging


def check(target: Path, source: Source, overwrite: bool, rewritten: Collection[str] = ()) -> None:
    """Raise unless writing ``target`` would delete at most one file or one other checkpoint.

    Args:
        rewritten: The files that an export writes beside the weights and the configs.
    """
    # Not `Path.resolve`, which raises on a loop of links.
    real, *read = (Path(os.path.realpath(path)) for path in (target, source.path, *source.files))
    if real.is_relative_to(read[0]) or any(path.is_relative_to(real) for path in read):
        raise CheckpointError(
            f"{str(target)!r} is the source, is inside it or contains it. The source is never "
            "changed, so choose another destination."
        )
    with staging.writing(target):
        if not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir())):
            return
        if target.is_dir():
            _check_holds_one_checkpoint(target, rewritten)
    if not overwrite:
        raise CheckpointError(f"{str(target)!r} exists. Pass --overwrite to replace it.")


def _check_holds_one_checkpoint(folder: Path, rewritten: Collection[str]) -> None:
    listing = (storage := local.open_storage(folder)).list()
    if manifest.is_in(storage):
        expected = {manifest.NAME, *filter(manifest.OWN_FILE.fullmatch, listing)}
    elif dcp.METADATA in listing:
        expected = dcp.file_names(folder)
    elif weights := set(filter(safetensors_writer.OWN_FILE.fullmatch, listing)):
        expected = {*weights, *configs.NAMES, *rewritten}
    else:
        raise CheckpointError(
            f"{str(folder)!r} is a folder without a DCP, packed or safetensors checkpoint, so it "
            "is not replaced. Pass the full path of the file or folder to write."
        )
    for name in {os.path.dirname(name) for name in rewritten}.intersection(listing):  # subfolders
        del listing[name]
        inner = storage.folder(name).list()
        listing |= {f"{name}/{file}": is_folder for file, is_folder in inner.items()}
    if others := sorted(x for x, is_folder in listing.items() if is_folder or x not in expected):
        raise CheckpointError(
            f"Beside its checkpoint, {str(folder)!r} also holds {others[:8]}, so it is not "
            "replaced. Move them elsewhere, or choose another destination."
        )
