"""A save and a load through each framework, beside plain AdamW without this package."""

import argparse
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import lightning as L
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from harness import DEVICE, OPTIMIZERS, Layer, build_model, medians, row, shard, table
from lightning.fabric import strategies as stock_fabric
from lightning.pytorch import strategies as stock_lightning
from torch import nn

from fsdp_lowbit_state import make_fsdp_checkpointable
from fsdp_lowbit_state.integrations import fabric as our_fabric
from fsdp_lowbit_state.integrations import lightning as our_lightning
from support.cpu_fsdp import allow_fsdp_on_the_cpu

SaveAndLoad = tuple[Callable[[], Any], Callable[[], Any]]


@dataclass
class Case:
    version: int
    files: str
    name: str
    model: nn.Sequential
    folder: Path

    @property
    def is_ours(self) -> bool:
        return self.name != "torch AdamW"

    def optimizer(self, params: Any) -> Any:
        optimizer = OPTIMIZERS[self.name](params)
        return make_fsdp_checkpointable(optimizer) if self.is_ours else optimizer


def _accelerate(case: Case) -> SaveAndLoad:
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=case.version,
        state_dict_type=f"{case.files.upper()}_STATE_DICT",
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Layer"],
        **({"use_orig_params": True, "sync_module_states": False} if case.version == 1 else {}),
    )
    accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu", fsdp_plugin=plugin)
    model, optimizer = accelerator.prepare(case.model, case.optimizer(case.model.parameters()))
    accelerator.backward(model(torch.zeros((), device=DEVICE)))
    optimizer.step()
    return partial(accelerator.save_state, case.folder), partial(
        accelerator.load_state, case.folder
    )


def _trainer(case: Case) -> SaveAndLoad:
    class Trainer(transformers.Trainer):
        def create_optimizer(self, model: nn.Module | None = None) -> None:
            self.optimizer = case.optimizer((model or self.model).parameters())

        def compute_loss(self, model: nn.Module, inputs: Any, **kwargs: Any) -> torch.Tensor:
            return model(inputs["x"]).sum()

    config = {"version": case.version, "state_dict_type": f"{case.files.upper()}_STATE_DICT"}
    config |= {"transformer_layer_cls_to_wrap": "Layer", "sync_module_states": False}
    args = transformers.TrainingArguments(
        case.folder,
        fsdp=True,
        fsdp_config=config,
        max_steps=1,
        save_strategy="no",
        use_cpu=DEVICE == "cpu",
        remove_unused_columns=False,
    )
    trainer = Trainer(case.model, args, train_dataset=[{"x": 0.0}] * 64)
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()

    def load() -> None:  # what `train(resume_from_checkpoint=...)` does between set-up and loop
        trainer._load_from_checkpoint(str(case.folder / "checkpoint-1"), trainer.model_wrapped)
        trainer._load_optimizer_and_scheduler(str(case.folder / "checkpoint-1"))

    return partial(trainer._save_checkpoint, trainer.model, None), load


def _strategy(case: Case, ours: Any, stock: Any, *args: Any) -> Any:
    if case.version == 1:
        # Lightning refuses the CPU for exactly its own class.
        kind = ours.LowBitFSDPStrategy if case.is_ours else type("Stock", (stock.FSDPStrategy,), {})
        return kind(auto_wrap_policy={Layer}, state_dict_type=case.files)
    kind = ours.LowBitModelParallelStrategy if case.is_ours else stock.ModelParallelStrategy
    return kind(*args, dist.get_world_size(), 1, case.files == "sharded")


def _lightning(case: Case) -> SaveAndLoad:
    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = case.model

        def configure_model(self) -> None:
            if case.version == 2:
                shard(self.model)

        def configure_optimizers(self) -> Any:
            return case.optimizer(self.parameters())

        def training_step(self, batch: Any) -> torch.Tensor:
            return self.model(torch.zeros((), device=DEVICE))

    trainer = L.Trainer(
        strategy=_strategy(case, our_lightning, stock_lightning),
        devices=dist.get_world_size(),
        max_steps=1,
        barebones=True,
    )
    trainer.strategy.teardown = lambda: None  # which would move everything to the CPU
    trainer.fit(Module(), [0])
    path = case.folder / "saved"
    return partial(trainer.save_checkpoint, path), partial(trainer.strategy.load_checkpoint, path)


def _fabric(case: Case) -> SaveAndLoad:
    strategy = _strategy(case, our_fabric, stock_fabric, lambda model, mesh: shard(model))
    fabric = L.Fabric(strategy=strategy, devices=dist.get_world_size())
    fabric.launch()
    model = fabric.setup_module(case.model)
    optimizer = fabric.setup_optimizers(case.optimizer(model.parameters()))
    fabric.backward(model(torch.zeros((), device=DEVICE)))
    optimizer.step()
    path, state = case.folder / "saved", {"model": model, "optimizer": optimizer}
    return partial(fabric.save, path, state), partial(fabric.load, path, state)


FRAMEWORKS = {
    "accelerate": _accelerate,
    "Trainer": _trainer,
    "Lightning": _lightning,
    "Fabric": _fabric,
}
NAMES = ("torch AdamW", "torchao 8-bit", "bitsandbytes 8-bit")


def frameworks(args: argparse.Namespace) -> None:
    if DEVICE == "cpu":
        allow_fsdp_on_the_cpu()
    logging.disable(logging.WARNING)
    columns = [f"{job}, {x}" for job in ("save", "load") for x in ("AdamW, s", "torchao", "bnb")]
    table("Weights and optimizer through each framework", "framework", "files", *columns)
    for title, set_up in FRAMEWORKS.items():
        for version, files in ((2, "sharded"), (2, "full"), (1, "sharded"), (1, "full")):
            saves, loads = {}, {}
            for name in NAMES:
                os.environ["ACCELERATE_USE_FSDP"] = "false"
                AcceleratorState._reset_state(reset_partial_state=True)
                model, folder = build_model("transformer", args.millions // 4), args.folder / name
                folder.mkdir(parents=True, exist_ok=True)
                saves[name], loads[name] = set_up(Case(version, files, name, model, folder))
            cells = []
            for works in (saves, loads):
                peer, *ours = medians(works, args.repeats).values()
                cells += [f"{peer:.2f}", *(f"{time / peer:.2f}x" for time in ours)]
            row(title, f"FSDP{version} {files}", *cells)
            if dist.get_rank() == 0:
                shutil.rmtree(args.folder)
            dist.barrier()
