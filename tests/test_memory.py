"""Conversion takes little device memory, however large the moment."""

import tracemalloc

import pytest
import torch

from fsdp_lowbit_state import make_fsdp_checkpointable, moments
from support.optimizers import OPTIMIZERS

MIB = 1 << 20
NUMEL = 40 * MIB  # both moments in fp32 would take 320 MiB


def peak_bytes(work, device):
    """What torch allocates at the peak. Portable state comes from NumPy, and is not counted."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


@pytest.mark.parametrize(
    ("name", "bytes_per_element", "magnitude"),
    [
        ("ao.AdamW8bit", 2, 1e-13),
        ("ao.AdamW4bit", 1, 1),
        ("ao.AdamWFp8", 2, 1),
        ("bnb.AdamW8bit", 2, 1e-35),  # takes the slowest and largest path
    ],
)
def test_device_and_host_memory_are_bounded(
    name, bytes_per_element, magnitude, device, monkeypatch
):
    monkeypatch.setattr(moments, "CPU_CHUNK", moments.ACCELERATOR_CHUNK)
    param = torch.nn.Parameter(torch.empty(NUMEL, device=device))
    optimizer = make_fsdp_checkpointable(OPTIMIZERS[name]([param]))
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"].uniform_(-magnitude, magnitude)
    saved["state"][0]["exp_avg_sq"].uniform_(0, magnitude)

    load = peak_bytes(lambda: optimizer.load_state_dict(saved), device)
    assert 0 < load - bytes_per_element * NUMEL < 256 * MIB

    tracemalloc.start()
    save = peak_bytes(optimizer.state_dict, device)
    _, host = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0 < save < 256 * MIB
    assert 8 * NUMEL <= host < 8 * NUMEL + 16 * MIB
