"""A model that can change between a save and a load, and a check of what the load has kept."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import make_fsdp_checkpointable, save
from fsdp_lowbit_state.formats.newest import open_checkpoint
from support.optimizers import FUSED_ADAM, OPTIMIZERS, ORDINARY
from support.training import LAYOUTS, WIDTH, Block, mesh_1d

TOKENS = 60


@dataclass(frozen=True)
class Design:
    vocabulary: int = 96
    hidden: tuple[int, ...] = (64, 64)
    stack: str = "blocks"  # the name of the list of blocks
    offsets: tuple[str, ...] = ("bias",)  # these share FSDP1's root unit with the embedding
    frozen: tuple[int, ...] = ()  # blocks, which the optimizer then lacks


class Net(nn.Module):
    def __init__(self, design):
        super().__init__()
        self.design = design
        for name in design.offsets:
            self.register_parameter(name, nn.Parameter(torch.randn(WIDTH) / 10))
        self.embed = nn.Embedding(design.vocabulary, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.add_module(design.stack, nn.ModuleList(Block(n, gains=3) for n in design.hidden))
        self.head = nn.Linear(WIDTH, design.vocabulary, bias=False)
        self.head.weight = self.embed.weight
        for index in design.frozen:
            self.get_submodule(design.stack)[index].requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens) + sum(getattr(self, name) for name in self.design.offsets)
        for block in self.get_submodule(self.design.stack):
            x = block(x)
        return self.head(x)


def one_group(named):
    return [{"params": [param for _, param in named]}]


def by_rank(named):
    """As Trainer groups them."""
    matrices, vectors = ([p for _, p in named if (p.dim() > 1) == x] for x in (True, False))
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


class Training:
    def __init__(
        self, design, optimizer, layout="single", *, seed=0, device="cpu", groups=one_group, lr=0.01
    ):
        torch.manual_seed(seed)
        self.device, dtype = device, torch.bfloat16 if optimizer in FUSED_ADAM else torch.float32
        self.model = Net(design).to(device, dtype)
        self.initial = {name: x.detach().cpu().clone() for name, x in self.model.named_parameters()}
        if layout == "fsdp2":
            for module in (*self.model.get_submodule(design.stack), self.model):
                fully_shard(module, mesh=mesh_1d(device))
        else:
            self.model = LAYOUTS[layout](self.model, device)
        named = [(name, x) for name, x in self.model.named_parameters() if x.requires_grad]
        self.optimizer = (OPTIMIZERS | FUSED_ADAM | ORDINARY)[optimizer](groups(named), lr=lr)
        make_fsdp_checkpointable(self.optimizer)

    def train(self, steps=2):
        generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        for _ in range(steps):
            tokens = torch.randint(TOKENS, (4, 9), generator=generator).to(self.device)
            logits = self.model(tokens[:, :-1]).flatten(0, 1).float()
            loss = nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
            loss.backward()
            assert loss.isfinite()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def saved(self, folder):
        """Save, and return the whole weights and moments by name."""
        save(folder, self.model, self.optimizer)
        source = open_checkpoint(folder)
        state = source.optimizers[0].parameters
        moments = {
            name: {k: x.load() for k, x in own.moments.items()} for name, own in state.items()
        }
        return {name: x.load() for name, x in source.weights.items()}, moments


def assert_kept(before, after, initial, *, old_names=None, error=0.0, leak=0.0):
    """Each tensor has the saved values where it had any, and its initial values elsewhere.

    Args:
        error: The relative error that quantizing may add to a moment.
        leak: How much of a moment's norm may be in new elements, if its codes have no zero.
    """
    (old_weights, old_moments), (weights, moments) = before, after
    for name, fresh in initial.items():
        old_name = (old_names or {}).get(name, name)
        expected, corner = fresh.clone(), None
        if old_name in old_weights:
            corner = tuple(map(slice, map(min, fresh.shape, old_weights[old_name].shape)))
            expected[corner] = old_weights[old_name][corner]
        assert torch.equal(weights[name], expected), name

        saved = old_moments.get(old_name, {})
        assert name not in moments or moments[name].keys() >= saved.keys(), name
        for field, found in moments.get(name, {}).items():
            wanted = expected.float() if field == "master_param" else torch.zeros(found.shape)
            is_new = torch.ones(found.shape, dtype=torch.bool)
            if field in saved:
                wanted[corner], is_new[corner] = saved[field][corner].float(), False
                assert wanted.any()
            distance = found.float() - wanted
            assert distance[~is_new].norm() <= error * wanted.norm(), (name, field)
            allowed = leak * max(x[field].norm() for x in old_moments.values() if x)
            assert distance[is_new].norm() <= allowed * (field == "exp_avg_sq"), (name, field)
