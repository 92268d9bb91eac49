"""A conversion deletes only the checkpoint that it replaces, and a failed one changes nothing."""

import errno
import itertools
import os
import resource
import sys

import pytest
import torch

from fsdp_lowbit_state import CheckpointError, tools
from fsdp_lowbit_state.cli import main
from support.ranks import run_ranks

TARGETS = ["torch", "dcp", "packed"]


def save(path, step):
    entry = {"step": step, "exp_avg": -torch.ones(64, 64), "exp_avg_sq": torch.ones(64, 64)}
    optimizer = {"state": {"w": entry}, "param_groups": [{"params": ["w"], "lr": 0.1}]}
    torch.save({"optimizer": optimizer, "notes": "x" * 20_000}, path)
    return path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("old", ["dcp", "packed"])
@pytest.mark.parametrize("stranger", ["notes.txt", ".hidden", "__9_0.distcp", "best", "beside"])
def test_a_folder_that_holds_anything_else_is_not_replaced(old, stranger, tmp_path):
    source, target = save(tmp_path / "source.pt", 1), tmp_path / "out"
    tools.convert(source, target, to=old)
    if stranger == "best":
        tools.convert(source, target / "best", to="packed")
    elif stranger == "beside":
        tools.convert(source, tmp_path / "other", to="packed" if old == "dcp" else "dcp")
        for path in (tmp_path / "other").iterdir():
            path.rename(target / path.name)
    else:
        (target / stranger).write_text("mine")
    before = contents(tmp_path)
    for new in TARGETS:
        with pytest.raises(CheckpointError, match=r"also holds \['.*not replaced"):
            tools.convert(source, target, to=new, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("old", "index"), [("dcp", ".metadata"), ("packed", "manifest.json")])
def test_a_damaged_checkpoint_is_replaced(old, index, tmp_path):
    tools.convert(save(tmp_path / "old.pt", 1), target := tmp_path / "out", to=old)
    (target / index).write_text("damaged")
    tools.convert(save(tmp_path / "new.pt", 2), target, to="dcp", overwrite=True)
    assert tools.inspect(target).optimizers[0].step == 2


def fill_the_disk(to, folder):
    """In a rank, since the limit on the size of files holds for the whole process."""
    size = tools.convert(save(folder / "old.pt", 1), folder / "out", to=to).bytes
    source, before = save(folder / "new.pt", 2), contents(folder)
    _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit, name in itertools.product(range(0, size * 4 // 5, size // 16), ("out", "a/b/c")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited))
        try:
            with pytest.raises(CheckpointError, match=r"Cannot write .*: File too large"):
                tools.convert(source, folder / name, to=to, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
        assert contents(folder) == before


@pytest.mark.parametrize("to", TARGETS)
def test_a_disk_that_fills_at_any_point(to, tmp_path):
    run_ranks(1, fill_the_disk, to, tmp_path, fresh=True)


@pytest.mark.parametrize("call", ["fsync", "mkdir", "rename", "replace"])
@pytest.mark.parametrize(("old", "new"), [("torch", "torch"), ("dcp", "packed"), ("packed", "dcp")])
def test_an_error_in_any_one_call_leaves_the_old_destination(call, old, new, tmp_path, monkeypatch):
    tools.convert(save(tmp_path / "old.pt", 1), target := tmp_path / "out", to=old)
    source, before, real = save(tmp_path / "new.pt", 2), contents(tmp_path), getattr(os, call)

    def fail_once(*args, **kwargs):
        if next(calls) == failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*args, **kwargs)

    monkeypatch.setattr(os, call, fail_once)
    for failing in itertools.count():  # noqa: B007
        calls = itertools.count()
        try:
            tools.convert(source, target, to=new, overwrite=True)
            break
        except CheckpointError as error:
            message = str(error)
        assert "Input/output error" in message
        assert contents(tmp_path) == before
    assert tools.inspect(target).optimizers[0].step == 2
    assert sorted(os.listdir(tmp_path)) == ["new.pt", "old.pt", "out"]


@pytest.mark.parametrize("name", ["x" * 300, "source.pt.txt/out", "loop/out"], ids=len)
def test_a_destination_that_cannot_exist(name, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "source.pt.txt").write_text("a file")
    with pytest.raises(CheckpointError, match="Cannot write"):
        tools.convert(save(tmp_path / "source.pt", 1), tmp_path / name, to="dcp")
    assert sorted(os.listdir(tmp_path)) == ["loop", "source.pt", "source.pt.txt"]


def test_output_to_a_full_disk(tmp_path, capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["inspect", str(save(tmp_path / "source.pt", 1))]) == 2
    assert "Cannot print the result: No space left" in capsys.readouterr().err
