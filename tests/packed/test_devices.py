"""Packed checkpoints of state that is on a GPU, or offloaded from one."""

import functools
import itertools
import os
import re
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from fsdp_lowbit_state import load, save
from fsdp_lowbit_state.packed.format import datafile
from fsdp_lowbit_state.packed.snapshot import Snapshot
from fsdp_lowbit_state.runtime import threads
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
    run_ranks(2, load_into_fsdp1, offload, gpu, tmp_path)


def load_into_fsdp2(device, folder):
    for policy in (fsdp.OffloadPolicy(), fsdp.CPUOffloadPolicy()):
        shard = functools.partial(fsdp.fully_shard, mesh=mesh_1d(device), offload_policy=policy)
        check_weights_arrive(shard, (nothing, validation, a_state_dict), device, folder)


def test_fsdp2_trains_on_from_the_loaded_weights(gpu, tmp_path):
    run_ranks(2, load_into_fsdp2, gpu, tmp_path)


def devices_of_threads(device):
    barrier = threading.Barrier(3)  # so that each task has a thread of its own

    def task():
        barrier.wait()
        return torch.empty(1, device=device).device

    assert threads.run_all([task] * 3) == [current_device(device)] * 3


def test_threads_work_on_their_rank_s_gpu(gpu):
    run_ranks(2, devices_of_threads, gpu)


def save_and_load_through_pinned_memory(device, folder):
    """To torch, a paged buffer is an unpinned CPU tensor. System calls can fail on one."""
    model, memory = (
        nn.ModuleList([nn.Linear(4, 4, device=device), nn.Linear(4, 4)]),
        datafile.memory,
    )

    def pinned_memory(data):
        assert data.is_pinned()
        return memory(data)

    with mock.patch.object(datafile, "memory", side_effect=pinned_memory) as used:
        save(folder, model)
        load(folder, model)
    assert used.call_count >= 8


def test_beside_a_gpu_files_touch_only_pinned_memory(gpu, tmp_path):
    run_ranks(1, save_and_load_through_pinned_memory, gpu, tmp_path)


def take_snapshots(can_pin, device):
    if not can_pin:
        del torch.get_device_module(device).cudart
    for size in (100, 100_000):  # the second needs new memory
        live = torch.arange(size, device=device)
        Snapshot().take([arrays := {"values": live}])
        assert arrays["values"].equal(torch.arange(size))
        assert arrays["values"].is_pinned() == can_pin


@pytest.mark.parametrize("can_pin", [True, False])
def test_a_snapshot_is_complete_when_it_returns(can_pin, gpu):
    run_ranks(1, take_snapshots, can_pin, gpu, fresh=True)


def fork_beside_a_snapshot(device):
    """Linux copies pinned pages at the fork, and the others when the next save overwrites them."""

    def memory_of_a_child():
        if not (child := os.fork()):
            signal.pause()
        try:
            status = Path(f"/proc/{child}/status").read_text()
            return int(re.search(r"RssAnon:\s*(\d+) kB", status)[1]) << 10
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)

    live = torch.ones(128 << 20, dtype=torch.uint8, device=device)
    before = memory_of_a_child()
    Snapshot().take([arrays := {"values": live}])
    assert memory_of_a_child() - before < live.nbytes / 4
    assert arrays["values"].all()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, DataLoader does not fork")
def test_forked_workers_do_not_inherit_the_snapshot(rank_device):
    run_ranks(1, fork_beside_a_snapshot, rank_device, fresh=True)
