"""FlashOptim in each training framework."""

import functools

import pytest
import torch
import transformers

from fsdp_lowbit_state import tools
from support import flashoptim, frameworks
from support.frameworks import Job, train
from support.optimizers import FLASHOPTIM
from support.ranks import run_ranks
from support.training import local_weights


def _check_resumes(jobs, folder):
    frameworks.OPTIMIZERS = FLASHOPTIM
    # Trainer has no name for it, so users pass its class.
    frameworks.TRAINER_NAMES["flash.AdamW-no-masters"] = "adamw_torch"
    choice = (flashoptim.load().FlashAdamW, {"lr": 1e-2, "master_weight_bits": None})
    trainer = transformers.Trainer
    trainer.__init__ = functools.partialmethod(trainer.__init__, optimizer_cls_and_kwargs=choice)
    for index, job in enumerate(jobs):
        (own := folder / str(index)).mkdir(exist_ok=True)
        saving = train(job, own, save=True)
        assert "FlashAdamW" in str(saving.optimizers[0])
        expected = local_weights(saving.model)
        assert tools.verify(own).problems == []
        assert torch.equal(local_weights(train(job, own, resume=True).model), expected), job


JOBS = [
    Job("accelerate", "fsdp2", "sharded", "flash.AdamW-no-masters"),
    Job("Trainer", "ddp", "full", "flash.AdamW-no-masters"),
    Job("Lightning", "fsdp1", "sharded", "flash.AdamW", ("bf16",)),
    Job("Fabric", "fsdp2", "packed", "flash.AdamW", ("bf16",)),
]


@pytest.mark.slow
def test_resumes_exactly(tmp_path):
    run_ranks(2, _check_resumes, JOBS, tmp_path, fresh=True)
