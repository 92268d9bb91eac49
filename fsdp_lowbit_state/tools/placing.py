"""Where a conversion may write, and how its result gets there whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.files import sync
from fsdp_lowbit_state.formats import dcp
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed import manifest


def check(target: Path, saved: Source, overwrite: bool) -> None:
    real = target.resolve()
    own = [path.resolve() for path in (saved.path, *saved.files)]
    if real.is_relative_to(own[0]) or any(path.is_relative_to(real) for path in own):
        raise CheckpointError(
            f"{str(target)!r} is the source, lies in it or holds it, and the source is never "
            "changed. Choose another destination."
        )
    if not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise CheckpointError(f"{str(target)!r} exists. Pass --overwrite to replace it.")
    if target.is_dir() and not (manifest.is_in(target) or (target / dcp.METADATA).exists()):
        raise CheckpointError(
            f"{str(target)!r} is a folder, but no DCP or packed checkpoint, so it is not replaced. "
            "Name the file or the folder that is to be written."
        )


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Lend out a hidden path beside ``target``, which takes its place if all goes well."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(".partial", f".{target.name[:64]}.", target.parent))
        new, old = folder / "new", folder / "old"
        try:
            yield new
            # A rename replaces only a file with a file.
            if os.path.lexists(target) and (new.is_dir() or target.is_dir()):
                target.rename(old)
            new.replace(target)
            sync(target.parent)
        finally:
            if os.path.lexists(old) and not os.path.lexists(target):
                old.rename(target)
            shutil.rmtree(folder)
    except OSError as error:
        raise CheckpointError(f"Cannot write {str(target)!r}: {error.strerror}.") from error
