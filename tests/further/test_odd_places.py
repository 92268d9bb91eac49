"""State in places that no convention covers, and published optimizers that keep it there."""

import copy
import itertools

import numpy
import pytest
import pytorch_optimizer
import torch
from bitsandbytes.optim import AdamW8bit
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_lowbit_state import UnsupportedOptimizerError, make_fsdp_checkpointable
from support.ranks import run_ranks
from support.routes import ROUTES


class Descent(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.params = self.param_groups[0]["params"]

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param -= self.param_groups[0]["lr"] * self.direction(param)


class ById(Descent):
    def __init__(self, params):
        super().__init__(params)
        self.means = {}

    def direction(self, param):
        return self.means.setdefault(id(param), torch.zeros_like(param)).lerp_(param.grad, 0.3)


class StateById(Descent):
    def direction(self, param):
        entry = self.state[id(param)]
        return entry.setdefault("mean", torch.zeros_like(param)).lerp_(param.grad, 0.3)


class InWeakDict(Descent):
    def __init__(self, params):
        super().__init__(params)
        self.means = WeakIdKeyDictionary()

    def direction(self, param):
        return self.means.setdefault(param, torch.zeros_like(param)).lerp_(param.grad, 0.3)


class OnParameter(Descent):
    def direction(self, param):
        param.running = getattr(param, "running", 0) * 0.5 + param.grad
        return param.running


class Aliased(Descent):
    """Changes its entries only through attributes: a flat buffer, a list and a shared count."""

    def __init__(self, params):
        super().__init__(params)
        sizes = [param.numel() for param in self.params]
        self.flat, self.count, self.listed = torch.zeros(sum(sizes)), torch.zeros(()), []
        for param, part in zip(self.params, self.flat.split(sizes), strict=True):
            self.listed.append(own := torch.zeros_like(param))
            self.state[param] = {"view": part.view_as(param), "own": own, "count": self.count}

    def direction(self, param):
        self.flat.mul_(0.5)
        self.count.add_(1)
        torch._foreach_mul_(self.listed, 0.8)
        entry = self.state[param]
        return (entry["view"].add_(param.grad) + entry["own"].add_(param.grad)) / entry["count"]


def count_up(optimizer):
    optimizer.by_function += 1
    return optimizer.by_function


class Counting(Descent):
    def __init__(self, params):
        class Local:
            count = 0

        super().__init__(params)
        self.counter, self.bytes, self.array = itertools.count(1, 2), bytearray(1), numpy.zeros(1)
        self.local, self.by_function, self.numbers, self.seen = Local(), 0, set(), []
        self.norms = nn.BatchNorm1d(1, affine=False)

    def direction(self, param):
        setattr(self, "by_name", getattr(self, "by_name", 0) + 1)  # noqa: B010
        self.defaults["count"] = self.defaults.get("count", 0) + 1
        self.bytes[0] += 1
        self.array[0] += 1
        self.local.count += 1
        self.numbers.add(len(self.numbers))
        self.norms(param.grad.view(-1, 1))
        if is_new := all(param is not other for other in self.seen):
            self.seen.append(param)
        counts = [next(self.counter), self.bytes[0], self.array[0], self.local.count, is_new]
        counts += [count_up(self), len(self.numbers), self.by_name, self.defaults["count"]]
        return param.grad / (float(sum(counts)) + self.norms.running_var)


OPTIMIZERS = {kind.__name__: kind for kind in (ById, StateById, InWeakDict, OnParameter)}
OPTIMIZERS |= {
    "Aliased": Aliased,
    "Counting": Counting,
    "SAM": lambda x: pytorch_optimizer.SAM(x, torch.optim.AdamW),
    "8-bit SAM": lambda x: pytorch_optimizer.SAM(x, AdamW8bit, min_8bit_size=16),
    "LookSAM": lambda x: pytorch_optimizer.LookSAM(x, torch.optim.AdamW, k=2),
    "Magma": lambda x: pytorch_optimizer.Magma(torch.optim.AdamW(x)),
    "SaRA": lambda x: pytorch_optimizer.SaRA(x, threshold=0.2),
    "TRAC": lambda x: pytorch_optimizer.TRAC(torch.optim.AdamW(x)),
    "AggMo": pytorch_optimizer.AggMo,
    "KLSOAP": pytorch_optimizer.KLSOAP,
    "SGDW": pytorch_optimizer.SGDW,
    "FlashAdamW": pytorch_optimizer.FlashAdamW,
}


class Run:
    def __init__(self, name, seed=0, wrap=True):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))
        self.optimizer = OPTIMIZERS[name](self.model.parameters())
        if wrap:
            make_fsdp_checkpointable(self.optimizer)

    def train(self, steps):
        def closure():
            self.model.zero_grad()
            (loss := self.model(inputs).square().mean()).backward()
            return loss

        for step in steps:
            torch.manual_seed(step)
            inputs = torch.randn(4, 8)
            closure()
            self.optimizer.step(closure)
            self.model.zero_grad()
        return copy.deepcopy(self.model.state_dict())


def check_resume(name, routes, folder, saves_with_us=True):
    expected = Run(name, wrap=False).train(range(6))
    for route in routes:
        (folder / route).mkdir()
        saving, resumed = Run(name, wrap=saves_with_us), Run(name, seed=1)
        saving.train(range(3))
        ROUTES[route].save(saving, folder / route)
        ROUTES[route].load(resumed, folder / route)
        for run in (saving, resumed):
            torch.testing.assert_close(run.train(range(3, 6)), expected, rtol=0, atol=0, msg=route)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_resume_is_exact(name, tmp_path):
    run_ranks(1, check_resume, name, ["packed", "per-rank", "dcp"], tmp_path)


@pytest.mark.parametrize(
    ("name", "route"),
    [(name, "per-rank") for name in ("SAM", "LookSAM", "TRAC", "FlashAdamW")]
    + [(name, "dcp") for name in ("AggMo", "KLSOAP", "SGDW")],
)
def test_a_checkpoint_from_without_this_package_loads(name, route, tmp_path):
    run_ranks(1, check_resume, name, [route], tmp_path, False)


def test_a_running_generator_is_refused_by_the_first_step():
    class Scaled(Descent):
        def __init__(self, params):
            super().__init__(params)
            self.scales = (1 / count for count in itertools.count(1))

        def direction(self, param):
            return next(self.scales)

    optimizer = make_fsdp_checkpointable(Scaled(nn.Linear(2, 2).parameters()))
    with pytest.raises(UnsupportedOptimizerError, match="running generator"):
        optimizer.step()


def test_a_wrapper_without_groups_is_told_what_it_lacks():
    inner = torch.optim.SGD(nn.Linear(2, 2).parameters())
    with pytest.raises(UnsupportedOptimizerError, match="must itself have param_groups"):
        make_fsdp_checkpointable(pytorch_optimizer.SafeFP16Optimizer(inner))
