"""Pooled ranks are reused only while no call can tell."""

import os
import resource
import signal
import warnings

import accelerate
import pytest
import torch
import torch.distributed as dist

import fsdp_lowbit_state
from support import ranks, training
from support.ranks import RankDied, run_ranks


@pytest.fixture(autouse=True)
def _own_pool():
    with ranks.pooling():
        yield


def pids(**options):
    return {*run_ranks(2, os.getpid, **options)}


def test_ranks_are_reused_unless_fresh_ones_are_asked_for():
    pooled = pids()
    assert not pids(fresh=True) & pooled
    assert pids() == pooled


def look_and_change(folder):
    found = {
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "warnings": list(map(repr, warnings.filters)),
        "random": torch.rand(3).tolist(),
        "accelerate": bool(accelerate.PartialState._shared_state),
        "pid": os.getpid(),
    }
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.chdir(folder)
    warnings.simplefilter("error", BytesWarning)
    accelerate.Accelerator(cpu=True)
    return found


def test_ordinary_changes_are_undone(tmp_path):
    assert run_ranks(2, look_and_change, tmp_path) == run_ranks(2, look_and_change, tmp_path)


def patch_a_constant():
    training.WIDTH = 3


def patch_a_function():
    training.mesh_1d = print


def handle_a_signal():
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def set_a_limit():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))


def enable():
    fsdp_lowbit_state.enable()


def fail():
    raise ValueError("only here")


def die():
    os._exit(1)


def hang():
    signal.pause()


def on_rank_1(action):
    if dist.get_rank() == 1:
        action()


@pytest.mark.parametrize(
    "change", [patch_a_constant, patch_a_function, handle_a_signal, set_a_limit, enable]
)
def test_one_rank_s_lasting_change_replaces_all(change):
    before = pids()
    run_ranks(2, on_rank_1, change)
    assert not pids() & before


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [(fail, AssertionError, "only here"), (die, RankDied, None), (hang, AssertionError, "hang")],
)
def test_one_rank_s_fault_replaces_all(fault, error, message):
    before = pids()
    with pytest.raises(error, match=message):
        run_ranks(2, on_rank_1, fault, timeout=1 if fault is hang else 120)
    assert not pids() & before
