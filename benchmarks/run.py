"""Prints the tables of docs/benchmarks.md. `make bench` shows how to launch it."""

import argparse
import gc
import os
import warnings
from pathlib import Path

import core
import frameworks
import packed
import torch
import torch.distributed as dist
from harness import DEVICE

BENCHMARKS = {
    function.__name__: function
    for function in (
        core.codecs,
        core.stock_dcp,
        core.step,
        core.memory,
        core.fsdp1_memory,
        frameworks.frameworks,
        packed.packed,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--millions", type=int, default=1000 if DEVICE == "cuda" else 100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("checkpoints/benchmark"))
    args = parser.parse_args()

    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler is our memory gauge
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")  # but where a step is what is timed
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    is_shared = gpus < int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("gloo" if is_shared else "cpu:gloo,cuda:nccl")
    gc.freeze()  # or each collection between two timings would walk through all of torch
    for name in args.only:
        BENCHMARKS[name](args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
