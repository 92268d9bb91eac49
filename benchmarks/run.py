"""Prints the tables of docs/benchmarks.md. `make bench` shows how to launch it."""

import argparse
import gc
import os
import warnings
from pathlib import Path

import commands
import core
import export
import frameworks
import further
import routes
import torch
import torch.distributed as dist
from harness import DEVICE, ON_GPU, OPTIMIZERS, SHAPES, emptied

BENCHMARKS = {
    function.__name__: function
    for function in (
        routes.packed,
        routes.stall,
        routes.stock,
        further.further,
        further.other_loads,
        frameworks.frameworks,
        commands.commands,
        commands.start_up,
        export.export,
        core.codecs,
        core.step,
        core.memory,
        core.fsdp1_memory,
    )
}
NEED_A_GPU = ("frameworks", "memory", "fsdp1_memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--millions", type=int, default=1000 if DEVICE == "cuda" else 100)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="torchao 8-bit")
    parser.add_argument("--match", default="", help="only the routes whose name has this pattern")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("checkpoints/benchmark"))
    args = parser.parse_args()
    if args.millions % 100:
        parser.error("--millions is a multiple of 100, so that a tenth of each model exists")
    args.sizes, args.device = (args.millions // 10, args.millions), DEVICE
    args.folder /= "scratch"  # which is emptied again and again

    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")  # but where a step is what is timed
    gpus = torch.accelerator.device_count()
    if gpus:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % gpus)
    is_shared = gpus < int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("gloo" if is_shared else dist.get_default_backend_for_device(DEVICE))
    gc.freeze()  # or each collection between two timings would walk through all of torch
    for name in args.only:
        if ON_GPU or name not in NEED_A_GPU:
            BENCHMARKS[name](args)
        elif dist.get_rank() == 0:
            print(f"\nSkipped {name}, which needs a GPU. `make bench-sim` simulates one.")
    emptied(args.folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
