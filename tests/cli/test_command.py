"""The command itself: its output, its exit status, and what it does to the disk."""

import json
import os
import pty
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchao.optim.subclass_8bit import OptimState8bit

from fsdp_lowbit_state import CheckpointError, tools
from fsdp_lowbit_state.cli import main
from fsdp_lowbit_state.runtime import threads
from support.ranks import run_ranks

SCRIPT = Path(sys.executable).with_name("fsdp-lowbit-state")


def save(path, step=3, scale=1.0, name="weight", size=(4, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    entry = {"step": step, "exp_avg": torch.full(size, -scale), "exp_avg_sq": torch.ones(size)}
    torch.save({"state": {name: entry}, "param_groups": [{"params": [name], "lr": 0.1}]}, path)
    return path


@pytest.fixture
def run(capsys):
    def run(*argv):
        status = main(list(map(str, argv)))
        return status, "".join(capsys.readouterr())

    return run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_inspect(run, tmp_path):
    status, text = run("inspect", path := save(tmp_path / "a.pt"))
    rows = [line.split() for line in text.splitlines()]
    assert status == 0
    assert all(row in rows for row in (["step", "3"], ["optimizer", "float32", "32", "128", "B"]))
    summary = json.loads(run("inspect", path, "--json")[1])
    assert summary["bytes"] == path.stat().st_size
    assert summary["optimizers"][0]["state"] == [
        {"precision": "float32", "elements": 32, "bytes": 128}
    ]


def test_verify(run, tmp_path):
    assert run("verify", path := save(tmp_path / "a.pt")) == (0, f"{path}: OK\n")
    status, text = run("verify", save(tmp_path / "b.pt", scale=torch.nan))
    assert status == 1
    assert "'exp_avg' holds NaN or infinity ('weight')" in text
    assert "Resume from an earlier checkpoint" in text
    status, text = run("verify", tmp_path / "c.pt")
    assert (status, "does not exist" in text) == (2, True)


def test_diff(run, tmp_path):
    a, b = save(tmp_path / "a.pt"), save(tmp_path / "b.pt", 4, 1.25, "module._orig_mod.weight")
    status, text = run("diff", a, b)
    rows = [line.split() for line in text.splitlines()]
    assert status == 0
    assert rows[1:3] == [["weight", "exp_avg", "0.2", "0.25"], ["weight", "exp_avg_sq", "0", "0"]]
    assert "step 3 in A, but 4 in B" in text
    assert "identical" in run("diff", a, a)[1]

    for other, said in [({"name": "bias"}, "only in B"), ({"size": (2, 8)}, "the shapes")]:
        status, text = run("diff", a, save(tmp_path / "c.pt", **other))
        assert (status, said in text, "identical" in text) == (1, True, False)
    found = json.loads(run("diff", a, save(tmp_path / "d.pt", scale=torch.nan), "--json")[1])
    assert (found["identical"], found["moments"][0]["relative"]) == (False, None)


def test_text_from_a_file_stays_text(run, tmp_path):
    bad = save(tmp_path / "a.pt", name="\x1b[2J\nOK\u202e", scale=torch.inf)
    torch.save({"\x1b[31m": torch.load(bad), "\x07": 1}, bad)
    convert = ("convert", bad, tmp_path / "b", "--to", "dcp")
    for command in [("inspect", bad), ("verify", bad), ("diff", bad, bad), convert]:
        lines = run(*command)[1].split("\n")
        assert all(map(str.isprintable, lines))
        assert any("\\x1b" in line for line in lines)


@pytest.mark.parametrize(
    ("paths", "newest"),
    [
        (["checkpoint-9/optimizer.pt", "checkpoint-10/optimizer.pt", "training_args.bin"], 1),
        ([f"checkpoints/checkpoint_{n}/optimizer.bin" for n in (20, 3)], 0),
        ([f"lightning_logs/version_{v}/checkpoints/epoch=1-step=4.ckpt" for v in (9, 11)], 1),
        (["epoch=9-step=90.ckpt", "last.ckpt", "best.ckpt"], 1),
        (["last.ckpt", "model-epoch=1.ckpt", "last-v1.ckpt"], 2),
        (["optimizer.pt", "checkpoint-5/optimizer.pt"], 1),
        (["model.pt", "optim_state.pt"], 1),
    ],
)
def test_the_newest_checkpoint_of_a_run(paths, newest, tmp_path):
    for step, path in enumerate(paths):
        save(tmp_path / path, step)
    assert tools.inspect(tmp_path).optimizers[0].step == newest


def test_no_checkpoint_is_passed_over_or_guessed(tmp_path):
    save(tmp_path / "a/checkpoint-1/optimizer.pt")
    (tmp_path / "a/checkpoint-2").mkdir()
    assert "checkpoint-2' is unfinished" in tools.verify(tmp_path / "a").problems[0].what
    save(tmp_path / "b/checkpoint-1/optimizer.pt")
    with pytest.raises(CheckpointError, match="several checkpoints"):
        tools.inspect(tmp_path)


@pytest.mark.parametrize("new", ["torch", "dcp", "packed"])
@pytest.mark.parametrize("old", ["torch", "packed"])
def test_a_destination_is_replaced_only_when_told_and_never_by_half(
    old, new, tmp_path, monkeypatch
):
    tools.convert(save(tmp_path / "old.pt", step=1), target := tmp_path / "out" / "x", to=old)
    source, before = save(tmp_path / "new.pt", step=2), contents(tmp_path)
    with pytest.raises(CheckpointError, match="--overwrite"):
        tools.convert(source, target, to=new)

    def no_space(*args):
        raise OSError(28, "No space left on device")

    for failing in ("os.fsync", "pathlib.Path.replace"):
        with monkeypatch.context() as patch:
            patch.setattr(failing, no_space)
            with pytest.raises(CheckpointError, match="No space left"):
                tools.convert(source, target, to=new, overwrite=True)
        assert contents(tmp_path) == before

    tools.convert(source, target, to=new, overwrite=True)
    assert os.listdir(target.parent) == ["x"]
    assert tools.inspect(target).optimizers[0].step == 2


def test_neither_the_source_nor_any_other_folder_is_replaced(tmp_path):
    tools.convert(save(tmp_path / "notes/a.pt"), source := tmp_path / "run/step-1", to="dcp")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    for target in (source, source / "new", source.parent, tmp_path / "link", tmp_path / "notes"):
        with pytest.raises(CheckpointError, match=r"never changed|not replaced"):
            tools.convert(source.parent, target, to="dcp", overwrite=True)
    assert contents(tmp_path) == before


def peak_growth(source, target, folder):
    """In a rank, since only a new process has a peak that says anything."""
    threads.CORES = 2  # each has its own chunks
    tools.convert(save(folder / f"warm-{target}.pt"), folder / f"warm-{target}", to=target)
    Path("/proc/self/clear_refs").write_text("5")

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    before = peak()
    tools.convert(source, folder / target, to=target)
    return peak() - before


@pytest.mark.slow
def test_memory_does_not_grow_even_with_one_huge_tensor(tmp_path):
    source = save(tmp_path / "large.pt", size=(48 << 10, 1 << 10))  # two moments of 192 MiB
    for target in ("dcp", "packed", "torch"):
        assert run_ranks(1, peak_growth, source, target, tmp_path, fresh=True)[0] < 128 << 20
        source = tmp_path / target


GROWTH_OF_A_DIFF = """
import sys
from fsdp_lowbit_state import tools
from fsdp_lowbit_state.runtime import threads

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

threads.CORES, before = 2, peak()
tools.diff(sys.argv[1], sys.argv[1])
print(peak() - before)
"""


def save_many(folder):
    first, second = (OptimState8bit.zeros((3584, 896), signed=signed) for signed in (True, False))
    state = {n: {"step": 1, "exp_avg": first, "exp_avg_sq": second} for n in map(str, range(40))}
    optimizer = {"state": state, "param_groups": [{"params": [*state]}]}
    dcp.save({"optimizer": optimizer}, checkpoint_id=folder)


def test_memory_does_not_grow_with_many_tensors(tmp_path):
    """The heap would fragment if anything lasting were allocated between their chunks."""
    save_many(tmp_path / "many")
    kib = int(subprocess.check_output([sys.executable, "-c", GROWTH_OF_A_DIFF, tmp_path / "many"]))
    assert kib < 200 << 10


def test_progress_on_a_terminal_and_a_stop_that_leaves_nothing(tmp_path):
    source = tmp_path / "wide.pt"
    wide = {"step": 1, "exp_avg": -torch.ones(()), "exp_avg_sq": torch.ones(())}
    wide |= {key: wide[key].expand(1 << 14, 1 << 13) for key in ("exp_avg", "exp_avg_sq")}
    torch.save({"state": {0: wide}, "param_groups": [{"params": [0]}]}, source)
    terminal, inner = pty.openpty()
    termios.tcsetwinsize(inner, (24, 80)) if sys.version_info >= (3, 11) else None
    command = [SCRIPT, "convert", source, tmp_path / "out", "--to", "torch"]
    with subprocess.Popen(command, stderr=inner) as process:
        os.close(inner)
        shown = b""
        while b"writing" not in shown:
            shown += os.read(terminal, 4096)
        time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    os.close(terminal)
    assert b"verifying" in shown
    assert process.returncode == 128 + signal.SIGTERM
    assert os.listdir(tmp_path) == ["wide.pt"]


def test_the_module_needs_no_optimizer_library_and_is_quiet_in_a_pipe(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures/torchao-old-dcp/checkpoint"
    for name in ("torchao", "bitsandbytes"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    command = [sys.executable, "-m", "fsdp_lowbit_state", "convert", fixture, "out", "--to=torch"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("Wrote out (torch, ")
