"""``convert --to safetensors`` beside ``accelerate merge-weights``, each as a new process."""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import MIB, build_model, emptied, medians, raw_io, row, shard, size_of, table
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import fsdp_lowbit_state

# What the two commands' scripts run.
OURS = "from fsdp_lowbit_state.cli import run; run()"
ACCELERATE = "from accelerate.commands.accelerate_cli import main; main()"
REPORT_MEMORY = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"


def _run(peaks: dict[str, int], name: str, code: str, *argv: Any) -> None:
    """Run a program on rank 0 as a shell would, without the variables that torchrun has set."""
    if dist.get_rank() == 0:
        env = {key: os.environ[key] for key in ("PATH", "HOME", "PYTHONPATH") if key in os.environ}
        command = [sys.executable, "-c", f"{REPORT_MEMORY}; {code}", *map(str, argv)]
        status = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
        peaks[name] = int(status.split("VmHWM:")[1].split()[0]) * 1024


def _save_sources(root: Path, shape: str, millions: int) -> None:
    model = shard(build_model(shape, millions))
    dcp.save({"model": get_model_state_dict(model)}, checkpoint_id=root / "dcp")
    fsdp_lowbit_state.save(root / "packed", model)


def export(args: argparse.Namespace) -> None:
    columns = ("s", "accelerate's", "times as fast", "raw write", "MiB", "accelerate's")
    table("Export, with the memory beyond torch's own", "model", "weights, MiB", "from", *columns)
    root, out, peaks = args.folder, args.folder / "out" / "model", dict[str, int]()
    _run(peaks, "torch", "import torch")
    for shape in args.shapes:
        for millions in args.sizes:
            _save_sources(emptied(root), shape, millions)
            size = partial(size_of, root / "packed")
            programs = {
                "dcp": (OURS, "convert", root / "dcp", out, "--to", "safetensors"),
                "packed": (OURS, "convert", root / "packed", out, "--to", "safetensors"),
                "accelerate": (ACCELERATE, "merge-weights", root / "dcp", out),
            }
            works = {name: partial(_run, peaks, name, *argv) for name, argv in programs.items()}
            works["raw"] = raw_io(out.parent, size, "wb")
            times = medians(works, args.repeats, before=lambda name: emptied(out.parent))
            for source in ("dcp", "packed") if dist.get_rank() == 0 else ():
                ours, theirs = times[source], times["accelerate"]
                seconds = (f"{x:.2f}" for x in (ours, theirs, theirs / ours, times["raw"]))
                memory = ((peaks[name] - peaks["torch"]) // MIB for name in (source, "accelerate"))
                row(shape, size() // MIB, source, *seconds, *memory)
