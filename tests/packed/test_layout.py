"""Pieces of any size and dtype are stored and found again, by any number of ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fsdp_lowbit_state import load, save
from fsdp_lowbit_state.packed.format import datafile, manifest
from fsdp_lowbit_state.packed.live import filling
from fsdp_lowbit_state.tensors import saved_tensor
from support import old_bitsandbytes
from support.properties import examples
from support.ranks import run_ranks
from support.training import Run, Setup


@examples(200)
@given(st.lists(st.integers(0, 11), min_size=1, unique=True).map(tuple))
def test_lists_of_ranks_are_lossless(ranks):
    assert tuple(rank for run in manifest.to_ranges(ranks) for rank in run) == ranks


def test_lists_of_ranks_are_short():
    assert len(manifest.to_ranges(torch.arange(1024).view(128, 8).t().flatten().tolist())) == 8


def save_tensor_parallel(folder):
    run = Run(Setup("ao.AdamW4bit", "fsdp2-tp")).train(3)
    save(folder, run.model, run.optimizer)


def test_the_size_of_the_chunks_does_not_matter(tmp_path, monkeypatch):
    def loaded():
        run = Run(Setup("bnb.AdamW8bit"))
        load(tmp_path, run.model, run.optimizer)
        return run.weights(), run.optimizer.state_dict()

    run_ranks(4, save_tensor_parallel, tmp_path)
    expected = loaded()
    monkeypatch.setattr(filling, "CPU_CHUNK", 1000)
    monkeypatch.setattr(saved_tensor, "_MAX_SPAN", 300)
    torch.testing.assert_close(loaded(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", datafile.DTYPES.values(), ids=str)
def test_every_dtype_and_arrays_longer_than_a_slice(dtype, tmp_path):
    def holding(seed):
        torch.manual_seed(seed)
        data = torch.randint(2 if dtype == torch.bool else 256, [datafile.SLICE_BYTES + 4096])
        (module := nn.Module()).register_buffer("data", data.to(torch.uint8).view(dtype))
        return module

    save(tmp_path, saved := holding(0))
    load(tmp_path, new := holding(1))
    assert torch.equal(new.data.view(torch.uint8), saved.data.view(torch.uint8))


@pytest.mark.slow
def test_what_ranks_send_and_read_grows_no_faster_than_the_ranks():
    script = Path(__file__).parents[2] / "benchmarks" / "scale.py"
    command = [sys.executable, script, "--layers", "1", "--ranks", "512", "4096"]
    done = subprocess.run(
        command, env=old_bitsandbytes.environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    rows = {
        title: cells for title, *cells in (x[2:-2].split(" | ") for x in done.stdout.split("\n"))
    }
    assert len(set(rows["save: its message, KB"])) == 1
    # A line for each rank's file, and nothing for each of the 90,112 pieces.
    assert int(rows["the manifest, KB"][1]) < 0.15 * 4096
