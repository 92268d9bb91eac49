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
    def __init__(self, hidden):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Linear(WIDTH, hidden)
        self.output = nn.Linear(hidden, WIDTH, bias=False)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + self.output(torch.tanh(self.mlp(self.q_proj(x)))))


class Model(nn.Module):
    """Has the names that Adam-mini goes by, shapes that split unevenly, and one with one row."""

    def __init__(self, is_even=False):
        super().__init__()
        self.embed = nn.Embedding(12 if is_even else 11, WIDTH)
        self.layer = Layer(516 if is_even else 515)
        self.score = nn.Linear(WIDTH, 12 if is_even else 1)

    def forward(self, tokens):
        return self.score(self.layer(self.embed(tokens))).mean(-1)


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
            model.named_parameters(), lr=0.01, dim=WIDTH, n_heads=4, verbose=False
        )


def _cpu_offload(model):
    class AsCuda(str):
        """The optimizer accepts only the names of two real devices."""

        __hash__ = str.__hash__

        def __eq__(self, other):
            return other in ("cuda", str(self))

    device = AsCuda(next(model.parameters()).device.type)
    with mock.patch("torchao.optim.cpu_offload.get_available_devices", return_value=[device]):
        return torchao.optim.CPUOffloadOptimizer(
            model.parameters(), bnb.optim.AdamW8bit, minimal_size=80, lr=0.01
        )


def _zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), bnb.optim.AdamW8bit, lr=0.01)


def _post_local_sgd(model):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    class Averager(PeriodicModelAverager):
        def average_parameters(self, params):
            """The replicas are equal, so let the count of steps show in another way."""
            self.step += 1
            params[0]["lr"] = 0.01 / self.step

    return PostLocalSGDOptimizer(_all(bnb.optim.AdamW8bit)(model), Averager(2))


UNSHARDED = ("single", "ddp")
FSDP1 = ("fsdp1", "fsdp1-flat")
EVERYWHERE = (*UNSHARDED, "fsdp2", *FSDP1)
NOT_FSDP1, NOT_FSDP2 = (*UNSHARDED, "fsdp2"), (*UNSHARDED, *FSDP1)

ROUTES_OF = {
    "single": ["packed", "packed-async", "per-rank", "stateful", "dcp", "dcp-flatten", "full"],
    "ddp": ["packed", "per-rank", "dcp", "broadcast"],
    "fsdp2": ["packed", "packed-async", "per-rank", "stateful", "dcp", "dcp-flatten", "broadcast"],
    "fsdp1": ["packed", "per-rank", "dcp", "dcp-flatten", "full", "fsdp1-sharded", "fsdp1-rank0"],
    "fsdp1-flat": ["packed", "per-rank", "dcp", "broadcast", "fsdp1-sharded", "fsdp1-full"],
}


@dataclass(frozen=True)
class Row:
    """An optimizer, and all the layouts on which it trains.

    Attributes:
        routes: The only routes that torch lets it take, if not all.
        is_even: Whether it trains under FSDP2 only if each parameter divides evenly.
    """

    build: Callable
    layouts: tuple[str, ...] = EVERYWHERE
    device: str = "cpu"
    routes: tuple[str, ...] = tuple(ROUTES)
    is_even: bool = False


def _galore(model):
    return galore_torch.GaLoreAdamW(_by_rank(model), 0.01, no_deprecation_warning=True)


class GaLore8bit(galore_torch.GaLoreAdamW8bit):
    """Only its constructor is replaced, which passes arguments that bitsandbytes has removed."""

    def __init__(self, params):
        bnb.optim.optimizer.Optimizer2State.__init__(
            self, "adam", params, 0.01, optim_bits=8, min_8bit_size=512
        )


def _apollo(model):
    return apollo_torch.APOLLOAdamW(_by_rank(model, proj="random", scale_type="channel"))


def _shared_prodigy(model):
    return prodigyopt.Prodigy(model.parameters(), d0=1e-3, fsdp_in_use=True)


def _around(wrapper, inner, **options):
    return lambda model: wrapper(_all(inner)(model), **options)


PUBLISHED = {
    "torch Muon": Row(_muon, NOT_FSDP1),
    "torch Adafactor": Row(_all(torch.optim.Adafactor), NOT_FSDP2),
    "torch NAdam": Row(_all(torch.optim.NAdam, decoupled_weight_decay=True, weight_decay=0.1)),
    "torch PostLocalSGDOptimizer": Row(_post_local_sgd, ("ddp",)),
    "torch ZeroRedundancyOptimizer": Row(_zero, ("ddp",), routes=("packed",)),
    "torchao CPUOffloadOptimizer": Row(_cpu_offload, ("single",), "sim"),
    "transformers Adafactor": Row(_all(transformers.Adafactor, lr=None), NOT_FSDP2),
    "adam-mini Adam_mini": Row(_adam_mini, (*NOT_FSDP1, "fsdp1-flat")),
    "apollo-torch APOLLOAdamW": Row(_apollo, UNSHARDED),
    "came-pytorch CAME": Row(_all(came_pytorch.CAME), NOT_FSDP2),
    "galore-torch GaLoreAdamW": Row(_galore, NOT_FSDP1),
    "galore-torch GaLoreAdamW8bit": Row(lambda model: GaLore8bit(_by_rank(model)), UNSHARDED),
    "grokadamw GrokAdamW": Row(_all(grokadamw.GrokAdamW, grokking_signal_fns=[lambda: 0.5])),
    "prodigyopt Prodigy": Row(_all(prodigyopt.Prodigy, lr=1, d0=1e-3), is_even=True),
    "pytorch-optimizer Lookahead": Row(
        _around(pytorch_optimizer.Lookahead, bnb.optim.AdamW8bit, k=2), NOT_FSDP2
    ),
    "pytorch-optimizer SOAP": Row(
        _all(pytorch_optimizer.SOAP, precondition_frequency=2), NOT_FSDP2
    ),
    "schedulefree AdamWScheduleFree": Row(_all(schedulefree.AdamWScheduleFree)),
    # get_state_dict takes only a subclass of torch's Optimizer, unless it is in a list.
    "schedulefree ScheduleFreeWrapper": Row(
        _around(schedulefree.ScheduleFreeWrapper, torch.optim.SGD),
        routes=("packed", "per-rank", "stateful", "fsdp1-sharded", "fsdp1-rank0", "fsdp1-full"),
    ),
    "torch-optimi StableAdamW": Row(_all(optimi.StableAdamW, triton=False)),
}
# What users write themselves.
OWN = {
    "nested state": Row(_all(own.Nested)),
    "state on the local shard": Row(_all(own.OnShards)),
    "a slice of each parameter": Row(_all(prodigyopt.Prodigy, lr=1, d0=1e-3, slice_p=3), FSDP1),
    "a rate that all ranks share": Row(_shared_prodigy, ("fsdp2",), is_even=True),
    "attributes": Row(_all(own.InAttributes)),
    "its own structure": Row(_all(own.Restructured)),
    "hooks": Row(lambda model: own.with_hooks(_all(bnb.optim.AdamW8bit)(model))),
    "a bitsandbytes subclass": Row(_all(own.with_average(bnb.optim.AdamW8bit))),
    "a torchao subclass": Row(_all(own.with_average(torchao.optim.AdamW8bit), block_size=2)),
    "a wrapper": Row(_around(wrappers.Lookahead, torchao.optim.AdamW8bit)),
    "master weights in a wrapper": Row(_all(own.WithMasters), NOT_FSDP1),
    "unknown codes": Row(_all(own.Quantizing)),
}
TABLE = PUBLISHED | OWN


class Run:
    def __init__(self, name, layout, seed=0, dtype=torch.float32, device=None, wrap=True):
        device = device or TABLE[name].device
        self.setup, self.step = SimpleNamespace(device=device), 0
        torch.manual_seed(seed)
        self.model = _laid_out(Model(TABLE[name].is_even).to(device, dtype), layout, device)
        self.optimizer = TABLE[name].build(self.model)
        if wrap:
            make_fsdp_checkpointable(self.optimizer)

    def train(self, steps):
        rank = dist.get_rank() if dist.is_initialized() else 0
        getattr(self.optimizer, "train", lambda: None)()  # schedule-free's
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            generator = torch.Generator().manual_seed(100 * self.step + rank)
            tokens = torch.randint(11, (4, 5), generator=generator).to(self.setup.device)
            (self.model(tokens) - tokens % 3).square().mean().backward()
            with cuda_means(self.setup.device):
                self.optimizer.step()
            self.model.zero_grad()
        return self

    def weights(self):
        return local_weights(self.model)


@contextlib.contextmanager
def cuda_means(device):
    """Prodigy, Adam-mini, AdaLomo and 8-bit GaLore call CUDA by name, whatever the device.

    optimi picks Triton wherever that is installed.
    """
    with (
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor.to(device)),
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.object(adam_mini.adam_mini, "device", device),
        mock.patch("optimi.stableadamw._default_to_triton", return_value=False),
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
    # Without it, bitsandbytes does not train under FSDP2, nor torchao with bf16 parameters.
    needs_us = layout == "fsdp2" and any(x in name for x in ("Muon", "subclass", "hooks", "a wrap"))
    weights = Run(name, layout, wrap=needs_us, **options).train(STEPS).weights()
    assert weights.isfinite().all()
    return weights


def check_resume(name, layout, route, folder, at=3, **options):
    """As in `support.resume`. The save falls between two updates of the projections."""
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
