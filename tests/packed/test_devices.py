"""Packed checkpoints of state that is on a GPU, or offloaded from one."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from fsdp_lowbit_state import load, save
from support.ranks import run_ranks
from support.training import current_device, mesh_1d


def nothing(model, x):
    pass


def validation(model, x):
    with torch.no_grad():
        model(x)


def a_state_dict(model, x):
    model.state_dict()


def a_trip_to_the_host(model, x):
    validation(model, x)
    device = next(model.parameters()).device
    model.cpu().to(device)


def outputs_while_training(model, x):
    """The second forward pass is the first that uses what FSDP1 keeps between passes."""
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        outputs.append(model(x))
        outputs[-1].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(outputs)


def check_weights_arrive(shard, histories, device, folder):
    def build(seed):
        torch.manual_seed(seed)
        return shard(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)))

    x = torch.full((2, 5), dist.get_rank() + 1.0, device=device)
    expected = outputs_while_training(build(0), x)
    save(folder, saving := build(0))
    assert torch.equal(outputs_while_training(saving, x), expected), "saving changed the run"
    for history in histories:
        history(model := build(1), x)
        load(folder, model)
        assert torch.equal(outputs_while_training(model, x), expected), (shard, history)


def load_into_fsdp1(offload, device, folder):
    strategies = [fsdp.ShardingStrategy[x] for x in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")]
    precisions = [None, fsdp.MixedPrecision(torch.bfloat16)]
    for strategy, precision, orig in itertools.product(strategies, precisions, (True, False)):
        shard = functools.partial(
            fsdp.FullyShardedDataParallel,
            sharding_strategy=strategy,
            cpu_offload=fsdp.CPUOffload(offload),
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
            mixed_precision=precision,
            use_orig_params=orig,
            device_id=current_device(device),
        )
        histories = (nothing, validation, a_state_dict, a_trip_to_the_host)
        check_weights_arrive(shard, histories, device, folder)


@pytest.mark.parametrize("offload", [True, False])
def test_fsdp1_trains_on_from_the_loaded_weights(offload, gpu, tmp_path):
    run_ranks(2, load_into_fsdp1, offload, gpu, tmp_path, timeout=120)


def load_into_fsdp2(device, folder):
    for policy in (fsdp.OffloadPolicy(), fsdp.CPUOffloadPolicy()):
        shard = functools.partial(fsdp.fully_shard, mesh=mesh_1d(device), offload_policy=policy)
        check_weights_arrive(shard, (nothing, validation, a_state_dict), device, folder)


def test_fsdp2_trains_on_from_the_loaded_weights(gpu, tmp_path):
    run_ranks(2, load_into_fsdp2, gpu, tmp_path)
