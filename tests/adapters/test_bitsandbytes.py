"""What is particular to bitsandbytes: training on DTensors, overrides, paging and moving."""

import functools
import importlib

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fsdp_lowbit_state import load, make_fsdp_checkpointable, save
from fsdp_lowbit_state.schema import algorithms, native
from support import frameworks
from support.optimizers import BITSANDBYTES, CANNOT_STEP, allocation
from support.paging import use_stand_in_allocator
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import Model, Run, Setup, mesh_1d

KERNELS = [name for name in BITSANDBYTES if name not in ("bnb.PytorchLARS", *CANNOT_STEP)]


def train_beside_plain_shards(device):
    mesh = mesh_1d(device)
    cases = [
        ((131, 70), Shard(0)),
        ((70, 131), Shard(1)),
        ((1, 9), Shard(0)),
        ((80, 80), Replicate()),
    ]
    for name in KERNELS:
        torch.manual_seed(0)
        sharded = [
            torch.nn.Parameter(
                distribute_tensor(torch.randn(shape), mesh, [placement], src_data_rank=None)
            )
            for shape, placement in cases
        ]
        plain = [torch.nn.Parameter(param.to_local().detach().clone()) for param in sharded]
        ours = make_fsdp_checkpointable(BITSANDBYTES[name](sharded, lr=0.01))
        theirs = BITSANDBYTES[name](plain, lr=0.01)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            for param, shard in zip(sharded, plain, strict=True):
                grad = torch.randn_like(shard)
                is_partial = param.placements == (Replicate(),)
                param.grad = DTensor.from_local(
                    grad.clone(),
                    mesh,
                    [Partial()] if is_partial else param.placements,
                    shape=param.shape,
                    stride=param.stride(),
                )
                if is_partial:
                    dist.all_reduce(grad)
                shard.grad = grad if grad.numel() else None
            ours.step()
            theirs.step()
        for param, shard in zip(sharded, plain, strict=True):
            assert torch.equal(param.to_local(), shard), name
            assert ours.state[param]["step"] == 3
        assert len(ours.state) == len(cases)


def test_a_shard_gets_the_update_of_a_plain_tensor(rank_device):
    run_ranks(2, train_beside_plain_shards, rank_device)


def resume_with_an_override(layout, folder):
    def build(seed):
        run = Run(Setup("bnb.AdamW8bit", layout, wrap=False), seed)
        manager = bnb.optim.GlobalOptimManager.get_instance()
        manager.initialize()
        manager.register_module_override(run.model.embed, "weight", {"optim_bits": 32})
        make_fsdp_checkpointable(run.optimizer)
        return run

    saving = build(seed=0).train(3)
    ROUTES["dcp"].save(saving, folder)
    schedule, expected = saving.scheduler.state_dict(), saving.train(3).weights()

    resumed = build(seed=1)
    ROUTES["dcp"].load(resumed, folder)
    resumed.scheduler.load_state_dict(schedule)
    assert resumed.optimizer.state[resumed.model.embed.weight]["state1"].dtype == torch.float32
    assert resumed.optimizer.state[resumed.model.even.up.weight]["state1"].dtype == torch.uint8
    assert torch.equal(resumed.train(3).weights(), expected)

    validated = build(seed=1)
    with torch.no_grad():  # leaves FSDP2's root unsharded
        validated.model(torch.zeros(1, 1, dtype=torch.long))
    validated.optimizer.load_state_dict(resumed.optimizer.state_dict())
    assert allocation(validated.optimizer) == allocation(resumed.optimizer)


@pytest.mark.parametrize("layout", ["single", "fsdp2"])
def test_a_32_bit_override_survives(layout, tmp_path):
    run_ranks(1 if layout == "single" else 2, resume_with_an_override, layout, tmp_path)


def resume_paged(name, sharded, device, folder):
    allocated = use_stand_in_allocator(setattr)

    def build():
        torch.manual_seed(0)
        tensors = [torch.randn(512, 401, device=device), torch.randn(90, 100, device=device)]
        if sharded:
            mesh = mesh_1d(device)
            tensors = [distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None) for x in tensors]
        params = [torch.nn.Parameter(tensor) for tensor in tensors]
        return params, make_fsdp_checkpointable(BITSANDBYTES[name](params))

    def step(params, optimizer):
        for param in params:
            param.grad = param.detach().sin()
        optimizer.step()

    (params, source), (new_params, target) = build(), build()
    empty = source.state_dict()
    step(params, source)
    per_optimizer = len(allocated)
    assert per_optimizer > 0

    for saved in (source.state_dict(), empty, source.state_dict()):
        target.load_state_dict(saved)
        assert len(allocated) == 2 * per_optimizer, "a load leaked a buffer"
        assert target.state_dict()["state"][0]["step"] == saved["state"][0]["step"]
        assert not any(hasattr(value, "is_paged") for value in saved["state"][0].values())
    target.load_state_dict(empty)
    save(folder, torch.nn.ParameterList(params), source)
    load(folder, torch.nn.ParameterList(new_params), target)
    assert len(allocated) == 2 * per_optimizer, "a packed load leaked a buffer"
    assert allocation(target) == allocation(source)
    assert target.state[new_params[0]]["state1"].is_paged
    assert not hasattr(target.state[new_params[1]]["state1"], "is_paged")

    step(params, source)
    step(new_params, target)
    for old, new in zip(params, new_params, strict=True):
        assert torch.equal(*(getattr(p, "_local_tensor", p) for p in (old, new)))


@pytest.mark.sample
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "name",
    ["bnb.PagedAdamW8bit", "bnb.PagedAdamW32bit", "bnb.PagedLion8bit", "bnb.PagedAdEMAMix8bit"],
)
def test_paged_buffers_stay_paged_and_are_reused(name, sharded, rank_device, tmp_path):
    run_ranks(2 if sharded else 1, resume_paged, name, sharded, rank_device, tmp_path, fresh=True)


def test_a_buffer_that_only_claims_to_be_paged_is_replaced(monkeypatch):
    use_stand_in_allocator(monkeypatch.setattr)
    param = torch.nn.Parameter(torch.randn(400, 400))
    param.grad = torch.randn_like(param)
    optimizer = bnb.optim.PagedAdamW8bit([param])
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())  # copies the buffers, and their claim
    with pytest.raises(RuntimeError, match="invalid argument"):
        optimizer.step()

    make_fsdp_checkpointable(optimizer).load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert optimizer.state[param]["state1"].is_paged


def resume_paged_in_a_framework(job, folder):
    allocated = use_stand_in_allocator(setattr)
    frameworks.Model = functools.partial(Model, hidden=1600)  # small tensors are not paged
    frameworks.check_resume(job, folder)
    (optimizer,) = frameworks.train(job, folder, resume=True).optimizers
    buffers = [state["state1"] for state in optimizer.state.values()]
    large = [buffer for buffer in buffers if buffer.numel() >= 100_000]
    assert large
    assert {*map(id, large)} <= {*map(id, allocated)}


@pytest.mark.sample("layout")
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize("framework", ["accelerate", "Lightning", "Fabric"])
def test_the_frameworks_leave_paged_buffers_where_they_are(framework, layout, gpu, tmp_path):
    job = frameworks.Job(framework, layout, "full", "bnb.PagedAdamW8bit", device=gpu)
    run_ranks(
        frameworks.world_size_for(job), resume_paged_in_a_framework, job, tmp_path, fresh=True
    )


def move_with_lightning(package, device):
    allocated = use_stand_in_allocator(setattr)
    param = torch.nn.Parameter(torch.ones(400, 400, device=device))
    param.grad = torch.ones_like(param)
    optimizer = make_fsdp_checkpointable(bnb.optim.PagedAdamW8bit([param]))
    optimizer.step()
    state = optimizer.state[param]
    strategy = importlib.import_module(f"{package}.strategies.strategy")
    for target in (torch.device("cpu"), param.device):
        strategy._optimizers_to_device([optimizer], target)
        strategy._optimizer_to_device(optimizer, target)
        assert state["absmax1"].device == target
        assert state["state1"] is allocated[0]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_both_lightning_packages_move_all_but_the_paged_buffers(package, gpu):
    run_ranks(1, move_with_lightning, package, gpu, fresh=True)


def use_cuda_s_place_for_ademamix_s_scales():
    """Have the simulated GPU's kernel keep the slow moment's scales from `numel // 256` on."""
    update = bnb.functional.optimizer_update_8bit_blockwise

    def update_with_shifted_scales(name, grad, *args, **kwargs):
        if name != "ademamix" or grad.is_cpu:
            return update(name, grad, *args, **kwargs)
        (scales,) = [x for x in args if torch.is_tensor(x) and x.shape == (2, BLOCKS)]
        slow = scales.view(-1)[grad.numel() // 256 :][:BLOCKS]
        apart = torch.stack([scales[0], slow])
        update(name, grad, *(apart if x is scales else x for x in args), **kwargs)
        scales[0], slow[:] = apart

    bnb.functional.optimizer_update_8bit_blockwise = update_with_shifted_scales
    native._BNB_LAYOUTS["sim"] = native._BNB_LAYOUTS["cuda"]


SHAPE, BLOCKS = (31, 17, 3, 3), 19  # the last block is short


class Movable:
    """A channels-last parameter whose first and last blocks never get a gradient."""

    def __init__(self, name, device):
        weight = torch.ones(SHAPE, device=device).to(memory_format=torch.channels_last)
        self.param = torch.nn.Parameter(weight)
        self.optimizer = BITSANDBYTES[name]([self.param])

    def step(self, seed):
        grad = torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))
        grad.view(-1)[:256], grad.view(-1)[-256:] = 0, 0
        self.param.grad = grad.to(self.param.device)
        self.optimizer.step()
        return self

    def to(self, device):
        """As Lightning does when `fit` ends, and as users do to make room on the GPU."""
        self.param.data, self.param.grad = self.param.data.to(device), None
        state = self.optimizer.state[self.param]
        state |= {key: x.to(device) for key, x in state.items() if torch.is_tensor(x)}
        return self

    def state_dict(self):
        return make_fsdp_checkpointable(self.optimizer).state_dict()

    def load(self, state_dict):
        make_fsdp_checkpointable(self.optimizer).load_state_dict(state_dict)
        return self


def move_between_devices(name, gpu):
    if gpu == "sim":
        use_cuda_s_place_for_ademamix_s_scales()

    def assert_equal(found, expected):
        torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)

    for here, there in ((gpu, "cpu"), ("cpu", gpu)):
        saved = (stepped := Movable(name, here).step(0)).state_dict()
        stays = Movable(name, there).load(saved).step(1)
        for moved in (stepped.to(there), Movable(name, here).load(saved).to(there)):
            assert_equal(moved.state_dict(), saved)
            assert_equal(moved.step(1).state_dict(), stays.state_dict())


@pytest.mark.parametrize("name", ["bnb.AdEMAMix8bit", "bnb.AdamW8bit", "bnb.AdamW32bit"])
def test_state_keeps_its_meaning_on_another_device(name, gpu):
    run_ranks(1, move_between_devices, name, gpu, fresh=True)


def read_unseen_state(gpu):
    """Nothing has noted which device stepped, so only the scales can tell."""
    if gpu == "sim":
        use_cuda_s_place_for_ademamix_s_scales()

    def stepped(device):
        movable = Movable("bnb.AdEMAMix8bit", device)
        movable.param.data = movable.param.data.contiguous()
        return movable.step(0)

    for here, there in ((gpu, "cpu"), ("cpu", gpu)):
        expected = stepped(here).state_dict()["state"]
        assert torch.equal(*(expected[0][key] == 0 for key in algorithms.ADEMAMIX.first_moments))
        from_file = Movable("bnb.AdEMAMix8bit", "cpu").load(stepped(here).optimizer.state_dict())
        for late in (stepped(here).to(there), from_file):
            torch.testing.assert_close(late.state_dict()["state"], expected, rtol=0, atol=0)


def test_ademamix_state_from_before_the_call_is_read_where_its_kernel_left_it(gpu):
    run_ranks(1, read_unseen_state, gpu, fresh=True)
