"""Two things that have different names in a checkpoint are never taken for one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import fsdp_lowbit_state
from fsdp_lowbit_state import CheckpointError, tools

BOTH = ["fc.weight", "module.fc.weight"]


def optimizer_state(values):
    state = {
        name: {"step": 1, "exp_avg": torch.full((2, 2), -value), "exp_avg_sq": torch.ones(2, 2)}
        for name, value in values.items()
    }
    return {"state": state, "param_groups": [{"params": [*state], "lr": 0.1}]}


def save(path, contents):
    torch.save(contents, path)
    return path


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("pair", [BOTH, ["fc.weight", "_forward_module.fc.weight"]])
def test_diff_compares_both_of_two_alike_names(pair, changed, prefix, tmp_path):
    values = dict(zip(pair, (1.0, 2.0), strict=True))
    a = save(tmp_path / "a.pt", optimizer_state(values))
    b = save(tmp_path / "b.pt", optimizer_state({prefix + k: v for k, v in values.items()}))
    assert tools.diff(a, b).identical

    values[pair[changed]] += 4
    save(b, optimizer_state({prefix + k: v for k, v in values.items()}))
    differences = [(x.parameter, x.largest) for x in tools.diff(a, b).moments if x.largest]
    assert differences == [(pair[changed], 4)]

    save(b, optimizer_state({pair[0]: 1.0}))
    assert tools.diff(a, b).unmatched == [f"{pair[1]!r} is only in A"]
    assert tools.diff(b, a).unmatched == [f"{pair[1]!r} is only in B"]


@pytest.mark.parametrize("name", BOTH)
def test_verify_pairs_each_parameter_with_its_own_weight(name, tmp_path):
    weights = {key: torch.ones(2, 2) for key in BOTH}
    weights[name][0, 0] = torch.inf
    saved = {"model": weights, "optimizer": optimizer_state(dict.fromkeys(BOTH, 1.0))}
    (problem,) = tools.verify(save(tmp_path / "a.pt", saved)).problems
    assert problem.where == (name,)


def model_with_a_part_called_module():
    fc, inner = (nn.Linear(2, 2, bias=False) for _ in range(2))
    return nn.ModuleDict({"fc": fc, "module": nn.ModuleDict({"fc": inner})})


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("trained", [BOTH, BOTH[:1], BOTH[1:]])
def test_a_part_called_module_keeps_its_name_and_its_state(trained, prefix, tmp_path):
    model, values = model_with_a_part_called_module(), dict(zip(trained, (1.0, 2.0), strict=False))
    state = optimizer_state({prefix + name: value for name, value in values.items()})
    state["param_groups"][0] |= {"betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
    source = save(tmp_path / "a.pt", {"model": model.state_dict(prefix=prefix), "optimizer": state})
    tools.convert(source, tmp_path / "state.pt", to="torch")
    assert list(torch.load(tmp_path / "state.pt")["state"]) == trained

    tools.convert(source, tmp_path / "packed", to="packed")
    new = model_with_a_part_called_module()
    optimizer = torch.optim.AdamW(map(new.get_parameter, trained))
    fsdp_lowbit_state.load(tmp_path / "packed", new, optimizer)
    torch.testing.assert_close(new.state_dict(), model.state_dict(), rtol=0, atol=0)
    for name, value in values.items():
        assert optimizer.state[new.get_parameter(name)]["exp_avg"][0, 0] == -value


def test_a_tied_weight_is_not_taken_for_one_with_an_alike_name(tmp_path):
    model, new = (model_with_a_part_called_module() for _ in range(2))
    for each in (model, new):
        each["head"] = nn.Linear(2, 2, bias=False)
    model["module"]["fc"].weight = model["head"].weight
    saved = {"model": model.state_dict(), "optimizer": optimizer_state({"head.weight": 1.0})}
    tools.convert(save(tmp_path / "a.pt", saved), tmp_path / "packed", to="packed")
    fsdp_lowbit_state.load(tmp_path / "packed", new)
    torch.testing.assert_close(new.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_numbered_state_goes_to_both_of_two_alike_names(tmp_path):
    state = optimizer_state({0: 1.0, 1: 2.0})
    state["param_groups"][0] |= {"betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
    tools.convert(save(tmp_path / "a.pt", state), tmp_path / "packed", to="packed")
    optimizer = torch.optim.AdamW((model := model_with_a_part_called_module()).parameters())
    fsdp_lowbit_state.load(tmp_path / "packed", model, optimizer, weights="none")
    assert [optimizer.state[p]["exp_avg"][0, 0] for p in model.parameters()] == [-1, -2]


def test_a_number_and_its_text_as_keys_of_the_state(tmp_path):
    source = save(tmp_path / "a.pt", optimizer_state({0: 1.0, "0": 2.0}))
    with pytest.raises(CheckpointError, match="both 0 and '0'"):
        tools.diff(source, source)


@pytest.mark.parametrize(
    ("to", "others"),
    [
        ("dcp", {"a.b": 1, "a": {"b": 2}}),
        ("dcp", {"a": {0: torch.ones(1), "0": torch.zeros(1)}}),
        ("packed", {0: "one", "0": "another"}),
    ],
)
def test_entries_that_would_get_one_key_are_refused(to, others, tmp_path):
    source = save(tmp_path / "a.pt", {"optimizer": optimizer_state({"w": 1.0}), **others})
    with pytest.raises(CheckpointError, match="Two entries would both be saved as"):
        tools.convert(source, tmp_path / "out", to=to)
    assert list(tmp_path.iterdir()) == [source]


def test_a_parameter_in_two_files_of_colossalai(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures/colossalai-sharded/checkpoint"
    shutil.copytree(fixture, copy := tmp_path / "copy")
    index = json.loads((copy / "pytorch_optim.bin.index.json").read_text())
    first, *_, last = (copy / name for name in index["weight_map"].values())
    torch.save(torch.load(last) | torch.load(first), last)
    (problem,) = tools.verify(copy).problems
    assert "which the index puts in another file" in problem.what


def test_an_order_that_would_swap_moments_unnoticed_is_refused(tmp_path):
    weights = {name: torch.ones(2, 2) for name in ("block.weight", "head.weight")}
    state = optimizer_state({"head.weight": 1.0, "block.weight": 2.0})  # as FSDP1 lists them
    source = save(tmp_path / "a.pt", {"model": weights, "optimizer": state})
    with pytest.raises(CheckpointError, match=r"another order.*dcp or packed"):
        tools.convert(source, tmp_path / "state.pt", to="torch")
    assert tools.convert(source, tmp_path / "dcp", to="dcp").problems == []

    # `param_names` is in the order of the optimizer itself, which is the one that loads.
    state = optimizer_state({0: 1.0, 1: 2.0})
    state["param_groups"][0]["param_names"] = ["head.weight", "block.weight"]
    save(source, {"model": weights, "optimizer": state})
    assert tools.convert(source, tmp_path / "state.pt", to="torch").problems == []
