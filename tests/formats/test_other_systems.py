"""Checkpoints that other packages wrote convert to just the values that those packages held."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import fsdp_lowbit_state
from fsdp_lowbit_state import CheckpointError, make_fsdp_checkpointable, tools
from support.optimizers import OPTIMIZERS

FIXTURES = Path(__file__).parents[1] / "fixtures"
SOURCES = {path.parent.name: path for path in sorted(FIXTURES.glob("*/checkpoint*"))}
BUCKETS = SOURCES.pop("megatron-dp-reshardable")


def expected_state(name):
    expected = torch.load(FIXTURES / name / "expected.pt", weights_only=True)
    step = {"step": torch.tensor(float(expected["step"]))}
    return {key: step | moments for key, moments in expected["state"].items()}


def assert_equal(found, expected):
    found, expected = ({str(k): v for k, v in state.items()} for state in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", SOURCES)
def test_each_target_has_the_package_s_own_values(name, tmp_path):
    assert tools.verify(SOURCES[name]).problems == []
    for target in ("torch", "dcp", "packed"):
        tools.convert(SOURCES[name], tmp_path / target, to=target)
        assert tools.verify(tmp_path / target).problems == []
        assert tools.diff(SOURCES[name], tmp_path / target).identical

    state_dict = torch.load(tmp_path / "torch", weights_only=True, mmap=True)
    assert state_dict.keys() == {"state", "param_groups"}
    assert_equal(state_dict["state"], expected_state(name))
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "stock.pt")
    key = "optim" if name == "torchao-old-dcp" else "optimizer"
    assert_equal(torch.load(tmp_path / "stock.pt")[key]["state"], expected_state(name))


def optimizer_for(path, kind):
    saved = torch.load(path, weights_only=True)
    model = torch.nn.ParameterList()
    groups = []
    for group in saved["param_groups"]:
        own = [torch.nn.Parameter(saved["state"][key]["exp_avg"] * 0) for key in group["params"]]
        model.extend(own)
        groups.append({"params": own})
    return model, OPTIMIZERS[kind](groups, lr=123.0), saved


@pytest.mark.parametrize("name", SOURCES)
def test_plain_adamw_and_wrapped_optimizers_train_on_from_the_file(name, tmp_path):
    tools.convert(SOURCES[name], tmp_path / "state.pt", to="torch")
    for kind in ("torch.AdamW", "ao.AdamW8bit", "bnb.AdamW8bit"):
        model, optimizer, saved = optimizer_for(tmp_path / "state.pt", kind)
        if kind != "torch.AdamW":
            make_fsdp_checkpointable(optimizer)
        optimizer.load_state_dict(saved)
        for param in model:
            param.grad = torch.zeros_like(param)
        optimizer.step()
        assert {float(state["step"]) for state in optimizer.state.values()} == {4}
        # With no gradient, only the loaded momentum can have moved them, and at the loaded rate.
        assert all(0 < param.abs().max() < 1 for param in model)


@pytest.mark.parametrize("name", ["bitsandbytes-0.45", "colossalai-sharded", "torchao-old-4bit"])
def test_without_names_folders_load_in_order(name, tmp_path):
    kind = {"b": "bnb.AdamW8bit", "c": "torch.AdamW", "t": "ao.AdamW4bit"}[name[0]]
    for target in ("torch", "dcp", "packed"):
        done = tools.convert(SOURCES[name], tmp_path / target, to=target)
        assert any("no names" in note for note in done.notes)

    model, optimizer, _ = optimizer_for(tmp_path / "torch", kind)
    report = fsdp_lowbit_state.load(tmp_path / "packed", model, optimizer, weights="none")
    assert not report.requantized
    assert_equal(optimizer.state_dict()["state"], expected_state(name))

    _, optimizer, _ = optimizer_for(tmp_path / "torch", kind)
    dcp.load({"optimizer": make_fsdp_checkpointable(optimizer)}, checkpoint_id=tmp_path / "dcp")
    assert_equal(optimizer.state_dict()["state"], expected_state(name))


@pytest.mark.parametrize(
    ("name", "format", "library", "ranks", "precision"),
    [
        ("bitsandbytes-0.41-paged", "torch", "bitsandbytes", None, "8-bit, blocks of 2048"),
        ("bitsandbytes-0.45", "torch", "bitsandbytes", None, "8-bit, blocks of 256"),
        ("colossalai-sharded", "colossalai", None, None, "float32"),
        ("megatron-tp2", "megatron", None, 2, "float32"),
        ("torchao-old-4bit", "torch", "torchao", None, "4-bit, blocks of 128"),
        ("torchao-old-dcp", "dcp", "torchao", 2, "8-bit, blocks of 256"),
        ("torchao-old-fp8", "torch", "torchao", None, "fp8, blocks of 256"),
    ],
)
def test_inspect(name, format, library, ranks, precision):
    summary = tools.inspect(SOURCES[name])
    (optimizer,) = summary.optimizers
    assert (summary.format, summary.world_size) == (format, ranks)
    assert (optimizer.algorithm, optimizer.library, optimizer.step) == ("Adam", library, 3)
    assert optimizer.state[0].precision == precision
    moments = [x for entry in expected_state(name).values() for x in entry.values() if x.dim()]
    assert sum(amount.elements for amount in optimizer.state) == sum(x.numel() for x in moments)


def test_megatron_s_vectors_go_in_the_group_without_decay(tmp_path):
    tools.convert(SOURCES["megatron-tp2"], tmp_path / "state.pt", to="torch")
    decayed, undecayed = torch.load(tmp_path / "state.pt")["param_groups"]
    assert (decayed["wd_mult"], undecayed["wd_mult"]) == (1, 0)
    assert {"norm" in name for name in decayed["params"]} == {False}
    assert {"norm" in name for name in undecayed["params"]} == {True}


@pytest.mark.parametrize("further", [{"lr": 0.5}, {"is_expert_parallel": True}])
def test_megatron_s_further_groups_convert_only_with_the_same_settings(further, tmp_path):
    state = {"exp_avg": -torch.ones(4, 4), "exp_avg_sq": torch.ones(4, 4)}
    state = {f"optimizer.state.{key}.w": value for key, value in state.items()}
    dcp.save(state, checkpoint_id=(source := tmp_path / "iter_0000003"))
    group = {"lr": 0.1, "wd_mult": 1.0, "step": 3}
    groups = [group, group | {"wd_mult": 0.0}, group | further]
    torch.save({"optimizer": {"param_groups": groups}}, source / "common.pt")
    assert tools.verify(source).ok
    assert tools.diff(source, source).identical
    if "lr" in further:
        with pytest.raises(CheckpointError, match="does not save which parameters are in them"):
            tools.convert(source, tmp_path / "state.pt", to="torch")
    else:
        tools.convert(source, tmp_path / "state.pt", to="torch")
        assert torch.load(tmp_path / "state.pt")["param_groups"][0]["params"] == ["w"]


def test_megatron_s_buckets_are_recognised_but_not_converted(tmp_path):
    summary = tools.inspect(BUCKETS)
    assert "dp_reshardable" in summary.topology
    assert (summary.optimizers[0].step, summary.optimizers[0].has_names) == (3, False)
    assert tools.verify(BUCKETS).ok
    with pytest.raises(CheckpointError, match=r"save it again with .*fully-reshardable"):
        tools.convert(BUCKETS, tmp_path / "state.pt", to="torch")


def test_a_missing_shard_of_colossalai(tmp_path):
    shutil.copytree(SOURCES["colossalai-sharded"], copy := tmp_path / "copy")
    (copy / "pytorch_optim-00002.bin").unlink()
    (problem,) = tools.verify(copy).problems
    assert "pytorch_optim-00002.bin" in problem.what


def test_fused_adam_s_own_remainders_need_their_weights(tmp_path):
    master = torch.randn(5, 7)
    bits = master.view(torch.int32)
    weights = ((bits + 0x8000) >> 16).short().view(torch.bfloat16)
    entry = {"exp_avg": master / 9, "exp_avg_sq": master**2, "master_param": bits.short()}
    optimizer = {"state": {"w": entry}, "param_groups": [{"params": ["w"], "step": 7}]}
    torch.save({"model": {"w": weights}, "optimizer": optimizer}, tmp_path / "both.pt")
    tools.convert(tmp_path / "both.pt", tmp_path / "state.pt", to="torch")
    found = torch.load(tmp_path / "state.pt")["state"]["w"]
    assert torch.equal(found["master_param"], master)
    assert found["step"] == 7

    torch.save(optimizer, tmp_path / "alone.pt")
    assert tools.verify(tmp_path / "alone.pt").ok
    with pytest.raises(CheckpointError, match="remainders"):
        tools.convert(tmp_path / "alone.pt", tmp_path / "other.pt", to="torch")
