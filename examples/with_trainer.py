"""transformers' Trainer with 8-bit AdamW, under FSDP2 on GPUs. Run it again and it resumes.

torchrun --nproc-per-node 2 examples/with_trainer.py checkpoints/trainer
"""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import fsdp_lowbit_state

fsdp_lowbit_state.enable()

folder = sys.argv[1]
last = get_last_checkpoint(folder) if os.path.exists(folder) else None
start = int(last.rpartition("-")[2]) if last else 0

on_gpu = torch.accelerator.is_available() and not torch.mps.is_available()
args = TrainingArguments(
    folder, optim="adamw_bnb_8bit", max_steps=start + 10, fsdp=on_gpu or None, use_cpu=not on_gpu
)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
)
data = [{"input_ids": row, "labels": row} for row in torch.arange(64 * 16).view(64, 16) % 61]
trainer = Trainer(LlamaForCausalLM(config), args, train_dataset=data)
result = trainer.train(resume_from_checkpoint=last)

trainer.accelerator.print(f"steps {start} to {result.global_step}")
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
