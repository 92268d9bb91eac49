"""FSDP2 with bitsandbytes' 8-bit AdamW. Run it again, on any number of ranks, and it resumes.

torchrun --nproc-per-node 2 examples/fsdp2.py checkpoints/fsdp2
"""

import os
import sys

import bitsandbytes as bnb
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import make_fsdp_checkpointable

folder = sys.argv[1]
device = torch.device("cpu")
if torch.accelerator.is_available() and not torch.mps.is_available():
    device = torch.device(int(os.environ["LOCAL_RANK"]))
    torch.accelerator.set_device_index(device)
dist.init_process_group(dist.get_default_backend_for_device(device))
mesh = init_device_mesh(device.type, (dist.get_world_size(),))

model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
fully_shard(model, mesh=mesh)
optimizer = make_fsdp_checkpointable(bnb.optim.AdamW8bit(model.parameters()))


def checkpoint(step: int) -> dict:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


start = 0
if os.path.exists(folder):
    state = checkpoint(start)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    start = state["step"]

for _ in range(10):
    x = torch.randn(32, 256, device=device)
    loss = nn.functional.mse_loss(model(x), x)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

dcp.save(checkpoint(start + 10), checkpoint_id=folder)
if dist.get_rank() == 0:
    print(f"steps {start} to {start + 10}: loss {loss.item():.3f}")
dist.barrier()
dist.destroy_process_group()
