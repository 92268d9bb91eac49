"""QLoRA, as transformers and peft build it, resumes exactly on every layout and route."""

import functools

import peft
import pytest
import torch
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import make_fsdp_checkpointable
from support import frameworks
from support.frameworks import Job
from support.optimizers import OPTIMIZERS
from support.quantized import Run, check_resume, in_4_bits
from support.ranks import run_ranks
from support.training import VOCABULARY, current_device, mesh_1d

LAYOUTS = ["fsdp1", "fsdp1-flat", "fsdp2"]


class LanguageRun(Run):
    def forward(self, seed):
        tokens = torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(seed))
        return self.model(input_ids=tokens.to(self.device), use_cache=False).logits


def start(layout, weights, device, seed):
    base = in_4_bits(frameworks.llama(seed if weights == "all" else 0))
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=64, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config).to(device).train()
    if layout == "fsdp2":
        for module in (*model.get_base_model().model.layers, model):
            fully_shard(module, mesh=mesh_1d(device))
    else:
        model = FSDP(
            model,
            auto_wrap_policy=fsdp_auto_wrap_policy(model),
            use_orig_params=layout == "fsdp1",
            device_id=current_device(device),
        )
    run = LanguageRun(model, OPTIMIZERS["bnb.AdamW8bit"], device)
    make_fsdp_checkpointable(run.optimizer)
    return run


def resume(layout, weights, device, folder):
    report = check_resume(functools.partial(start, layout, weights, device), folder, weights)
    has_scales = any(
        name.endswith("q_proj.base_layer.weight.nested_absmax") for name in report.exact
    )
    assert has_scales == (weights == "all")
    assert report.low_bit_fraction > 0


@pytest.mark.sample
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weights", ["all", "trainable"])
def test_save_and_load(layout, weights, gpu, tmp_path):
    run_ranks(2, resume, layout, weights, gpu, tmp_path)


@pytest.mark.sample
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("files", ["full", "sharded", "packed"])
def test_trainer(layout, files, gpu, tmp_path):
    job = Job("Trainer", layout, files, "bnb.AdamW8bit", ("lora", "4-bit"), device=gpu)
    run_ranks(frameworks.world_size_for(job), frameworks.check_resume, job, tmp_path)
