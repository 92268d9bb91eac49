"""The table of optimizers that have further state, and a small run that trains each of them.

The README's table is made from this one: see ``tests/project/test_docs.py``.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import adam_mini
import apollo_torch
import bitsandbytes as bnb
import came_pytorch
import galore_torch
import grokadamw
import optimi
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch
import torch.distributed as dist
import torchao.optim
import transformers
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from fsdp_lowbit_state import make_fsdp_checkpointable
from support import own_optimizers as own
from support import wrappers
from support.routes import ROUTES
from support.training import current_device, local_weights, mesh_1d

WIDTH, STEPS = 8, 7


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Linear(WIDTH, 515)
        self.output = nn.Linear(515, WIDTH, bias=False)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + self.output(torch.tanh(self.mlp(self.q_proj(x)))))


class Model(nn.Module):
    """Has the names that Adam-mini goes by, shapes that split unevenly, and one with one row."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, WIDTH)
        self.layer = Layer()
        self.score = nn.Linear(WIDTH, 1)

    def forward(self, tokens):
        return self.score(self.layer(self.embed(tokens)))


def _all(kind, **options):
    return lambda model: kind(model.parameters(), **{"lr": 0.01} | options)


def _by_rank(model, **options):
    """The matrices in a group of their own, with the settings of a low-rank projection."""
    matrices = [p for p in model.parameters() if p.dim() == 2 and min(p.shape) > 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    low_rank = {"rank": 2, "update_proj_gap": 5, "scale": 0.5, "proj_type": "std"}
    return [{"params": rest}, {"params": matrices, **low_rank, **options}]


def _muon(model):
    rest, matrices = (group["params"] for group in _by_rank(model))
    return own.Combined([torch.optim.Muon(matrices, lr=0.01), bnb.optim.AdamW8bit(rest)])


def _adam_mini(model):
    with mock.patch.object(adam_mini.adam_mini, "device", next(model.parameters()).device):
        return adam_mini.Adam_mini(
            model.named_parameters(), lr=0.01, dim=WIDTH, n_heads=2, verbose=False
        )


def _cpu_offload(model):
    class AsCuda(str):
        """The optimizer accepts only the names of two real devices."""

        __hash__ = str.__hash__

        def __eq__(self, other):
            return other in ("cuda", str(self))

    device = AsCuda(next(model.parameters()).device.type)
    with mock.patch("torchao.optim.cpu_offload.get_available_devices", lambda: [device]):
        return torchao.optim.CPUOffloadOptimizer(
            model.parameters(), bnb.optim.AdamW8bit, minimal_size=80, lr=0.01
        )


def _zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), bnb.optim.AdamW8bit, lr=0.01)


UNSHARDED = ("single", "ddp")
FSDP1 = ("fsdp1", "fsdp1-flat")
EVERYWHERE = (*UNSHARDED, "fsdp2", *FSDP1)


@dataclass(frozen=True)
class Row:
    """An optimizer, and all the layouts on which it trains."""

    build: Callable
    layouts: tuple[str, ...] = EVERYWHERE
    device: str = "cpu"


PUBLISHED = {
    "torch Muon": Row(_muon, (*UNSHARDED, "fsdp2")),
    "torch Adafactor": Row(_all(torch.optim.Adafactor), (*UNSHARDED, *FSDP1)),
    "torch NAdam": Row(_all(torch.optim.NAdam, decoupled_weight_decay=True, weight_decay=0.1)),
    "torch ZeroRedundancyOptimizer": Row(_zero, ("ddp",)),
    "torchao CPUOffloadOptimizer": Row(_cpu_offload, ("single",), "sim"),
    "transformers Adafactor": Row(_all(transformers.Adafactor, lr=None), (*UNSHARDED, *FSDP1)),
    "schedulefree AdamWScheduleFree": Row(_all(schedulefree.AdamWScheduleFree)),
    "schedulefree ScheduleFreeWrapper": Row(
        lambda model: schedulefree.ScheduleFreeWrapper(_all(torch.optim.SGD)(model))
    ),
    "galore-torch GaLoreAdamW": Row(
        lambda model: galore_torch.GaLoreAdamW(_by_rank(model), 0.01, no_deprecation_warning=True)
    ),
    "apollo-torch APOLLOAdamW": Row(
        lambda model: apollo_torch.APOLLOAdamW(_by_rank(model, proj="random", scale_type="channel"))
    ),
    "adam-mini Adam_mini": Row(_adam_mini),
    "torch-optimi StableAdamW": Row(_all(optimi.StableAdamW)),
    "came-pytorch CAME": Row(_all(came_pytorch.CAME)),
    "prodigyopt Prodigy": Row(_all(prodigyopt.Prodigy, lr=1, d0=1e-3, slice_p=3)),
    "grokadamw GrokAdamW": Row(_all(grokadamw.GrokAdamW, grokking_signal_fns=[lambda: 0.5])),
    "pytorch-optimizer SOAP": Row(_all(pytorch_optimizer.SOAP, precondition_frequency=2)),
    "pytorch-optimizer Lookahead": Row(
        lambda model: pytorch_optimizer.Lookahead(_all(bnb.optim.AdamW8bit)(model), k=2)
    ),
}
# What users write themselves.
OWN = {
    "nested state": Row(_all(own.Nested)),
    "state on the local shard": Row(_all(own.OnShards)),
    "attributes": Row(_all(own.InAttributes)),
    "its own structure": Row(_all(own.Restructured)),
    "hooks": Row(lambda model: own.with_hooks(_all(bnb.optim.AdamW8bit)(model))),
    "a bitsandbytes subclass": Row(_all(own.with_average(bnb.optim.AdamW8bit))),
    "a torchao subclass": Row(_all(own.with_average(torchao.optim.AdamW8bit), block_size=2)),
    "a wrapper": Row(lambda model: wrappers.Lookahead(_all(torchao.optim.AdamW8bit)(model))),
    "unknown codes": Row(_all(own.Quantizing)),
}
TABLE = PUBLISHED | OWN


class Run:
    def __init__(self, name, layout, seed=0, dtype=torch.float32, device=None, wrap=True):
        device = device or TABLE[name].device
        self.setup, self.step = SimpleNamespace(device=device), 0
        torch.manual_seed(seed)
        self.model = _laid_out(Model().to(device, dtype), layout, device)
        self.optimizer = TABLE[name].build(self.model)
        if wrap:
            make_fsdp_checkpointable(self.optimizer)

    def train(self, steps):
        rank = dist.get_rank() if dist.is_initialized() else 0
        getattr(self.optimizer, "train", lambda: None)()  # schedule-free's
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            data_rank = rank if hasattr(self.model, "module") or self._is_fsdp2() else 0
            generator = torch.Generator().manual_seed(100 * self.step + data_rank)
            tokens = torch.randint(11, (4, 5), generator=generator).to(self.setup.device)
            (self.model(tokens).squeeze(-1) - tokens % 3).square().mean().backward()
            with _cuda_means(self.setup.device):
                self.optimizer.step()
            self.model.zero_grad()
        return self

    def _is_fsdp2(self):
        return hasattr(self.model, "reshard")

    def weights(self):
        return local_weights(self.model)


@contextlib.contextmanager
def _cuda_means(device):
    """Prodigy and Adam-mini name CUDA for the numbers that they send to other ranks."""
    with (
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor.to(device)),
        mock.patch.object(adam_mini.adam_mini, "device", device),
    ):
        yield


def _laid_out(model, layout, device):
    if layout == "ddp":
        return DistributedDataParallel(model)
    if layout == "fsdp2":
        for module in (model.layer, model):
            fully_shard(module, mesh=mesh_1d(device))
    elif layout != "single":
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Layer]),
            device_id=current_device(device),
            use_orig_params=layout == "fsdp1",
        )
    return model


@functools.cache
def unbroken(name, layout, **options):
    """The weights of a run without this package."""
    needs_us = layout == "fsdp2" and any(x in name for x in ("Muon", "Lookahead", "bits", "hooks"))
    weights = Run(name, layout, wrap=needs_us, **options).train(STEPS).weights()
    assert weights.isfinite().all()
    return weights


def check_resume(name, layout, route, folder, at=3, **options):
    """As in `support.resume`. The save falls between two updates of projections and slow weights."""
    expected = unbroken(name, layout, **options)
    folder.mkdir(parents=True, exist_ok=True)
    saving = Run(name, layout, **options).train(at)
    future = ROUTES[route].save(saving, folder)
    saving.train(STEPS - at)
    if future is not None:
        future.result()
    assert torch.equal(saving.weights(), expected), "saving changed the run"

    resumed = Run(name, layout, seed=1, **options)
    ROUTES[route].load(resumed, folder)
    resumed.step = at
    assert torch.equal(resumed.train(STEPS - at).weights(), expected), "the resume is not exact"
