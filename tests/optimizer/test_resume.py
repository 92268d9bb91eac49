"""Every optimizer, layout and route goes through one check of an exact resume."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_lowbit_state import make_fsdp_checkpointable
from support.decoding import decoded_by_library
from support.optimizers import CANNOT_STEP, KINDS, OPTIMIZERS
from support.ranks import run_ranks
from support.resume import check_each, check_resume
from support.routes import ROUTES
from support.sampling import slow
from support.training import Run, Setup

GENERIC = ["dcp", "dcp-flatten", "dcp-offload", "full", "full-flatten", "broadcast"]
FSDP1 = ["fsdp1-sharded", "fsdp1-full", "fsdp1-rank0", "per-rank"]
# World size and routes. torch needs a mesh to save FSDP1 in the background.
LAYOUTS = {
    "ddp": (2, ["dcp", "dcp-async", "stateful", "full", "broadcast", "per-rank"]),
    "fsdp1": (2, [*GENERIC, *FSDP1]),
    "fsdp1-flat": (2, [*GENERIC, *FSDP1]),
    "fsdp1-mesh": (3, ["dcp", "dcp-async", "fsdp1-sharded"]),
    "fsdp1-offload": (2, ["dcp", "full", "fsdp1-sharded", "fsdp1-rank0"]),
    "fsdp1-flat-offload": (2, ["dcp", "full", "fsdp1-sharded", "fsdp1-rank0"]),
    "fsdp1-hsdp": (4, ["dcp", "fsdp1-full"]),
    "fsdp2": (2, [*GENERIC, "broadcast-flatten", "dcp-async", "stateful", "per-rank"]),
    "fsdp2-offload": (2, ["dcp", "full"]),
    "fsdp2-hsdp": (4, ["dcp", "full", "broadcast"]),
    "fsdp2-tp": (4, ["dcp", "full", "broadcast"]),
}


def needs_nccl(layout, route):
    """Gathering a CUDA DTensor does."""
    return layout.startswith("fsdp2") and route.startswith(("full", "broadcast"))


def check_routes(setups, routes, folder):
    for route in routes:
        check_each(setups, route, folder / route)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_in_one_process(name, device, tmp_path):
    check_resume(Setup(name, device=device), "per-rank", tmp_path)


@pytest.mark.slow
def test_every_optimizer_on_the_simulated_gpu(tmp_path):
    setups = [Setup(name, device="sim") for name in OPTIMIZERS if name not in CANNOT_STEP]
    run_ranks(1, check_routes, setups, ["per-rank", "packed"], tmp_path, timeout=240)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_every_optimizer_sharded(layout, device, tmp_path):
    setups = [Setup(name, layout, device=device) for name in OPTIMIZERS if name not in CANNOT_STEP]
    run_ranks(2, check_each, setups, "dcp", tmp_path, timeout=240)


@pytest.mark.sample
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rank_device", "name"),
    [
        *(("cpu", name) for name in KINDS),
        # torchao's three formats share their handling of devices, and the simulation is slow.
        *(("sim", name) for name in ("torch.AdamW", "ao.AdamW4bit", "bnb.AdamW8bit")),
        *(pytest.param("cuda", name, marks=pytest.mark.cuda) for name in KINDS),
    ],
)
def test_every_route(layout, rank_device, name, tmp_path):
    setups = [Setup(name, layout, device=rank_device)]
    world_size, routes = LAYOUTS[layout]
    if rank_device == "cuda" and torch.cuda.device_count() < world_size:  # ranks share over gloo
        gathered = [route for route in routes if needs_nccl(layout, route)]
        routes = [route for route in routes if route not in gathered]
        if gathered and world_size == 2:  # the others need four ranks
            run_ranks(1, check_routes, setups, gathered, tmp_path, timeout=240)
    run_ranks(world_size, check_routes, setups, routes, tmp_path, timeout=240)


@pytest.mark.parametrize("layout", [slow("fsdp1"), "fsdp2"])
def test_a_group_with_a_backend_for_each_device(layout, tmp_path):
    """accelerate sets one up for full state dicts. torch then takes the CPU for its default."""
    setups, routes = [Setup("ao.AdamW4bit", layout, device="sim")], ["dcp", "broadcast", "packed"]
    run_ranks(2, check_routes, setups, routes, tmp_path, backend="cpu:gloo,sim:simccl")


@pytest.mark.parametrize("route", ["dcp", "dcp-flatten", "stateful", "full", "full-flatten"])
def test_routes_without_a_process_group(route, device, tmp_path):
    check_each([Setup(name, device=device) for name in KINDS], route, tmp_path)


@pytest.mark.sample("world_size")
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_other_world_sizes(layout, world_size, device, tmp_path):
    setups = [Setup(name, layout, device=device) for name in (*KINDS[:3], "bnb.AdEMAMix8bit")]
    run_ranks(world_size, check_each, setups, "dcp", tmp_path)


@pytest.mark.parametrize("layout", [*map(slow, ["ddp", "fsdp1", "fsdp1-flat"]), "fsdp2"])
def test_pure_bf16(layout, device, tmp_path):
    names = [*KINDS, "ao.AdamW8bit-amsgrad"]
    setups = [Setup(name, layout, torch.bfloat16, device) for name in names]
    run_ranks(2, check_each, setups, "dcp", tmp_path)


@pytest.mark.sample("at")
@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_saving_before_the_first_step_or_after_one_at_rate_zero(layout, at, device, tmp_path):
    setups = [Setup(name, layout, device=device) for name in (*KINDS, "bnb.SGD8bit")]
    run_ranks(2, check_each, setups, "dcp", tmp_path, at=at)


@pytest.mark.slow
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
    run_ranks(2, check_resume, setup, "dcp", tmp_path, compiled=True, fresh=True, timeout=600)


def resume_sparse_moments(device, folder):
    """A block with one value that is not zero can have two scales that decode alike.

    A fused multiply-add skips the rounding that hides the difference, so a load must find the very
    same scale. GPU compilers always fuse, and here the CPU's is told to.
    """
    torch.compiler.set_stance("default")
    torch._inductor.config.cpp.enable_floating_point_contract_flag = "fast"
    torch.manual_seed(0)
    gradients = (torch.randn(6, 512, 512) * (torch.rand(512, 512) < 1 / 128)).to(device)

    def new_run():
        model = torch.nn.Embedding(512, 512, _weight=torch.zeros(512, 512, device=device))
        optimizer = make_fsdp_checkpointable(OPTIMIZERS["ao.AdamW4bit"](model.parameters()))
        return SimpleNamespace(model=model, optimizer=optimizer)

    def train(run, gradients):
        for run.model.weight.grad in gradients:
            run.optimizer.step()
        return run.model.weight.detach().clone()

    train(unbroken := new_run(), gradients[:3])
    resumed = {route: new_run() for route in ("packed", "per-rank")}
    for route, run in resumed.items():
        (folder / route).mkdir()
        ROUTES[route].save(unbroken, folder / route)
        ROUTES[route].load(run, folder / route)
        moments = [decoded_by_library(x.optimizer.state[x.model.weight]) for x in (run, unbroken)]
        torch.testing.assert_close(*moments, rtol=0, atol=0)
    expected = train(unbroken, gradients[3:])
    for route, run in resumed.items():
        assert torch.equal(train(run, gradients[3:]), expected), route


def test_sparse_moments_with_a_compiled_4_bit_step(device, tmp_path):
    run_ranks(1, resume_sparse_moments, device, tmp_path, timeout=600, fresh=True)


def freeze_for_a_while(layout, route, folder):
    def run_with_even_frozen(seed, steps):
        run = Run(Setup("bnb.AdamW8bit", layout), seed).train(steps)
        run.model.even.requires_grad_(False)
        return run

    saving, resumed = run_with_even_frozen(0, 2), run_with_even_frozen(1, 0)
    ROUTES[route].save(saving, folder)
    ROUTES[route].load(resumed, folder)
    resumed.scheduler.load_state_dict(saving.scheduler.state_dict())
    assert not any(param.requires_grad for param in resumed.model.even.parameters())
    for run in (saving, resumed):
        run.model.even.requires_grad_(True)
    assert torch.equal(resumed.train(2).weights(), saving.train(2).weights())


@pytest.mark.sample
@pytest.mark.parametrize("route", ["dcp", "dcp-flatten", "full", "broadcast", "per-rank", "packed"])
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_a_parameter_that_was_frozen_midway_keeps_its_state(layout, route, tmp_path):
    run_ranks(2, freeze_for_a_while, layout, route, tmp_path)


def load_on_a_subgroup():
    group = torch.distributed.new_group([0, 1])
    if torch.distributed.get_rank() < 2:
        model = FSDP(torch.nn.Linear(128, 128), group, device_id=torch.device("cpu"))
        optimizer = make_fsdp_checkpointable(OPTIMIZERS["bnb.AdamW8bit"](model.parameters()))
        model(torch.ones(128)).sum().backward()
        optimizer.step()
        before = optimizer.state_dict()
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config):
            saved = FSDP.optim_state_dict(model, optimizer, group=group)
            optimizer.step()  # so that the load has something to undo
            optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, saved))
        torch.testing.assert_close(optimizer.state_dict(), before, rtol=0, atol=0)


def test_fsdp1_on_some_of_the_ranks():
    run_ranks(3, load_on_a_subgroup, fresh=True)
