"""Each command of ``fsdp-lowbit-state``, beside what torch offers for the same job."""

import argparse
import contextlib
import io
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import (
    OPTIMIZERS,
    RESULT_COLUMNS,
    Result,
    Work,
    build_model,
    contest,
    emptied,
    medians,
    raw_io,
    result_cells,
    row,
    shard,
    size_of,
    table,
    with_state,
)
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from fsdp_lowbit_state import cli


def _alone(work: Any, *args: Any) -> Work:
    """On rank 0, which has all the cores while the others wait."""

    def run() -> None:
        if dist.get_rank() == 0:
            threads = torch.get_num_threads()
            torch.set_num_threads(os.cpu_count())
            with contextlib.redirect_stdout(io.StringIO()):
                work(*args)
            torch.set_num_threads(threads)

    return run


def _command(*argv: Any) -> None:
    if status := cli.main(list(map(str, argv))):
        raise RuntimeError(f"{argv} ended with status {status}")


def _read(folder: Path) -> dict[str, torch.Tensor]:
    """torch's ``dcp_to_torch_save`` does the same, in a time that grows with the keys' square."""
    state = {
        key: torch.empty(saved.size, dtype=saved.properties.dtype)
        for key, saved in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items()
        if isinstance(saved, dcp.TensorStorageMetadata)
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def _to_torch(source: Path, target: Path) -> None:
    with open(target, "wb") as file:
        torch.save(_read(source), file)
        file.flush()
        os.fsync(file.fileno())


def _to_dcp(source: Path, target: Path) -> None:
    dcp.save(_read(source), checkpoint_id=target, no_dist=True)


def _jobs(args: argparse.Namespace, shape: str, size: int) -> Iterator[tuple[str, Result]]:
    root, model = emptied(args.folder), shard(build_model(shape, size))
    optimizer = with_state(OPTIMIZERS["torchao 8-bit"](model.parameters()))
    source, ours, theirs = root / "source", root / "ours" / "out", root / "torch" / "out"
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=source)

    def measure(argv: list[Any], peer: Work, mode: str, moved: Any) -> Result:
        raw = partial(raw_io, root / "raw", moved, mode)
        before = (lambda name: emptied(root / name)) if mode == "wb" else str
        return contest(_alone(_command, *argv), {"torch": _alone(peer)}, raw, args.repeats, before)

    def compare() -> list[Any]:
        return [
            (a - b).norm()
            for a, b in zip(_read(source).values(), _read(source).values(), strict=True)
        ]

    read = partial(size_of, source)
    yield (
        "inspect",
        measure(["inspect", source], dcp.FileSystemReader(source).read_metadata, "rb", int),
    )
    yield (
        "verify",
        measure(
            ["verify", source], lambda: [x.aminmax() for x in _read(source).values()], "rb", read
        ),
    )
    yield "diff", measure(["diff", source, source], compare, "rb", lambda: 2 * read())
    for target, peer in (("torch", _to_torch), ("dcp", _to_dcp), ("packed", _to_dcp)):
        argv = ["convert", source, ours, "--to", target]
        result = measure(argv, partial(peer, source, theirs), "wb", partial(size_of, ours))
        yield f"convert --to {target}", result


def commands(args: argparse.Namespace) -> None:
    table("Commands", "command", "model", *RESULT_COLUMNS)
    for shape in args.shapes:
        small, large = (dict(_jobs(args, shape, size)) for size in args.sizes)
        for job in large:
            row(job, shape, *result_cells(small[job], large[job]))


def start_up(args: argparse.Namespace) -> None:
    table("A new process", "what it imports", "s")
    modules = ("torch", "torch, fsdp_lowbit_state", "fsdp_lowbit_state.tools")
    works = {
        module: _alone(subprocess.check_call, [sys.executable, "-c", f"import {module}"])
        for module in (*modules, "torch.distributed.checkpoint.format_utils")
    }
    for module, time in medians(works, 2 * args.repeats + 1).items():
        row(f"`{module}`", f"{time:.2f}")
