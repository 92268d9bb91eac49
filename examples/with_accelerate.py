"""accelerate with bitsandbytes' 8-bit AdamW. Run it again and it resumes.

accelerate launch --use_fsdp --fsdp_version 2 examples/with_accelerate.py checkpoints/accelerate
"""

import os
import sys

import bitsandbytes as bnb
import torch
from accelerate import Accelerator
from torch import nn

from fsdp_lowbit_state import make_fsdp_checkpointable

folder = sys.argv[1]
on_gpu = torch.accelerator.is_available() and not torch.mps.is_available()
accelerator = Accelerator(cpu=not on_gpu, step_scheduler_with_optimizer=False)
model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
optimizer = make_fsdp_checkpointable(bnb.optim.AdamW8bit(model.parameters()))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

if os.path.exists(folder):
    accelerator.load_state(folder)
start = scheduler.scheduler.last_epoch

for _ in range(10):
    x = torch.randn(32, 256, device=accelerator.device)
    loss = nn.functional.mse_loss(model(x), x)
    accelerator.backward(loss)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()

accelerator.save_state(folder)
accelerator.print(f"steps {start} to {start + 10}: loss {loss.item():.3f}")
accelerator.wait_for_everyone()
accelerator.end_training()
