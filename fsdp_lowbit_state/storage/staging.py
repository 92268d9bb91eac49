"""Writes a file or folder beside its destination, and then moves it there whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.storage.files import sync


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside ``target``, which replaces ``target`` if the block succeeds."""
    with writing(target), _new_parents(target):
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
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise CheckpointError(f"Cannot write {str(target)!r}: {reason}.") from error
