"""Models, clocks, memory gauges and tables for the benchmarks."""

import contextlib
import ctypes
import gc
import os
import shutil
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import bitsandbytes as bnb
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torchao import optim as ao

from fsdp_lowbit_state.adapters import PlainMoment
from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.optimizer.attach import match_of
from fsdp_lowbit_state.tensors import sharding
from support.memory import peak_bytes
from support.training import current_device

ON_GPU = torch.accelerator.is_available()  # real or simulated
DEVICE = torch.accelerator.current_accelerator().type if ON_GPU else "cpu"
MIB = 1 << 20
RAW_THREADS = 8
LONG_SECONDS = 3
SHAPES = ("huge", "transformer", "tiny")

OPTIMIZERS = {
    "torch AdamW": torch.optim.AdamW,
    "torchao 8-bit": ao.AdamW8bit,
    "torchao 4-bit": ao.AdamW4bit,
    "torchao fp8": ao.AdamWFp8,
    "bitsandbytes 8-bit": bnb.optim.AdamW8bit,
}

Work = Callable[[], Any]


class Layer(nn.Module):
    def __init__(self, shapes: Iterable[tuple[int, ...]]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.full(shape, 0.5) for shape in shapes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + sum(weight.sum() for weight in self.weights)


def build_model(shape: str, millions: int) -> nn.Sequential:
    """About ``millions`` of parameters; a sixth of that for the tiny tensors."""
    layers: list[list[tuple[int, ...]]]
    if shape == "huge":
        layers = [[(millions * 128, 4096)]] * 2
    elif shape == "transformer":
        block = [(2688, 896), (896, 896), (3584, 896), (896, 3584), (3584,), (896,), (896,)]
        layers = [block] * max(millions // 10, 1)
    else:
        layers = [[(16, 512), (512, 16)] * 25] * max(millions * 2 // 5, 1)
    return nn.Sequential(*map(Layer, layers))


def shard(model: nn.Sequential) -> nn.Sequential:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def shard_flat(model: nn.Module, policy: Any = ModuleWrapPolicy([Layer])) -> nn.Module:  # noqa: B008
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, use_orig_params=True, device_id=current_device(DEVICE)
    )


@torch.no_grad()
def with_state(optimizer: Any) -> Any:
    """Allocate as a step would, and fill with noise. torchao's own step takes long to compile."""
    adapter = match_of(optimizer).adapter_class(optimizer)
    noise = torch.randn(1 << 16, device=DEVICE) * 1e-3
    for slot in slots(optimizer):
        if numel := sharding.local(slot.param).numel():
            adapter.allocate(slot)
            adapter.set_step(slot, 1)
            first = noise.repeat(-(-numel // len(noise)))[:numel]
            for name, moment in adapter.moments(slot).items():
                moment.fill(PlainMoment(first if name == "exp_avg" else first.square()))
    return optimizer


def seconds(work: Work, calls: int = 1) -> float:
    """The time until the slowest rank is done."""
    gc.collect()
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return time.perf_counter() - start


def medians(
    works: Mapping[str, Work],
    repeats: int,
    calls: int = 1,
    before: Callable[[str], Any] = str,
    warm_up: bool = True,
) -> dict[str, float]:
    """Seconds per call. The contenders take turns, in both orders, after a round of warm-up."""
    samples: dict[str, list[float]] = {name: [] for name in works}
    for turn in range(repeats + warm_up):
        for name in reversed(list(works)) if turn % 2 else works:
            before(name)
            samples[name].append(seconds(works[name], calls) / calls)
    return {name: statistics.median(times[warm_up:]) for name, times in samples.items()}


class Result(NamedTuple):
    """Of one job. Memory is the most that any rank takes, in bytes."""

    time: float
    peer: float
    raw: float
    host: int
    peer_host: int
    device: int | None
    is_single: bool  # timed once, with no warm-up


def contest(
    ours: Work,
    peers: Mapping[str, Work],
    raw: Callable[[], Work],
    repeats: int,
    before: Callable[[str], Any] = str,
) -> Result:
    """Time a job beside its fastest peer. The warm-up is the run whose memory is measured.

    If that takes long, it is also the one that is timed.
    """
    works, times, hosts, device = {"ours": ours, **peers}, {}, {}, None
    for name, work in works.items():
        before(name)
        with resident_growth() as growth:
            times[name] = seconds(work)
        hosts[name] = _most(growth[0])
    if ON_GPU:
        before("ours")
        device = _most(peak_bytes(ours))
    is_long = _most(round(sum(times.values()))) > LONG_SECONDS
    times |= medians(({} if is_long else works) | {"raw": raw()}, repeats, 1, before, False)
    best = min(peers, key=times.__getitem__)
    return Result(
        times["ours"], times[best], times["raw"], hosts["ours"], hosts[best], device, is_long
    )


RESULT_COLUMNS = ("s", "x peer", "x raw", "host MiB", "peer's", "device MiB", "growth", "of memory")


def result_cells(small: Result, large: Result) -> list[str]:
    """The larger size's figures, and how they have grown from those of a tenth of it."""
    return [
        f"{large.time:.3f}{'*' * large.is_single}",
        f"{large.time / large.peer:.2f}",
        f"{large.time / large.raw:.1f}" if large.raw > 1e-3 else "-",
        f"{large.host / MIB:.0f}",
        f"{large.peer_host / MIB:.0f}",
        "-" if large.device is None else f"{large.device / MIB:.0f}",
        f"{large.time / small.time:.1f}",
        f"{large.host / small.host:.1f}" if small.host > 16 * MIB else "-",  # less is noise
    ]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def raw_io(folder: Path, size: Callable[[], int], mode: str) -> Work:
    """Threads that write and fsync, or read, ``size()`` bytes on all the ranks together."""
    wait()  # for the files that ``size`` measures
    data = torch.ones(max(size() // dist.get_world_size(), RAW_THREADS), dtype=torch.uint8)

    def move(mode: str, index: int, part: torch.Tensor) -> None:
        with open(folder / f"{dist.get_rank()}-{index}", mode) as file:
            if mode == "rb":
                file.readinto(part.numpy())
            else:
                file.write(part.numpy())
                file.flush()
                os.fsync(file.fileno())

    def move_all(mode: str = mode) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(RAW_THREADS) as pool:
            list(pool.map(move, [mode] * RAW_THREADS, range(RAW_THREADS), data.chunk(RAW_THREADS)))

    if mode == "rb":
        move_all("wb")
    return move_all


def emptied(folder: Path) -> Path:
    wait()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        os.sync()
    wait()
    return folder


def peak_host_bytes(work: Work) -> int:
    """The most that NumPy, which allocates portable state, and Python hold during ``work``."""
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


@contextlib.contextmanager
def resident_growth() -> Iterator[list[int]]:
    """Afterwards, how far the resident set has grown at its peak. It needs Linux and glibc."""

    def status(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used unseen
    Path("/proc/self/clear_refs").write_text("5")
    before, growth = status("VmRSS:"), []
    yield growth
    growth.append(max(status("VmHWM:") - before, 0))


def row(*cells: object) -> None:
    if dist.get_rank() == 0:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(title: str, *columns: str) -> None:
    if dist.get_rank() == 0:
        print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def wait() -> None:
    if ON_GPU:
        torch.accelerator.synchronize()
    dist.barrier()


def _most(value: int) -> int:
    dist.all_reduce(most := torch.tensor(value, device=DEVICE), dist.ReduceOp.MAX)
    return int(most)
