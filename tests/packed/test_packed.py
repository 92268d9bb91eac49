"""Packed checkpoints resume exactly, hold what they are given, and are small."""

import json
import random
import re
from pathlib import Path
from unittest import mock

import bitsandbytes as bnb
import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from fsdp_lowbit_state import (
    CheckpointError,
    InvalidStateError,
    LowBitStateError,
    PackedReader,
    latest,
    load,
    save,
    tools,
)
from fsdp_lowbit_state.packed.format import datafile
from fsdp_lowbit_state.tensors.codecs import Codec
from support.optimizers import CANNOT_STEP, KINDS, OPTIMIZERS, ORDINARY
from support.ranks import run_ranks
from support.resume import check_each
from support.routes import ROUTES
from support.sampling import slow
from support.training import LAYOUTS, Run, Setup, mesh_1d, mesh_2d


def data_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def check_without_encoding(setups, route, folder, **options):
    with mock.patch.object(Codec, "encode", side_effect=AssertionError("it requantized")):
        check_each(setups, route, folder, **options)


@pytest.mark.parametrize("layout", ["single", *map(slow, ["fsdp1", "fsdp1-flat", "fsdp2"])])
def test_every_optimizer(layout, device, tmp_path):
    setups = [Setup(name, layout, device=device) for name in OPTIMIZERS if name not in CANNOT_STEP]
    if layout == "single":
        check_without_encoding(setups, "packed", tmp_path)
    else:
        run_ranks(2, check_without_encoding, setups, "packed", tmp_path, timeout=180)


@pytest.mark.sample
@pytest.mark.parametrize("route", ["packed", "packed-async"])
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "single"])
def test_every_layout(layout, route, rank_device, tmp_path):
    world_size = 4 if layout.endswith(("hsdp", "tp")) else 3 if route == "packed" else 2
    setups = [Setup(name, layout, device=rank_device) for name in KINDS[:3]]
    setups.append(Setup("bnb.AdEMAMix8bit", layout, torch.bfloat16, rank_device))
    run_ranks(world_size, check_without_encoding, setups, route, tmp_path)


@pytest.mark.parametrize("layout", [slow("fsdp1"), "fsdp1-flat", slow("fsdp2")])
def test_ordinary_optimizers_and_saving_before_the_first_step(layout, tmp_path):
    run_ranks(2, check_each, [Setup(name, layout) for name in ORDINARY], "packed", tmp_path)
    run_ranks(2, check_each, [Setup("ao.AdamW8bit", layout)], "packed", tmp_path, at=0)


def load_after_validating(layout, folder):
    saving, resumed = (
        Run(Setup("torch.AdamW", layout)).train(2),
        Run(Setup("torch.AdamW", layout), 1),
    )
    tokens = torch.zeros(1, 3, dtype=torch.long)
    with torch.no_grad():  # leaves the root's gathered weights in place
        expected, _ = saving.model(tokens), resumed.model(tokens)
    save(folder, saving.model, saving.optimizer)
    load(folder, resumed.model, resumed.optimizer)
    assert torch.equal(resumed.model(tokens), expected)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-flat", "fsdp2"])
def test_a_load_after_a_forward_pass_takes_effect(layout, tmp_path):
    run_ranks(2, load_after_validating, layout, tmp_path)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("ao.AdamW8bit", 2.05), ("ao.AdamWFp8", 2.05), ("bnb.AdamW8bit", 2.05), ("ao.AdamW4bit", 1.1)],
)
def test_bytes_per_parameter(name, limit, tmp_path):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    optimizer = OPTIMIZERS[name](model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    save(tmp_path, model, optimizer)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert limit - 0.05 < size / (4 * 512 * 512) - 4 <= limit
    assert load(tmp_path, model, optimizer).low_bit_fraction == 1


def save_without_gathering(layout, folder):
    run = Run(Setup("torch.AdamW", layout)).train(5)
    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with mock.patch.object(dist, gather, side_effect=AssertionError("it gathered")):
        save(folder, run.model, run.optimizer)


@pytest.mark.parametrize(
    "layout", ["ddp", slow("fsdp1"), "fsdp1-hsdp", slow("fsdp2-hsdp"), slow("fsdp2-tp")]
)
def test_replicas_are_written_once_and_the_ranks_share_the_work(layout, tmp_path):
    save_without_gathering("single", tmp_path / "alone")
    run_ranks(4, save_without_gathering, layout, tmp_path / "shared")
    assert data_bytes(tmp_path / "shared") == pytest.approx(
        data_bytes(tmp_path / "alone"), rel=0.03
    )
    sizes = [path.stat().st_size for path in (tmp_path / "shared").glob("*.safetensors")]
    assert max(sizes) < 0.5 * sum(sizes)


def bytes_read(folder, is_saving):
    model = fully_shard(nn.Linear(1024, 6000), mesh=mesh_1d("cpu"))
    if is_saving:
        return save(folder, model)
    with mock.patch.object(datafile, "_checksums", wraps=datafile._checksums) as checksums:
        load(folder, model)
    return sum(len(call.args[0]) for call in checksums.call_args_list)


def test_each_rank_reads_little_more_than_it_needs(tmp_path):
    run_ranks(2, bytes_read, tmp_path, True)
    for read in run_ranks(3, bytes_read, tmp_path, False):
        assert 1 <= read / (2000 * 1025 * 4) < 1.1


def whole_blocks(name, layout, folder):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(384, 1024, bias=False) for _ in range(2)))
    if layout == "fsdp1":
        model = FSDP(model, use_orig_params=True, device_id=torch.device("cpu"))
    elif layout == "fsdp2":
        fully_shard(model, mesh=mesh_1d("cpu"))
    optimizer = OPTIMIZERS[name](model.parameters())
    if previous := latest(folder):
        with mock.patch.object(Codec, "encode", side_effect=AssertionError("it requantized")):
            assert not load(previous, model, optimizer).requantized
    else:
        for param in model.parameters():
            param.grad = param.detach().sin()
        optimizer.step()
    save(folder / f"{layout}-{dist.get_world_size()}", model, optimizer)


@pytest.mark.parametrize("name", ["ao.AdamW4bit", "bnb.AdamW8bit"])
def test_whole_blocks_are_copied_to_another_layout(name, tmp_path):
    for layout, ranks in [("whole", 1), ("fsdp2", 4), ("fsdp1", 3), ("fsdp2", 2)]:
        run_ranks(ranks, whole_blocks, name, layout, tmp_path)
        assert tools.diff(tmp_path / "whole-1", tmp_path / f"{layout}-{ranks}").identical


def save_with_state_on_one_replica(folder):
    model, mesh = nn.Sequential(*stage(range(4)).values()), mesh_2d("cpu")
    optimizer = stepped(fully_shard(model, mesh=mesh).parameters())
    save(folder / "all", model, optimizer)
    if mesh.get_coordinate()[0] == 0:
        optimizer.state.clear()
    save(folder / "one", model, optimizer)


def test_the_replica_that_has_state_is_written(tmp_path):
    run_ranks(4, save_with_state_on_one_replica, tmp_path)
    assert tools.diff(tmp_path / "all", tmp_path / "one").identical


def test_the_files_are_safetensors_and_json(tmp_path):
    run = Run(Setup("ao.AdamW8bit")).train(2)
    save(tmp_path, run.model, run.optimizer)
    (path,) = tmp_path.glob("*.safetensors")
    arrays, weight = safetensors.torch.load_file(path), run.model.even.up.weight
    assert torch.equal(arrays["model/even.up.weight/values"], weight)
    codes = run.optimizer.state[weight]["exp_avg"].codes
    assert torch.equal(arrays["optimizer/even.up.weight/exp_avg/codes"], codes)
    document = json.loads((tmp_path / "manifest.json").read_text())
    assert (document["version"], document["world_size"]) == (1, 1)
    assert document["versions"]["torch"] == torch.__version__


def save_with_extras(folder):
    run = Run(Setup("bnb.AdamW8bit", "fsdp2")).train(3)
    extra = {"scheduler": run.scheduler, "step": 3, "notes": {"best": (0.5, None)}}
    random_state = (torch.get_rng_state(), random.getstate(), numpy.random.get_state())
    per_rank = {"rng": random_state, "position": 100 + dist.get_rank()}
    save(folder, run.model, run.optimizer, extra=extra, per_rank=per_rank)


def load_with_extras(folder):
    run = Run(Setup("bnb.AdamW8bit", "fsdp2"), seed=1)
    report = load(folder, run.model, run.optimizer, extra={"scheduler": run.scheduler})
    assert run.scheduler.last_epoch == 3
    assert report.extra == {"step": 3, "notes": {"best": (0.5, None)}}
    return report


def test_extra_values_and_the_report(tmp_path):
    run_ranks(2, save_with_extras, tmp_path)
    for rank, report in enumerate(run_ranks(2, load_with_extras, tmp_path, fresh=True)):
        assert (report.per_rank["position"], report.skipped) == (100 + rank, ())
        numpy.random.RandomState().set_state(report.per_rank["rng"][2])
        assert not report.requantized
        assert {"model/odd.gain", "optimizer/even.up.weight"} <= {*report.exact}
        assert report.topology == ("DTensor [Shard(dim=0)] on a mesh of [2]",)
        assert 0.95 < report.low_bit_fraction < 1

    reports = run_ranks(3, load_with_extras, tmp_path, fresh=True)
    report = reports[0]
    assert (report.per_rank, report.skipped, report.world_size) == ({}, ("rng", "position"), 2)
    assert 0 < report.requantized["optimizer/even.down.weight"] < 0.03
    assert {"model/odd.down.weight", "optimizer/odd.up.bias"} <= {*report.exact}
    assert all(other.requantized == report.requantized for other in reports)
    assert f"{len(report.requantized)} requantized (error up to" in repr(report)


class Remembering(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(32)
        self.scale = nn.Parameter(torch.rand(()))
        self.register_buffer("mask", torch.rand(5) > 0.5)
        self.register_buffer("nothing", torch.empty(0, 3))
        self.memo = f"seed {seed}"

    def forward(self, x):
        return self.norm(self.conv(x)).square().sum() * self.scale

    def get_extra_state(self):
        return self.memo

    def set_extra_state(self, state):
        self.memo = state


def two_optimizers(seed):
    model = Remembering(seed)
    first = OPTIMIZERS["bnb.AdamW8bit"](model.conv.parameters(), lr=0.1 + seed)
    return model, [
        first,
        torch.optim.SGD(model.parameters(), lr=0.2 + seed, momentum=0.9, weight_decay=0.1),
    ]


def test_buffers_extra_state_odd_strides_and_a_parameter_in_two_optimizers(tmp_path):
    model, optimizers = two_optimizers(0)
    model(torch.randn(2, 32, 5, 5)).backward()
    for optimizer in optimizers:
        optimizer.step()
    save(tmp_path, torch.compile(model), optimizers)

    new_model, new_optimizers = two_optimizers(1)
    assert not load(tmp_path, new_model, new_optimizers).requantized
    assert new_model.memo == "seed 0"
    for old, new in zip((model, *optimizers), (new_model, *new_optimizers), strict=True):
        expected, found = old.state_dict(), new.state_dict()
        assert expected.pop("_extra_state", None) == found.pop("_extra_state", None)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def fsdp1_with_buffers(folder):
    def build(seed):
        module = Remembering(seed).to(memory_format=torch.contiguous_format)
        del module.scale
        module.norm.running_mean += seed + 1
        return LAYOUTS["fsdp1"](module, "cpu")

    save(folder, saved := build(0))
    load(folder, model := build(1))
    assert model.memo == "seed 0"
    torch.testing.assert_close(list(model.buffers()), list(saved.buffers()))


def test_fsdp1_s_buffers_and_extra_state(tmp_path):
    run_ranks(2, fsdp1_with_buffers, tmp_path)


def stage(layers, seed=0):
    """Some layers of a model, under the names that they have in all of it."""
    model = nn.ModuleDict()
    for index in layers:
        torch.manual_seed(10 * seed + index)
        model[f"layer{index}"] = nn.Linear(64, 128)
    return model


def stepped(params):
    optimizer = OPTIMIZERS["ao.AdamW8bit"](params := list(params))
    for param in params:
        param.grad = param.detach().cos()
    optimizer.step()
    return optimizer


def save_own_parameters(kind, folder):
    own = [[0], [1, 2, 3]][dist.get_rank()]
    model = stage(own if kind == "pipeline" else range(4))
    optimizer = stepped(p for index in own for p in model[f"layer{index}"].parameters())
    if kind == "all-listed":  # as in distributed Muon, where only a parameter's owner steps it
        optimizer.param_groups[0]["params"] = list(model.parameters())
    if kind != "pipeline":
        for index in range(4):
            for param in model[f"layer{index}"].parameters():
                dist.broadcast(param.detach(), src=min(index, 1))
    save(folder, model, optimizer)


def load_stages(folder):
    own = [[3, 0], [1], [2]][dist.get_rank()]
    parts = [stage([index], seed=1) for index in own]
    optimizers = [OPTIMIZERS["ao.AdamW8bit"](part.parameters()) for part in parts]
    assert not load(folder, parts, optimizers).requantized
    for index, part, optimizer in zip(own, parts, optimizers, strict=True):
        expected = stepped((expected_part := stage([index])).parameters())
        torch.testing.assert_close(part.state_dict(), expected_part.state_dict(), rtol=0, atol=0)
        found = optimizer.state[part[f"layer{index}"].weight]["exp_avg"]
        assert torch.equal(found.codes, next(iter(expected.state.values()))["exp_avg"].codes)


@pytest.mark.parametrize("kind", ["pipeline", "zero", "all-listed"])
def test_ranks_may_own_different_parameters(kind, tmp_path):
    run_ranks(2, save_own_parameters, kind, tmp_path)
    run_ranks(3, load_stages, tmp_path)


def use_subgroups(folder):
    rank = dist.get_rank()
    dist.new_group([0, 1])  # the ranks of a job are now in different numbers of groups
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("within", "job"))["within"]
    model, new = (fully_shard(stage([0], seed).layer0, mesh=mesh) for seed in (rank % 2, 7))
    save(folder / str(rank % 2), model, process_group=mesh.get_group())
    assert load(folder / str(rank % 2), new, process_group=mesh.get_group()).world_size == 2
    assert torch.equal(new.weight.to_local(), model.weight.to_local())


def test_two_jobs_on_subgroups(tmp_path):
    run_ranks(4, use_subgroups, tmp_path, fresh=True)


def test_some_of_the_weights(tmp_path):
    run = Run(Setup("ao.AdamW8bit")).train(2)
    save(tmp_path, run.model)
    assert "model/frozen.gain" not in load(tmp_path, run.model, weights="trainable").exact
    save(tmp_path, run.model, run.optimizer, weights="trainable")
    new = Run(Setup("ao.AdamW8bit"), seed=1)
    with pytest.raises(InvalidStateError, match=r"Missing: .*'model/frozen\.gain'.* weights= arg"):
        load(tmp_path, new.model, new.optimizer)
    before = new.weights()
    load(tmp_path, new.model, new.optimizer, weights="none")
    found, saved = (one.optimizer.state_dict()["state"] for one in (new, run))
    torch.testing.assert_close(found, saved, rtol=0, atol=0)
    assert torch.equal(new.weights(), before)
    load(tmp_path, new.model, weights="trainable")
    assert torch.equal(new.model.odd.up.weight, run.model.odd.up.weight)
    assert not torch.equal(new.model.frozen.up.weight, run.model.frozen.up.weight)


def lora_on(base, seed):
    torch.manual_seed(0)
    frozen = base()
    torch.manual_seed(seed)
    return nn.Sequential(frozen, nn.Linear(64, 2))


def _nf4():
    return bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu")


def _int8():
    quantize_(layer := nn.Linear(64, 64, bias=False), Int8WeightOnlyConfig())
    return layer


@pytest.mark.parametrize(
    ("base", "weights"), [(_nf4, "all"), (_nf4, "trainable"), (_int8, "trainable")]
)
def test_a_quantized_base_model(base, weights, tmp_path):
    saved, new = lora_on(base, 0), lora_on(base, 1)
    save(tmp_path, saved, weights=weights)
    load(tmp_path, new, weights=weights)
    assert torch.equal(new[1].weight, saved[1].weight)
    assert torch.equal(new(torch.ones(1, 64)), saved(torch.ones(1, 64)))


def test_a_sparse_weight_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="only dense, materialized tensors"):
        save(tmp_path, nn.ParameterList([torch.eye(2).to_sparse()]))


def test_factored_state_infinite_settings_and_empty_groups(tmp_path):
    def build(lr):
        model = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 2))
        groups = [[{"params": layer.parameters()}, {"params": []}] for layer in model]
        return model, [torch.optim.Adafactor(own, lr=lr * (i + 1)) for i, own in enumerate(groups)]

    (model, optimizers), (new_model, new_optimizers) = build(0.1), build(0.3)
    model(torch.ones(5)).sum().backward()
    for optimizer in optimizers:
        optimizer.param_groups[0]["clip"] = float("inf")
        optimizer.step()
    save(tmp_path, model, optimizers)
    json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    load(tmp_path, new_model, new_optimizers)
    for old, new in zip(optimizers, new_optimizers, strict=True):
        torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)


def test_weights_are_converted_and_untied(tmp_path):
    saved, new = Run(Setup("torch.AdamW")), Run(Setup("torch.AdamW", dtype=torch.bfloat16), 1)
    new.model.head.weight = nn.Parameter(torch.zeros_like(new.model.head.weight))
    saved.model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    new.model.register_buffer("mask", torch.ones(2, dtype=torch.bfloat16))
    save(tmp_path, saved.model)
    assert 0 < load(tmp_path, new.model).requantized["model/embed.weight"] < 2**-8
    assert torch.equal(new.model.head.weight, saved.model.embed.weight.bfloat16())
    assert new.model.mask.tolist() == [0, -torch.inf]
    saved.model.mask.resize_(100)


def _regrouped(run):
    return OPTIMIZERS["ao.AdamW8bit"](run.model.parameters())


def _resized(run):
    run.model.odd.gain = nn.Parameter(torch.ones(2, 16))
    return {"optimizer": None}


def _shortened(run):
    del run.model.frozen
    return {"optimizer": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_resized, r"Resized: 'model/odd\.gain' from \[1, 32\] to \[2, 16\]"),
        (_shortened, r"Unexpected: ('model/frozen\.[a-z.]+'[,.] ){5}If"),
        (lambda run: {"optimizer": _regrouped(run)}, "saved with different settings"),
        (
            lambda run: {"optimizer": torch.optim.Adam(run.model.odd.parameters())},
            "Unexpected: 'optimizer/embed.weight'",
        ),
        (
            lambda run: {"optimizer": torch.optim.Adam([torch.ones(2, requires_grad=True)])},
            "not in the model",
        ),
        (
            lambda run: {"optimizer": torch.optim.Adam(run.model.odd.parameters(), amsgrad=True)},
            "amsgrad",
        ),
        (lambda run: {"extra": {"scheduler": run.scheduler}}, "Missing: 'extra/scheduler'"),
        (lambda run: {"path": None}, r"latest\(\) gives None"),
        (lambda run: {"model": run.optimizer}, "Expected a torch.nn.Module"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_changes(change, message, tmp_path):
    saved, run = Run(Setup("ao.AdamW8bit")).train(2), Run(Setup("ao.AdamW8bit"), seed=1)
    save(tmp_path, saved.model, saved.optimizer)
    arguments = {"path": tmp_path, "model": run.model, "optimizer": run.optimizer} | change(run)
    before = run.weights()
    with pytest.raises(LowBitStateError, match=f"{message}.*were not touched") as caught:
        load(**arguments)
    assert not caught.value.touched
    assert torch.equal(run.weights(), before)
    assert not run.optimizer.state


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"hook": random.Random()}, "'hook' could not be loaded again without running code"),
        ({"other": torch.optim.SGD([torch.ones(1)])}, "'other' is an optimizer"),
        ({1: 2}, "strings"),
    ],
)
def test_extras_that_would_be_lost_are_refused_when_saving(extra, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        save(tmp_path, nn.Linear(2, 2), extra=extra)
    assert latest(tmp_path) is None


def test_latest_goes_by_the_commit(tmp_path):
    model = nn.Linear(2, 2)
    assert latest(tmp_path / "missing") is latest(tmp_path) is None
    for name in ("10", "9", "2"):
        save(str(tmp_path / name), model)
    (tmp_path / "10" / "manifest.json").touch()
    (tmp_path / "log.txt").touch()
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "manifest.json").write_text("{}")
    assert latest(tmp_path) == latest(tmp_path / "2") == tmp_path / "2"
    (tmp_path / "2" / "manifest.json").unlink()
    assert latest(str(tmp_path)) == tmp_path / "9"


def read_through_dcp(layout, wrap, folder):
    run = Run(Setup("torch.AdamW", layout, wrap=wrap), seed=1)
    state = dict(zip(("model", "optim"), get_state_dict(run.model, run.optimizer), strict=True))
    state["extra"] = {"step": torch.zeros(())}
    dcp.load(state, storage_reader=PackedReader(folder, optimizer_key="optim"))
    assert state.pop("extra") == {"step": 5}
    set_state_dict(
        run.model, run.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )

    expected = Run(Setup("torch.AdamW", layout), seed=1)
    ROUTES["dcp"].load(expected, folder / "portable")
    assert torch.equal(run.weights(), expected.weights())
    assert torch.equal(run.train(2).weights(), expected.train(2).weights())


def save_both_ways(folder):
    run = Run(Setup("ao.AdamW4bit", "fsdp1")).train(5)
    save(folder, run.model, run.optimizer, extra={"step": 5})
    ROUTES["dcp"].save(run, folder / "portable")


def test_stock_dcp_reads_it_as_fp32(tmp_path):
    run_ranks(2, save_both_ways, tmp_path)
    read_through_dcp("single", False, tmp_path)
    run_ranks(3, read_through_dcp, "fsdp1", True, tmp_path, fresh=True)
    run_ranks(4, read_through_dcp, "fsdp2-tp", False, tmp_path, fresh=True)


def test_the_manual_s_code(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "packed.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert names["step"] == 100
    assert not names["state"]["optimizer"]["state"]["bias"]["exp_avg"].any()
