"""Refuses a destination at which `convert` would destroy more than one old checkpoint."""

import os
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.readers import dcp
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed.catalog import is_packed
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.storage import staging
from fsdp_lowbit_state.storage.local import open_storage


def check(target: Path, saved: Source, overwrite: bool) -> None:
    """Raise unless writing ``target`` would delete at most one file or one other checkpoint."""
    # Not `Path.resolve`, which raises on a loop of links.
    real, *own = (Path(os.path.realpath(path)) for path in (target, saved.path, *saved.files))
    if real.is_relative_to(own[0]) or any(path.is_relative_to(real) for path in own):
        raise CheckpointError(
            f"{str(target)!r} is the source, lies in it or holds it, and the source is never "
            "changed. Choose another destination."
        )
    with staging.writing(target):
        if not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir())):
            return
        if target.is_dir():
            _check_holds_one_checkpoint(target)
    if not overwrite:
        raise CheckpointError(f"{str(target)!r} exists. Pass --overwrite to replace it.")


def _check_holds_one_checkpoint(folder: Path) -> None:
    found = open_storage(folder).list()
    if is_packed(folder):
        own = {manifest.NAME, *filter(manifest.OWN_FILE.fullmatch, found)}
    elif dcp.METADATA in found:
        own = dcp.file_names(folder)
    else:
        raise CheckpointError(
            f"{str(folder)!r} is a folder, but no DCP or packed checkpoint, so it is not replaced. "
            "Name the file or the folder that is to be written."
        )
    if others := sorted(name for name in found if name not in own or found[name]):
        raise CheckpointError(
            f"Beside its checkpoint, {str(folder)!r} also holds {others[:8]}, so it is not "
            "replaced. Move them out of it, or choose another destination."
        )
