"""A small and untidy model, the ways to shard it, and a run that trains it."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from fsdp_lowbit_state import make_fsdp_checkpointable
from support.optimizers import FLASHOPTIM, FUSED_ADAM, OPTIMIZERS, ORDINARY

VOCABULARY, WIDTH = 67, 128


class Block(nn.Module):
    def __init__(self, hidden, gains):
        super().__init__()
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)
        self.gain = nn.Parameter(torch.ones(1, gains))  # one row, so other ranks' shards are empty

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x))) * self.gain.mean()


class Model(nn.Module):
    """Has parameters that are tied, tiny, frozen and unused, and shapes that split unevenly.

    torchao quantizes some shards and not others under every layout. ``odd`` has 24,575 elements,
    so that its flat parameter is padded, and then divides into blocks on two or three ranks.
    """

    def __init__(self, hidden=384):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.odd = Block(hidden=95, gains=32)
        self.even = Block(hidden=hidden, gains=256)
        self.frozen = Block(hidden=8, gains=1).requires_grad_(False)
        self.unused = nn.Parameter(torch.randn(64, WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens, use_all=False):
        x = self.frozen(self.even(self.odd(self.embed(tokens))))
        return self.head(x + self.unused.mean(0) if use_all else x)


def _fsdp1(model, device, **options):
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=current_device(device), **options
    )


def _fsdp1_offload(model, device, **options):
    return _fsdp1(model.cpu(), device, cpu_offload=CPUOffload(offload_params=True), **options)


def _fsdp2(model, mesh, **options):
    for module in (model.odd, model.even, model.frozen, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def _fsdp2_tp(model, device):
    mesh = mesh_2d(device)
    parallelize_module(
        model.even, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
    )
    return _fsdp2(model, mesh["outer"])


def current_device(device):
    index = None if device == "cpu" else torch.accelerator.current_device_index()
    return torch.device(device, index)


def mesh_1d(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def mesh_2d(device):
    return init_device_mesh(
        device, (dist.get_world_size() // 2, 2), mesh_dim_names=("outer", "inner")
    )


LAYOUTS = {
    "single": lambda model, device: model,
    "ddp": lambda model, device: DistributedDataParallel(model, find_unused_parameters=True),
    "fsdp1": lambda model, device: _fsdp1(model, device, use_orig_params=True),
    "fsdp1-flat": lambda model, device: _fsdp1(model, device, use_orig_params=False),
    "fsdp1-mesh": lambda model, device: _fsdp1(
        model, device, use_orig_params=True, device_mesh=mesh_1d(device)
    ),
    "fsdp1-offload": partial(_fsdp1_offload, use_orig_params=True),
    "fsdp1-flat-offload": partial(_fsdp1_offload, use_orig_params=False),
    "fsdp1-hsdp": lambda model, device: _fsdp1(
        model,
        device,
        use_orig_params=True,
        device_mesh=mesh_2d(device),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
    ),
    "fsdp2": lambda model, device: _fsdp2(model, mesh_1d(device)),
    "fsdp2-offload": lambda model, device: _fsdp2(
        model, mesh_1d(device), offload_policy=CPUOffloadPolicy(pin_memory=device != "cpu")
    ),
    "fsdp2-hsdp": lambda model, device: _fsdp2(model, mesh_2d(device)),
    "fsdp2-tp": _fsdp2_tp,
}


@dataclass(frozen=True)
class Setup:
    optimizer: str
    layout: str = "single"
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    wrap: bool = True


class Run:
    """A model, an optimizer with two groups, and a scheduler that warms up from zero."""

    def __init__(self, setup, seed=0):
        self.setup = setup
        torch.manual_seed(seed)
        model = Model().to(setup.device, setup.dtype)
        self.model = LAYOUTS[setup.layout](model, setup.device)
        named = list(self.model.named_parameters())
        groups = [
            {"params": [p for name, p in named if "even" not in name], "weight_decay": 0.1},
            {"params": [p for name, p in named if "even" in name], "weight_decay": 0, "lr": 3e-3},
        ]
        build = (OPTIMIZERS | FUSED_ADAM | FLASHOPTIM | ORDINARY)[setup.optimizer]
        self.optimizer = build(groups, lr=1e-2)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda i: i / (i + 1))
        if setup.wrap:
            make_fsdp_checkpointable(self.optimizer)

    def train(self, steps):
        rank = dist.get_rank() if dist.is_initialized() else 0
        data_rank = rank // 2 if self.setup.layout == "fsdp2-tp" else rank
        for _ in range(steps):
            step = self.scheduler.last_epoch
            generator = torch.Generator().manual_seed(1000 * step + data_rank)
            tokens = torch.randint(VOCABULARY, (4, 9), generator=generator).to(self.setup.device)
            logits = self.model(tokens[:, :-1], use_all=step >= 4)
            nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def weights(self):
        return local_weights(self.model)


def local_weights(model):
    """This rank's shards, without the padding of flat parameters, and without a 4-bit base."""
    shards, is_4_bit = [], any(hasattr(module, "quant_state") for module in model.modules())
    for param in (param for param in model.parameters() if param.requires_grad or not is_4_bit):
        shard = getattr(param, "_local_tensor", param).detach().flatten()
        shards.append(shard[: len(shard) - getattr(param, "_shard_numel_padded", 0)])
    return torch.cat(shards).cpu()
