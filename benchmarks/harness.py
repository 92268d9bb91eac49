"""Models, clocks, memory gauges and tables for the benchmarks."""

import ctypes
import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao import optim as ao

from support.memory import peak_bytes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MIB = 1 << 20

OPTIMIZERS = {
    "torch AdamW": torch.optim.AdamW,
    "torchao 8-bit": ao.AdamW8bit,
    "torchao 4-bit": ao.AdamW4bit,
    "torchao fp8": ao.AdamWFp8,
    "bitsandbytes 8-bit": bnb.optim.AdamW8bit,
}


class Layer(nn.Module):
    def __init__(self, shapes: Iterable[tuple[int, ...]]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + sum(weight.sum() for weight in self.weights)


def build_model(shape: str, millions: int) -> nn.Sequential:
    """About ``millions`` of parameters; a tenth of that for the tiny tensors."""
    layers: list[list[tuple[int, ...]]]
    if shape == "huge":
        layers = [[(millions * 128, 4096)]] * 2
    elif shape == "transformer":
        block = [(3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096), (4096,), (1024,), (1024,)]
        layers = [block] * max(round(millions / 12.6), 1)
    else:
        layers = [[(16, 512), (512, 16)] * 25] * max(millions // 4, 1)
    return nn.Sequential(*map(Layer, layers))


def shard(model: nn.Sequential) -> nn.Sequential:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def give_gradients(params: Iterable[torch.Tensor]) -> None:
    for param in params:
        param.grad = param.detach().sin() * 1e-3


def step_once(optimizer: torch.optim.Optimizer) -> None:
    give_gradients(optimizer.param_groups[0]["params"])
    optimizer.step()
    optimizer.zero_grad()


def seconds(work: Callable[[], Any], calls: int = 1) -> float:
    """The time until the slowest rank is done."""
    gc.collect()
    _wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    _wait()
    return time.perf_counter() - start


def medians(
    works: Mapping[str, Callable[[], Any]],
    repeats: int,
    calls: int = 1,
    before: Callable[[str], Any] = str,
) -> dict[str, float]:
    """Seconds per call. The contenders take turns, in both orders, after a round of warm-up."""
    samples: dict[str, list[float]] = {name: [] for name in works}
    for turn in range(repeats + 1):
        for name in reversed(list(works)) if turn % 2 else works:
            before(name)
            samples[name].append(seconds(works[name], calls) / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def peak_device_bytes(work: Callable[[], Any]) -> int:
    return peak_bytes(work, DEVICE)


def peak_host_bytes(work: Callable[[], Any]) -> int:
    """The most that NumPy, which allocates portable state, and Python hold during ``work``."""
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def peak_resident_bytes(work: Callable[[], Any]) -> int:
    """How far the resident set grows during ``work``. It needs Linux and glibc."""

    def status(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    work()
    return max(status("VmHWM:") - before, 0)


def row(*cells: object) -> None:
    if dist.get_rank() == 0:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(title: str, *columns: str) -> None:
    if dist.get_rank() == 0:
        print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def _wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    dist.barrier()
