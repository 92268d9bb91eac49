"""Runs a command on the simulated GPU, unless there is a real one or no way to build it.

PYTHONPATH=tests python -m support.sim_gpu torchrun --nproc-per-node 2 examples/fsdp1.py state.pt
"""

import os
import sys

import torch

from support import sim_gpu

environment = os.environ
if not torch.cuda.is_available():
    try:
        environment = sim_gpu.environment()
    except sim_gpu.build.CannotBuild as error:
        print(f"Running on the CPU: {error}", file=sys.stderr, flush=True)
os.execvpe(sys.argv[1], sys.argv[1:], environment)
