"""Writes a file or folder beside its destination, and then moves it there atomically."""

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
    with writing(target), contextlib.ExitStack() as on_failure:
        for parent in reversed(target.parents):
            if not os.path.lexists(parent):
                on_failure.callback(remove_if_empty, parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(".partial", f".{target.name[:64]}.", target.parent))
        new, old = folder / "new", folder / "old"
        try:
            yield new
            _replace(target, new, old)
        except BaseException:
            if not os.path.lexists(old):  # otherwise the folder has the only copy of the old target
                shutil.rmtree(folder, ignore_errors=True)
            raise
        on_failure.pop_all()
        shutil.rmtree(folder, ignore_errors=True)


def _replace(target: Path, new: Path, old: Path) -> None:
    """Move ``target`` to ``old`` and ``new`` to ``target``. On any error, undo both moves."""
    try:
        if new.is_file() and target.is_file() and not target.is_symlink():
            # A hard link keeps the old file in place, so that the replacement is a single step.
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
            kept = f" The previous contents are in {str(old)!r}." if os.path.lexists(old) else ""
            raise CheckpointError(f"Cannot write {str(target)!r}: {error}.{kept}") from error
        raise


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn an ``OSError`` into a `CheckpointError` that names ``target``."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise CheckpointError(f"Cannot write {str(target)!r}: {reason}.") from error


def replace_file_with_folder(file: Path, folder: Path) -> None:
    file.unlink()
    folder.rename(file)


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
