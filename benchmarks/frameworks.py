"""A save and a load through each framework, beside plain AdamW without this package."""

import argparse
import itertools
import logging
import os
import re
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
from harness import (
    DEVICE,
    OPTIMIZERS,
    RESULT_COLUMNS,
    Layer,
    Result,
    build_model,
    contest,
    emptied,
    raw_io,
    result_cells,
    row,
    shard,
    size_of,
    table,
)
from lightning.fabric import strategies as stock_fabric
from lightning.pytorch import strategies as stock_lightning
from torch import nn

from fsdp_lowbit_state import make_fsdp_checkpointable
from fsdp_lowbit_state.integrations import fabric as our_fabric
from fsdp_lowbit_state.integrations import lightning as our_lightning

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

    @property
    def state_dict_type(self) -> str:
        return "FULL_STATE_DICT" if self.files == "full" else "SHARDED_STATE_DICT"

    @property
    def options(self) -> dict[str, bool]:
        return {"packed": True} if self.files == "packed" else {}

    def optimizer(self, params: Any) -> Any:
        optimizer = OPTIMIZERS[self.name](params)
        return make_fsdp_checkpointable(optimizer, **self.options) if self.is_ours else optimizer


def _accelerate(case: Case) -> SaveAndLoad:
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=case.version,
        state_dict_type=case.state_dict_type,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Layer"],
        **({"use_orig_params": True, "sync_module_states": False} if case.version == 1 else {}),
    )
    accelerator = accelerate.Accelerator(fsdp_plugin=plugin)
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

    config = {"version": case.version, "state_dict_type": case.state_dict_type}
    config |= {"transformer_layer_cls_to_wrap": "Layer", "sync_module_states": False}
    args = transformers.TrainingArguments(
        case.folder,
        fsdp=True,
        fsdp_config=config,
        max_steps=1,
        save_strategy="no",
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
        kind = ours.LowBitFSDPStrategy if case.is_ours else stock.FSDPStrategy
        return kind(auto_wrap_policy={Layer}, state_dict_type=case.files)
    kind = ours.LowBitModelParallelStrategy if case.is_ours else stock.ModelParallelStrategy
    return kind(*args, dist.get_world_size(), 1, case.files != "full", **case.options)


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
FILES = {
    "transformer": [(2, "packed"), (2, "sharded"), (2, "full"), (1, "sharded"), (1, "full")],
    "huge": [(2, "packed"), (2, "sharded")],
    "tiny": [(2, "packed"), (2, "sharded")],
}


def _jobs(
    args: argparse.Namespace, set_up: Any, version: int, files: str, shape: str, size: int
) -> list[Result]:
    root, works = emptied(args.folder), {}
    for name, kind, own_files in (
        ("ours", "bitsandbytes 8-bit", files),
        ("AdamW", "torch AdamW", files.replace("packed", "sharded")),
    ):
        os.environ["ACCELERATE_USE_FSDP"] = "false"
        AcceleratorState._reset_state(reset_partial_state=True)
        case = Case(version, own_files, kind, build_model(shape, size), emptied(root / name))
        works[name] = set_up(case)

    raw = partial(raw_io, root / "raw", partial(size_of, root / "ours"))
    return [
        contest(ours, {"AdamW": peer}, partial(raw, mode), args.repeats, before)
        for ours, peer, mode, before in zip(
            *works.values(), ("wb", "rb"), (lambda name: emptied(root / name), str), strict=True
        )
    ]


def frameworks(args: argparse.Namespace) -> None:
    logging.disable(logging.WARNING)
    table("Frameworks", "route", "model", "job", *RESULT_COLUMNS)
    for (framework, set_up), shape in itertools.product(FRAMEWORKS.items(), args.shapes):
        for version, files in FILES[shape]:
            if re.search(args.match, title := f"{framework}, FSDP{version} {files}"):
                small, large = (_jobs(args, set_up, version, files, shape, n) for n in args.sizes)
                for job, *results in zip(("save", "load"), small, large, strict=True):
                    row(title, shape, job, *result_cells(*results))
