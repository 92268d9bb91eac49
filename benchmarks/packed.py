"""Packed checkpoints beside torchao with stock DCP, and beside what the hardware can do."""

import argparse
import os
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import (
    DEVICE,
    MIB,
    OPTIMIZERS,
    build_model,
    medians,
    peak_device_bytes,
    peak_resident_bytes,
    row,
    seconds,
    shard,
    step_once,
    table,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from fsdp_lowbit_state import async_save, load, save

THREADS = 8


def _state(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def _dcp_load(folder: Path, model: nn.Module, optimizer: Any) -> None:
    dcp.load(state := _state(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )


def _raw(folder: Path, data: torch.Tensor, mode: str) -> None:
    """Write and fsync, or read, one file for each thread."""

    def move(index: int, part: torch.Tensor) -> None:
        with open(folder / f"{dist.get_rank()}-{index}", mode) as file:
            if mode == "rb":
                file.readinto(part.numpy())
            else:
                file.write(part.numpy())
                file.flush()
                os.fsync(file.fileno())

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(move, range(THREADS), data.chunk(THREADS)))


def _remove(root: Path, name: str) -> None:
    if dist.get_rank() == 0:
        shutil.rmtree(root / name, ignore_errors=True)
        os.sync()


def _clear(optimizers: dict[str, Any], name: str) -> None:
    if name in optimizers:
        optimizers[name].state.clear()


def _evict(root: Path, name: str) -> None:
    for path in (root / name).iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _stall(start: Any) -> float:
    futures = []
    time = seconds(lambda: futures.append(start()))
    futures[0].result()
    return time


def packed(args: argparse.Namespace) -> None:
    columns = ("packed, s", "torchao, s", "raw, s", "x torchao", "x raw")
    table("fp32 weights and torchao's 8-bit AdamW", "model", "job", *columns)
    memory = []
    for shape in ("huge", "transformer", "tiny"):
        model = shard(build_model(shape, args.millions))
        ours, theirs = (OPTIMIZERS["torchao 8-bit"](model.parameters()) for _ in range(2))
        with torch.compiler.set_stance("default"):
            step_once(ours), step_once(theirs)
        repeats = args.repeats * (1 if shape == "tiny" else 3)
        folders = {name: args.folder / name for name in ("packed", "torchao", "raw")}
        size = int(6.03 * sum(param.to_local().numel() for param in model.parameters()))
        live = torch.randint(256, (size,), dtype=torch.uint8, device=DEVICE)
        host = torch.empty(size, dtype=torch.uint8, pin_memory=DEVICE == "cuda").copy_(live)

        saves = {
            "packed": partial(save, folders["packed"], model, ours),
            "torchao": lambda m=model, o=theirs, f=folders: dcp.save(
                _state(m, o), checkpoint_id=f["torchao"]
            ),
            "raw": partial(_raw, folders["raw"], host, "wb"),
        }
        loads = {
            "packed": partial(load, folders["packed"], model, ours),
            "torchao": partial(_dcp_load, folders["torchao"], model, theirs),
            "raw": partial(_raw, folders["raw"], host, "rb"),
        }
        results = {
            "save": medians(saves, repeats, before=partial(_remove, args.folder)),
            "overwrite": medians(saves, repeats),
            "reload": medians(loads, repeats),
            "reload, cold": medians(loads, args.repeats, before=partial(_evict, args.folder)),
        }
        with torch.compiler.set_stance("default"):  # torchao allocates its state by taking a step
            clear = partial(_clear, {"packed": ours, "torchao": theirs})
            results["load"] = medians(loads, args.repeats, before=clear)
        for job, times in results.items():
            ratios = (times["packed"] / times[peer] for peer in ("torchao", "raw"))
            row(shape, job, *(f"{x:.3f}" for x in times.values()), *(f"{x:.2f}" for x in ratios))

        start = partial(async_save, folders["packed"], model, ours)
        stall = statistics.median([_stall(start) for _ in range(args.repeats + 1)][1:])
        (copy,) = medians({"raw": partial(host.copy_, live)}, args.repeats).values()
        row(
            shape,
            "async stall",
            f"{stall:.3f}",
            "crashes",
            f"{copy:.3f}",
            "-",
            f"{stall / copy:.2f}",
        )

        peaks = [peak_resident_bytes(works["packed"]) for works in (saves, loads)]
        if DEVICE == "cuda":
            peaks += [peak_device_bytes(works["packed"]) for works in (saves, loads)]
        memory.append((shape, *(f"{x / MIB:.0f}" for x in (size, *peaks))))
        if dist.get_rank() == 0:
            shutil.rmtree(args.folder)
        dist.barrier()

    places = ("host", "device") if DEVICE == "cuda" else ("host",)
    columns = [f"{place}, {job}" for place in places for job in ("save", "load")]
    table("Extra memory of one rank, MiB", "model", "its state", *columns)
    for cells in memory:
        row(*cells)
