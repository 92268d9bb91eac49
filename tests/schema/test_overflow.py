"""A second moment may overflow. AdamW then trains on, so its checkpoints must load."""

import pytest
import torch

from fsdp_lowbit_state import tools
from support.optimizers import KINDS
from support.ranks import run_ranks
from support.routes import ROUTES
from support.small_runs import saved
from support.training import Run, Setup


def overflowed(setup):
    run = Run(setup).train(2)
    for param in run.optimizer.param_groups[1]["params"]:  # large ones and small ones
        param.grad = torch.zeros_like(param)
        getattr(param.grad, "_local_tensor", param.grad).view(-1)[:1] = 1e21
    run.optimizer.step()
    run.optimizer.zero_grad()
    assert run.train(1).weights().isfinite().all()
    return run


def check_resumes(layout, routes, folder):
    for name in ("torch.AdamW", "bnb.AdamW32bit"):
        run = overflowed(Setup(name, layout))
        folders = {route: saved(run, route, folder / name / route) for route in routes}
        schedule, expected = dict(run.scheduler.state_dict()), run.train(2).weights()
        for route in routes:
            resumed = Run(run.setup, seed=1)
            ROUTES[route].load(resumed, folders[route])
            resumed.scheduler.load_state_dict(schedule)
            assert torch.equal(resumed.train(2).weights(), expected)


def test_the_resume_is_exact(tmp_path):
    run_ranks(2, check_resumes, "fsdp2", ["dcp", "broadcast", "packed"], tmp_path)


@pytest.mark.parametrize("route", ["full", "packed"])
def test_optimizers_that_cannot_hold_infinity_train_on_too(route, tmp_path):
    run = overflowed(Setup("torch.AdamW"))
    assert run.optimizer.state[run.model.even.up.weight]["exp_avg_sq"].isinf().any()
    saved(run, route, tmp_path)
    assert tools.verify(tmp_path).problems == []
    assert tools.diff(tmp_path, tmp_path).identical
    for name in KINDS:
        moved = Run(Setup(name), seed=1)
        ROUTES[route].load(moved, tmp_path)
        assert (moved.train(3).weights() - run.weights()).abs().max() < 0.5, name
