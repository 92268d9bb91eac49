"""Each framework resumes exactly, through its own calls and files."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fsdp_lowbit_state import tools
from support.frameworks import (
    DRIVERS,
    Job,
    check_resume,
    needs_use_dcp,
    train,
    without_us,
    world_size_for,
)
from support.ranks import run_ranks
from support.sampling import slow
from support.versions import is_before

LIBRARIES = ["ao.AdamW8bit", "bnb.AdamW8bit"]
FILES = ["full", "sharded"]
SHARDED = [(layout, files) for layout in ("fsdp1", "fsdp2") for files in FILES]
LAYOUTS = [*SHARDED, ("fsdp1-flat", "full"), ("fsdp1-flat", "sharded"), ("ddp", "full")]
DPO_UNDER_FSDP2 = pytest.mark.skipif(
    is_before("trl", "1"), reason="trl 0.24 shards the reference model with FSDP1 alone"
)


def check_each(jobs, folder, is_old=False):
    for index, job in enumerate(jobs):
        try:
            check_resume(job, folder / str(index), without_us(job) if is_old else None)
        except AssertionError as error:
            raise AssertionError(job) from error


def resume(jobs, folder, **options):
    run_ranks(world_size_for(jobs[0]), check_each, jobs, folder, **options)


@pytest.mark.sample("framework,files", "layout")
@pytest.mark.parametrize(("layout", "files"), LAYOUTS)
@pytest.mark.parametrize("framework", DRIVERS)
def test_an_exact_resume(framework, layout, files, gpu, tmp_path):
    if (gpu, layout) == ("cuda", "ddp") and torch.cuda.device_count() == 1:
        pytest.skip("one rank is no DDP")
    names = ["torch.AdamW", *LIBRARIES]
    if layout == "fsdp1-flat" and framework == "Trainer":
        names.remove("ao.AdamW8bit")  # its flat parameters do not divide into blocks
    resume([Job(framework, layout, files, name, device=gpu) for name in names], tmp_path)


@pytest.mark.sample("layout")
@pytest.mark.parametrize(
    ("framework", "layout", "files"),
    [
        *((framework, "ddp", "full") for framework in DRIVERS),
        *((name, "fsdp2", files) for name in ("Lightning", "Fabric") for files in FILES),
    ],
)
def test_what_the_frameworks_allow_on_the_cpu(framework, layout, files, tmp_path):
    resume([Job(framework, layout, files, name, device="cpu") for name in LIBRARIES], tmp_path)


@pytest.mark.sample("options")
@pytest.mark.parametrize(("layout", "files"), SHARDED)
@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("accelerate", ("wrap-late", "bf16", "accumulate")),
        ("accelerate", ("two-optimizers",)),
        ("Trainer", ("lora",)),
        ("Trainer", ("subclass",)),
        ("Lightning", ("bf16",)),
        ("Fabric", ("bf16",)),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_with_options(framework, options, layout, files, tmp_path):
    resume([Job(framework, layout, files, name, options) for name in LIBRARIES], tmp_path)


@pytest.mark.sample("layout")
@pytest.mark.parametrize(
    ("framework", "layout"),
    [*((name, "fsdp1") for name in DRIVERS), ("accelerate", "fsdp2"), ("Trainer", "fsdp2")],
)
def test_parameters_that_are_offloaded_to_the_cpu(framework, layout, tmp_path):
    jobs = [Job(framework, layout, x, "bnb.AdamW8bit", ("offload",)) for x in (*FILES, "packed")]
    # Trainer clips the norm of FSDP2's gradients, which are on the CPU.
    needs_gloo = (framework, layout) == ("Trainer", "fsdp2")
    resume(jobs, tmp_path, backend="cpu:gloo,sim:simccl" if needs_gloo else None)


@needs_use_dcp
@pytest.mark.parametrize("layout", [slow("fsdp1"), "fsdp2"])
def test_accelerate_without_dcp(layout, tmp_path):
    resume(
        [Job("accelerate", layout, "sharded", name, ("no-dcp",)) for name in LIBRARIES], tmp_path
    )


@pytest.mark.sample("options")
@pytest.mark.parametrize(
    ("options", "name", "layout", "files"),
    [
        (("sft",), "ao.AdamW4bit", "fsdp2", "sharded"),
        (("sft", "lora"), "bnb.AdamW8bit", "fsdp1", "full"),
        (("dpo",), "bnb.PagedAdamW32bit", "fsdp1", "full"),
        pytest.param(("dpo",), "bnb.PagedAdamW32bit", "fsdp2", "sharded", marks=DPO_UNDER_FSDP2),
        (("dpo",), "bnb.PagedAdamW32bit", "ddp", "full"),
        (("lora",), "bnb.AdamW8bit", "ddp", "full"),
        (("lora",), "bnb.AdamW8bit", "fsdp1-flat", "sharded"),
    ],
    ids=str,
)
def test_trl_and_peft(options, name, layout, files, tmp_path):
    resume([Job("Trainer", layout, files, name, options)], tmp_path)


@pytest.mark.sample
@pytest.mark.parametrize(
    ("name", "layout", "files"),
    [
        *(("torch.AdamW", layout, files) for layout, files in SHARDED),
        ("ao.AdamW8bit", "fsdp2", "sharded"),
        ("ao.AdamW8bit", "ddp", "full"),
        ("bnb.AdamW8bit", "ddp", "full"),
    ],
)
@pytest.mark.parametrize("framework", DRIVERS)
def test_checkpoints_from_before_this_package(framework, name, layout, files, tmp_path):
    if (name, layout) == ("ao.AdamW8bit", "ddp") and framework in ("Lightning", "Fabric"):
        pytest.skip("Lightning's own DDP strategy cannot read torchao's tensor classes")
    resume([Job(framework, layout, files, name)], tmp_path, is_old=True)


@pytest.mark.sample
@pytest.mark.parametrize(("layout", "files"), [("fsdp1", "sharded"), ("fsdp2", "full")])
@pytest.mark.parametrize("framework", ["Lightning", "Fabric"])
def test_the_strategies_take_ordinary_optimizers(framework, layout, files, tmp_path):
    resume([Job(framework, layout, files, "torch.SGD-momentum")], tmp_path)


def moments_at_the_stop(jobs, folder, **how):
    return [train(job, folder / str(i), watch=True, **how).moments for i, job in enumerate(jobs)]


def check_conversion(folder, expected):
    """Trainer and Lightning have saved at the stop and at the end."""
    (source,) = [*folder.glob("checkpoint-3"), *folder.glob("step=3.ckpt")] or [folder]
    tools.convert(source, converted := folder.with_suffix(".pt"), to="torch")
    found = torch.load(converted, weights_only=True)["state"]
    torch.testing.assert_close({k: v for k, v in found.items() if v}, expected, rtol=0, atol=0)


@pytest.mark.sample("layout", "files")
@pytest.mark.parametrize(("layout", "files"), SHARDED)
@pytest.mark.parametrize("framework", DRIVERS)
def test_another_number_of_ranks(framework, layout, files, tmp_path):
    jobs = [Job(framework, layout, files, name) for name in LIBRARIES]
    before = run_ranks(2, moments_at_the_stop, jobs, tmp_path, save=True)[0]
    after = run_ranks(3, moments_at_the_stop, jobs, tmp_path, resume=True, fresh=True)[0]
    for index, (saved, restored) in enumerate(zip(before, after, strict=True)):
        assert saved.keys() == restored.keys()
        check_conversion(tmp_path / str(index), saved)
        for name, state in saved.items():
            assert restored[name]["step"] == state["step"] == 3
            for moment in ("exp_avg", "exp_avg_sq"):
                error = (restored[name][moment] - state[moment]).abs().max()
                assert error <= 0.0141 * state[moment].abs().max()


def bit_widths_after_a_resume(job, folder):
    train(job, folder, save=True)
    result = train(job, folder, resume=True)
    (optimizer,), found = result.optimizers, {}
    for name, param in result.model.named_parameters():
        if param in optimizer.state and optimizer.state[param]["state1"].numel() >= 4096:
            found["embed_tokens" in name] = optimizer.state[param]["state1"].dtype
    dist.all_gather_object(gathered := [None, None], found)
    return gathered[0] | gathered[1]


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2", "ddp"])
def test_trainer_s_32_bit_embeddings_survive(layout, tmp_path):
    job = Job("Trainer", layout, "full", "bnb.AdamW8bit")
    found, _ = run_ranks(2, bit_widths_after_a_resume, job, tmp_path)
    assert found == {True: torch.float32, False: torch.uint8}


def test_the_readme_lists_what_is_tested():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    rows = {
        cells[1]: cells[2:6]
        for cells in (re.split(r" ?\| ?", x) for x in readme.splitlines() if "|" in x)
    }
    for framework in DRIVERS:
        tested = [
            ", ".join(files for own, files in LAYOUTS if own == layout)
            for layout in ("fsdp2", "fsdp1", "fsdp1-flat", "ddp")
        ]
        assert rows[f"[{framework}](docs/{framework.lower()}.md)"] == tested
