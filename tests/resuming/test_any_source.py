"""`load` reads every source that the commands read, with the same options and report."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsdp_lowbit_state import CheckpointError, InvalidStateError, load, save, tools
from fsdp_lowbit_state.formats.newest import open_checkpoint
from fsdp_lowbit_state.formats.writers import packed_writer
from fsdp_lowbit_state.tensors.codecs import Codec
from support import frameworks
from support.changing import Design, Training, assert_kept, by_rank, one_group
from support.frameworks import STOP, Job
from support.optimizers import KINDS, OPTIMIZERS
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import Run, Setup, local_weights


def resume_from(route, setup, folder):
    old = Run(setup).train(3)
    ROUTES[route].save(old, folder)
    files = sorted(folder.rglob("*"))
    report = load(folder, (new := Run(setup, seed=1)).model, new.optimizer)
    new.scheduler.load_state_dict(old.scheduler.state_dict())
    assert ("optimizer/even.up.weight" in report.exact) == bool(old.optimizer.state)
    assert sorted(folder.rglob("*")) == files
    assert torch.equal(new.train(3).weights(), old.train(3).weights())


@pytest.mark.sample
@pytest.mark.parametrize(
    "optimizer", ["torch.AdamW", "ao.AdamW4bit", "bnb.AdamW8bit", "te.remainders"]
)
@pytest.mark.parametrize(
    ("layout", "route"),
    [
        ("ddp", "stateful"),
        ("fsdp2", "dcp"),
        ("fsdp2", "full-flatten"),
        ("fsdp1", "fsdp1-sharded"),
        ("fsdp1-flat", "fsdp1-full"),
    ],
)
def test_a_resume_from_stock_files_is_exact(layout, route, optimizer, tmp_path):
    dtype = torch.bfloat16 if optimizer.startswith("te.") else torch.float32
    run_ranks(2, resume_from, route, Setup(optimizer, layout, dtype), tmp_path)


@pytest.mark.parametrize("optimizer", [*KINDS, "torch.SGD", "torch.NAdam"])
def test_a_resume_from_a_library_s_own_state_is_exact(optimizer, tmp_path):
    resume_from("per-rank", Setup(optimizer, wrap=False), tmp_path)


@pytest.mark.parametrize(
    "name", ["bitsandbytes-0.41-paged", "colossalai-sharded", "torchao-old-4bit"]
)
def test_an_optimizer_that_another_package_saved(name):
    folder = Path(__file__).parents[1] / "fixtures" / name
    expected = torch.load(folder / "expected.pt", weights_only=True)["state"]
    (path,) = folder.glob("checkpoint*")
    model, groups = nn.ParameterList(), []
    for group in open_checkpoint(path).optimizers[0].groups:
        params = [nn.Parameter(expected[key]["exp_avg"] * 0) for key in group["params"]]
        model.extend(params)
        groups.append({"params": params, "keys": group["params"]})
    load(path, model, optimizer := torch.optim.AdamW(groups), weights="none")
    for key, param in (pair for x in groups for pair in zip(x["keys"], x["params"], strict=True)):
        assert all(torch.equal(optimizer.state[param][k], x) for k, x in expected[key].items())


CHECKPOINTS = {
    "accelerate": ".",
    "Trainer": f"checkpoint-{STOP}",
    "Lightning": f"step={STOP}.ckpt",
    "Fabric": "checkpoint",
}


def go_back_to_the_checkpoint(job, folder):
    """Train to the end, and then load the framework's checkpoint into the framework's objects."""
    seen = []

    def look(optimizer, args, kwargs):
        params = (param for group in optimizer.param_groups for param in group["params"])
        seen.append(local_weights(nn.ParameterList(params)).clone())

    with register_optimizer_step_pre_hook(look):
        run = frameworks.train(job, folder, save=True, watch=True)
    weights = "trainable" if "lora" in job.options else "all"
    (optimizer,) = run.optimizers
    report = load(folder / CHECKPOINTS[job.framework], run.model, optimizer, weights=weights)
    look(optimizer, (), {})
    assert torch.equal(seen[-1], seen[(len(seen) - 1) // 2])  # before the first step after the stop
    whole = StateDictOptions(full_state_dict=True)
    found = get_optimizer_state_dict(run.model, optimizer, options=whole)["state"]
    torch.testing.assert_close(found, run.moments, rtol=0, atol=0)
    if job.framework in ("accelerate", "Trainer", "Fabric"):
        assert report.extra["scheduler"]["last_epoch"] == STOP
    elif job.files != "packed":
        assert report.extra["global_step"] == STOP
    if job.framework == "Trainer":
        assert report.extra["trainer_state"]["global_step"] == STOP


@pytest.mark.sample("framework", "files")
@pytest.mark.parametrize(
    ("framework", "layout", "files"),
    [
        ("accelerate", "ddp", "full"),
        ("accelerate", "fsdp1-flat", "packed"),
        ("accelerate", "fsdp2", "sharded"),
        ("Trainer", "ddp", "full"),
        ("Trainer", "ddp", "packed"),
        ("Trainer", "fsdp1", "full"),
        ("Trainer", "fsdp2", "sharded"),
        ("Trainer", "fsdp2", "packed"),
        ("Lightning", "ddp", "full"),
        ("Lightning", "fsdp1", "sharded"),
        ("Lightning", "fsdp2", "packed"),
        ("Fabric", "fsdp2", "full"),
    ],
)
def test_a_framework_s_checkpoint(framework, layout, files, tmp_path):
    run_ranks(
        2, go_back_to_the_checkpoint, Job(framework, layout, files, "bnb.AdamW8bit"), tmp_path
    )


@pytest.mark.sample("files")
@pytest.mark.parametrize("files", ["full", pytest.param("packed", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_a_trainer_s_adapters(layout, files, tmp_path):
    job = Job("Trainer", layout, files, "bnb.AdamW8bit", ("lora",))
    run_ranks(2, go_back_to_the_checkpoint, job, tmp_path)


def moments_at_the_stop(job, folder):
    moments = frameworks.train(job, folder, save=True, watch=True).moments
    return {name: state["exp_avg"].cpu() for name, state in moments.items()}


@pytest.mark.sample("files")
@pytest.mark.parametrize(("layout", "files"), [("ddp", "full"), ("fsdp2", "packed")])
def test_a_trainer_s_checkpoint_starts_a_changed_model(layout, files, tmp_path):
    saved, _ = run_ranks(
        2, moments_at_the_stop, Job("Trainer", layout, files, "torch.AdamW"), tmp_path
    )
    model = frameworks.llama(1)
    model.resize_token_embeddings(80, mean_resizing=False)
    del model.model.layers[0]
    optimizer = torch.optim.AdamW(model.parameters())
    rename = {"model.layers.0": "gone", "model.layers.1": "model.layers.0"}
    path = tmp_path / f"checkpoint-{STOP}"
    report = load(path, model, optimizer, strict=False, rename=rename, settings="current")
    assert (report.missing, len(report.unexpected)) == ((), 18)
    assert report.resized["optimizer/model.embed_tokens.weight"] == ((67, 128), (80, 128))
    for name, param in model.named_parameters():
        expected = saved[name.replace("layers.0", "layers.1")]
        assert torch.equal(optimizer.state[param]["exp_avg"][: len(expected)], expected), name


def save_like_trainer(run, folder):
    """Weights in sorted order, and optimizer state without names."""
    folder.mkdir()
    safetensors.torch.save_model(run.model, folder / "model.safetensors")
    torch.save(run.optimizer.state_dict(), folder / "optimizer.pt")
    return folder


@pytest.mark.parametrize(
    ("design", "groups", "rename"),
    [
        (Design(128, (64,) * 11), by_rank, {}),
        (Design(96, (64,) * 12, offsets=("bias", "new")), by_rank, {}),
        (Design(96, (64,) * 3), by_rank, {}),
        (Design(96, (64,) * 11, frozen=(0, 10)), by_rank, {}),
        (Design(96, (64,) * 11, "layers"), one_group, {"blocks": "layers"}),
        (Design(96, (64,) * 11), by_rank, {"blocks.1": "blocks.2", "blocks.2": "blocks.1"}),
    ],
    ids=["grown", "added", "removed", "frozen", "regrouped", "swapped"],
)
def test_state_without_names_finds_its_parameters(design, groups, rename, tmp_path):
    old = Training(Design(96, (64,) * 11), "torch.AdamW", groups=by_rank).train()
    before, folder = old.saved(tmp_path / "old"), save_like_trainer(old, tmp_path / "checkpoint-2")
    new = Training(design, "torch.AdamW", seed=1, groups=groups)
    report = load(folder, new.model, new.optimizer, strict=False, rename=rename, settings="current")
    old_names = {
        name: name.replace(new_prefix, prefix)
        for prefix, new_prefix in rename.items()
        for name in new.initial
        if name.startswith(new_prefix + ".")
    }
    assert_kept(before, new.saved(tmp_path / "new"), new.initial, old_names=old_names)
    assert not any("#" in name for name in (*report.exact, *report.unexpected, *report.resized))


def load_into_flat_parameters(folder, before):
    new = Training(Design(128), "torch.AdamW", "fsdp1-flat", seed=1)
    load(folder / "checkpoint-2", new.model, new.optimizer, strict=False, settings="current")
    assert_kept(before, new.saved(folder / "new"), new.initial)


def test_state_without_names_loads_into_flat_parameters(tmp_path):
    old = Training(Design(), "torch.AdamW", groups=by_rank).train()
    save_like_trainer(old, tmp_path / "checkpoint-2")
    run_ranks(2, load_into_flat_parameters, tmp_path, old.saved(tmp_path / "old"))


def test_state_without_names_is_not_guessed(tmp_path):
    old = Training(Design(frozen=(0,)), "torch.AdamW").train()
    folder = save_like_trainer(old, tmp_path / "checkpoint-2")
    new = Training(Design(), "torch.AdamW")
    for strict in (True, False):
        with pytest.raises(InvalidStateError, match=r"saved without names.*not touched"):
            load(folder, new.model, new.optimizer, strict=strict)
    new = Training(Design(128, frozen=(0,)), "torch.AdamW")
    with pytest.warns(UserWarning, match="matched by its order"):
        load(folder, new.model, new.optimizer, strict=False)


def test_state_in_another_order_than_the_model_s_is_not_guessed(tmp_path):
    def by_name(named):
        return one_group(sorted(named))

    def build(depth):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(depth)))
        model(torch.ones(2)).sum().backward()
        (optimizer := torch.optim.AdamW(by_name(model.named_parameters()))).step()
        return SimpleNamespace(model=model, optimizer=optimizer)

    folder, new = save_like_trainer(build(12), tmp_path / "checkpoint-1"), build(11)
    with pytest.raises(InvalidStateError, match="saved without names"):
        load(folder, new.model, new.optimizer, strict=False)


def save_parts(folder):
    def build(seed):
        run = Training(Design(), "ao.AdamW4bit", seed=seed)
        second = OPTIMIZERS["bnb.AdamW8bit"](run.model.blocks.parameters(), lr=0.1 + seed)
        return run, [run.optimizer, second]

    old, optimizers = build(0)
    for param in old.model.parameters():
        param.grad = param.detach().sin() + dist.get_rank()
    for index, optimizer in enumerate(optimizers):
        optimizer.step()
        save(folder / f"optimizer_{index}", old.model, optimizer, weights="none")
    if dist.get_rank() == 0:
        safetensors.torch.save_model(old.model, folder / "model.safetensors")

    new, new_optimizers = build(1)
    with mock.patch.object(Codec, "encode", side_effect=AssertionError("it requantized")):
        assert "model/embed.weight" in load(folder, new.model, new_optimizers).exact
    for saved, found in zip(optimizers, new_optimizers, strict=True):
        torch.testing.assert_close(found.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_packed_optimizers_beside_stock_weights_keep_each_rank_s_codes(tmp_path):
    run_ranks(2, save_parts, tmp_path)


def trained_linear():
    optimizer = torch.optim.AdamW((model := nn.Linear(8, 8)).parameters())
    model(torch.randn(8)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def test_other_entries_come_back_unless_large_or_code(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_writer, "MAX_OBJECT_BYTES", 1000)
    model, optimizer = trained_linear()
    (scheduler := torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])).last_epoch = 2
    state = {"critic": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}
    state |= {
        "scheduler": scheduler.state_dict(),
        "args": argparse.Namespace(),
        "big": [torch.ones(999)],
    }
    torch.save(state, path := tmp_path / "last.pt")

    scheduler.last_epoch = 0
    report = load(str(path), model, optimizer, extra={"scheduler": scheduler})
    assert (report.extra, report.skipped, scheduler.last_epoch) == ({"step": 7}, ("args", "big"), 2)
    assert load(path, model, extra={"big": None}).extra["big"][0].sum() == 999


def test_a_run_s_folder_and_wrapped_names(tmp_path):
    for step in (9, 10):
        model, optimizer = trained_linear()
        weights, state = get_state_dict(wrapped := nn.ModuleDict({"fc": model}), optimizer)
        weights = {f"module.{name}": value for name, value in weights.items()}
        dcp.save({"model": weights, "optim": state}, checkpoint_id=tmp_path / f"step-{step}")
    wrapped = nn.ModuleDict({"out": nn.Linear(8, 8)})
    load(tmp_path, wrapped, loaded := torch.optim.AdamW(wrapped.parameters()), rename={"fc": "out"})
    assert torch.equal(wrapped.out.weight, model.weight)
    assert torch.equal(
        loaded.state[wrapped.out.bias]["exp_avg"], optimizer.state[model.bias]["exp_avg"]
    )


def test_a_weight_that_is_tied_now_must_have_had_one_value(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    state = {"model": model.state_dict(), "optimizer": trained_linear()[1].state_dict()}
    torch.save(state, tmp_path / "untied.pt")
    model[1].weight = model[0].weight
    with pytest.raises(InvalidStateError, match=r"Unexpected: 'model/1\.weight'"):
        load(tmp_path / "untied.pt", model)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda state: state.pop("exp_avg_sq"), CheckpointError, "'exp_avg_sq' is missing"),
        (lambda state: state.update(exp_avg_sq=state["exp_avg"]), InvalidStateError, "negative"),
    ],
)
def test_bad_state_is_refused_and_the_weights_still_load(damage, error, message, tmp_path):
    model, optimizer = trained_linear()
    damage(optimizer.state[model.weight])
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt"
    )
    with pytest.raises(error, match=f"{message}.*not touched"):
        load(tmp_path / "a.pt", *(new := trained_linear()))
    load(tmp_path / "a.pt", new[0])
    assert torch.equal(new[0].weight, model.weight)


@pytest.mark.parametrize("name", [".", "model.safetensors", "weights.pt"])
def test_weights_alone(name, tmp_path):
    old = frameworks.llama(0)
    old.save_pretrained(tmp_path)
    torch.save(old.state_dict(), tmp_path / "weights.pt")
    load(tmp_path / name, model := frameworks.llama(1))
    torch.testing.assert_close(model.state_dict(), old.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("suffix", ["", ".pt"])
def test_quantized_weights_under_new_names_beside_a_new_layer(suffix, tmp_path):
    def layer():
        return bnb.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")

    old, path = nn.ModuleDict({"a": layer(), "gone": layer()}), tmp_path / f"saved{suffix}"
    torch.save(old.state_dict(), path) if suffix else save(path, old)
    model, x = nn.ModuleDict({"b": layer(), "new": layer()}), torch.ones(1, 64)
    expected = old.a(x), model.new(x)
    assert "model/new.weight" in load(path, model, strict=False, rename={"a": "b"}).missing
    torch.testing.assert_close((model.b(x), model.new(x)), expected, rtol=0, atol=0)


def test_an_unfinished_folder_changes_nothing(tmp_path):
    old, optimizer = trained_linear()
    save(tmp_path / "optimizer_0", old, optimizer, weights="none")
    with pytest.raises(InvalidStateError, match=r'no weights.*weights="none".*not touched'):
        load(tmp_path, *trained_linear(), strict=False)

    safetensors.torch.save_file(old.state_dict(), file := tmp_path / "model.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"cut short.*not touched"):
        load(tmp_path, *trained_linear())

    (tmp_path / "optimizer_0/manifest.json").unlink()
    with pytest.raises(CheckpointError, match=r"manifest\.json.*not touched"):
        load(tmp_path, *trained_linear())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("source", ["folder", "file", "packed", "beside FSDP's file"])
def test_peft_s_file_brings_its_frozen_embeddings(source, tmp_path):
    def start(seed):
        base = frameworks.llama(0)
        torch.manual_seed(seed)
        base.resize_token_embeddings(base.config.vocab_size + 2, mean_resizing=False)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
        return model, torch.optim.AdamW([x for x in model.parameters() if x.requires_grad])

    (old, old_optimizer), (model, optimizer), path = start(1), start(2), tmp_path / "saved"
    old(input_ids=torch.arange(4)[None]).logits.sum().backward()
    old_optimizer.step()
    old.save_pretrained(path, save_embedding_layers=True)
    torch.save(old_optimizer.state_dict(), path / "optimizer.pt")
    if source == "file":
        path, optimizer = path / "adapter_model.safetensors", None
    elif source == "packed":
        path = tools.convert(path, tmp_path / "packed", to="packed").destination
    elif source != "folder":
        adapters = {name: x for name, x in old.state_dict().items() if "lora" in name}
        torch.save(adapters, path / "pytorch_model_fsdp.bin")

    load(path, model, optimizer, weights="trainable")
    torch.testing.assert_close(model.state_dict(), old.state_dict(), rtol=0, atol=0)
    if optimizer:
        states = (x.state_dict()["state"] for x in (optimizer, old_optimizer))
        torch.testing.assert_close(*states, rtol=0, atol=0)


def alias_equal_weights(source):
    """As release 0.2.0 converted the weights that no optimizer named."""
    weights = source.weight_tensors()
    firsts = {
        k: next(name for name, y in weights.items() if x.equals(y)) for k, x in weights.items()
    }
    return {name: first for name, first in firsts.items() if name != first}


@pytest.mark.parametrize("is_old", [False, True])
def test_a_conversion_does_not_tie_equal_weights(is_old, tmp_path, monkeypatch):
    def start(seed):
        torch.manual_seed(seed)
        layers = [bnb.nn.Linear8bitLt(16, 16, False, has_fp16_weights=False) for _ in range(2)]
        layers += [bnb.nn.Linear4bit(16, 16, False, compress_statistics=False) for _ in range(2)]
        model = nn.Sequential(*layers, nn.LayerNorm(16), nn.LayerNorm(16)).to("cpu")
        return model, torch.optim.AdamW(model[4:].parameters(), lr=0)

    (old, old_optimizer), (model, optimizer) = start(0), start(1)
    old[4:](torch.randn(2, 16)).square().sum().backward()
    old_optimizer.step()
    saved = {"model": old.state_dict(), "optimizer": old_optimizer.state_dict()}
    torch.save(saved, tmp_path / "a.pt")
    if is_old:
        monkeypatch.setattr(packed_writer, "_tied_weights", alias_equal_weights)
    tools.convert(tmp_path / "a.pt", tmp_path / "packed", to="packed")

    load(tmp_path / "packed", model, optimizer)
    tools.convert(tmp_path / "packed", tmp_path / "out", to="safetensors")
    for found in (
        model.state_dict(),
        safetensors.torch.load_file(tmp_path / "out/model.safetensors"),
    ):
        torch.testing.assert_close(found, saved["model"], rtol=0, atol=0)
    states = (optimizer.state_dict()["state"], saved["optimizer"]["state"])
    torch.testing.assert_close(*states, rtol=0, atol=0)

    torch.save({k: x for k, x in saved["model"].items() if "SCB" not in k}, tmp_path / "codes.pt")
    with pytest.raises(InvalidStateError, match=r"codes of '0\.weight', but not the scales"):
        load(tmp_path / "codes.pt", model, strict=False)


def test_a_path_without_a_checkpoint_is_refused(tmp_path):
    for path, message in ((tmp_path, "Found no checkpoint"), (tmp_path / "no", "does not exist")):
        with pytest.raises(CheckpointError, match=f"{message}.*not touched"):
            load(path, nn.Linear(2, 2))


MEMORY = """
import re, sys, torch, fsdp_lowbit_state as ours
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10

ours.save(sys.argv[1] + "/packed", small := torch.nn.Linear(2, 2))
ours.load(sys.argv[1] + "/packed", small)
assert "fsdp_lowbit_state.formats.source" not in sys.modules

model = torch.nn.Embedding(1 << 15, 1 << 10)
before = peak()
ours.load(sys.argv[1] + "/big.pt", model, torch.optim.AdamW(model.parameters()), strict=False)
assert model.weight[0, 0] == 1
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_load_takes_little_memory_beyond_the_state(tmp_path):
    weight = torch.ones((1 << 15) - 1, 1 << 10)  # 128 MiB, as is each moment
    state = torch.optim.AdamW([weight]).state_dict()
    state["state"][0] = {"step": 1, "exp_avg": weight, "exp_avg_sq": weight}
    torch.save({"model": {"weight": weight}, "optimizer": state}, tmp_path / "big.pt")
    output = subprocess.check_output([sys.executable, "-c", MEMORY, tmp_path], text=True)
    os.remove(tmp_path / "big.pt")
    assert 256 <= int(output) < 256 + 100
