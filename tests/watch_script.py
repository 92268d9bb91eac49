"""Runs a training script as it is, and records what its optimizer starts and ends with.

torchrun --nproc-per-node 2 tests/watch_script.py RECORDS SCRIPT [ARGUMENT...]

Each rank writes ``RECORDS/<rank>.pt``, with its shards before the first step and after the last.
"""

import os
import runpy
import sys
import time

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from support.decoding import decoded_by_library, local


def snapshot(optimizer):
    """This rank's shard of each parameter, with its step and moments, flat and on the host."""

    def describe(param):
        values = {"weight": local(param).detach()}
        if state := optimizer.state.get(param):
            values["step"] = torch.tensor(int(state["step"]))
            values |= {f"moment {n}": x for n, x in enumerate(decoded_by_library(state))}
        return {name: value.flatten().to("cpu", copy=True) for name, value in values.items()}

    return [describe(param) for group in optimizer.param_groups for param in group["params"]]


def main():
    records, sys.argv = sys.argv[1], sys.argv[2:]
    record = {}

    def before_step(optimizer, args, kwargs):
        if "start" not in record:
            record["start"] = snapshot(optimizer)

    def after_step(optimizer, args, kwargs):
        record["end"] = snapshot(optimizer)

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    runpy.run_path(sys.argv[0], run_name="__main__")
    torch.save(record, f"{records}/{os.environ['RANK']}.pt")
    # On a busy machine gloo's threads may still be tidying up at exit, which aborts the process.
    time.sleep(0.5)


if __name__ == "__main__":
    main()
