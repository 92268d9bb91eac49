"""Conversion takes little device memory, however large the moment."""

import tracemalloc

import pytest
import torch

from fsdp_lowbit_state import make_fsdp_checkpointable
from support.memory import peak_bytes
from support.optimizers import OPTIMIZERS
from support.ranks import run_ranks

MIB = 1 << 20
NUMEL = 40 * MIB  # both moments in fp32 would take 320 MiB


def convert_both_ways(name, bytes_per_element, magnitude, device):
    param = torch.nn.Parameter(torch.empty(NUMEL, device=device))
    optimizer = make_fsdp_checkpointable(OPTIMIZERS[name]([param]))
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"].uniform_(-magnitude, magnitude)
    saved["state"][0]["exp_avg_sq"].uniform_(0, magnitude)

    load = peak_bytes(lambda: optimizer.load_state_dict(saved))
    assert 0 < load - bytes_per_element * NUMEL < 256 * MIB

    tracemalloc.start()
    save = peak_bytes(optimizer.state_dict)
    _, host = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0 < save < 256 * MIB
    assert 8 * NUMEL <= host < 8 * NUMEL + 16 * MIB


@pytest.mark.sample("bytes_per_element")
@pytest.mark.parametrize(
    ("name", "bytes_per_element", "magnitude"),
    [
        ("ao.AdamW8bit", 2, 1e-13),
        ("ao.AdamW4bit", 1, 1),
        ("ao.AdamWFp8", 2, 1),
        ("bnb.AdamW8bit", 2, 1e-35),  # takes the slowest and largest path
    ],
)
def test_device_and_host_memory_are_bounded(name, bytes_per_element, magnitude, gpu):
    run_ranks(1, convert_both_ways, name, bytes_per_element, magnitude, gpu, fresh=True)
