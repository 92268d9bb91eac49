"""A simulated GPU: the device ``sim``, and ``simccl`` in the place of NCCL.

It computes on the CPU, but refuses what CUDA and NCCL refuse. `install` changes torch for good, so
tests call it only in processes that are ranks: see ``run_ranks(..., backend="simccl")``.
"""

import functools
import importlib.util
import os
from pathlib import Path

import torch
import torch.distributed as dist

from support.sim_gpu import build, device_module, libraries

DEVICE, BACKEND = "sim", "simccl"


@functools.cache
def install():
    """Make ``sim`` this process's accelerator. As with CUDA, the current device starts as 0."""
    spec = importlib.util.spec_from_file_location(build.NAME, build.library())
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, device_module.create(extension))
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.get_device_module.cache_clear()
    # autograd has threads only for the devices that existed at the first backward pass.
    torch.autograd.set_multithreading_enabled(False)

    def create_backend(store, rank, world_size, timeout):
        gloo = dist.ProcessGroupGloo(store, rank, world_size, timeout)
        global_rank = dist.get_rank() if dist.is_initialized() else rank
        return extension.Collectives(gloo, global_rank % extension.DEVICES)

    dist.Backend.register_backend(BACKEND, create_backend, devices=[DEVICE])
    dist.Backend.default_device_backend_map[DEVICE] = BACKEND
    dist.Backend.backend_capability["gloo"].append(DEVICE)  # as gloo lists CUDA
    libraries.adapt(extension)


def environment():
    """The environment variables under which a script, and each process that it starts, has it."""
    build.library()
    folder = Path(__file__).parent
    paths = [folder / "startup", folder.parents[1], os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHDYNAMO_DISABLE": "1",  # Inductor has no code generator for it
    }
