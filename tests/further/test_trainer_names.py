"""Each of Trainer's ``optim`` names resumes exactly, in stock and in packed files."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from transformers.training_args import OptimizerNames

from fsdp_lowbit_state import load, tools
from support import frameworks
from support.any_optimizer import cuda_means
from support.frameworks import Job, llama, train
from support.ranks import run_ranks
from support.training import local_weights

NAMES = [name.value for name in OptimizerNames]
CANNOT_RUN = {
    "adamw_torch_xla": "it needs a TPU",
    "adamw_torch_npu_fused": "it needs an NPU",
    "adamw_apex_fused": "it needs apex's CUDA kernels",
    "adamw_anyprecision": "it needs torchdistx, which has no release for this torch",
    "galore_adamw_8bit": "galore-torch passes arguments that bitsandbytes has removed",
    "galore_adamw_8bit_layerwise": "galore-torch passes arguments that bitsandbytes has removed",
    "galore_adafactor_layerwise": "Trainer gives it a rate, which its constructor refuses",
}
EVERYWHERE = ("single", "ddp", "fsdp1", "fsdp1-flat", "fsdp2")
# The first fragment that a name has gives the layouts on which it trains. FSDP1 flattens matrices.
LAYOUTS = {
    "layerwise": ("single",),
    "lomo": ("single",),
    "galore_adamw": ("single", "ddp", "fsdp2"),
    "galore": ("single", "ddp"),
    "apollo": ("single", "ddp"),
    "adafactor": ("single", "ddp", "fsdp1", "fsdp1-flat"),
    # tests/integrations takes the optimizers that have an adapter through the other layouts.
    **dict.fromkeys(("adamw_torch", "bit", "bnb", "lion", "ademamix"), ("single", "fsdp2")),
    "": EVERYWHERE,
}
CELLS = [
    pytest.param(name, layout, marks=() if layout == "single" else pytest.mark.exhaustive)
    for name in NAMES
    if name not in CANNOT_RUN
    for layout in next(layouts for fragment, layouts in LAYOUTS.items() if fragment in name)
]


def weights_after(job, folder, **options):
    with cuda_means(job.device):
        return local_weights(train(job, folder, **options).model)


def resume(job, folder):
    expected = weights_after(job, folder / "unbroken")
    assert expected.isfinite().all()
    for files in ("full", "packed", *(["sharded"] if "fsdp" in job.layout else [])):
        job = replace(job, files=files)
        assert torch.equal(weights_after(job, folder / files, save=True), expected), files
        if dist.get_rank() == 0:
            assert tools.verify(folder / files).ok, tools.verify(folder / files).problems
        assert torch.equal(weights_after(job, folder / files, resume=True), expected), files
    # The weights have moved since the checkpoint, or an exact resume would show nothing.
    models = [llama(0), llama(0)]
    for model, step in zip(models, (frameworks.STOP, frameworks.STEPS), strict=True):
        load(folder / "packed" / f"checkpoint-{step}", model)
    assert not torch.equal(*map(local_weights, models))


def check(name, layout, folder):
    # APOLLO makes a random number generator on its device, which the simulated GPU lacks.
    device = "cpu" if layout == "single" or "apollo" in name else "sim"
    run_ranks(
        1 + (layout != "single"),
        resume,
        Job("Trainer", layout, "full", name, device=device),
        folder,
    )


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("galore_adamw_layerwise", "single"),
        ("adalomo", "single"),
        ("adafactor", "fsdp1"),
        ("schedule_free_adamw", "fsdp2"),
    ],
)
def test_the_most_unusual_names(name, layout, tmp_path):
    check(name, layout, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), CELLS)
def test_every_name(name, layout, tmp_path):
    check(name, layout, tmp_path)
