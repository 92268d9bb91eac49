"""Writes a packed checkpoint: data files under fresh names, and then the manifest."""

import contextlib
import functools
import itertools
import secrets
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format import datafile, manifest, records
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.storage.protocol import Storage, read_bytes


class PlannedFile(NamedTuple):
    """A data file that one rank is about to write."""

    name: str
    records: list[records.Record]
    objects: Mapping[str, Tensor]

    def write(self, storage: Storage) -> datafile.FileInfo:
        arrays = {key: array for record in self.records for key, array in record.arrays.items()}
        sources = {k: x for record in self.records for k, x in record.sources.items()}
        metadata = records.metadata(self.records)
        return datafile.write(storage, self.name, {**arrays, **self.objects}, metadata, sources)


def plan_files(
    generation: str, rank: int, own: Iterable[records.Record], objects: Mapping[str, Tensor]
) -> list[PlannedFile]:
    """Divide a rank's records among its files. The first file also gets the objects."""
    sizes = {record: sum(array.nbytes for array in record.arrays.values()) for record in own}
    return [
        PlannedFile(f"packed-{generation}-{rank}-{n}.safetensors", part, {} if n else objects)
        for n, part in enumerate(threads.balance_by_size(sizes))
    ]


class Transaction:
    """Locks a folder for one save, on the first rank. The old checkpoint is valid until `commit`.

    Attributes:
        generation: A random part of the new files' names, which is unique to this save.
        previous: The manifest that will be replaced, or None if it is missing or unreadable.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage, self._is_committed = storage, False
        self.generation = secrets.token_hex(8)
        storage.create()
        if manifest.NAME in storage.list() and not manifest.is_in(storage):
            raise CheckpointError(
                f"{str(storage.path)!r} has someone else's {manifest.NAME}. Save to another folder."
            )
        with contextlib.ExitStack() as stack:
            # Two saves to one folder would each delete the other's files as leftovers.
            stack.enter_context(storage.lock())
            self.previous = self._remove_leftovers()
            self._lock = stack.pop_all()

    def commit(self, new: manifest.Manifest) -> None:
        for name in new.file_names():
            if self._storage.stat(name) is None:
                raise CheckpointError(
                    f"Rank 0 cannot see {name!r} in {str(self._storage.path)!r}. All ranks must "
                    "save to one folder on a shared file system, and no other job may save there."
                )
        temporary_name = f"packed-{self.generation}.manifest.tmp"
        self._storage.commit(manifest.NAME, manifest.dumps(new), temporary_name)
        self._is_committed = True
        _remove_data(self._storage, keep=new.file_names())

    def close(self) -> None:
        """Delete the new files unless they were committed, and release the lock."""
        with self._lock:
            if not self._is_committed:
                self._remove_leftovers()

    def _remove_leftovers(self) -> manifest.Manifest | None:
        """Delete the files that the current manifest does not name, and return that manifest."""
        try:
            current = manifest.read(self._storage) if self._storage.stat(manifest.NAME) else None
        except CheckpointError:  # an unreadable manifest may need any of the files
            return None
        _remove_data(self._storage, keep=current.file_names() if current else ())
        return current


def delete(storage: Storage) -> None:
    """Delete a checkpoint. The manifest goes first, so that a partial deletion is not loadable."""
    storage.delete(manifest.NAME)
    _remove_data(storage, keep=())


def copy(source: Storage, target: Storage) -> None:
    """Copy a checkpoint as it is, with the layout of its ranks."""
    saved, size = manifest.read(source), datafile.SLICE_BYTES
    with contextlib.closing(Transaction(target)) as transaction:
        for info in itertools.chain(*saved.files):
            starts = range(0, info.size, size)
            target.write(info.name, (read_bytes(source, info.name, at, size) for at in starts))
        transaction.commit(saved)


def _remove_data(storage: Storage, keep: Iterable[str]) -> None:
    names = set(filter(manifest.OWN_FILE.fullmatch, storage.list())).difference(keep)
    with contextlib.suppress(OSError):  # the next save tries again
        threads.run_all([functools.partial(storage.delete, name) for name in names])
