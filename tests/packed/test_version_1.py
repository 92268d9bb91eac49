"""The checkpoint in version_1/ must open, whole, in every release. Never write it again.

`write` made it, on two ranks. expected.pt holds its values as the libraries decoded them.
"""

from pathlib import Path

import pytest
import pytorch_optimizer
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from fsdp_lowbit_state import load, make_fsdp_checkpointable, save
from support.decoding import decoded_by_library
from support.optimizers import OPTIMIZERS
from support.ranks import run_ranks
from support.training import mesh_1d

FOLDER = Path(__file__).parent / "version_1"
NAMES = ["bnb.AdamW8bit", "ao.AdamW4bit", "ao.AdamWFp8"]


def build():
    layers = [nn.Linear(64, 128, bias=False, dtype=torch.bfloat16) for _ in NAMES]
    return nn.Sequential(*layers, nn.Linear(128, 3), nn.BatchNorm1d(3))


def write(folder):
    torch.manual_seed(0)
    model = build()
    for layer in model[:3]:
        fully_shard(layer, mesh=mesh_1d("cpu"))
    flat = FullyShardedDataParallel(model[3], device_id=torch.device("cpu"))
    flat(torch.randn(128)).sum().backward()
    parts = [nn.ModuleDict({"3": flat}), nn.ModuleDict({str(i): model[i] for i in (0, 1, 2, 4)})]
    optimizers = [OPTIMIZERS[name](model[i].parameters(), lr=0.25) for i, name in enumerate(NAMES)]
    optimizers.append(torch.optim.AdamW(flat.parameters(), lr=0.25))
    for layer in model[:3]:
        layer.weight.grad = layer.weight.detach().sin()
    for optimizer in optimizers:
        make_fsdp_checkpointable(optimizer).step()
    save(folder, parts, optimizers, extra={"step": 1}, per_rank={"rank": dist.get_rank()})

    def whole(shard):
        dist.all_gather_object(shards := [None, None], shard.detach().flatten())
        return torch.cat(shards)

    expected = []
    for optimizer in optimizers:
        ((param, state),) = optimizer.state.items()
        shards = [getattr(param, "_local_tensor", param), *decoded_by_library(state)]
        expected.append([whole(shard) for shard in shards])
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")


def read(ranks):
    model = build().float()
    optimizer = torch.optim.AdamW(model[:4].parameters())
    report = load(FOLDER, model, optimizer)
    assert not report.requantized
    assert (report.extra, report.world_size) == ({"step": 1}, 2)
    assert report.per_rank == ({"rank": dist.get_rank()} if ranks == 2 else {})
    assert optimizer.param_groups[0]["lr"] == 0.25
    for layer, expected in zip(model, torch.load(FOLDER / "expected.pt"), strict=False):
        states = [(p.detach(), *decoded_by_library(optimizer.state[p])) for p in layer.parameters()]
        for parts, values in zip(zip(*states, strict=True), expected, strict=True):
            found = torch.cat([part.flatten() for part in parts])
            assert torch.equal(found, values[: len(found)].float())
    assert all(state["step"] == 1 for state in optimizer.state.values())


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_opens(ranks):
    run_ranks(ranks, read, ranks, fresh=True)


def test_state_under_the_name_of_sam_loads_into_its_base_optimizer():
    """Release 0.4.0 wrote the folder after three steps, and did not look inside SAM."""
    layers = [nn.Linear(8, 12), nn.Linear(12, 12), nn.Linear(12, 12, bias=False)]
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    optimizer = pytorch_optimizer.SAM(model.parameters(), torch.optim.AdamW)
    load(folder := Path(__file__).parent / "version_1_sam", model, optimizer)
    stored = safetensors.torch.load_file(next(folder.glob("*.safetensors"))).values()
    for param in model.parameters():
        live = optimizer.base_optimizer.state[param]
        assert live["step"] == 3
        for moment in (live["exp_avg"], live["exp_avg_sq"]):
            assert moment.any()
            assert any(torch.equal(moment.flatten(), x.flatten().float()) for x in stored)
