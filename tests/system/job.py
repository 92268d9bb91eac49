"""What a user runs, with nothing of the test suite: ``job.py LIBRARY FOLDER start|resume``."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fsdp_lowbit_state

library, folder, stage = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
if library == "torchao":
    from torchao.optim import AdamW8bit as AdamW
elif library == "bitsandbytes":
    from bitsandbytes.optim import AdamW8bit as AdamW
else:
    from torch.optim import AdamW


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(100, 768), nn.GELU(), nn.Linear(768, 100))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, fsdp_lowbit_state.make_fsdp_checkpointable(AdamW(model.parameters()))


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(8, 100, generator=torch.Generator().manual_seed(9 * step + dist.get_rank()))
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()


def stock(run):
    return dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True))


dist.init_process_group("gloo")
if stage == "start":
    train(*(run := build(0)), range(3))
    dcp.save(stock(run), checkpoint_id=folder / "dcp")
    fsdp_lowbit_state.async_save(folder / "packed", *run)
    train(*run, range(3, 6))
    fsdp_lowbit_state.save(folder / "unbroken", *run)
else:
    for route in ("dcp", "packed"):
        run = build(1)
        if route == "packed":
            fsdp_lowbit_state.load(folder / route, *run)
        else:
            dcp.load(state := stock(run), checkpoint_id=folder / route)
            set_state_dict(
                *run, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        fsdp_lowbit_state.save(folder / f"{route}-loaded", *run)
        train(*run, range(3, 6))
        fsdp_lowbit_state.save(folder / f"{route}-resumed", *run)
dist.barrier()
os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
