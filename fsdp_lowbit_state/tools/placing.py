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
    """Raise unless writing ``target`` would delete at most one file or one other checkpoint."""
    # Not `Path.resolve`, which raises on a loop of links.
    real, *own = (Path(os.path.realpath(path)) for path in (target, saved.path, *saved.files))
    if real.is_relative_to(own[0]) or any(path.is_relative_to(real) for path in own):
        raise CheckpointError(
            f"{str(target)!r} is the source, lies in it or holds it, and the source is never "
            "changed. Choose another destination."
        )
    with _writing(target):
        if not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir())):
            return
        if target.is_dir():
            _check_holds_one_checkpoint(target)
    if not overwrite:
        raise CheckpointError(f"{str(target)!r} exists. Pass --overwrite to replace it.")


def _check_holds_one_checkpoint(folder: Path) -> None:
    found = os.listdir(folder)
    if manifest.is_in(folder):
        own = {manifest.NAME, *filter(manifest.OWN_FILE.fullmatch, found)}
    elif dcp.METADATA in found:
        own = dcp.file_names(folder)
    else:
        raise CheckpointError(
            f"{str(folder)!r} is a folder, but no DCP or packed checkpoint, so it is not replaced. "
            "Name the file or the folder that is to be written."
        )
    if others := sorted(name for name in found if name not in own or (folder / name).is_dir()):
        raise CheckpointError(
            f"Beside its checkpoint, {str(folder)!r} also holds {others[:8]}, so it is not "
            "replaced. Move them out of it, or choose another destination."
        )


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside ``target``, which replaces ``target`` if the block succeeds."""
    with _writing(target), _new_parents(target):
        folder = Path(tempfile.mkdtemp(".partial", f".{target.name[:64]}.", target.parent))
        new, old = folder / "new", folder / "old"
        is_replaced = False
        try:
            yield new
            _replace(target, new, old)
            is_replaced = True
        finally:
            if is_replaced or not os.path.lexists(old):
                shutil.rmtree(folder, ignore_errors=True)


def _replace(target: Path, new: Path, old: Path) -> None:
    """Move ``target`` to ``old`` and ``new`` to ``target``. On any error, undo both moves."""
    try:
        if new.is_file() and target.is_file() and not target.is_symlink():
            # With a second link, the rename below replaces the file in one step.
            with contextlib.suppress(OSError):
                os.link(target, old)
        if os.path.lexists(target) and not os.path.lexists(old):
            target.rename(old)
        new.replace(target)
        sync(target.parent)
    except BaseException:
        try:
            if not new.exists():
                target.rename(new)
            if os.path.lexists(old):
                old.unlink() if os.path.lexists(target) else old.rename(target)
        except OSError as error:
            kept = f" What it held before is in {str(old)!r}." if os.path.lexists(old) else ""
            raise CheckpointError(f"Cannot write {str(target)!r}: {error}.{kept}") from error
        raise


@contextlib.contextmanager
def _new_parents(target: Path) -> Iterator[None]:
    """Create the folders above ``target``, and remove them again if the block fails."""
    missing = [parent for parent in target.parents if not os.path.lexists(parent)]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for parent in missing:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise CheckpointError(f"Cannot write {str(target)!r}: {reason}.") from error
