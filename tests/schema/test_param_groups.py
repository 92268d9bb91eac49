"""Groups keep their keys and their settings, also where they are not the saved ones."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from fsdp_lowbit_state import InvalidStateError, make_fsdp_checkpointable
from fsdp_lowbit_state.schema.param_groups import regroup
from support.optimizers import OPTIMIZERS
from support.ranks import run_ranks
from support.routes import ROUTES
from support.small_runs import CASES, SmallRun, assert_same_state, for_each_case, saved


def test_the_parts_of_a_split_group_keep_what_sets_them_apart():
    saved = {"lr": torch.tensor(0.5), "weight_decay": 0.1, "params": ["a", "b"]}
    live = [{"lr": 1.0, "weight_decay": decay, "params": []} for decay in (0.1, 0, 0.2)]
    assert regroup(live, [[saved], [saved], []]) == [
        {"lr": 0.5, "weight_decay": 0.1},
        {"lr": 0.5, "weight_decay": 0},
        {"lr": 1.0, "weight_decay": 0.2},
    ]
    assert [x["weight_decay"] for x in regroup(live[:2], [[saved], [dict(saved)]])] == [0.1, 0.1]


def test_groups_that_no_settings_fit_are_refused():
    slow, fast = {"lr": torch.tensor(0.5)}, {"lr": torch.tensor(1.0)}
    assert regroup([fast], [[slow, {"lr": 0.5}]]) == [slow]
    with pytest.raises(InvalidStateError, match=r"group 0.*different settings for \['lr'\]"):
        regroup([fast], [[slow, fast]])
    with pytest.raises(InvalidStateError, match=r"group 0.*now differ in \['lr'\]"):
        regroup([slow, fast], [[slow], [slow]])


def adamw(*groups, **options):
    return torch.optim.AdamW(
        [x if isinstance(x, dict) else {"params": x} for x in groups], **options
    )


def one_group(a, b, c):
    return adamw(a + b + c, weight_decay=0.1)


def two_groups(a, b, c):
    return adamw(a + c, {"params": b, "weight_decay": 0.0}, weight_decay=0.1)


def check_regrouping(layout, route, folder):
    whole = SmallRun(one_group, layout).train()
    whole.optimizer.param_groups[0]["lr"] = 0.5
    split = SmallRun(two_groups, layout, seed=1)
    ROUTES[route].load(split, saved(whole, route, folder / "whole"))
    assert (split.settings("weight_decay"), split.settings("lr")) == ([0.1, 0], [0.5, 0.5])
    assert_same_state(split, whole)

    joined = SmallRun(one_group, layout)
    with pytest.raises(InvalidStateError, match=r"different settings for \['weight_decay'\]"):
        ROUTES[route].load(joined, saved(split, route, folder / "split"))
    assert not joined.optimizer.state

    # Groups that have come to agree were still two, and follow their parameters in any order.
    split.optimizer.param_groups[0]["weight_decay"] = 0.0
    swapped = SmallRun(lambda a, b, c: adamw({"params": b, "weight_decay": 0.3}, c + a), layout)
    ROUTES[route].load(swapped, saved(split, route, folder / "agreed"))
    assert swapped.settings("weight_decay") == [0, 0]
    assert_same_state(swapped, whole)


def test_groups_may_be_split_and_reordered_but_not_joined_across_settings(tmp_path):
    run_ranks(2, for_each_case, check_regrouping, tmp_path)


def check_empty_groups(layout, route, folder):
    for index, kind in enumerate((torch.optim.AdamW, torch.optim.RMSprop)):

        def build(a, b, c, kind=kind):
            return kind([{"params": part} for part in ([], a + b, [], c, [])])

        run, resumed = SmallRun(build, layout).train(), SmallRun(build, layout, seed=1)
        for group, rate in zip(run.optimizer.param_groups, (0.1, 0.2, 0.3, 0.4, 0.5), strict=True):
            group["lr"] = rate
        ROUTES[route].load(resumed, saved(run, route, folder / str(index)))
        step = 2 if "flatten" in route else 1  # which keeps nothing of an empty group
        assert resumed.settings("lr")[step - 1 :: step] == run.settings("lr")[step - 1 :: step]
        assert_same_state(resumed, run)


def test_empty_groups_load_on_every_route(tmp_path):
    cases = {layout: [*routes, "per-rank", "packed"] for layout, routes in CASES.items()}
    cases["fsdp2"].append("stateful")
    run_ranks(2, for_each_case, check_empty_groups, tmp_path, cases)


def test_lora_plus():
    def build():
        base = torch.nn.Sequential(torch.nn.Linear(4, 4))
        model = get_peft_model(base, LoraConfig(target_modules=["0"]))
        optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=1, loraplus_lr_ratio=4)
        return model, make_fsdp_checkpointable(optimizer)

    (model, optimizer), target = build(), build()
    assert [len(group["params"]) for group in optimizer.param_groups].count(0) == 2
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    set_optimizer_state_dict(*target, get_optimizer_state_dict(model, optimizer))
    torch.testing.assert_close(target[1].state_dict(), optimizer.state_dict(), rtol=0, atol=0)


def test_each_of_several_optimizers_gets_its_own_empty_groups():
    def build():
        run = SmallRun(lambda a, b, c: adamw([], a))
        second = adamw([], [*run.layers[1].parameters(), *run.layers[2].parameters()])
        return run.train().model, [run.optimizer, make_fsdp_checkpointable(second)]

    (model, optimizers), (other, targets) = build(), build()
    for optimizer, rate in zip(optimizers, (0.1, 0.2), strict=True):
        optimizer.param_groups[0]["lr"] = rate
    state_dict = get_optimizer_state_dict(model, optimizers)
    for target in targets:  # one at a time, as torch allows
        set_optimizer_state_dict(other, target, state_dict)
    assert [target.param_groups[0]["lr"] for target in targets] == [0.1, 0.2]


def named(kind, *order, rename=str):
    def build(*layers):
        fields = ("weight", "bias")
        return kind(
            [(rename(f"{i}.{fields[n]}"), p) for i in order for n, p in enumerate(layers[i])]
        )

    return build


@pytest.mark.parametrize("is_keyed_by_name", [True, False])
@pytest.mark.parametrize("kind", [OPTIMIZERS["bnb.AdamW8bit"], torch.optim.RMSprop])
def test_an_optimizer_with_names_loads_by_name(kind, is_keyed_by_name):
    run = SmallRun(named(kind, 0, 1, 2)).train()
    state_dict = run.optimizer.state_dict()
    if is_keyed_by_name:
        state_dict = get_optimizer_state_dict(run.model, run.optimizer)
        del state_dict["param_groups"][0]["param_names"]

    swapped = SmallRun(named(kind, 1, 0, 2, rename="module.{}".format))
    names = copy.deepcopy(swapped.settings("param_names"))
    swapped.optimizer.load_state_dict(state_dict)
    assert_same_state(swapped, run)
    assert swapped.settings("param_names") == names

    renamed = SmallRun(named(kind, 0, 1, 2, rename="encoder.{}".format))
    renamed.optimizer.load_state_dict(state_dict)  # by order, as in torch
    assert_same_state(renamed, run)

    doubtful = SmallRun(named(kind, 1, 0, 2, rename=lambda name: name.replace("2", "head")))
    with pytest.raises(InvalidStateError, match=r"'0.weight'.*neither by name nor by order"):
        doubtful.optimizer.load_state_dict(state_dict)


def check_names_in_another_order(layout, route, folder):
    run = SmallRun(named(torch.optim.AdamW, 0, 1, 2), layout).train()
    swapped = SmallRun(named(torch.optim.AdamW, 1, 0, 2), layout)
    ROUTES[route].load(swapped, saved(run, route, folder))
    assert_same_state(swapped, run)


def test_saved_names_do_not_undo_the_matching_by_the_model_s_names(tmp_path):
    cases = {"fsdp2": ["dcp", "dcp-flatten", "stateful"], "fsdp1": ["dcp", "fsdp1-full"]}
    run_ranks(2, for_each_case, check_names_in_another_order, tmp_path, cases)


class FlatByOwnNames:
    """Flattens by ``param_names`` and rebuilds by the live keys, as torchtitan 0.5 does."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        state_dict, flat = self.optimizer.state_dict(), {}
        for group in state_dict["param_groups"]:
            for index, name in zip(group.pop("params"), group.pop("param_names"), strict=True):
                flat |= {f"state.{name}.{k}": x for k, x in state_dict["state"][index].items()}
                flat |= {f"param_groups.{name}.{key}": value for key, value in group.items()}
        return flat

    def load_state_dict(self, flat):
        (live,) = self.optimizer.param_groups
        names, keys = live["param_names"], live.keys() - {"params", "param_names"}
        group = {key: flat[f"param_groups.{names[0]}.{key}"] for key in keys}
        state = {
            index: {key: flat[f"state.{name}.{key}"] for key in self.optimizer.state[param]}
            for index, (name, param) in enumerate(zip(names, live["params"], strict=True))
        }
        self.optimizer.load_state_dict(
            {"state": state, "param_groups": [group | {"params": [*state]}]}
        )


@pytest.mark.parametrize("source", ["torch.AdamW", "ao.AdamW8bit"])
def test_a_trainer_that_walks_the_live_groups(source, tmp_path):
    """torchao's groups have only the portable keys, as all had in the folders of version 0.2.0."""
    run = SmallRun(named(OPTIMIZERS[source], 0, 1, 2)).train(3)
    dcp.save({"optimizer": FlatByOwnNames(run.optimizer)}, checkpoint_id=tmp_path)
    resumed = SmallRun(named(torch.optim.AdamW, 0, 1, 2), seed=1).train(1)
    resumed.optimizer.param_groups[0] |= {"maximize": True, "foreach": False}
    dcp.load({"optimizer": FlatByOwnNames(resumed.optimizer)}, checkpoint_id=tmp_path)
    assert_same_state(resumed, run)
    assert resumed.settings("maximize") == resumed.settings("foreach") == [False]


def test_a_parameter_that_was_not_saved_is_refused_unless_asked_for():
    run = SmallRun(lambda a, b, c: adamw(a + b)).train()
    grown, state_dict = SmallRun(one_group), get_optimizer_state_dict(run.model, run.optimizer)
    with pytest.raises(InvalidStateError, match=r"lacks 2 .*'2.weight'.*strict=False"):
        set_optimizer_state_dict(grown.model, grown.optimizer, state_dict)
    options = StateDictOptions(strict=False)
    set_optimizer_state_dict(grown.model, grown.optimizer, state_dict, options=options)
    assert len(grown.optimizer.state) == 4
