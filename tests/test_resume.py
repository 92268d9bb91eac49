"""Every optimizer, layout and route goes through one check of an exact resume."""

import pytest
import torch

from support.optimizers import KINDS, OPTIMIZERS
from support.ranks import run_ranks
from support.resume import check_resume
from support.training import Setup

GENERIC = ["dcp", "dcp-flatten", "dcp-offload", "full", "full-flatten", "broadcast"]
FSDP1 = ["fsdp1-sharded", "fsdp1-full", "fsdp1-rank0", "per-rank"]
# World size and routes. torch needs a mesh to save FSDP1 in the background.
LAYOUTS = {
    "ddp": (2, ["dcp", "dcp-async", "stateful", "full", "broadcast", "per-rank"]),
    "fsdp1": (2, [*GENERIC, *FSDP1]),
    "fsdp1-flat": (2, [*GENERIC, *FSDP1]),
    "fsdp1-mesh": (3, ["dcp", "dcp-async", "fsdp1-sharded"]),
    "fsdp1-offload": (2, ["dcp"]),
    "fsdp1-hsdp": (4, ["dcp", "fsdp1-full"]),
    "fsdp2": (2, [*GENERIC, "broadcast-flatten", "dcp-async", "stateful", "per-rank"]),
    "fsdp2-offload": (2, ["dcp", "full"]),
    "fsdp2-hsdp": (4, ["dcp", "full", "broadcast"]),
    "fsdp2-tp": (4, ["dcp", "full", "broadcast"]),
}
CELLS = [(layout, n, route) for layout, (n, routes) in LAYOUTS.items() for route in routes]


def check_each(setups, route, folder, **options):
    for index, setup in enumerate(setups):
        (folder / str(index)).mkdir(exist_ok=True)
        try:
            check_resume(setup, route, folder / str(index), **options)
        except AssertionError as error:
            raise AssertionError(setup) from error


def placed(world_size, layout, route, device):
    """Gathering a CUDA DTensor needs NCCL, and so one rank where there is one GPU."""
    if device == "cuda" and layout.startswith("fsdp2") and route.startswith(("full", "broadcast")):
        if world_size > 2:
            pytest.skip("needs NCCL on four GPUs")
        return {"world_size": 1, "backend": "nccl"}
    return {"world_size": world_size}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_in_one_process(name, device, tmp_path):
    check_resume(Setup(name, device=device), "per-rank", tmp_path)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_sharded(name, device, tmp_path):
    setups = [Setup(name, layout, device=device) for layout in ("fsdp1", "fsdp1-flat", "fsdp2")]
    run_ranks(2, check_each, setups, "dcp", tmp_path)


@pytest.mark.parametrize(("layout", "world_size", "route"), CELLS)
def test_every_route(layout, world_size, route, device, tmp_path):
    setups = [Setup(name, layout, device=device) for name in KINDS]
    where = placed(world_size, layout, route, device)
    run_ranks(function=check_each, setups=setups, route=route, folder=tmp_path, **where)


@pytest.mark.parametrize("route", ["dcp", "dcp-flatten", "stateful", "full", "full-flatten"])
def test_routes_without_a_process_group(route, device, tmp_path):
    check_each([Setup(name, device=device) for name in KINDS], route, tmp_path)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_other_world_sizes(layout, world_size, device, tmp_path):
    setups = [Setup(name, layout, device=device) for name in (*KINDS[:3], "bnb.AdEMAMix8bit")]
    run_ranks(world_size, check_each, setups, "dcp", tmp_path)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1-flat", "fsdp2"])
def test_pure_bf16(layout, device, tmp_path):
    names = [*KINDS, "ao.AdamW8bit-amsgrad"]
    setups = [Setup(name, layout, torch.bfloat16, device) for name in names]
    run_ranks(2, check_each, setups, "dcp", tmp_path)


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_saving_before_the_first_step_or_after_one_at_rate_zero(layout, at, device, tmp_path):
    setups = [Setup(name, layout, device=device) for name in (*KINDS, "bnb.SGD8bit")]
    run_ranks(2, check_each, setups, "dcp", tmp_path, at=at)


@pytest.mark.parametrize(
    ("name", "layout", "dtype"),
    [
        ("ao.AdamW8bit-amsgrad", "fsdp1-flat", torch.float32),
        ("ao.AdamW4bit", "fsdp1-flat", torch.float32),
        ("ao.AdamWFp8", "fsdp1-flat", torch.float32),
        ("ao.AdamW8bit", "fsdp2", torch.bfloat16),
    ],
)
def test_compiled_steps(name, layout, dtype, device, tmp_path):
    setup = Setup(name, layout, dtype, device)
    run_ranks(2, check_resume, setup, "dcp", tmp_path, compiled=True, timeout=600)
