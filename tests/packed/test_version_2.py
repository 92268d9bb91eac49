"""The checkpoint in version_2/ must open, whole, in every release. Never write it again.

`write` made it, on two ranks.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lowbit_state import load, save, tools
from support.ranks import run_ranks

FOLDER = Path(__file__).parent / "version_2"


def build(rank):
    """One step on a gradient that is the rank's own leaves exactly that as the momentum."""
    model = nn.BatchNorm1d(3)
    model.running_mean += rank
    optimizer = torch.optim.SGD(model.parameters(), 0.0, 0.5 + rank / 4, weight_decay=0.0)
    model.weight.grad = torch.arange(3.0) + rank
    optimizer.step()
    return model, optimizer


def write(folder):
    save(folder, *build(dist.get_rank()), extra={"rank": dist.get_rank()})


def read(rank):
    report = load(FOLDER, *(found := build(-1)))
    assert report.extra == {"rank": rank}
    for own, expected in zip(found, build(rank), strict=True):
        torch.testing.assert_close(own.state_dict(), expected.state_dict(), rtol=0, atol=0)


def read_own():
    read(dist.get_rank())


def test_it_opens():
    run_ranks(2, read_own)
    with pytest.warns(UserWarning, match="differed between the ranks"):
        read(0)
    assert tools.verify(FOLDER).ok
