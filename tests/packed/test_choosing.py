"""A save goes to the folder that was meant, and a run goes on from the right checkpoint."""

import os
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import CheckpointError, PackedReader, async_save, latest, load, save, tools
from support.optimizers import OPTIMIZERS
from support.ranks import run_ranks
from support.training import mesh_1d

DAY = 86400 * 10**9


def trained(steps, name="torch.AdamW"):
    torch.manual_seed(0)
    optimizer = OPTIMIZERS[name]((model := nn.Linear(64, 64)).parameters())
    for _ in range(steps):
        model(torch.ones(64)).sum().backward()
        optimizer.step()
    return model, optimizer


def save_with_clock(path, steps, offset):
    with mock.patch.object(time, "time_ns", return_value=time.time_ns() + offset):
        save(path, *trained(steps))


def save_stock(path, steps):
    state = dict(zip(("model", "optimizer"), get_state_dict(*trained(steps)), strict=True))
    dcp.save(state, checkpoint_id=path)


def chosen(run):
    """What `latest` returns, having checked that the command agrees."""
    assert latest(run) == Path(tools.inspect(run).path)
    return str(latest(run).relative_to(run))


def test_a_home_folder_and_file_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "my home"))
    monkeypatch.chdir(tmp_path)
    save("~/run/1", *trained(1))
    async_save((home / "run/2").as_uri(), *trained(2)).result()
    assert os.listdir(tmp_path) == ["my home"]
    assert latest("~/run") == latest(Path((home / "run").as_uri())) == home / "run/2"
    assert load(Path("~/run/1"), *trained(0)).exact
    assert "model.bias" in PackedReader("~/run/1").read_metadata().state_dict_metadata
    tools.convert("~/run", "~/converted.pt", to="torch")
    assert tools.verify((home / "converted.pt").as_uri()).ok


@pytest.mark.parametrize(
    "url", ["s3://bucket/run", Path("gs://bucket/run"), "cache::s3://b/run", "file://host/run"]
)
def test_other_urls_are_refused(url, tmp_path, monkeypatch):
    save(tmp_path / "local", *trained(1))
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: save(url, *trained(1)),
        lambda: async_save(url, *trained(1)).result(),
        lambda: load(url, *trained(1)),
        lambda: latest(url),
        lambda: PackedReader(url),
        lambda: tools.verify(url),
        lambda: tools.convert("local", url, to="packed"),
    ):
        with pytest.raises(CheckpointError, match="is a URL"):
            call()
    assert os.listdir(tmp_path) == ["local"]


@pytest.mark.parametrize("form", ["step-{}", "step-{}/state", "epoch-{0}/step-{0}/state"])
@pytest.mark.parametrize("offsets", [(DAY, 0), (0, -DAY)], ids=["ahead", "behind"])
def test_a_wrong_clock_and_a_rollback(form, offsets, tmp_path):
    for step, offset in zip((1, 3), offsets, strict=True):
        save_with_clock(tmp_path / form.format(step), step, offset)
    assert chosen(tmp_path) == form.format(3)
    save_with_clock(tmp_path / form.format(2), 2, offsets[1])
    assert chosen(tmp_path) == form.format(2)
    assert chosen(shutil.copytree(tmp_path, tmp_path / ".copy", copy_function=shutil.copy)) == (
        form.format(2)
    )


def test_weights_alone_are_no_place_to_go_on_from(tmp_path):
    save(tmp_path / "best", trained(1)[0])
    assert latest(tmp_path) == tmp_path / "best"
    save(tmp_path / "step-2", *trained(2))
    save(tmp_path / "best", trained(3)[0])
    assert chosen(tmp_path) == "step-2"


def test_a_converted_checkpoint_wins_only_if_it_is_ahead(tmp_path):
    run = tmp_path / "run"
    save(run / "step-3", *trained(3))
    for steps, expected in ((1, "step-3"), (5, "imported-5"), (4, "imported-5")):
        save_stock(tmp_path / f"old-{steps}", steps)
        tools.convert(tmp_path / f"old-{steps}", run / f"imported-{steps}", to="packed")
        assert chosen(run) == expected
    save(run / "step-2", *trained(2))  # a rollback, which converting the past does not undo
    tools.convert(tmp_path / "old-5", run / "again", to="packed")
    assert chosen(run) == "step-2"


def test_a_later_checkpoint_in_another_format_is_not_passed_over(tmp_path):
    save_stock(tmp_path / "step-9", 9)  # from before a rollback
    os.utime(tmp_path / "step-9", ns=(0, 0))
    save(tmp_path / "step-1", *trained(1))
    (tmp_path / "step-2").mkdir()
    assert chosen(tmp_path) == "step-1"
    assert any("step-2' is unfinished or" in note for note in tools.inspect(tmp_path).notes)
    save_stock(tmp_path / "step-3", 3)
    assert tools.inspect(tmp_path).path == str(tmp_path / "step-3")
    with pytest.raises(CheckpointError, match="step-3', is not a packed one"):
        latest(tmp_path)


def test_other_signs_of_a_later_step_are_errors(tmp_path):
    save_stock(tmp_path / "pretrained", 1)
    assert latest(tmp_path) is None
    save_stock(tmp_path / "stock/step-1", 1)
    with pytest.raises(CheckpointError, match="step-1', is not a packed one"):
        latest(tmp_path / "stock")

    save((run := tmp_path / "run") / "step-1", *trained(1))
    (run / "step-2").symlink_to(tmp_path / "unmounted")
    with pytest.raises(CheckpointError, match="step-2' is a link"):
        latest(run)
    (run / "step-2").unlink()
    torch.save(trained(3)[1].state_dict(), run / "step-3.pt")
    os.utime(run / "step-1/manifest.json", (time.time() + 99,) * 2)  # as if it was copied last
    with pytest.raises(CheckpointError, match=r"step-3\.pt', is not a packed one"):
        latest(run)


def test_only_the_newest_checkpoint_s_damage_matters(tmp_path):
    for step in (1, 2):
        save_with_clock(tmp_path / str(step), step, 0)
        time.sleep(0.02)  # longer than a tick of the file system's clock
    for step in "12":
        (tmp_path / step / "manifest.json").write_bytes(b"")
        assert latest(tmp_path) == tmp_path / "2"


@pytest.mark.parametrize("path", ["", "~no-such-user/run"])
def test_a_path_that_means_nothing_is_refused(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match=r"is empty|unknown user"):
        save(path, *trained(1))
    assert not os.listdir(tmp_path)


def test_batch_norm_s_statistics_can_diverge(tmp_path):
    save(tmp_path, model := nn.BatchNorm1d(2))
    model(torch.full((3, 2), torch.nan))
    with pytest.raises(CheckpointError, match="has diverged: 'model/running_"):
        save(tmp_path, model)


def look_without_rights(run):
    if os.geteuid() == 0:  # who may read anything
        os.chdir(run)
        os.seteuid(65534)
    for find in (latest, tools.inspect):
        with pytest.raises(CheckpointError, match=r"Cannot read .*step-2.*Permission denied"):
            find("." if os.getuid() == 0 else run)
    os.seteuid(os.getuid())


@pytest.mark.parametrize("shut", ["step-2", "step-2/manifest.json"])
def test_a_folder_that_may_not_be_read_is_an_error(shut, tmp_path):
    for step in (1, 2):
        save(tmp_path / f"step-{step}", *trained(step))
    tmp_path.chmod(0o755)
    (tmp_path / shut).chmod(0)
    run_ranks(1, look_without_rights, tmp_path, fresh=True)
    (tmp_path / shut).chmod(0o755)


@pytest.mark.parametrize("weights", ["all", "none"])
@pytest.mark.parametrize("name", ["torch.AdamW", "ao.AdamW4bit", "bnb.AdamW8bit"])
def test_a_diverged_run_does_not_replace_a_good_checkpoint(name, weights, tmp_path):
    model, optimizer = trained(1, name)
    save(tmp_path / "last", model, optimizer, weights=weights)
    files = sorted(os.listdir(tmp_path / "last"))
    model.weight.grad[3, 3] = torch.nan
    optimizer.step()
    for how in (save, lambda *args, **kwargs: async_save(*args, **kwargs).result()):
        with pytest.raises(CheckpointError, match=r"diverged: '\w+/weight'.*another folder"):
            how(tmp_path / "last", model, optimizer, weights=weights)
    assert sorted(os.listdir(tmp_path / "last")) == files

    for _ in range(2):
        save(tmp_path / "diverged", model, optimizer, weights=weights)
    with pytest.warns(UserWarning, match="diverged' has diverged to NaN. Taking"):
        assert chosen(tmp_path) == "last"


def test_infinities_that_a_run_can_train_with_are_no_divergence(tmp_path):
    model, optimizer = trained(1)
    save(tmp_path, model, optimizer)
    model.register_buffer("unset", torch.full([2], torch.nan))
    model.bias.detach()[0] = -torch.inf
    optimizer.state[model.weight]["exp_avg_sq"][0, 0] = torch.inf
    save(tmp_path, model, optimizer)
    assert "model/unset" in load(tmp_path, model, optimizer).exact


def diverge_on_one_rank(device, folder):
    model = fully_shard(nn.Linear(4, 4).to(device), mesh=mesh_1d(device))
    save(folder, model)
    model.weight.detach().to_local().mul_(torch.nan if dist.get_rank() else 1)
    with pytest.raises(CheckpointError, match="has diverged"):
        save(folder, model)


def test_divergence_on_one_rank_stops_all(rank_device, tmp_path):
    run_ranks(2, diverge_on_one_rank, rank_device, tmp_path)
    load(tmp_path, model := nn.Linear(4, 4))
    assert model.weight.isfinite().all()
