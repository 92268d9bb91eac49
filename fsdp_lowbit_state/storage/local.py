"""A `Storage` on a local or mounted file system."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.storage.files import PathLike, local_path, sync
from fsdp_lowbit_state.storage.protocol import FileStatus, Storage


def open_storage(folder: PathLike | Storage, *, absolute: bool = False) -> Storage:
    """Open a folder. With ``absolute``, a later change of the working directory has no effect."""
    if isinstance(folder, Storage):
        return folder
    return LocalStorage(local_path(folder).absolute() if absolute else local_path(folder))


class LocalStorage:
    def __init__(self, path: Path) -> None:
        self.path = path

    def folder(self, name: str) -> "LocalStorage":
        if name == "..":
            return LocalStorage(Path(os.path.abspath(self.path)).parent)
        return LocalStorage(self.path / name)

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                import fcntl

                descriptor = os.open(self.path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing would not unlock the folder if a child has been forked meanwhile.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            except BlockingIOError:
                raise CheckpointError("Another job is saving to this folder. Stop it.") from None
            except (ImportError, OSError):  # this system does not support locks
                pass
            yield

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        with open(self.path / name, "xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def commit(self, name: str, data: bytes, temporary_name: str) -> None:
        self.write(temporary_name, [data])
        sync(self.path)
        os.replace(self.path / temporary_name, self.path / name)
        sync(self.path)
        sync(self.path.parent)

    def read(self, name: str, start: int, out: memoryview) -> int:
        with open(self.path / name, "rb") as file:
            file.seek(start)
            return file.readinto(out)

    def list(self) -> dict[str, bool]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return {entry.name: entry.is_dir() for entry in os.scandir(self.path)}
        return {}

    def stat(self, name: str) -> FileStatus | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG((found := os.stat(self.path / name)).st_mode):
                return FileStatus(found.st_size, found.st_mtime_ns)
        return None

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
