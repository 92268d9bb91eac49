"""A packed load and a portable load of the same run leave the same state.

The first copies stored codes where it can. The second goes through fp32 and DCP.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import make_fsdp_checkpointable
from support.decoding import decoded_by_library
from support.optimizers import KINDS, OPTIMIZERS, allocation
from support.properties import examples
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import LAYOUTS, local_weights, mesh_1d

COMPARED = ("packed", "dcp")


@dataclass(frozen=True)
class Side:
    """The job that saves, or the job that loads."""

    optimizer: str
    layout: str
    world_size: int


# The libraries quantize from 4,096 elements on, and torchao only what divides into blocks.
SHAPES = st.one_of(
    st.tuples(st.sampled_from([48, 64, 96, 192]), st.sampled_from([128, 256])),
    st.tuples(st.integers(60, 200), st.integers(60, 200)),
    st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple),
)
MODELS = st.lists(SHAPES, min_size=1, max_size=3)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


def sides(layouts, world_sizes):
    choices = (KINDS[::-1], layouts, world_sizes)  # Hypothesis favours the first of each
    return st.builds(Side, *map(st.sampled_from, choices))


class Weights(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self):
        return sum((weight * torch.randn_like(weight)).square().sum() for weight in self.weights)


def build(side, shapes, dtype, seed):
    torch.manual_seed(seed)
    model = Weights(shapes).to(dtype)
    if side.layout == "fsdp2":
        fully_shard(model, mesh=mesh_1d("cpu"))
    else:
        model = LAYOUTS[side.layout](model, "cpu")
    optimizer = OPTIMIZERS[side.optimizer](model.parameters(), lr=0.01 * (1 + seed))
    return SimpleNamespace(model=model, optimizer=make_fsdp_checkpointable(optimizer))


def train(run, steps):
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    for _ in range(steps):
        run.model().backward()
        run.optimizer.step()
        run.optimizer.zero_grad()


def save_both_ways(side, shapes, dtype, steps, folder):
    train(run := build(side, shapes, dtype, seed=0), steps)
    for route in COMPARED:
        ROUTES[route].save(run, folder / route)


def load_both_ways(side, shapes, dtype, steps, folder):
    def snapshot(run):
        states = [run.optimizer.state.get(param) for param in run.model.parameters()]
        return {
            "weights": local_weights(run.model),
            "moments": [decoded_by_library(state) for state in states if state],
            "steps": [int(state["step"]) for state in states if state],
            "rate": float(run.optimizer.param_groups[0]["lr"]),
        }

    runs = [build(side, shapes, dtype, seed) for seed in (1, 2)]
    for route, run in zip(COMPARED, runs, strict=True):
        ROUTES[route].load(run, folder / route)
    packed, portable = map(snapshot, runs)
    torch.testing.assert_close(packed, portable, rtol=0, atol=0)
    assert allocation(runs[0].optimizer) == allocation(runs[1].optimizer)
    assert {*packed["steps"]} <= {steps}
    assert packed["rate"] == pytest.approx(0.01)

    for run in runs:
        train(run, 1)
    torch.testing.assert_close(*map(snapshot, runs), rtol=0, atol=0)
    return any(moment.any() for moments in packed["moments"] for moment in moments)


ALONE = sides(["single"], [1])
SHARDED = sides(["fsdp2", "fsdp1", "fsdp1-flat"], [2, 3, 1])


@given(ALONE, ALONE, MODELS, DTYPES, st.integers(0, 3))
def test_in_one_process(source, target, shapes, dtype, steps):
    with tempfile.TemporaryDirectory() as folder:
        case = (shapes, dtype, steps, Path(folder))
        save_both_ways(source, *case)
        assert load_both_ways(target, *case) == (steps > 0)


@examples(40)
@given(SHARDED, SHARDED, MODELS, DTYPES, st.integers(1, 3))
def test_on_another_layout_and_number_of_ranks(source, target, shapes, dtype, steps):
    with tempfile.TemporaryDirectory() as folder:
        case = (shapes, dtype, steps, Path(folder))
        run_ranks(source.world_size, save_both_ways, source, *case)
        assert any(run_ranks(target.world_size, load_both_ways, target, *case))
