"""The stock ways to save and load, each written as a user would write it."""

import contextlib
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import fsdp_lowbit_state
from support.training import current_device


def _rank():
    return dist.get_rank() if dist.is_initialized() else 0


def _barrier():
    if dist.is_initialized():
        dist.barrier()


def _read_full(run, folder):
    """What rank 0 saved from its GPU goes to this rank's own."""
    places = {f"{run.setup.device}:0": str(current_device(run.setup.device))}
    return torch.load(folder / "full.pt", places, weights_only=True)


def _set(run, state, options=None):
    set_state_dict(
        run.model,
        run.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optim"],
        options=options,
    )


def _get(run, options=None):
    model, optim = get_state_dict(run.model, run.optimizer, options=options)
    return {"model": model, "optim": optim}


@dataclass
class Dcp:
    """``get_state_dict`` and ``set_state_dict``, sharded."""

    options: StateDictOptions = field(default_factory=StateDictOptions)

    def save(self, run, folder):
        dcp.save(_get(run, self.options), checkpoint_id=folder)

    def load(self, run, folder):
        state = _get(run, self.options)
        dcp.load(state, checkpoint_id=folder)
        _set(run, state, self.options)


class AsyncDcp(Dcp):
    def save(self, run, folder):
        """Returns a future, so that the caller can train on at once."""
        group = dist.new_group(backend="gloo")
        return dcp.async_save(_get(run), checkpoint_id=folder, process_group=group)


class Stateful:
    """The objects themselves, whose two methods DCP calls."""

    def save(self, run, folder):
        dcp.save({"model": run.model, "optim": run.optimizer}, checkpoint_id=folder)

    def load(self, run, folder):
        dcp.load({"model": run.model, "optim": run.optimizer}, checkpoint_id=folder)


@dataclass
class Full:
    """``get_state_dict`` and ``set_state_dict``, through one file."""

    broadcast: bool = False
    flatten: bool = False

    def _options(self, **more):
        return StateDictOptions(
            full_state_dict=True, flatten_optimizer_state_dict=self.flatten, **more
        )

    def save(self, run, folder):
        # FSDP1's offload is broken for parameters that are on the CPU already.
        offload = self.broadcast and not (isinstance(run.model, FSDP) and run.setup.device == "cpu")
        state = _get(run, self._options(cpu_offload=offload))
        if _rank() == 0:
            torch.save(state, folder / "full.pt")
        _barrier()

    def load(self, run, folder):
        state = _read_full(run, folder)
        if not self.broadcast:
            return _set(run, state, self._options())
        # Apart: torch cannot broadcast tied weights to flat parameters, whatever the optimizer.
        set_model_state_dict(run.model, state["model"], options=self._options())
        options = self._options(broadcast_from_rank0=True)
        optim = {} if _rank() else state["optim"]
        set_optimizer_state_dict(run.model, run.optimizer, optim, options=options)


class PerRank:
    """``torch.save`` of the optimizer's own state dict, by each rank."""

    def save(self, run, folder):
        state = {"model": run.model.state_dict(), "optim": run.optimizer.state_dict()}
        torch.save(state, folder / f"rank{_rank()}.pt")

    def load(self, run, folder):
        state = torch.load(folder / f"rank{_rank()}.pt", weights_only=True)
        run.model.load_state_dict(state["model"])
        run.optimizer.load_state_dict(state["optim"])


@dataclass
class Fsdp1:
    """``FSDP.optim_state_dict`` and ``FSDP.optim_state_dict_to_load``."""

    full: bool
    rank0_only: bool = False

    @contextlib.contextmanager
    def settings(self, run):
        configs = (StateDictType.SHARDED_STATE_DICT,)
        if self.full:
            optim_config = FullOptimStateDictConfig(run.setup.device != "cpu", self.rank0_only)
            configs = (StateDictType.FULL_STATE_DICT, FullStateDictConfig(), optim_config)
        with FSDP.state_dict_type(run.model, *configs):
            yield

    def _get(self, run):
        optim = FSDP.optim_state_dict(run.model, run.optimizer)
        return {"model": run.model.state_dict(), "optim": optim}

    def save(self, run, folder):
        with self.settings(run):
            state = self._get(run)
        if not self.full:
            dcp.save(state, checkpoint_id=folder)
        elif _rank() == 0:
            torch.save(state, folder / "full.pt")
        _barrier()

    def load(self, run, folder):
        with self.settings(run):
            if self.full:
                state = _read_full(run, folder)
            else:
                state = self._get(run)
                dcp.load(state, checkpoint_id=folder)
            run.model.load_state_dict(state["model"])
            optim = None if self.rank0_only and _rank() else state["optim"]
            optim = FSDP.optim_state_dict_to_load(run.model, run.optimizer, optim)
        run.optimizer.load_state_dict(optim)


@dataclass
class Packed:
    is_async: bool = False

    def save(self, run, folder):
        save = fsdp_lowbit_state.async_save if self.is_async else fsdp_lowbit_state.save
        return save(folder, run.model, run.optimizer)

    def load(self, run, folder):
        return fsdp_lowbit_state.load(folder, run.model, run.optimizer)


ROUTES = {
    "packed": Packed(),
    "packed-async": Packed(is_async=True),
    "dcp": Dcp(),
    "dcp-async": AsyncDcp(),
    "dcp-flatten": Dcp(StateDictOptions(flatten_optimizer_state_dict=True)),
    "dcp-offload": Dcp(StateDictOptions(cpu_offload=True)),
    "stateful": Stateful(),
    "full": Full(),
    "full-flatten": Full(flatten=True),
    "broadcast": Full(broadcast=True),
    "broadcast-flatten": Full(broadcast=True, flatten=True),
    "per-rank": PerRank(),
    "fsdp1-sharded": Fsdp1(full=False),
    "fsdp1-full": Fsdp1(full=True),
    "fsdp1-rank0": Fsdp1(full=True, rank0_only=True),
}
