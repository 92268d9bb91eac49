"""Seeded properties of the arithmetic that cuts tensors into pieces and puts them together."""

import math
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fsdp_lowbit_state import load, save
from fsdp_lowbit_state.packed import datafile, layout, manifest, stored, transfer
from support import old_bitsandbytes
from support.ranks import run_ranks
from support.training import Run, Setup


def elements(numbers, boxes):
    return [
        x
        for box in boxes
        for x in numbers[layout.within(box, layout.whole(numbers.shape))].flatten().tolist()
    ]


def random_case(seed):
    """A numbered tensor, a layout, and the pieces as torch would cut them."""
    rng = random.Random(seed)
    shape = tuple(rng.randint(1, 7) for _ in range(rng.randint(1, 4)))
    numbers = torch.arange(math.prod(shape)).view(shape)
    if seed % 2:
        offset, size = rng.randint(0, 30), rng.randint(1, 40)
        padded = torch.cat([torch.full([offset], -1), numbers.flatten()])
        pieces = [piece[piece >= 0] for piece in padded.split(size)]
        return rng, numbers, layout.Flat(offset, size, len(pieces)), pieces
    cuts = tuple((rng.randrange(len(shape)), rng.randint(1, 5)) for _ in range(rng.randint(0, 3)))
    pieces = [numbers]
    for dim, parts in cuts:
        pieces = [
            [*piece.chunk(parts, dim), *[piece.narrow(dim, 0, 0)] * parts][index]
            for piece in pieces
            for index in range(parts)
        ]
    return rng, numbers, layout.Grid(cuts), pieces


def test_pieces_are_torch_s_and_are_found_again():
    for seed in range(500):
        rng, numbers, cut, pieces = random_case(seed)
        shape, held = tuple(numbers.shape), [piece.flatten().tolist() for piece in pieces]
        assert [elements(numbers, cut.boxes(shape, i)) for i in range(cut.count)] == held

        box = tuple(range(at := rng.randrange(size), rng.randint(at + 1, size)) for size in shape)
        wanted = elements(numbers, [box])
        assert {i for i, piece in enumerate(held) if {*piece} & {*wanted}} <= {
            *cut.pieces(shape, box)
        }
        start, stop = sorted(rng.randint(0, len(wanted)) for _ in range(2))
        assert elements(numbers, layout.part_of(box, start, stop)) == wanted[start:stop]


def test_lists_of_ranks_are_short_and_lossless():
    for seed in range(200):
        ranks = tuple(random.Random(seed).sample(range(12), 8))
        assert tuple(rank for run in manifest.to_runs(ranks) for rank in run) == ranks
    assert len(manifest.to_runs(tuple(torch.arange(1024).view(128, 8).t().flatten().tolist()))) == 8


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
    monkeypatch.setattr(transfer, "CPU_CHUNK", 1000)
    monkeypatch.setattr(stored, "_MAX_SPAN", 300)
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
