"""Ways in which a framework's checkpoint could lose state without a word."""

import argparse
import os
import signal
import time
from dataclasses import replace
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import load_fsdp_optimizer
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsdp_lowbit_state import (
    CheckpointError,
    InvalidStateError,
    LowBitStateError,
    make_fsdp_checkpointable,
    tools,
)
from support.frameworks import STOP, Job, Module, check_resume, llama, train
from support.optimizers import OPTIMIZERS
from support.ranks import RankDied, run_ranks
from support.training import mesh_1d
from support.wrappers import Lookahead


def prepared(seed, wrap=lambda optimizer: optimizer, shard=lambda model: model, packed=False):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    accelerator = accelerate.Accelerator(cpu=True)
    torch.manual_seed(seed)
    model = shard(nn.Linear(64, 128))
    optimizer = wrap(OPTIMIZERS["bnb.AdamW8bit"](model.parameters()))
    optimizer = accelerator.prepare(make_fsdp_checkpointable(optimizer, packed=packed))
    return accelerator, accelerator.prepare_model(model, evaluation_mode=True), optimizer


def step(model, optimizer):
    model(torch.ones(64)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def shard_by_hand(folder):
    accelerator, *_ = prepared(0, shard=lambda model: fully_shard(model, mesh=mesh_1d("cpu")))
    with pytest.raises(InvalidStateError, match="rank 0's weights"):
        accelerator.save_state(folder / "state")
    assert not (folder / "state").exists()


def test_fully_shard_without_the_plugin_is_refused(tmp_path):
    run_ranks(2, shard_by_hand, tmp_path)


def resume_lookahead(folder):
    accelerator, *saving = prepared(0, Lookahead)
    step(*saving)
    accelerator.save_state(folder)
    accelerator, *resumed = prepared(1, Lookahead)
    accelerator.load_state(folder)
    step(*saving)
    step(*resumed)
    assert torch.equal(resumed[0].weight, saving[0].weight)


def test_a_wrapper_with_state_resumes_through_accelerate_s_own_files(tmp_path):
    run_ranks(1, resume_lookahead, tmp_path)


def save_stock_files_over_packed_ones(folder):
    accelerator, model, optimizer = prepared(0, packed=True)
    step(model, optimizer)
    accelerator.save_state(folder)
    time.sleep(0.02)  # longer than a tick of the file system's clock
    torch.save(optimizer.state_dict(), folder / "optimizer.bin")  # as a job without us would
    with pytest.raises(CheckpointError, match="files of two saves"):
        accelerator.load_state(folder)
    assert not tools.verify(folder).ok
    optimizer.optimizer.saves_packed = False
    accelerator.save_state(folder)
    assert tools.verify(folder).ok


def test_a_stale_packed_optimizer_is_not_loaded_with_newer_weights(tmp_path):
    run_ranks(1, save_stock_files_over_packed_ones, tmp_path)


def resume_with_a_path_among_the_hyperparameters(job, folder):
    def add(module, checkpoint):
        checkpoint["settings"] = argparse.Namespace(folder=folder)

    with mock.patch.object(Module, "on_save_checkpoint", add):
        train(job, folder, save=True)
    with mock.patch.object(Module, "on_load_checkpoint") as hook:
        train(job, folder, resume=True)
    assert hook.call_args.args[0]["settings"].folder == folder


def test_lightning_s_usual_hyperparameters_can_be_packed(tmp_path):
    job = Job("Lightning", "fsdp2", "packed", "bnb.AdamW8bit")
    run_ranks(2, resume_with_a_path_among_the_hyperparameters, job, tmp_path)


def resume_without_the_argument(job, folder):
    check_resume(replace(job, files="full"), folder, saved_by=job)


@pytest.mark.parametrize(
    ("framework", "layout"), [("accelerate", "ddp"), ("accelerate", "fsdp2"), ("Fabric", "fsdp2")]
)
def test_a_packed_checkpoint_is_recognised_without_an_adapter(framework, layout, tmp_path):
    run_ranks(
        2, resume_without_the_argument, Job(framework, layout, "packed", "torch.NAdam"), tmp_path
    )


def freeze_an_adapter(job, folder):
    def freeze(optimizer, args, kwargs):
        if optimizer.state.get(param := optimizer.param_groups[0]["params"][1]):
            param.grad = None
            param.requires_grad_(False)

    with register_optimizer_step_pre_hook(freeze):
        runs = [train(job, folder, save=True), train(job, folder, resume=True)]
    saved, resumed = (run.optimizers[0].param_groups[0]["params"][1].to_local() for run in runs)
    assert saved.any()
    assert torch.equal(resumed, saved)


@pytest.mark.parametrize("files", ["full", "packed"])
def test_an_adapter_that_was_trained_and_then_frozen(files, tmp_path):
    job = Job("Trainer", "fsdp2", files, "bnb.AdamW8bit", ("lora",))
    run_ranks(2, freeze_an_adapter, job, tmp_path)


def use_a_function_that_was_imported_before_the_call():
    make_fsdp_checkpointable(torch.optim.AdamW(nn.Linear(2, 2).parameters()))
    assert load_fsdp_optimizer is accelerate.utils.load_fsdp_optimizer
    assert load_fsdp_optimizer.__code__.co_filename.endswith("patching.py")


def test_accelerate_s_functions_are_amended_where_they_were_imported_by_name():
    run_ranks(1, use_a_function_that_was_imported_before_the_call, fresh=True)


def save_on_rank_0_alone(folder):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    args = transformers.TrainingArguments(folder, use_cpu=True, report_to="none")
    trainer = transformers.Trainer(llama(0), args)
    make_fsdp_checkpointable(trainer.create_optimizer())
    if dist.get_rank() == 0:
        with (
            mock.patch.object(trainer, "init_hf_repo"),
            mock.patch.object(trainer, "create_model_card", side_effect=InterruptedError),
            pytest.raises(InterruptedError),  # which comes after the save and before the upload
        ):
            trainer.push_to_hub()
        assert (folder / "model.safetensors").exists()


def test_push_to_hub_on_one_rank_waits_for_no_other(tmp_path):
    run_ranks(2, save_on_rank_0_alone, tmp_path, fresh=True, timeout=20)


def save_and_die(job, folder, file_name):
    """Die when about to write one of the last files of a checkpoint."""
    dist.all_gather_object(pids := [None] * dist.get_world_size(), os.getpid())

    def write(value, file, *args, original=torch.save, **kwargs):
        if file_name in str(file):
            for pid in reversed(pids):  # this is rank 0
                os.kill(pid, signal.SIGKILL)
        original(value, file, *args, **kwargs)

    with mock.patch.object(torch, "save", write):
        train(job, folder, save=True)


def save_whole(job, folder):
    train(job, folder, save=True)


def refuse_then_save_again(job, folder):
    with pytest.raises(LowBitStateError, match="not finish"):
        train(job, folder, resume=True)
    check_resume(job, folder)
    assert not list(folder.glob("**/.unfinished*"))


@pytest.mark.sample("layout")
@pytest.mark.parametrize(
    ("framework", "layout", "files", "last_file", "checkpoint"),
    [
        ("accelerate", "ddp", "full", "scheduler", ""),
        ("accelerate", "ddp", "packed", "scheduler", ""),
        ("accelerate", "fsdp2", "packed", "scheduler", ""),
        ("Trainer", "fsdp2", "sharded", "scheduler", f"checkpoint-{STOP}"),
        ("Fabric", "fsdp2", "sharded", "meta.pt", "checkpoint"),
    ],
)
def test_a_kill_in_a_reused_folder_is_noticed(
    framework, layout, files, last_file, checkpoint, tmp_path
):
    job = Job(framework, layout, files, "bnb.AdamW8bit")
    run_ranks(2, save_whole, job, tmp_path)
    with pytest.raises(RankDied):
        run_ranks(2, save_and_die, job, tmp_path, last_file, fresh=True)
    assert "did not finish" in tools.verify(tmp_path / checkpoint).problems[0].what
    run_ranks(2, refuse_then_save_again, job, tmp_path, fresh=True)


def fail_before_any_change(folder):
    accelerator, model, optimizer = prepared(0, packed=True)
    step(model, optimizer)
    accelerator.save_state(folder)
    model.weight.detach().fill_(torch.nan)
    step(model, optimizer)
    with pytest.raises(CheckpointError, match="has diverged"):
        accelerator.save_state(folder)
    accelerator.load_state(folder)
    assert model.weight.isfinite().all()


def test_a_save_that_changed_nothing_leaves_the_folder_loadable(tmp_path):
    run_ranks(1, fail_before_any_change, tmp_path)
    assert tools.verify(tmp_path).ok


def save_to_other_paths(folder):
    os.chdir(folder)
    os.environ["HOME"] = str(folder / "home")
    accelerator, *_ = prepared(0)
    with pytest.raises(CheckpointError, match="is a URL"):
        accelerator.save_state("s3://bucket/run")
    if dist.get_rank() == 0:  # as diffusers' scripts do
        accelerator.save_state("~/run")
        assert os.listdir(folder) == ["home"]
        assert not list(folder.glob("**/.unfinished*"))


def test_save_state_goes_where_load_state_looks(tmp_path):
    run_ranks(2, save_to_other_paths, tmp_path, fresh=True)
