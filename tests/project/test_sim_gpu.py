"""The simulated GPU refuses what CUDA and NCCL refuse, or the tests on it would prove little."""

import threading

import pytest
import torch
import torch.distributed as dist

from support import sim_gpu
from support.ranks import require_sim_gpu, run_ranks


def refused(message):
    return pytest.raises((RuntimeError, TypeError), match=message)


def mixing_devices():
    own, host = torch.ones(4, device="sim"), torch.ones(4)
    assert own.device.index == dist.get_rank()
    for other in (host, own.to("sim:7")):
        with refused("same device"):
            own + other
        with refused("same device"):
            torch.cat([own, other])
    with refused("same device"):
        host[0].add_(own[0])
    with refused("numpy"):
        own.numpy()
    assert (own * host[0] + own[torch.tensor([0])]).tolist() == [2] * 4


def freed_and_new_memory():
    tensor = torch.empty(4, device="sim")
    assert tensor.isnan().all()
    tensor.untyped_storage().resize_(0)
    with refused("illegal memory access"):
        tensor.sum()


def pinned_memory():
    host = torch.zeros(4)
    pinned = host.pin_memory()
    assert pinned.is_pinned()
    assert not host.is_pinned()
    pinned.copy_(torch.ones(4, device="sim"), non_blocking=True)
    assert not pinned.any()
    torch.accelerator.synchronize()
    assert pinned.all()
    assert not host.any()


def waiting_for_an_event():
    copy = torch.ones(4, device="sim").to("cpu", non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    assert copy.isnan().all()
    event.synchronize()
    assert copy.tolist() == [1] * 4


def a_new_thread_is_on_device_0():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1, device="sim")))
    thread.start()
    thread.join()
    assert made[0].device.index == 0


def memory_is_counted():
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    torch.ones(1000, device="sim").exp()
    assert torch.accelerator.memory_allocated() == before
    assert torch.accelerator.max_memory_allocated() == before + 8000


def kernels_agree_with_the_cpu():
    def work(device):
        torch.manual_seed(0)
        layer, x = torch.nn.Conv2d(2, 3, 2).to(device), torch.randn(1, 2, 4, 4).to(device)
        layer(x).square().sum().backward()
        x.transpose(2, 3)[..., ::2].mul_(2)
        found = torch.nonzero(x > 0, out=torch.empty(0, dtype=torch.long, device=device))
        return layer.weight.grad, x, found

    torch.testing.assert_close(work("sim"), work("cpu"), rtol=0, atol=0, check_device=False)


def collectives():
    own = torch.ones(4, device="sim")
    dist.all_reduce(own)
    assert own.tolist() == [2] * 4
    for tensor, message in (
        (own.cpu(), "No backend type associated with device type cpu"),
        (own.to("sim:7"), "Duplicate GPU"),
        (own[::2], "dense"),
        (own.short(), "not supported"),
    ):
        with refused(message):
            dist.all_reduce(tensor)
    with refused("bitwise"):
        dist.all_reduce(own.int(), dist.ReduceOp.BOR)


@pytest.mark.parametrize(
    "check",
    [
        mixing_devices,
        freed_and_new_memory,
        pinned_memory,
        waiting_for_an_event,
        a_new_thread_is_on_device_0,
        memory_is_counted,
        kernels_agree_with_the_cpu,
        collectives,
    ],
)
def test_it_behaves_like_cuda(check):
    run_ranks(2, check, backend="simccl")


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_without_a_compiler_tests_skip_but_ci_fails(required, outcome, monkeypatch, tmp_path):
    monkeypatch.setattr(sim_gpu.build, "library", sim_gpu.build.library.__wrapped__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("REQUIRE_SIM_GPU", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="compiler") as raised:
        require_sim_gpu()
    assert raised.type is outcome.Exception
