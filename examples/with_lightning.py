"""Lightning with FSDP2 and bitsandbytes' 8-bit AdamW. Run it again and it resumes.

torchrun --nproc-per-node 2 examples/with_lightning.py checkpoints/lightning
"""

import os
import sys
from pathlib import Path

import bitsandbytes as bnb
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from fsdp_lowbit_state.integrations.lightning import LowBitModelParallelStrategy


class Autoencoder(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))

    def configure_model(self) -> None:
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return bnb.optim.AdamW8bit(self.parameters())

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(x), x)


folder, ranks = Path(sys.argv[1]), int(os.environ["WORLD_SIZE"])
start = max((int(path.stem) for path in folder.glob("*.ckpt")), default=0)
trainer = L.Trainer(
    strategy=LowBitModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
    devices=ranks,
    max_steps=start + 10,
    callbacks=ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False),
    logger=False,
)
batches = DataLoader(torch.randn(640, 256), batch_size=32)
trainer.fit(Autoencoder(), batches, ckpt_path=folder / f"{start}.ckpt" if start else None)
trainer.print(f"steps {start} to {trainer.global_step}")
trainer.strategy.barrier()
