"""``async_save`` takes a snapshot, keeps to its own group, and never hides a failure."""

import os
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lowbit_state import CheckpointError, LowBitStateError, async_save, latest, load, save
from fsdp_lowbit_state.packed.api import default_saver
from fsdp_lowbit_state.packed.format import datafile
from support.ranks import run_ranks
from support.training import Run, Setup


def held_back():
    """A gate that writing waits for, and the patch that installs it."""
    gate, write = threading.Event(), datafile.write
    return gate, mock.patch.object(
        datafile, "write", side_effect=lambda *args: gate.wait(60) and write(*args)
    )


def train_while_saving(folder, device):
    run = Run(Setup("ao.AdamW8bit", "fsdp2", device=device)).train(2)
    weights, position = run.weights(), [1]
    gate, patch = held_back()
    with patch:
        future = async_save(folder, run.model, run.optimizer, extra={"position": position})
        position.append(2)
        run.train(2)  # its collectives would cross those of the save, if they shared a group
        assert not future.done()
        gate.set()
        future.result()
    report = load(folder, run.model, run.optimizer)
    assert torch.equal(run.weights(), weights)
    assert report.extra == {"position": [1]}


def test_training_may_change_anything_once_it_returns(device, tmp_path):
    run_ranks(2, train_while_saving, tmp_path, device, fresh=True)


@pytest.mark.cuda
def test_an_nccl_only_job_needs_no_set_up(tmp_path):
    run_ranks(1, train_while_saving, tmp_path, "cuda", backend="nccl", fresh=True)
    assert latest(tmp_path) == tmp_path


def test_a_second_save_waits_for_the_first_and_reuses_its_memory(device, tmp_path):
    model = nn.Linear(64, 64).to(device)
    first_weight = model.weight.detach().clone()
    gate, patch = held_back()
    with patch:
        first = async_save(tmp_path / "first", model)
        memory = default_saver.snapshot.buffer
        nn.init.zeros_(model.weight)
        threading.Timer(0.2, gate.set).start()
        second = async_save(tmp_path / "second", model)
        assert first.done()
        assert latest(tmp_path) == tmp_path / "second"
    assert second.done()
    assert default_saver.snapshot.buffer is memory
    assert device == "cpu" or memory.is_pinned()
    load(tmp_path / "first", model)
    assert torch.equal(model.weight, first_weight)


def fail_in_the_background(folder):
    torch.manual_seed(0)
    model, is_faulty = nn.Linear(64, 64), dist.get_rank() == 1
    # The error arises before async_save returns, and on one rank.
    future = async_save(folder, model, per_rank={"bad": threading.Lock() if is_faulty else 0})
    with pytest.raises(CheckpointError, match=r"rank 1.*'bad'"):
        future.result()
    save(folder, model)

    future = async_save(folder, model, per_rank={"bad": threading.Lock() if is_faulty else 0})
    if dist.get_rank() == 0:
        assert future.exception() is not None
    with pytest.raises(LowBitStateError, match=r"previous async_save failed.*'bad'"):
        save(folder, model)
    save(folder, model)


def test_a_failure_reaches_every_rank_whether_or_not_it_looks(tmp_path):
    run_ranks(2, fail_in_the_background, tmp_path, fresh=True)


PROGRAM = """
import sys, time, torch, torch.distributed as dist
from torch.distributed import destroy_process_group
from fsdp_lowbit_state import async_save
from fsdp_lowbit_state.packed.format import datafile
from fsdp_lowbit_state.runtime import threads

write, threads._MIN_FILE_BYTES = datafile.write, 1
datafile.write = lambda *args: time.sleep(0.5) or write(*args)
rank, ranks = map(int, sys.argv[2:])
dist.init_process_group("gloo", f"file://{sys.argv[1]}-store", rank=rank, world_size=ranks)
torch.manual_seed(0)
async_save(sys.argv[1], torch.nn.Linear(4, 4))
if ranks > 1:
    destroy_process_group()
"""


def run_program(folder, ranks):
    command = [sys.executable, "-c", PROGRAM, os.fspath(folder)]
    started = [
        subprocess.Popen([*command, str(rank), str(ranks)], stderr=subprocess.PIPE, text=True)
        for rank in range(ranks)
    ]
    errors = "".join(process.communicate(timeout=60)[1] for process in started)
    return errors, started[0].returncode


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_end_of_the_program_waits_for_the_write(ranks, tmp_path):
    assert "Error" not in run_program(tmp_path / "checkpoint", ranks)[0]
    torch.manual_seed(0)
    saved, loaded = nn.Linear(4, 4), nn.Linear(4, 4)
    load(tmp_path / "checkpoint", loaded)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_failure_that_nobody_looked_at_is_raised_at_exit(tmp_path):
    (tmp_path / "file").touch()
    errors, status = run_program(tmp_path / "file", 1)
    assert "CheckpointError: The previous async_save failed" in errors
    assert status == 1


def test_a_second_job_cannot_save_to_the_folder_meanwhile(tmp_path):
    model, (gate, patch) = nn.Linear(4, 4), held_back()
    with patch as write:
        future = async_save(tmp_path / "checkpoint", model)
        while not write.called:
            time.sleep(0.01)
        errors, _ = run_program(tmp_path / "checkpoint", 1)
        gate.set()
        future.result()
    assert "Another job is saving to this folder" in errors
    load(tmp_path / "checkpoint", model)
