"""Fine-tunes a pretrained model through ten interruptions, and plots the loss.

Each interruption ends the processes, and new ones resume from the checkpoint. The text is the
language reference that comes with Python. `make real-run` shows how to launch this.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import bitsandbytes as bnb
import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torchao import optim as ao

import fsdp_lowbit_state
from support.ranks import run_ranks

BATCH, LENGTH, INTERRUPTIONS = 6, 32, 10  # the batch divides among one, two or three ranks
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIMIZERS = {
    "bitsandbytes 8-bit": bnb.optim.AdamW8bit,
    "torchao 8-bit": ao.AdamW8bit,
    "torchao 4-bit": ao.AdamW4bit,
}


class Layout(NamedTuple):
    optimizer: str
    fsdp: int = 2
    ranks: int = 2


def moves(own: str, other: str) -> list[Layout]:
    """Every resume changes the layout, and four of the ten the library."""
    tour = [
        Layout(own),
        Layout(own, 1, 3),
        Layout(other, 2, 1),
        Layout(own, 1, 2),
        Layout(own, 2, 3),
    ]
    return list(itertools.islice(itertools.cycle(tour), INTERRUPTIONS + 1))


def build(args: argparse.Namespace, layout: Layout) -> tuple[nn.Module, torch.optim.Optimizer]:
    # It stays in eval mode: dropout would differ between two ranks and three.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    trained = blocks[-args.blocks :]
    model.requires_grad_(False).to(DEVICE)
    trained.requires_grad_(True)
    if layout.fsdp == 2:
        mesh = init_device_mesh(DEVICE, (layout.ranks,))
        for block in trained:
            fully_shard(block, mesh=mesh)
    else:
        device = torch.device("cpu") if DEVICE == "cpu" else torch.cuda.current_device()
        frozen = [param for param in model.parameters() if not param.requires_grad]
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([type(blocks[0])]),
            ignored_states=frozen,
            use_orig_params=True,
            device_id=device,
        )
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = OPTIMIZERS[layout.optimizer](params, lr=args.lr)
    return model, fsdp_lowbit_state.make_fsdp_checkpointable(optimizer)


def train(
    args: argparse.Namespace, layout: Layout, tokens: Tensor, steps: range, keeps_state: bool
) -> list[float]:
    """Resume unless this is the start, take some steps, save, and return their losses."""
    torch.compiler.set_stance("default" if args.compile else "force_eager")
    torch.use_deterministic_algorithms(True)
    transformers.logging.disable_progress_bar()
    model, optimizer = build(args, layout)
    if steps.start:
        fsdp_lowbit_state.load(
            args.folder, model, optimizer if keeps_state else None, weights="trainable"
        )
    losses = []
    for step in steps:
        order = torch.Generator().manual_seed(step)
        starts = torch.randint(len(tokens) - LENGTH, (BATCH, 1), generator=order)
        batch = tokens[starts + torch.arange(LENGTH)].chunk(layout.ranks)[dist.get_rank()]
        loss = model(batch.to(DEVICE), labels=batch.to(DEVICE), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach() / layout.ranks)
        losses.append(loss.item())
    fsdp_lowbit_state.save(args.folder, model, optimizer, weights="trainable")
    return losses


def curve(
    args: argparse.Namespace, tokens: Tensor, layouts: list[Layout], keeps_state: bool
) -> list:
    length, losses = args.steps // len(layouts), []
    for layout in layouts:
        steps = range(len(losses), len(losses) + length)
        job = (args, layout, tokens, steps, keeps_state)
        losses += run_ranks(layout.ranks, train, *job, timeout=3600)[0]
    return losses


def plot(results: dict[str, dict[str, list[float]]], path: Path) -> None:
    styles: list[dict[str, Any]] = [
        {"color": "0.75", "linewidth": 5},
        {"color": "tab:blue"},
        {"color": "tab:green", "linestyle": "--"},
        {"color": "tab:red"},
    ]
    figure, axes = plt.subplots(
        2, len(results), figsize=(10, 5), sharex=True, sharey="row", layout="constrained"
    )
    for (top, bottom), (title, curves) in zip(axes.T, results.items(), strict=True):
        unbroken = torch.tensor(curves["unbroken"])
        for (label, losses), style in zip(curves.items(), styles, strict=True):
            top.plot(losses, label=label, **style)
            bottom.plot(torch.tensor(losses) - unbroken, **style)
        for stop, axis in itertools.product(range(1, INTERRUPTIONS + 1), (top, bottom)):
            axis.axvline(stop * len(unbroken) / (INTERRUPTIONS + 1), color="0.9", zorder=0)
        top.set_title(title)
        bottom.set_xlabel("step (vertical lines are interruptions)")
    axes[0, 0].set_ylabel("training loss")
    axes[1, 0].set_ylabel("minus the unbroken run's")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--blocks", type=int, default=2, help="how many of the last are trained")
    parser.add_argument("--every", type=int, default=4, help="steps between two interruptions")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--compile", action="store_true", help="torchao's step, in each process")
    parser.add_argument("--plot", type=Path, default=Path("docs/real-run.png"))
    args = parser.parse_args()
    args.steps = args.every * (INTERRUPTIONS + 1)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for determinism
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // 3, 1)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)

    results: dict[str, dict[str, list[float]]] = {}
    print("| optimizer | run | largest difference in loss | mean difference |")
    print("| --- | --- | --- | --- |")
    for own, other in (
        ("bitsandbytes 8-bit", "torchao 8-bit"),
        ("torchao 4-bit", "bitsandbytes 8-bit"),
    ):
        same, curves = [Layout(own)] * (INTERRUPTIONS + 1), results.setdefault(own, {})
        for label, layouts, keeps_state in (
            ("unbroken", same[:1], True),
            ("same layout", same, True),
            ("changing ranks, FSDP and library", moves(own, other), True),
            ("optimizer state dropped", same, False),
        ):
            with tempfile.TemporaryDirectory() as args.folder:
                curves[label] = curve(args, tokens, layouts, keeps_state)
            change = torch.tensor(curves[label]) - torch.tensor(curves["unbroken"])
            print(
                f"| {own} | {label} | {change.abs().max():.2g} | {change.mean():+.2g} |", flush=True
            )
    plot(results, args.plot)


if __name__ == "__main__":
    main()
