"""Checkpoints as users have them: several models, wrappers, and objects of all kinds."""

import pathlib

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import fsdp_lowbit_state
from fsdp_lowbit_state import CheckpointError, tools


def trained(width=4):
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.BatchNorm1d(width))
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.randn(5, 4)).pow(3).sum().backward()
    optimizer.step()
    return model, optimizer


def assert_loads(folder, model, optimizer, width=4):
    for target in ("dcp", "packed"):
        new = trained(width)
        if target == "packed":
            fsdp_lowbit_state.load(folder / target, *new)
        state = dict(zip(("model", "optimizer"), get_state_dict(*new), strict=True))
        if target == "dcp":
            dcp.load(state, checkpoint_id=folder / target)
        weights, expected = get_state_dict(model, optimizer)
        found = (state["model"], state["optimizer"]["state"])
        torch.testing.assert_close(found, (weights, expected["state"]), rtol=0, atol=0)


def convert(saved, folder, **options):
    torch.save(saved, folder / "source.pt")
    assert tools.verify(folder / "source.pt").problems == []
    return [
        tools.convert(folder / "source.pt", folder / to, to=to, **options)
        for to in ("dcp", "packed")
    ]


def test_an_average_of_the_weights_is_not_taken_for_them(tmp_path):
    model, optimizer = trained()
    others = {"ema_model": trained()[0].state_dict(), "model": "a name"}
    saved = others | {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
    assert [done.left_out for done in convert(saved, tmp_path)] == [["model"], []]
    assert_loads(tmp_path, model, optimizer)


def test_each_optimizer_goes_with_its_own_model(tmp_path):
    pairs = {"g": trained(), "d": trained(width=6)}
    saved = {
        f"{kind}_{k}": pair[i].state_dict()
        for k, pair in pairs.items()
        for i, kind in enumerate("mo")
    }
    convert(saved, tmp_path, optimizer="o_d")
    assert_loads(tmp_path, *pairs["d"], width=6)
    tools.convert(tmp_path / "source.pt", tmp_path / "both", to="dcp")
    assert tools.diff(tmp_path / "source.pt", tmp_path / "both", optimizer="o_d").identical


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_wrappers_prefixes(prefix, tmp_path):
    model, optimizer = trained()
    state_dict = optimizer.state_dict()
    (group,) = state_dict["param_groups"]
    group["param_names"] = [prefix + name for name in group["param_names"]]
    convert({"model": model.state_dict(prefix=prefix), "optimizer": state_dict}, tmp_path)
    assert_loads(tmp_path, model, optimizer)


def test_weights_beside_the_optimizer_and_a_metadata_json_of_one_s_own(tmp_path):
    weights, optimizer = get_state_dict(*trained())
    weights["0.bias"][0] = torch.inf
    dcp.save(weights | {"optimizer": optimizer}, checkpoint_id=tmp_path)
    (tmp_path / "metadata.json").write_text("{}")
    (problem,) = tools.verify(tmp_path).problems
    assert (problem.what, problem.where) == ("Weights hold NaN or infinity", ("0.bias",))


def test_objects_as_keys_are_left_out(tmp_path):
    others = {"best": {pathlib.Path("a"): 1, pathlib.Path("b"): 2}, "seen": {range(1)}}
    for done in convert({"optimizer": trained()[1].state_dict(), **others}, tmp_path):
        assert done.left_out == ["best", "seen"]


def test_objects_among_the_settings_are_no_damage_but_do_not_convert(tmp_path):
    state_dict = trained()[1].state_dict()
    state_dict["param_groups"][0]["kind"] = range(3)
    torch.save(state_dict, tmp_path / "source.pt")
    assert tools.verify(tmp_path / "source.pt").ok
    with pytest.raises(CheckpointError, match="only code could rebuild"):
        tools.convert(tmp_path / "source.pt", tmp_path / "state.pt", to="torch")


def test_an_order_that_is_not_the_model_s_is_pointed_out(tmp_path):
    weights, optimizer = get_state_dict(*trained())
    for name, count in (("same", 0), ("reversed", 1)):
        torch.save({"model": weights, "optimizer": optimizer}, tmp_path / "source.pt")
        problems = tools.convert(tmp_path / "source.pt", tmp_path / name, to="torch").problems
        assert ["another order" in problem.what for problem in problems] == [True] * count
        optimizer["param_groups"][0]["params"].reverse()


@pytest.mark.parametrize("lost", ["model-00002-of-00002", "model-*", "adapter_model"])
def test_missing_weights_of_trainer(lost, tmp_path):
    torch.save(trained()[1].state_dict(), tmp_path / "optimizer.pt")
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    for name in ("model-00001-of-00002", "model-00002-of-00002", "adapter_model"):
        safetensors.torch.save_file({name: torch.ones(4, 4)}, tmp_path / f"{name}.safetensors")
    assert tools.verify(tmp_path).ok
    for path in tmp_path.glob(f"{lost}.safetensors"):
        path.write_bytes(path.read_bytes()[:-1]) if "adapter" in lost else path.unlink()
    assert not tools.verify(tmp_path).ok


def test_a_save_of_trainer_that_was_cut_short(tmp_path):
    torch.save(trained()[1].state_dict(), tmp_path / "optimizer.pt")
    for name in ("training_args.bin", "scheduler.pt"):
        torch.save({}, tmp_path / name)
    (problem,) = tools.verify(tmp_path).problems
    assert (problem.what, problem.is_error) == ("Trainer's trainer_state.json is missing", True)
    assert tools.verify(tmp_path / "optimizer.pt").ok


def test_names_that_repeat_between_groups_are_no_names(tmp_path):
    model, _ = trained()
    optimizer = torch.optim.AdamW([{"params": part.named_parameters()} for part in model])
    optimizer.step()
    convert(optimizer.state_dict(), tmp_path)
    (found,) = tools.inspect(tmp_path / "packed").optimizers
    assert (found.parameters_with_state, found.has_names) == (6, False)


def test_twins_are_told_apart_by_their_number_or_not_at_all(tmp_path):
    pairs, folder = [trained(), trained()], tmp_path / "accelerate"
    folder.mkdir()
    for suffix, (model, optimizer) in zip(("", "_1"), pairs, strict=True):
        safetensors.torch.save_file(model.state_dict(), folder / f"model{suffix}.safetensors")
        torch.save(optimizer.state_dict(), folder / f"optimizer{suffix}.bin")
    for target in ("dcp", "packed"):
        tools.convert(folder, tmp_path / target, to=target, optimizer="optimizer_1")
    assert_loads(tmp_path, *pairs[1])

    saved = {
        f"{k}{i}": x.state_dict()
        for i, pair in enumerate(pairs)
        for k, x in zip("mo", pair, strict=True)
    }
    convert(saved, tmp_path, optimizer="o1", overwrite=True)
    assert tools.inspect(tmp_path / "packed").weights == []


def test_the_state_of_other_algorithms_is_no_damage_and_keeps_its_settings(tmp_path):
    entry = {"row": torch.ones(67), "column": torch.ones(4), "picked": torch.ones(3).long()}
    optimizer = {"state": {0: entry}, "param_groups": [{"params": [0], "step": 500}]}
    (folder := tmp_path / "run" / "checkpoint_10").mkdir(parents=True)
    torch.save({"model": {"w": torch.ones(67, 4)}, "optimizer": optimizer}, folder / "state.pt")
    assert tools.convert(folder.parent, tmp_path / "state.pt", to="torch").problems == []
    torch.testing.assert_close(torch.load(tmp_path / "state.pt"), optimizer)


def test_nan_in_weights_whose_names_are_not_the_optimizer_s(tmp_path):
    model, optimizer = trained()
    (weights := model.state_dict(prefix="net."))["net.0.bias"][0] = torch.nan
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, tmp_path / "source.pt")
    assert tools.verify(tmp_path / "source.pt").problems[0].where == ("net.0.bias",)
