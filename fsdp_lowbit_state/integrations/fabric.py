"""Strategies for Lightning Fabric. Importing this module registers them by name."""

from pathlib import Path
from typing import Any

from lightning.fabric.strategies import (
    STRATEGY_REGISTRY,
    FSDPStrategy,
    ModelParallelStrategy,
    Strategy,
)
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.integrations import folders, loading
from fsdp_lowbit_state.optimizer.attach import is_protected
from fsdp_lowbit_state.optimizer.checkpointable import make_fsdp_checkpointable
from fsdp_lowbit_state.packed import api, catalog
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.storage.files import local_path

__all__ = ["LowBitFSDPStrategy", "LowBitModelParallelStrategy"]


class _LowBit(Strategy):
    """Leaves the model and the files to the stock strategy, and loads the optimizers itself."""

    def __init__(self, *args: Any, packed: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_packed = packed

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return super().setup_optimizer(make_fsdp_checkpointable(optimizer))

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *args: Any, **kwargs: Any
    ) -> Any:
        optimizers = [make_fsdp_checkpointable(optimizer) for optimizer in optimizers]
        return super().setup_module_and_optimizers(module, optimizers, *args, **kwargs)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        path = local_path(self.broadcast(path))
        if not self._is_packed:
            with folders.saving_stock_files(path):
                super().save_checkpoint(path, state, storage_options, filter)
        elif filter is not None or storage_options is not None:
            raise TypeError("A packed checkpoint takes neither filter nor storage_options.")
        else:
            model, optimizers, extra = _split_state(state)
            folders.save_packed(path, model, optimizers, extra=extra)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        path = loading.finished_checkpoint(self.broadcast(path))
        if state and catalog.is_packed(path):
            return _load_packed(
                path, state if isinstance(state, dict) else {"model": state}, strict
            )
        if not isinstance(state, dict):
            return super().load_checkpoint(path, state, strict, *args, **kwargs)

        ours = {key: value for key, value in state.items() if is_protected(value)}
        rest = {key: value for key, value in state.items() if key not in ours}
        with failing_together():
            remainder = super().load_checkpoint(path, rest, strict, *args, **kwargs)

        for key, value in rest.items():
            if value is not state[key] and isinstance(state[key], Stateful):
                # From a folder, Fabric would put a scheduler's state dict in the scheduler's place.
                state[key].load_state_dict(value)
            else:
                state[key] = value

        for key, optimizer in ours.items():
            model = loading.owner(optimizer, [v for v in rest.values() if isinstance(v, nn.Module)])
            if path.is_dir():
                loading.load_folder(model, optimizer, path, key)
            elif key in remainder:
                loading.load_state_dict(model, optimizer, remainder.pop(key), is_full=True)
            else:
                raise InvalidStateError(f"{str(path)!r} holds no optimizer under the key {key!r}.")
        return remainder


def _split_state(state: dict[str, Any]) -> tuple[nn.Module, list[Optimizer], dict[str, Any]]:
    models = {key: value for key, value in state.items() if isinstance(value, nn.Module)}
    model = next(iter(models.values())) if len(models) == 1 else nn.ModuleDict(models)
    optimizers = [value for value in state.values() if isinstance(value, Optimizer)]
    rest = {k: v for k, v in state.items() if not isinstance(v, nn.Module | Optimizer)}
    return model, optimizers, rest


def _load_packed(path: Path, state: dict[str, Any], strict: bool) -> dict[str, Any]:
    model, optimizers, rest = _split_state(state)
    remainder = api.load(path, model, optimizers, extra=rest).extra
    for key, value in rest.items():
        if key in remainder:
            state[key] = remainder.pop(key)
        elif strict and not isinstance(value, Stateful):
            raise InvalidStateError(f"{str(path)!r} holds nothing under the key {key!r}.")
    return remainder


class LowBitFSDPStrategy(_LowBit, FSDPStrategy):
    """``FSDPStrategy``, for low-bit optimizers. Its one new argument is ``packed``."""


class LowBitModelParallelStrategy(_LowBit, ModelParallelStrategy):
    """``ModelParallelStrategy``, for low-bit optimizers. Its one new argument is ``packed``."""


def _leave_unchanged(model: nn.Module, mesh: Any) -> nn.Module:
    return model


STRATEGY_REGISTRY.register("lowbit_fsdp", LowBitFSDPStrategy, override=True)
# A name cannot carry a `parallelize_fn`, so this is for models that the program shards itself.
STRATEGY_REGISTRY.register(
    "lowbit_model_parallel",
    LowBitModelParallelStrategy,
    override=True,
    parallelize_fn=_leave_unchanged,
)
