"""Strategies for Lightning's Trainer. Importing this module registers them by name."""

import argparse
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    FSDPStrategy,
    ModelParallelStrategy,
    Strategy,
    StrategyRegistry,
)
from lightning.pytorch.trainer.states import TrainerFn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.further import holders
from fsdp_lowbit_state.integrations import folders, loading
from fsdp_lowbit_state.optimizer import checkpointable
from fsdp_lowbit_state.packed import api, catalog
from fsdp_lowbit_state.packed.format import values
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.storage.files import local_path

__all__ = ["LowBitFSDPStrategy", "LowBitModelParallelStrategy"]


@dataclass
class _TrainerState:
    """The rest of a checkpoint. Kept as bytes, so that Lightning's ``weights_only`` applies."""

    checkpoint: dict[str, Any]
    weights_only: bool | None = None

    def state_dict(self) -> torch.Tensor:
        torch.save(self.checkpoint, file := io.BytesIO())
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)

    def load_state_dict(self, data: torch.Tensor) -> None:
        file = io.BytesIO(data.numpy().data)
        # Hyperparameters often hold these. Lightning 2.6 drops `weights_only=False` under FSDP.
        with values.allowing(type(Path()), argparse.Namespace):
            self.checkpoint = torch.load(file, map_location="cpu", weights_only=self.weights_only)


class _LowBit(Strategy):
    """Leaves the model and the files to the stock strategy, and loads the optimizers itself."""

    model: Any
    lightning_module: Any

    def __init__(self, *args: Any, packed: bool = False, **kwargs: Any) -> None:
        upstream.STRATEGIES.require()
        super().__init__(*args, **kwargs)
        self._is_packed = packed

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {} if self._is_packed else super().lightning_module_state_dict()

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            checkpointable.make_fsdp_checkpointable(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        path = local_path(self.broadcast(filepath))
        if not self._is_packed or storage_options is not None:  # the stock strategy refuses options
            with folders.saving_stock_files(path):
                super().save_checkpoint(checkpoint, path, storage_options)
            return
        optimizers = self.optimizers if checkpoint.pop("optimizer_states", None) else []
        folders.save_packed(
            path, self.model, optimizers, extra={"lightning": _TrainerState(checkpoint)}
        )

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        path = loading.finished_checkpoint(self.broadcast(checkpoint_path))
        state = self.lightning_module.trainer.state
        if catalog.is_packed(path):
            optimizers = self.optimizers if state.fn == TrainerFn.FITTING else []
            rest = _TrainerState({}, *args, **kwargs)  # `weights_only`, which Lightning 2.5 lacks
            api.load(path, self.model, optimizers, extra={"lightning": rest})
            return rest.checkpoint

        # Hide the optimizers from the stock strategies, which each check one of these attributes.
        with failing_together(), replaced(state, "fn", None), replaced(self, "_optimizers", []):
            checkpoint = super().load_checkpoint(path, *args, **kwargs)
        if state.fn != TrainerFn.FITTING:
            return checkpoint

        if path.is_dir():
            for index, optimizer in enumerate(self.optimizers):
                loading.load_folder(self.model, optimizer, path, f"optimizer_{index}")
            return checkpoint
        saved = checkpoint.get("optimizer_states", [])
        if len(saved) != len(self.optimizers):
            raise InvalidStateError(
                f"{str(path)!r} holds {len(saved)} optimizers, but {len(self.optimizers)} are "
                "configured. Was it saved with save_weights_only=True? To go on from its weights "
                "alone, use load_from_checkpoint and no ckpt_path."
            )
        for optimizer, state_dict in zip(self.optimizers, saved, strict=True):
            loading.load_state_dict(self.model, optimizer, state_dict, is_full=True)
        return checkpoint

    def _named_state(self, optimizer: Any, *, is_full: bool) -> Any:
        if self._is_packed:
            return {}
        # The stock strategies replace names with numbers, which fails for flat parameters.
        options = StateDictOptions(full_state_dict=is_full, cpu_offload=True)
        return get_optimizer_state_dict(self.model, holders.unwrap(optimizer), options=options)


class LowBitFSDPStrategy(_LowBit, FSDPStrategy):
    """``FSDPStrategy``, for low-bit optimizers. Its one new argument is ``packed``."""

    strategy_name = "lowbit_fsdp"

    def optimizer_state(self, optimizer: Any) -> Any:
        return self._named_state(optimizer, is_full=self._state_dict_type == "full")


class LowBitModelParallelStrategy(_LowBit, ModelParallelStrategy):
    """``ModelParallelStrategy``, for low-bit optimizers. Its one new argument is ``packed``."""

    strategy_name = "lowbit_model_parallel"

    def optimizer_state(self, optimizer: Any) -> Any:
        return self._named_state(optimizer, is_full=not self._save_distributed_checkpoint)


for _strategy in (LowBitFSDPStrategy, LowBitModelParallelStrategy):
    StrategyRegistry.register(_strategy.strategy_name, _strategy, _strategy.__doc__, override=True)
