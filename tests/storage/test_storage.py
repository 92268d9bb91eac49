"""A packed checkpoint needs nothing of its folder but the `Storage` protocol."""

import contextlib
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fsdp_lowbit_state
from fsdp_lowbit_state import CheckpointError, PackedReader, async_save, latest, load, save, tools
from fsdp_lowbit_state.packed import catalog
from fsdp_lowbit_state.storage.local import LocalStorage
from fsdp_lowbit_state.storage.protocol import FileStatus, read_bytes
from support.ranks import run_ranks
from support.training import Run, Setup


class MemoryStorage:
    """Keeps its files in a dict, under a path that no file system has."""

    def __init__(self, path, files=None):
        self.path, self.files = Path(path), {} if files is None else files

    def folder(self, name):
        return MemoryStorage(os.path.normpath(self.path / name), self.files)

    def create(self):
        pass

    def lock(self):
        return contextlib.nullcontext()

    def write(self, name, chunks):
        if self.path / name in self.files:
            raise FileExistsError(name)
        self.commit(name, b"".join(map(bytes, chunks)), None)

    def commit(self, name, data, temporary_name):
        self.files[self.path / name] = (data, time.time_ns())

    def read(self, name, start, out):
        if self.path / name not in self.files:
            raise FileNotFoundError(name)
        data = self.files[self.path / name][0][start : start + len(out)]
        out[: len(data)] = data
        return len(data)

    def list(self):
        below = [x.relative_to(self.path).parts for x in self.files if self.path in x.parents]
        return {parts[0]: len(parts) > 1 for parts in below}

    def stat(self, name):
        found = self.files.get(self.path / name)
        return found and FileStatus(len(found[0]), found[1])

    def delete(self, name):
        self.files.pop(self.path / name, None)


@pytest.fixture(params=["local", "memory"])
def storage(request, tmp_path):
    return LocalStorage(tmp_path / "run") if request.param == "local" else MemoryStorage("/\0/run")


def test_the_protocol(storage):
    assert (storage.list(), storage.stat("a")) == ({}, None)
    for folder in (storage, storage.folder("inner")):
        folder.create()
        folder.write("a", [b"01", memoryview(b"234")])
    assert storage.list() == {"a": False, "inner": True}
    assert (storage.stat("a").size, storage.stat("inner")) == (5, None)
    assert [read_bytes(storage, "a", *part) for part in [(1, 2), (3, 9)]] == [b"12", b"34"]
    with pytest.raises(FileExistsError):
        storage.write("a", [b""])

    storage.commit("a", b"new", "a.tmp")
    assert read_bytes(storage.folder("inner").folder(".."), "a", 0, 9) == b"new"
    for _ in range(2):
        storage.delete("a")
    assert storage.list() == {"inner": True}
    with pytest.raises(FileNotFoundError):
        read_bytes(storage, "a", 0, 1)


def test_a_run_resumes_exactly_from_any_storage(storage):
    saving, resumed = Run(Setup("bnb.AdamW8bit")), Run(Setup("bnb.AdamW8bit"), seed=1)
    for name, how in [("b", save), ("a", save), ("a", async_save)]:
        saving.train(1)
        how(storage.folder(name), saving.model, saving.optimizer, extra={"s": saving.scheduler})
    expected = saving.train(2).weights()

    load(storage.folder("b"), resumed.model)  # which waits for the background save
    newest = catalog.newest(list(catalog.find(storage)))
    assert newest.path.name == "a"
    assert len(newest.list()) == 2, "the files of the replaced checkpoint are gone"
    load(newest, resumed.model, resumed.optimizer, extra={"s": resumed.scheduler})
    assert torch.equal(resumed.train(2).weights(), expected)


def test_two_jobs_do_not_save_to_one_folder(tmp_path):
    with LocalStorage(tmp_path).lock(), pytest.raises(CheckpointError, match="Another job"):
        save(tmp_path, torch.nn.Linear(2, 2))
    save(tmp_path, torch.nn.Linear(2, 2))


def modules_that_touch_files(folder):
    package, found = Path(fsdp_lowbit_state.__file__).parent, set()

    def watch(event, args):
        if event.startswith(("open", "os.", "shutil.")) and "packed-run" in str(args):
            frame = sys._getframe()
            while frame and not Path(frame.f_code.co_filename).is_relative_to(package):
                frame = frame.f_back
            found.add(frame and Path(frame.f_code.co_filename).relative_to(package).parts[0])

    run = Run(Setup("bnb.AdamW8bit")).train(1)
    sys.addaudithook(watch)  # which can never be removed
    for how in (save, async_save):
        how(path := folder / "packed-run", run.model, run.optimizer, extra={"x": torch.ones(9)})
    load(latest(path), run.model, run.optimizer)
    dcp.load({"model": run.model.state_dict()}, storage_reader=PackedReader(path))
    assert tools.verify(path).ok
    assert tools.diff(path, path).identical
    tools.inspect(path)
    tools.convert(path, folder / "copy", to="packed")
    return found


def test_only_the_storage_room_touches_a_packed_checkpoint_s_files(tmp_path):
    assert run_ranks(1, modules_that_touch_files, tmp_path, fresh=True) == [{"storage"}]
