"""The checkpoint in version_3/ must open, whole, in every release. Never write it again.

`write` made it, on two ranks.
"""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import InvalidStateError, load, save, tools
from support.ranks import run_ranks
from support.training import mesh_1d

FOLDER = Path(__file__).parent / "version_3"


class Keeping(torch.optim.Optimizer):
    """Its step leaves the same state in every release of torch."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.5})
        self.count = 0

    def step(self):
        self.count += 1
        (param,) = self.param_groups[0]["params"]
        own = torch.arange(6.0).view(2, 3).t() + dist.get_rank()
        rows = torch.ones_like(param).detach()[:, :1] * 3
        self.state[param] = {"helper": SimpleNamespace(own=own, pair=(1, None)), "rows": rows}


def build():
    model = nn.Linear(2, 4, bias=False)
    if dist.is_initialized():
        fully_shard(model, mesh=mesh_1d("cpu"))
    return model, Keeping(model.parameters())


def write(folder):
    model, optimizer = build()
    optimizer.step()
    save(folder, model, optimizer)


def read():
    (model, optimizer), (_, expected) = build(), build()
    load(FOLDER, model, optimizer)
    expected.step()
    (found,), (entry,) = optimizer.state.values(), expected.state.values()
    assert optimizer.count == 1
    assert (found["helper"].pair, found["helper"].own.stride()) == ((1, None), (1, 3))
    assert torch.equal(found["helper"].own, entry["helper"].own)
    assert found["rows"].placements == model.weight.placements
    assert torch.equal(found["rows"].full_tensor(), torch.full((4, 1), 3.0))


def test_it_opens():
    run_ranks(2, read)
    assert tools.verify(FOLDER).ok
    with pytest.raises(InvalidStateError, match="'helper' belongs to the shard"):
        load(FOLDER, *build())
