"""FSDP1 with torchao's 8-bit AdamW. Run it again, on any number of ranks, and it resumes.

torchrun --nproc-per-node 2 examples/fsdp1.py checkpoints/fsdp1.pt
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torchao.optim import AdamW8bit

from fsdp_lowbit_state import make_fsdp_checkpointable

path = Path(sys.argv[1])
on_gpu = torch.accelerator.is_available() and not torch.mps.is_available()
device = torch.device("cpu")
if on_gpu:
    device = torch.device(int(os.environ["LOCAL_RANK"]))
    torch.accelerator.set_device_index(device)  # or every rank would gather on GPU 0
dist.init_process_group(dist.get_default_backend_for_device(device))

module = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
model = FSDP(module, use_orig_params=True, device_id=device)
optimizer = make_fsdp_checkpointable(AdamW8bit(model.parameters()))

# Offloading keeps the gathered fp32 moments from piling up on the GPU.
config = FullOptimStateDictConfig(offload_to_cpu=on_gpu)
FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)

start = 0
if path.exists():
    state = torch.load(path, map_location="cpu", weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state["optimizer"]))
    start = state["step"]

for _ in range(10):
    x = torch.randn(32, 256, device=device)
    loss = nn.functional.mse_loss(model(x), x)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

state = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
if dist.get_rank() == 0:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state | {"step": start + 10}, path)
    print(f"steps {start} to {start + 10}: loss {loss.item():.3f}")
dist.barrier()
dist.destroy_process_group()
