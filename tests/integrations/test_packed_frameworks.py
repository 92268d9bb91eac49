"""Each framework switches to packed checkpoints with one argument, and knows them on load."""

from dataclasses import replace

import pytest
import torch

from support.frameworks import DRIVERS, Job, check_resume, train
from support.ranks import run_ranks


def resume_without_the_argument(job, folder):
    check_resume(replace(job, files="full"), folder, saved_by=job)
    assert list(folder.glob("**/manifest.json"))
    assert not [*folder.glob("**/optimizer*.*"), *folder.glob("**/*.distcp")]


@pytest.mark.sample
@pytest.mark.parametrize(
    ("framework", "layout", "options"),
    [
        *(
            (framework, layout, ())
            for framework in DRIVERS
            for layout in ("fsdp1", "fsdp1-flat", "fsdp2")
        ),
        ("accelerate", "ddp", ("two-optimizers",)),
        ("accelerate", "fsdp1", ("two-optimizers", "bf16")),
        ("Trainer", "ddp", ()),
        ("Trainer", "fsdp2", ("evaluate",)),
        ("Trainer", "fsdp1", ("lora",)),
        ("Trainer", "fsdp2", ("lora", "sft")),
        ("Lightning", "fsdp1", ("bf16",)),
    ],
    ids=str,
)
def test_an_exact_resume(framework, layout, options, tmp_path):
    job = Job(framework, layout, "packed", "bnb.AdamW8bit", options)
    run_ranks(2, resume_without_the_argument, job, tmp_path)


def switch_back(job, folder):
    train(replace(job, optimizer="bnb.PagedAdamW32bit"), folder, save=True)
    stock = replace(job, files="sharded")
    expected = train(stock, folder, save=True, watch=True).moments
    found = train(job, folder, resume=True, watch=True).moments
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("framework", "layout"),
    [("accelerate", "fsdp2"), ("accelerate", "ddp"), ("Trainer", "ddp"), ("Fabric", "fsdp2")],
)
def test_a_stock_save_over_a_packed_one_is_what_loads(framework, layout, tmp_path):
    run_ranks(2, switch_back, Job(framework, layout, "packed", "bnb.AdamW8bit"), tmp_path)


def save_over_a_file(job, folder):
    train(replace(job, files="full"), folder, save=True)
    resume_without_the_argument(job, folder)


def test_a_packed_save_replaces_a_full_file(tmp_path):
    run_ranks(2, save_over_a_file, Job("Fabric", "fsdp2", "packed", "bnb.AdamW8bit"), tmp_path)
