"""Fabric with FSDP2 and torchao's 4-bit AdamW. Run it again and it resumes.

torchrun --nproc-per-node 2 examples/with_fabric.py checkpoints/fabric
"""

import os
import sys

import lightning as L
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao.optim import AdamW4bit

from fsdp_lowbit_state.integrations.fabric import LowBitModelParallelStrategy

folder, ranks = sys.argv[1], int(os.environ["WORLD_SIZE"])
strategy = LowBitModelParallelStrategy(
    lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]),
    data_parallel_size=ranks,
    tensor_parallel_size=1,
)
fabric = L.Fabric(strategy=strategy, devices=ranks)
fabric.launch()

model = fabric.setup_module(nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)))
optimizer = fabric.setup_optimizers(AdamW4bit(model.parameters()))

state = {"model": model, "optimizer": optimizer, "step": 0}
if os.path.exists(folder):
    fabric.load(folder, state)
start = state["step"]

for _ in range(10):
    x = torch.randn(32, 256, device=fabric.device)
    loss = nn.functional.mse_loss(model(x), x)
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    state["step"] += 1

fabric.save(folder, state)
fabric.print(f"steps {start} to {state['step']}: loss {loss.item():.3f}")
