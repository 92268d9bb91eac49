"""What is particular to bitsandbytes: training on DTensors, overrides and paging."""

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fsdp_lowbit_state import load, make_fsdp_checkpointable, save
from support.optimizers import BITSANDBYTES, CANNOT_STEP, allocation
from support.paging import use_stand_in_allocator
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import Run, Setup, mesh_1d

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


def test_a_shard_gets_the_update_of_a_plain_tensor(device):
    run_ranks(2, train_beside_plain_shards, device)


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


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "name",
    ["bnb.PagedAdamW8bit", "bnb.PagedAdamW32bit", "bnb.PagedLion8bit", "bnb.PagedAdEMAMix8bit"],
)
def test_paged_buffers_stay_paged_and_are_reused(name, sharded, device, tmp_path):
    run_ranks(2 if sharded else 1, resume_paged, name, sharded, device, tmp_path)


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
