"""``dcp.load`` brings back all that was saved, and not only what a new optimizer shows."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from fsdp_lowbit_state import InvalidStateError, make_fsdp_checkpointable
from support.ranks import run_ranks
from support.routes import ROUTES
from support.small_runs import (
    CASES,
    SmallRun,
    assert_same_state,
    assert_trains_alike,
    for_each_case,
    saved,
)

TEMPLATES = {
    "fsdp2": ["dcp", "dcp-flatten", "dcp-offload", "stateful"],
    "fsdp1": ["dcp", "dcp-flatten", "fsdp1-sharded"],
    "fsdp1-flat": ["dcp", "fsdp1-sharded"],
}
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def adamw(a, b, c, **options):
    return torch.optim.AdamW(a + b + c, **options)


def check_all_comes_back(layout, route, folder):
    run = SmallRun(partial(adamw, maximize=True), layout)
    torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
    run.train().optimizer.param_groups[0] |= {"lr": 1e-4, "phase": {"name": "cooldown"}}
    resumed = SmallRun(adamw, layout, seed=1)
    for each in (run, resumed):
        each.layers[1].requires_grad_(False)
    ROUTES[route].load(resumed, saved(run, route, folder))

    for key in ("maximize", "lr", "initial_lr", "phase"):
        assert resumed.settings(key) == run.settings(key)
    for each in (run, resumed):
        each.layers[1].requires_grad_(True)
    assert_trains_alike(resumed, run)


def test_frozen_parameters_and_settings_that_the_template_lacks(tmp_path):
    run_ranks(2, for_each_case, check_all_comes_back, tmp_path, TEMPLATES)


def check_no_gradient_yet(layout, route, folder):
    for index, kind in enumerate((torch.optim.AdamW, torch.optim.NAdam)):
        run, resumed = (SmallRun(lambda a, b, c, x=kind: x(a + b + c), layout, n) for n in (0, 1))
        run.layers[0].requires_grad_(False)
        ROUTES[route].load(resumed.train(), saved(run.train(), route, folder / str(index)))
        assert not any(param in resumed.optimizer.state for param in resumed.layers[0].parameters())
        run.layers[0].requires_grad_(True)
        assert_trains_alike(resumed, run)


def test_a_parameter_that_was_saved_without_state_gets_none(tmp_path):
    cases = {"fsdp2": ["dcp", "dcp-flatten", "stateful"], "fsdp1": ["dcp"], "fsdp1-flat": ["dcp"]}
    run_ranks(2, for_each_case, check_no_gradient_yet, tmp_path, cases)


@pytest.mark.parametrize("route", ["dcp", "stateful"])
def test_a_parameter_that_was_not_saved_at_all_is_refused(route, tmp_path):
    run, grown = SmallRun(lambda a, b, c: torch.optim.AdamW(a + b)).train(), SmallRun(adamw)
    with pytest.raises(InvalidStateError, match=r"lacks 2 of|hold \[6\] parameters"):
        ROUTES[route].load(grown, saved(run, route, tmp_path))


def check_a_missing_group(layout, route, folder):
    run = SmallRun(lambda a, b, c: torch.optim.AdamW([{"params": a + b}, {"params": c}]), layout)
    resumed = SmallRun(lambda a, b, c: torch.optim.AdamW(a + b), layout, seed=1)
    with pytest.raises(InvalidStateError, match="state for 2 parameters that the optimizer does"):
        ROUTES[route].load(resumed, saved(run.train(), route, folder))
    assert not resumed.optimizer.state


def test_a_group_that_was_not_rebuilt_is_refused(tmp_path):
    cases = CASES | {"fsdp2": [*CASES["fsdp2"], "stateful"]}
    run_ranks(2, for_each_case, check_a_missing_group, tmp_path, cases)


def load(run, folder, options=None, **how):
    state = {"optim": get_optimizer_state_dict(run.model, run.optimizer, options=options)}
    dcp.load(state, checkpoint_id=folder, **how)
    set_optimizer_state_dict(run.model, run.optimizer, state["optim"], options=options)


@pytest.mark.parametrize("route", ["dcp", "dcp-flatten"])
def test_a_partial_load_may_drop_and_add_parameters(route, tmp_path):
    run = SmallRun(lambda a, b, c: torch.optim.AdamW(a + b, lr=0.5)).train()
    other = SmallRun(lambda a, b, c: torch.optim.AdamW([{"params": b}, {"params": c}], lr=0.1))
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    load(other, saved(run, route, tmp_path), ROUTES[route].options, planner=planner)
    assert other.settings("lr") == [0.5, 0.1]
    assert [int(entry["step"]) for entry in other.state().values()] == [2, 2, 0, 0]


def check_ranks_with_their_own_parameters(folder):
    def stage(seed):
        return SmallRun(
            lambda a, b, c: torch.optim.AdamW(b + c if dist.get_rank() else a), seed=seed
        )

    run, resumed = stage(0).train(), stage(1)
    state = get_optimizer_state_dict(run.model, run.optimizer, options=FLAT)
    dcp.save({"optim": state}, checkpoint_id=folder)
    load(resumed, folder, FLAT)
    assert_same_state(resumed, run)


def test_state_that_another_rank_loads_is_not_left_over(tmp_path):
    run_ranks(2, check_ranks_with_their_own_parameters, tmp_path)


@pytest.mark.parametrize("options", [None, FLAT])
def test_a_protected_optimizer_beside_another(options, tmp_path):
    def build(seed):
        run = SmallRun(lambda a, b, c: torch.optim.RMSprop(a), seed=seed, wrap=False)
        rest = [*run.layers[1].parameters(), *run.layers[2].parameters()]
        return run.model, [run.optimizer, make_fsdp_checkpointable(torch.optim.AdamW(rest))]

    (model, optimizers), (other, targets) = build(0), build(1)
    model(torch.ones(6)).backward()
    for optimizer in optimizers:
        optimizer.step()
    dcp.save(get_optimizer_state_dict(model, optimizers, options=options), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(other, targets, options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, targets, state, options=options)
    for target, source in zip(targets, optimizers, strict=True):
        found, expected = (x.state_dict()["state"] for x in (target, source))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [None, FLAT])
def test_folders_whose_groups_have_only_the_portable_settings(options, tmp_path):
    """As version 0.2.0 wrote them. They say nothing of ``maximize`` unless it was on."""
    run = SmallRun(adamw).train()
    state = get_optimizer_state_dict(run.model, run.optimizer, options=options)
    portable = ("lr", "betas", "eps", "weight_decay", "amsgrad", "params")
    if options:
        state = {k: x for k, x in state.items() if k.startswith("state") or k.endswith(portable)}
    else:
        state["param_groups"] = [{key: state["param_groups"][0][key] for key in portable}]
    dcp.save({"optim": state}, checkpoint_id=tmp_path)

    resumed = SmallRun(partial(adamw, maximize=True, foreach=True), seed=1)
    load(resumed, tmp_path, options)
    assert (resumed.settings("maximize"), resumed.settings("foreach")) == ([False], [True])
    assert_same_state(resumed, run)


def test_the_user_s_own_keys_in_the_state(tmp_path):
    run, resumed = SmallRun(adamw).train(), SmallRun(adamw)
    run.optimizer.state["tokens"] = 99
    ROUTES["stateful"].load(resumed, saved(run, "stateful", tmp_path))
    assert resumed.optimizer.state["tokens"] == 99


def test_an_optimizer_that_is_not_protected_loads_as_it_did(tmp_path):
    """Also tells us when DCP reads more than its template, and our amendment can go."""
    folder = saved(SmallRun(adamw, wrap=False).train(), "stateful", tmp_path)
    protected, bare = SmallRun(adamw), SmallRun(adamw, wrap=False)
    for run in (protected, bare):
        ROUTES["stateful"].load(run, folder)
    assert (len(protected.optimizer.state), len(bare.optimizer.state)) == (6, 0)
