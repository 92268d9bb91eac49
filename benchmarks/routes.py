"""Each way to save and load without a framework, beside its best peer and the hardware's limit."""

import argparse
import os
import re
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from harness import (
    DEVICE,
    ON_GPU,
    OPTIMIZERS,
    RESULT_COLUMNS,
    Result,
    build_model,
    contest,
    emptied,
    medians,
    raw_io,
    result_cells,
    row,
    seconds,
    shard,
    shard_flat,
    size_of,
    table,
    with_state,
)

from fsdp_lowbit_state import async_save, make_fsdp_checkpointable
from fsdp_lowbit_state.tensors import sharding
from support.routes import ROUTES

LAYOUTS = {"FSDP2": shard, "FSDP1": shard_flat, "whole": lambda model: model.to(DEVICE)}


class Case(NamedTuple):
    """The names are those of `ROUTES`. A case with a ``saved_as`` times only a resharded load."""

    layout: str
    route: str
    peer_route: str
    saved_as: str | None = None
    saved_by: str | None = None  # our optimizer, if another


STOCK = {
    "FSDP2, sharded": Case("FSDP2", "dcp", "dcp"),
    "FSDP2, full": Case("FSDP2", "full", "full"),
    "FSDP1, sharded": Case("FSDP1", "fsdp1-sharded", "fsdp1-sharded"),
    "FSDP1, full": Case("FSDP1", "fsdp1-full", "fsdp1-full"),
    "sharded, 1 shard to 2": Case("FSDP2", "dcp", "dcp", "whole"),
}
PACKED = {
    "FSDP2": Case("FSDP2", "packed", "dcp"),
    "FSDP1": Case("FSDP1", "packed", "fsdp1-sharded"),
    "1 shard to 2": Case("FSDP2", "packed", "dcp", "whole"),
    "FSDP1 to FSDP2": Case("FSDP2", "packed", "dcp", "FSDP1"),
    "1 shard to 2, requantized": Case("FSDP2", "packed", "dcp", "whole", "torchao 4-bit"),
}


def _runs(args: argparse.Namespace, case: Case, layout: str, shape: str, size: int) -> dict:
    """Ours, and each optimizer that can take the stock route without us, on one model."""
    model = LAYOUTS[layout](build_model(shape, size))
    names = {
        "ours": (layout == case.saved_as and case.saved_by) or args.optimizer,
        "AdamW": "torch AdamW",
    }
    if case.peer_route == "dcp" and case.saved_as != "FSDP1" and not case.saved_by:
        names["torchao"] = "torchao 8-bit"
    runs = {}
    for name, kind in names.items():
        optimizer = with_state(OPTIMIZERS[kind](model.parameters()))
        if name == "ours":
            make_fsdp_checkpointable(optimizer)
        runs[name] = SimpleNamespace(model=model, optimizer=optimizer, setup=args)
    return runs


def _evict(root: Path, name: str) -> None:
    for path in (root / name).iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _jobs(
    args: argparse.Namespace, case: Case, shape: str, size: int
) -> Iterator[tuple[str, Result]]:
    root = emptied(args.folder)

    def works(job: str, runs: dict[str, Any]) -> dict[str, Any]:
        routes = {name: ROUTES[case.route if name == "ours" else case.peer_route] for name in runs}
        return {n: partial(getattr(routes[n], job), run, root / n) for n, run in runs.items()}

    raw = partial(raw_io, root / "raw", partial(size_of, root / "ours"))

    def measure(job: str, mode: str, before: Any = str) -> Result:
        peers = works(job, runs)
        return contest(peers.pop("ours"), peers, partial(raw, mode), args.repeats, before)

    runs = _runs(args, case, case.saved_as or case.layout, shape, size)
    if case.saved_as:
        for save in works("save", runs).values():
            save()
        runs.clear()
        runs |= _runs(args, case, case.layout, shape, size)
    else:
        yield "save", measure("save", "wb", lambda name: emptied(root / name))
    yield "load", measure("load", "rb")
    if case == PACKED["FSDP2"]:
        yield "load, cold", measure("load", "rb", partial(_evict, root))


def _table(args: argparse.Namespace, title: str, cases: dict[str, Case]) -> None:
    table(title, "route", "model", "job", *RESULT_COLUMNS)
    for name, case in cases.items():
        for shape in args.shapes if re.search(args.match, name) else ():
            small, large = (dict(_jobs(args, case, shape, size)) for size in args.sizes)
            for job in large:
                row(name, shape, job, *result_cells(small[job], large[job]))


def stock(args: argparse.Namespace) -> None:
    _table(args, "Stock routes", STOCK)


def packed(args: argparse.Namespace) -> None:
    _table(args, "Packed checkpoints", PACKED)


def stall(args: argparse.Namespace) -> None:
    table("How long async_save holds up training", "model", "s", "x one copy", "growth", "first, s")
    for shape in args.shapes:
        (small, _, _), (large, copy, first) = (_stall(args, shape, size) for size in args.sizes)
        row(shape, f"{large:.3f}", f"{large / copy:.1f}", f"{large / small:.1f}", f"{first:.3f}")


def _stall(args: argparse.Namespace, shape: str, size: int) -> tuple[float, ...]:
    model = shard(build_model(shape, size))
    optimizer = with_state(OPTIMIZERS[args.optimizer](model.parameters()))
    folder, futures, times = emptied(args.folder), [], []
    for _ in range(args.repeats + 1):
        times.append(seconds(lambda: futures.append(async_save(folder, model, optimizer))))
        futures.pop().result()
    share = sharding.local(first := next(model.parameters())).numel() / first.numel()
    live = torch.ones(int(size_of(folder) * share), dtype=torch.uint8, device=DEVICE)
    host = torch.empty(len(live), dtype=torch.uint8, pin_memory=ON_GPU)
    (copy,) = medians({"raw": partial(host.copy_, live)}, args.repeats).values()
    return statistics.median(times[1:]), copy, times[0]
