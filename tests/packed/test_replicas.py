"""Ranks that hold different values under one name each get their own back."""

import json
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard

from fsdp_lowbit_state import (
    CheckpointError,
    InvalidStateError,
    PackedReader,
    async_save,
    load,
    make_fsdp_checkpointable,
    save,
    tools,
)
from fsdp_lowbit_state.packed.format import manifest
from support.decoding import decoded_by_library
from support.optimizers import OPTIMIZERS
from support.ranks import run_ranks
from support.training import local_weights, mesh_1d, mesh_2d


def hybrid_fsdp1(model, device, **options):
    return FSDP(
        model,
        device_mesh=mesh_2d(device),
        device_id=torch.device(device),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        **options,
    )


SHARDINGS = {
    "whole": lambda model, device: model,
    "fsdp2": lambda model, device: fully_shard(model, mesh=mesh_1d(device)),
    "fsdp2-hsdp": lambda model, device: fully_shard(model, mesh=mesh_2d(device)),
    "fsdp1-hsdp": lambda model, device: hybrid_fsdp1(model, device, use_orig_params=True),
    "fsdp1-flat-hsdp": hybrid_fsdp1,
}


def build(seed, sharding="whole", device="cpu"):
    torch.manual_seed(seed)
    model = SHARDINGS[sharding](nn.Linear(128, 130).to(device), device)
    return model, make_fsdp_checkpointable(OPTIMIZERS["bnb.AdamW8bit"](model.parameters(), lr=0.0))


def local_sgd(sharding="whole", device="cpu", replica=None):
    """Equal weights, as after averaging, and moments of each replica's own."""
    model, optimizer = build(0, sharding, device)
    if replica is None:
        replica = dist.get_rank() // (2 if "hsdp" in sharding else 1)
    for param in model.parameters():
        param.grad = (param.detach() + replica).sin() if param.numel() else None
    optimizer.step()
    return model, optimizer


def assert_same(found, expected):
    assert torch.equal(local_weights(found[0]), local_weights(expected[0]))
    moments = (
        [decoded_by_library(own.state[p]) for p in model.parameters() if own.state.get(p)]
        for model, own in (found, expected)
    )
    torch.testing.assert_close(*moments, rtol=0, atol=0)


def resume_local_sgd(sharding, how, device, folder):
    if future := how(folder, *(saved := local_sgd(sharding, device))):
        future.result()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*differed")
        report = load(folder, *(resumed := build(1, sharding, device)))
    assert_same(resumed, saved)
    assert ("optimizer/weight" in report.exact, report.from_first_replica) == (True, ())


def load_elsewhere(sharding, folder):
    with pytest.warns(UserWarning, match="differed between the ranks"):
        report = load(folder, *(resumed := build(1, sharding)))
    assert report.from_first_replica == ("optimizer/bias", "optimizer/weight")
    assert {*report.exact} == {"model/weight", "model/bias"}
    assert "2 from the first replica" in repr(report)
    return resumed[1].state_dict()["state"][1] if sharding == "whole" else None


@pytest.mark.sample
@pytest.mark.parametrize("how", [save, async_save])
def test_local_sgd(how, rank_device, tmp_path):
    run_ranks(2, resume_local_sgd, "whole", how, rank_device, tmp_path)
    for entry in run_ranks(3, load_elsewhere, "whole", tmp_path, fresh=True):
        first = local_sgd(replica=0)
        expected = decoded_by_library(first[1].state[first[0].bias])[0]
        torch.testing.assert_close(entry["exp_avg"], expected)
    run_ranks(2, load_elsewhere, "fsdp2", tmp_path, fresh=True)  # as many ranks, but another layout


@pytest.mark.parametrize("sharding", ["fsdp2-hsdp", "fsdp1-hsdp", "fsdp1-flat-hsdp"])
def test_local_sgd_between_sharded_replicas(sharding, tmp_path):
    run_ranks(4, resume_local_sgd, sharding, save, "cpu", tmp_path)
    run_ranks(4, load_elsewhere, "fsdp2", tmp_path, fresh=True)


def table(seed, row=None, change=1.0):
    torch.manual_seed(seed)
    model = nn.Embedding(1000, 8)
    model.weight.detach()[row or 0, 3] += change * (row is not None)
    return model


def resume_own_table(change, folder):
    save(folder, saved := table(0, 501 + dist.get_rank(), change))
    assert load(folder, resumed := table(1)).exact == ("model/weight",)
    assert torch.equal(resumed.weight, saved.weight)


def test_tables_that_differ_in_one_element_need_their_layout(tmp_path):
    run_ranks(2, resume_own_table, 1.0, tmp_path)
    with pytest.raises(InvalidStateError, match=r"different tensors called 'weight'.*not touched"):
        load(tmp_path, model := table(1))
    assert torch.equal(model.weight, table(1).weight)
    build(0)  # from which on `dcp.load` raises our errors as they are
    with pytest.raises(InvalidStateError, match="different tensors called 'weight'"):
        dcp.load({"model": model.state_dict()}, storage_reader=PackedReader(tmp_path))


def test_weights_that_only_drifted_load_anywhere_but_not_as_exact(tmp_path):
    run_ranks(2, resume_own_table, 1e-5, tmp_path)
    with pytest.warns(UserWarning, match="differed between the ranks"):
        report = load(tmp_path, model := table(1))
    assert (report.exact, report.from_first_replica) == ((), ("model/weight",))
    assert torch.equal(model.weight, table(0, 501, 1e-5).weight)
    with pytest.warns(UserWarning, match="differed between the ranks"):
        dcp.load({"model": model.state_dict()}, storage_reader=PackedReader(tmp_path))


def resume_stages_with_the_same_names(folder):
    def stage(seed):
        torch.manual_seed(seed)
        return nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)

    save(folder, saved := stage(dist.get_rank()))
    load(folder, resumed := stage(9))
    torch.testing.assert_close(resumed.state_dict(), saved.state_dict(), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="called 'weight', with the shapes"):
        save(folder, nn.Linear(2, 2 + dist.get_rank()))


def test_stages_with_the_same_names(tmp_path):
    run_ranks(2, resume_stages_with_the_same_names, tmp_path)


def resume_other_things(device, folder):
    rank = dist.get_rank()

    def parts(is_saving):
        torch.manual_seed(0)
        model = nn.BatchNorm1d(4).to(device)
        model.running_mean += rank + 1 if is_saving else 0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (rank + 1) if is_saving else 5)
        return model, optimizer

    extra = {"seen": rank, "best": torch.ones(2, device=device)}
    save(folder, *parts(True), extra=extra)
    report = load(folder, *(resumed := parts(False)))
    assert report.extra["seen"] == rank
    assert resumed[0].running_mean.tolist() == [rank + 1] * 4
    assert resumed[1].param_groups[0]["lr"] == 0.1 * (rank + 1)


def test_buffers_settings_and_extra_values(rank_device, tmp_path):
    run_ranks(2, resume_other_things, rank_device, tmp_path)
    model = nn.BatchNorm1d(4)
    with pytest.warns(UserWarning, match="differed between the ranks"):
        report = load(tmp_path, model, optimizer := torch.optim.SGD(model.parameters()))
    assert {"extra/seen", "model/running_mean"} <= {*report.from_first_replica}
    assert "extra/best" not in report.from_first_replica
    assert (report.extra["seen"], optimizer.param_groups[0]["lr"]) == (0, 0.1)
    assert model.running_mean.tolist() == [1] * 4


def resume_with_state_on_one_rank(folder):
    saved = local_sgd() if dist.get_rank() == 1 else build(0)
    save(folder, *saved)
    load(folder, *(resumed := local_sgd(replica=7)))
    assert_same(resumed, saved)


def test_a_rank_that_had_no_state_gets_none(tmp_path):
    run_ranks(2, resume_with_state_on_one_rank, tmp_path)
    resumed = build(1)
    assert not load(tmp_path, *resumed).from_first_replica
    assert_same(resumed, local_sgd(replica=1))


def save_replicas(folder):
    save(folder / "alike", *local_sgd(replica=0), extra={"step": 1})
    save(folder / "own", *local_sgd())


def test_the_commands_know_of_every_version(tmp_path):
    run_ranks(2, save_replicas, tmp_path)
    alike, own = tmp_path / "alike", tmp_path / "own"
    versions = [json.loads((path / manifest.NAME).read_text())["version"] for path in (alike, own)]
    assert versions == [1, 2], "only what an older release would load wrongly is kept from it"
    assert not tools.diff(alike, own).identical
    left_out = tools.convert(own, tmp_path / "dcp", to="dcp").left_out
    assert left_out == [f"other ranks' versions of optimizer/{x}" for x in ("bias", "weight")]
    assert not tools.convert(own, tmp_path / "copy", to="packed").left_out
    assert tools.verify(own).ok

    (path,) = own.glob("*-1-0.safetensors")
    data = bytearray(path.read_bytes())
    data[-2000] ^= 1
    path.write_bytes(data)
    assert "optimizer/weight" in tools.verify(own).problems[0].what


class Position:
    index = 0

    def state_dict(self):
        return self.index

    def load_state_dict(self, index):
        self.index = index


def save_positions(folder):
    save(folder, table(0), per_rank={"loader": Position(), "seed": 3})


def test_a_skipped_per_rank_object_is_warned_of(tmp_path):
    run_ranks(2, save_positions, tmp_path)
    with pytest.warns(UserWarning, match=r"\['loader'\] were not loaded, because 2 ranks"):
        load(tmp_path, table(1), per_rank={"loader": Position()})
