"""State in the groups, and under keys of ``optimizer.state`` that are not parameters."""

from unittest import mock

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from fsdp_lowbit_state import InvalidStateError, load, save
from fsdp_lowbit_state.tensors.sharding import local
from support.any_optimizer import TABLE, Row, Run, check_resume
from support.ranks import run_ranks
from support.routes import ROUTES


class Adapting(torch.optim.Optimizer):
    """Keeps a value in one ``place``. It depends on this rank's gradients if ``is_local``."""

    def __init__(self, params, place, is_local, lr=0.01):
        super().__init__(params, {"lr": lr})
        self.place, self.is_local = place, is_local

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        params = [param for param in group["params"] if param.grad is not None]
        size = sum(float(local(x.grad).abs().sum()) for x in params) if self.is_local else 1.0
        factor = 1 / (1 + size / 100)
        if self.place == "rate":
            group["lr"] *= factor
        elif self.place == "group":
            factor = group["scale"] = group.get("scale", torch.ones(1)) * factor
        else:
            factor = self.state["scale"] = self.state.get("scale", torch.ones(1)) * factor
        for param in params:
            param.sub_(param.grad, alpha=group["lr"] * float(factor))


def adapting(place, is_local):
    return Row(lambda model: Adapting(model.parameters(), place, is_local))


def library(name):
    return Row(lambda model: getattr(pytorch_optimizer, name)(model.parameters()))


ROWS = {name: library(name) for name in ("DAdaptAdam", "Prodigy", "ASGD", "MADGRAD", "SPAM")}
for place in ("rate", "group", "state"):
    ROWS |= {f"local {place}": adapting(place, True), f"equal {place}": adapting(place, False)}
with_rows = mock.patch.dict(TABLE, ROWS)


def resume(name, layout, routes, folder):
    with with_rows:
        for route in routes:
            try:
                check_resume(name, layout, route, folder / route)
            except BaseException as error:
                raise AssertionError(route) from error


@pytest.mark.parametrize(
    ("name", "layout", "routes"),
    [
        ("DAdaptAdam", "fsdp1", ["packed", "dcp", "fsdp1-rank0"]),
        ("Prodigy", "fsdp1-flat", ["packed", "fsdp1-sharded", "broadcast"]),
        ("ASGD", "fsdp1", ["packed", "dcp", "full"]),
        ("MADGRAD", "single", ["dcp-flatten", "full-flatten", "dcp"]),
        ("MADGRAD", "fsdp1", ["dcp", "dcp-flatten", "fsdp1-rank0"]),
        ("SPAM", "single", ["dcp-flatten"]),
        ("SPAM", "fsdp1-flat", ["dcp", "fsdp1-full"]),
        ("local rate", "fsdp2", ["packed", "dcp", "broadcast"]),
        ("local group", "fsdp2", ["packed", "dcp", "dcp-flatten"]),
        ("local state", "fsdp2", ["packed", "dcp", "dcp-flatten", "broadcast"]),
        ("local state", "fsdp1", ["packed", "dcp", "full"]),
    ],
)
def test_each_rank_gets_its_own_values_back(name, layout, routes, tmp_path):
    run_ranks(1 if layout == "single" else 2, resume, name, layout, routes, tmp_path)


def values_of(run):
    (group,) = run.optimizer.param_groups
    return [
        float(x) for x in (group["lr"], group.get("scale", 0), run.optimizer.state.get("scale", 0))
    ]


def reshard(name, first, second, route, folder):
    with with_rows:
        saving, loading = Run(name, first).train(3), Run(name, second, seed=1)
    ROUTES[route].save(saving, folder)
    ROUTES[route].load(loading, folder)
    assert values_of(loading) == values_of(saving)


@pytest.mark.parametrize(
    ("place", "first", "second", "route"),
    [
        ("rate", "fsdp1", "fsdp2", "dcp"),
        ("group", "fsdp1", "ddp", "dcp"),
        ("state", "fsdp1", "fsdp2", "dcp"),
        ("state", "ddp", "fsdp1", "dcp"),
        ("state", "ddp", "fsdp1", "dcp-flatten"),
        ("state", "ddp", "fsdp1", "packed"),
    ],
)
def test_equal_values_are_copied_to_another_layout(place, first, second, route, tmp_path):
    run_ranks(2, reshard, f"equal {place}", first, second, route, tmp_path)


def refuse(name, key, folder):
    with pytest.raises(InvalidStateError, match=f"'{key}' belongs to the shard"):
        reshard(name, "fsdp1", "ddp", "dcp", folder)


@pytest.mark.parametrize(
    ("place", "key"), [("rate", "counter:lr"), ("group", "counter:scale"), ("state", "state:scale")]
)
def test_differing_values_are_refused_by_name_on_another_layout(place, key, tmp_path):
    run_ranks(2, refuse, f"local {place}", key, tmp_path)


def edit_the_rate(layout):
    with with_rows:
        run = Run("equal rate", layout).train(2)
    options = StateDictOptions(full_state_dict=True)
    state_dict = get_optimizer_state_dict(run.model, run.optimizer, options=options)
    state_dict["param_groups"][0]["lr"] = 0.5
    set_optimizer_state_dict(run.model, run.optimizer, state_dict, options=options)
    assert run.optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_an_edit_of_a_saved_rate_counts(layout):
    run_ranks(2, edit_the_rate, layout)


def test_a_plain_state_dict_keeps_other_keys_in_place():
    with with_rows:
        optimizer = Run("MADGRAD", "single").train(2).optimizer
    assert optimizer.state_dict()["state"]["k"].tolist() == [2]


def load_packed_elsewhere(folder):
    with with_rows:
        saving, loading = Run("DAdaptAdam", "fsdp1").train(3), Run("DAdaptAdam", "ddp", seed=1)
    save(folder, saving.model, saving.optimizer)
    with pytest.warns(UserWarning, match="differed between the ranks"):
        assert load(folder, loading.model, loading.optimizer).from_first_replica


def test_a_packed_load_on_another_layout_reports_groups_that_differed(tmp_path):
    run_ranks(2, load_packed_elsewhere, tmp_path)


def resume_with_a_key_of_the_user_s(layout, routes, folder):
    row = Row(lambda model: torch.optim.AdamW(model.parameters()))
    for route in routes:
        with mock.patch.dict(TABLE, AdamW=row):
            saving, loading = Run("AdamW", layout).train(2), Run("AdamW", layout, seed=1)
        saving.optimizer.state["tokens"] = 99
        (folder / route).mkdir(exist_ok=True)
        ROUTES[route].save(saving, folder / route)
        dist.barrier()
        ROUTES[route].load(loading, folder / route)
        assert loading.optimizer.state["tokens"] == 99, route


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_the_user_s_keys_beside_portable_state(layout, tmp_path):
    routes = ["dcp", "dcp-flatten", "broadcast"]
    run_ranks(2, resume_with_a_key_of_the_user_s, layout, routes, tmp_path)
