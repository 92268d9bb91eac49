"""A gauge of the memory of this process's GPU, real or simulated."""

import torch


def peak_bytes(work):
    """The most that ``work`` has allocated on the GPU at any time."""
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    work()
    return torch.accelerator.max_memory_allocated() - before
