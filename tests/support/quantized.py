"""Runs on quantized models, which are compared by their outputs since their weights are opaque."""

import tempfile

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel

from fsdp_lowbit_state import InvalidStateError, async_save, load, save, tools
from support.training import current_device, mesh_1d

WIDTH = 256


def shard(model, layout, device="cpu"):
    """Make each layer a unit of its own, so that a flat parameter is all frozen or all trained."""
    if layout == "ddp":
        return DistributedDataParallel(model)
    if layout.startswith("fsdp2"):
        offload = {"offload_policy": CPUOffloadPolicy(False)} if "offload" in layout else {}
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh_1d(device), **offload)
    if not layout.startswith("fsdp1"):
        return model
    return FSDP(
        model,
        auto_wrap_policy=CustomPolicy(lambda module: True),
        use_orig_params="flat" not in layout,
        cpu_offload=CPUOffload(offload_params="offload" in layout),
        device_id=current_device(device),
    )


def around(make_layer, seed, base_seed=None):
    """Put a layer between two trained ones, so that gradients pass through it."""
    torch.manual_seed(seed if base_seed is None else base_seed)
    layer = make_layer()
    torch.manual_seed(seed)
    if isinstance(layer, nn.Embedding):
        return nn.Sequential(layer, nn.Linear(WIDTH, 6))
    return nn.Sequential(nn.Linear(8, WIDTH), layer, nn.Linear(WIDTH, 6))


def in_4_bits(model, quant_type="nf4"):
    """Quantize a model of transformers as users do, with codes that FSDP can shard."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=model.dtype,
    )
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
        model = type(model).from_pretrained(folder, quantization_config=config, dtype=model.dtype)
    vars(model).pop("hf_device_map", None)  # or accelerate 1.11 would not move it off the CPU
    return model


class Run:
    def __init__(self, model, optimizer=torch.optim.AdamW, device="cpu"):
        self.model, self.device = model, device
        self.optimizer = optimizer([p for p in model.parameters() if p.requires_grad], lr=0.01)

    def forward(self, seed):
        torch.manual_seed(seed)  # also for stochastic rounding in the step
        if any(isinstance(module, nn.Embedding) for module in self.model.modules()):
            return self.model(torch.randperm(32).to(self.device))
        return self.model(torch.randn(16, 8).to(self.device))

    def train(self, steps):
        for step in steps:
            self.forward(10 * step + rank()).float().square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    @torch.no_grad()
    def outputs(self):
        outputs = self.forward(99).cpu()
        assert outputs.isfinite().all()
        return outputs


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def check_resume(start, folder, weights="all"):
    """``start(seed)`` makes a `Run`. Resume both before a forward pass and after training."""
    expected = start(0).train(range(4)).outputs()
    saved = start(0).train(range(2))
    save(folder / "sync", saved.model, saved.optimizer, weights=weights)
    halfway = saved.outputs()
    future = async_save(folder / "async", saved.model, saved.optimizer, weights=weights)
    assert torch.equal(saved.train(range(2, 4)).outputs(), expected), "saving changed the run"
    future.result()
    assert not torch.equal(halfway, expected)
    assert tools.verify(folder / "sync").problems == []

    for name, resumed in (("sync", start(1)), ("async", start(2).train([7]))):
        if name == "async":
            assert not torch.equal(resumed.outputs(), halfway)
        report = load(folder / name, resumed.model, resumed.optimizer, weights=weights)
        assert not report.requantized
        assert torch.equal(resumed.outputs(), halfway)
        assert torch.equal(resumed.train(range(2, 4)).outputs(), expected)
    return report


def check_refused(folder, run, message):
    before = run.outputs()
    with pytest.raises(InvalidStateError, match=f"{message}.*were not touched"):
        load(folder, run.model)
    assert torch.equal(run.outputs(), before)
