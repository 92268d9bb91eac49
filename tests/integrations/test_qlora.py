"""QLoRA, as transformers and peft build it, resumes exactly on every layout and route."""

import functools
import os

import accelerate
import peft
import pytest
import torch
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import InvalidStateError, load, make_fsdp_checkpointable, tools
from support import frameworks
from support.frameworks import Job
from support.isolation import reset_libraries
from support.optimizers import OPTIMIZERS
from support.quantized import Run, check_resume, in_4_bits
from support.ranks import run_ranks
from support.training import VOCABULARY, current_device, mesh_1d

LAYOUTS = ["fsdp1", "fsdp1-flat", "fsdp2"]


class LanguageRun(Run):
    def forward(self, seed):
        tokens = torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(seed))
        return self.model(input_ids=tokens.to(self.device), use_cache=False).logits


def qlora(base_seed, seed, quant_type="nf4"):
    base = in_4_bits(frameworks.llama(base_seed), quant_type)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=64, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config).train()


def start(layout, weights, device, seed):
    model = qlora(seed if weights == "all" else 0, seed).to(device)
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


def accelerated(layout, files, model):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    reset_libraries()
    options = {"auto_wrap_policy": "transformer_based_wrap"}
    if layout != "fsdp2":
        options = {"auto_wrap_policy": fsdp_auto_wrap_policy(model), "sync_module_states": False}
        options["use_orig_params"] = layout == "fsdp1"
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=int(layout[4]),
        state_dict_type="FULL_STATE_DICT" if files == "full" else "SHARDED_STATE_DICT",
        **options,
    )
    accelerator = accelerate.Accelerator(fsdp_plugin=plugin)
    run = LanguageRun(model if layout == "fsdp2" else accelerator.prepare(model))
    run.model, run.optimizer = accelerator.prepare(run.model, run.optimizer)
    run.device = accelerator.device
    make_fsdp_checkpointable(run.optimizer, packed=files == "packed")
    return accelerator, run


def save_state(layout, files, device, folder):
    accelerator, saved = accelerated(layout, files, qlora(0, 0))
    saved.train([0])
    accelerator.save_state(folder)
    expected = saved.train([1]).outputs()

    accelerator, resumed = accelerated(layout, files, qlora(1, 1))
    accelerator.load_state(folder)
    assert torch.equal(resumed.train([1]).outputs(), expected)

    accelerator, resumed = accelerated(layout, files, qlora(2, 2))
    load(folder, resumed.model, resumed.optimizer)
    assert torch.equal(resumed.train([1]).outputs(), expected)

    accelerator, _ = accelerated(layout, files, qlora(0, 0, "fp4"))
    with pytest.raises(InvalidStateError, match="quant_type was 'nf4', and is now 'fp4'"):
        accelerator.load_state(folder)


@pytest.mark.sample
@pytest.mark.parametrize("files", ["sharded", "packed", "full"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_accelerate_resumes_over_another_base(layout, files, gpu, tmp_path):
    run_ranks(2, save_state, layout, files, gpu, folder := tmp_path / "saved")
    assert tools.verify(folder).problems == []

    sources = list(folder.glob("pytorch_model_fsdp*"))
    for to in ("packed", "safetensors"):
        sources.append(tools.convert(folder, tmp_path / to, to=to).destination)
    expected, model = frozen_bytes(qlora(0, 0)), qlora(1, 1)
    for source in sources:
        for layer in model.modules():
            if hasattr(layer, "quant_state"):
                layer.weight.quant_state.absmax.zero_()
        load(source, model)
        torch.testing.assert_close(frozen_bytes(model), expected, rtol=0, atol=0)


def frozen_bytes(model):
    return {k: x.view(torch.uint8) for k, x in model.state_dict().items() if "lora" not in k}
