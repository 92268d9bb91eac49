"""A resume that cannot be right stops every rank, with an error that names the cause."""

import os
import shutil
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_lowbit_state import InvalidStateError, LowBitStateError, make_fsdp_checkpointable
from fsdp_lowbit_state.optimizer import portable, restoring
from fsdp_lowbit_state.optimizer.attach import is_portable
from support.frameworks import DRIVERS, Job, needs_use_dcp, train, without_us
from support.optimizers import OPTIMIZERS, needs_nesting
from support.ranks import run_ranks

FULL_FILES = {
    "accelerate": "optimizer.bin",
    "Trainer": "checkpoint-3/optimizer.bin",
    "Lightning": "step=3.ckpt",
    "Fabric": "checkpoint",
}


def resume_after(damage, job, folder, message, saved_by=None):
    train(saved_by or job, folder, save=True)
    if dist.get_rank() == 0 and damage:
        damage(job, folder)
    dist.barrier()
    with pytest.raises(InvalidStateError, match=message):
        train(job, folder, resume=True)


def _full_file(job, folder):
    is_pt = (job.framework, job.layout) == ("Trainer", "ddp")
    return folder / ("checkpoint-3/optimizer.pt" if is_pt else FULL_FILES[job.framework])


def _edit(job, folder, change):
    saved = torch.load(_full_file(job, folder), weights_only=False)
    change(saved.get("optimizer") or saved.get("optimizer_states", [saved])[0])
    torch.save(saved, _full_file(job, folder))


def empty(job, folder):
    _edit(job, folder, lambda saved: saved["state"].clear())


def cut_short(job, folder):
    path = _full_file(job, folder)
    path.write_bytes(path.read_bytes()[:5000])


def _rename(saved, rename):
    saved["state"] = {rename(name): entry for name, entry in saved["state"].items()}
    for group in saved["param_groups"]:
        group["params"] = [rename(name) for name in group["params"]]


def of_another_model(job, folder):
    _edit(job, folder, lambda saved: _rename(saved, lambda name: f"other.{name}"))


@pytest.mark.sample
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (empty, "holds no optimizer state"),
        (cut_short, "Cannot read|cut short"),
        (of_another_model, "does not match the optimizer. It lacks"),
    ],
    ids=["empty", "cut-short", "another-model"],
)
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
@pytest.mark.parametrize("framework", DRIVERS)
def test_a_bad_full_checkpoint(framework, layout, damage, message, tmp_path):
    job = Job(framework, layout, "full", "bnb.AdamW8bit")
    run_ranks(2, resume_after, damage, job, tmp_path, message)


@pytest.mark.parametrize("framework", ["accelerate", "Trainer"])
def test_no_state_without_fsdp(framework, tmp_path):
    job = Job(framework, "ddp", "full", "bnb.AdamW8bit")
    run_ranks(2, resume_after, empty, job, tmp_path, "holds no optimizer state")


def without_weights(job, folder):
    (folder / "pytorch_model_fsdp.bin").unlink()


def test_weights_that_only_rank_0_reads_are_missing(tmp_path):
    job = Job("accelerate", "fsdp2", "full", "bnb.AdamW8bit")
    run_ranks(2, resume_after, without_weights, job, tmp_path, "pytorch_model_fsdp.bin")


def with_peft_s_own_names(job, folder):
    """As accelerate 1.11 names them in the file that holds rank 0's shards alone."""
    weights = torch.load(path := folder / "checkpoint-3/pytorch_model_fsdp.bin")
    torch.save({name.replace(".default", ""): value for name, value in weights.items()}, path)


def test_adapters_that_would_not_be_loaded(tmp_path):
    job = Job("Trainer", "fsdp2", "full", "bnb.AdamW8bit", ("lora",))
    run_ranks(2, resume_after, with_peft_s_own_names, job, tmp_path, "lacks the adapter weight")


def without_optimizer_folder(job, folder):
    shutil.rmtree(next(folder.glob("**/optimizer_0")).parent / "optimizer_0")


@pytest.mark.parametrize(
    ("framework", "layout", "files", "message"),
    [
        ("Trainer", "ddp", "full", "save_only_model"),
        ("Lightning", "fsdp1", "full", "save_weights_only"),
        ("Lightning", "fsdp2", "sharded", "no optimizer under the key 'optimizer_0'"),
        ("Fabric", "fsdp1", "sharded", "no optimizer under the key 'optimizer'"),
        ("Fabric", "fsdp2", "full", "no optimizer under the key 'optimizer'"),
    ],
)
def test_a_checkpoint_of_the_weights_alone(framework, layout, files, message, tmp_path):
    job = Job(framework, layout, files, "bnb.AdamW8bit", ("only-model",))
    run_ranks(2, resume_after, None, job, tmp_path, message)


def test_a_missing_folder(tmp_path):
    job = Job("accelerate", "fsdp1", "sharded", "bnb.AdamW8bit")
    run_ranks(2, resume_after, without_optimizer_folder, job, tmp_path, "not a finished DCP")


@needs_nesting
@pytest.mark.parametrize(
    ("files", "message"), [("full", "has the shape"), ("sharded", "bitsandbytes without")]
)
@pytest.mark.parametrize("framework", ["accelerate", "Fabric"])
def test_old_files_that_hold_one_rank_s_state(framework, files, message, tmp_path):
    job = Job(framework, "fsdp1-flat", files, "bnb.AdamW8bit")
    run_ranks(2, resume_after, None, job, tmp_path, message, without_us(job))


def fail_on_one_rank(job, folder):
    train(job, folder, save=True)
    fault = OSError("only here") if dist.get_rank() == 1 else None
    with (
        mock.patch.object(restoring, "restore", side_effect=fault),
        pytest.raises(OSError if fault else LowBitStateError, match="only here"),
    ):
        train(job, folder, resume=True)


@pytest.mark.sample
@pytest.mark.parametrize(("layout", "files"), [("fsdp1", "full"), ("fsdp2", "sharded")])
@pytest.mark.parametrize("framework", DRIVERS)
def test_one_rank_s_error_in_a_load_reaches_the_other(framework, layout, files, tmp_path):
    run_ranks(2, fail_on_one_rank, Job(framework, layout, files, "bnb.AdamW8bit"), tmp_path)


def save_to_a_full_disk(job, folder):
    with (
        mock.patch("torch.save", side_effect=OSError("No space left")),
        pytest.raises((OSError, LowBitStateError), match="No space left"),
    ):
        train(job, folder, save=True)


@pytest.mark.parametrize("framework", DRIVERS)
def test_rank_0_s_error_in_a_save_reaches_the_other(framework, tmp_path):
    run_ranks(2, save_to_a_full_disk, Job(framework, "fsdp2", "full", "bnb.AdamW8bit"), tmp_path)


def with_prefixes(job, folder):
    expected = train(job, folder, save=True, watch=True).moments
    if dist.get_rank() == 0:
        _edit(job, folder, lambda saved: _rename(saved, lambda name: f"module._orig_mod.{name}"))
    dist.barrier()
    found = train(job, folder, resume=True, watch=True).moments
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_wrapper_prefixes_do_not_matter(layout, tmp_path):
    run_ranks(2, with_prefixes, Job("accelerate", layout, "full", "bnb.AdamW8bit"), tmp_path)


def resume_by_rank(job, folder):
    with pytest.raises(InvalidStateError, match="as many ranks as saved it"):
        train(job, folder, resume=True)


@needs_use_dcp
@pytest.mark.parametrize("world_size", [1, 3])
def test_files_by_rank_need_as_many_ranks(world_size, tmp_path):
    job = Job("accelerate", "fsdp2", "sharded", "bnb.AdamW8bit", ("no-dcp",))
    run_ranks(2, _save, job, tmp_path)
    run_ranks(world_size, resume_by_rank, job, tmp_path)


def _save(job, folder):
    train(job, folder, save=True)


def shard_behind_accelerate_s_back(folder):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    accelerator = accelerate.Accelerator(cpu=True)
    model = FSDP(torch.nn.Linear(4, 4), device_id=torch.device("cpu"))
    accelerator.prepare_model(model, evaluation_mode=True)
    accelerator.prepare(make_fsdp_checkpointable(torch.optim.AdamW(model.parameters())))
    with pytest.raises(InvalidStateError, match="rank 0's optimizer state alone"):
        accelerator.save_state(folder)


def test_fsdp1_without_the_plugin_is_refused(tmp_path):
    run_ranks(2, shard_behind_accelerate_s_back, tmp_path)


def switch_on_and_off():
    def prepared():
        optimizer = OPTIMIZERS["bnb.AdamW8bit"](torch.nn.Linear(4, 4).parameters())
        with mock.patch.object(portable, "state_dict", side_effect=AssertionError("allocated")):
            return accelerate.Accelerator(cpu=True).prepare(optimizer)

    stock = dict(vars(accelerate.Accelerator))
    import fsdp_lowbit_state.integrations.accelerate
    import fsdp_lowbit_state.integrations.switch

    assert vars(accelerate.Accelerator) == stock, "importing patched something"
    assert not is_portable(prepared())
    fsdp_lowbit_state.enable()
    fsdp_lowbit_state.enable()
    assert is_portable(during := prepared())
    fsdp_lowbit_state.disable()
    assert accelerate.Accelerator.prepare_optimizer is stock["prepare_optimizer"]
    assert not is_portable(prepared())
    assert is_portable(during)
    fsdp_lowbit_state.disable()


def test_enable_is_idempotent_and_can_be_undone_and_prepare_allocates_nothing():
    run_ranks(1, switch_on_and_off, fresh=True)


@pytest.mark.parametrize("name", ["lowbit_fsdp", "lowbit_model_parallel"])
def test_the_strategies_are_registered(name):
    import lightning as L

    for kind, module in ((L.Trainer, "lightning"), (L.Fabric, "fabric")):
        strategy = kind(accelerator="cpu", strategy=name).strategy
        assert type(strategy).__module__ == f"fsdp_lowbit_state.integrations.{module}"
