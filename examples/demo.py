"""Trains under FSDP2 with an 8-bit optimizer, stops, resumes, and compares with an unbroken run.

The text is the language reference that comes with Python.
"""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import make_fsdp_checkpointable

BATCH, LENGTH = 6, 64  # the batch divides among two or three ranks


class ByteTransformer(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.position = nn.Parameter(torch.zeros(LENGTH, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x).clone()  # FSDP2 warns about outputs that are views


def model_and_tokens(name: str | None) -> tuple[nn.Module, Tensor]:
    text = "\n".join(topics.values())
    if name is None:
        return ByteTransformer(), torch.tensor(list(text.encode()))
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    # It stays in eval mode: dropout would differ between two ranks and three.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)


def build_optimizer(model: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
    if args.library == "torchao":
        from torchao.optim import AdamW8bit
    else:
        from bitsandbytes.optim import AdamW8bit
    return make_fsdp_checkpointable(AdamW8bit(model.parameters(), lr=1e-4 if args.model else 3e-3))


def device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type


def train(
    rank: int, ranks: int, args: argparse.Namespace, out: Path, steps: range, load: list[str]
) -> None:
    """Load the named parts of the stopped run, train, and save to ``out``."""
    device, backend = device_type(), "gloo"  # over gloo, ranks can share a GPU
    if device != "cpu":
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
        if torch.accelerator.device_count() >= ranks:
            backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{out}.store", rank=rank, world_size=ranks)
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(steps.start)

    model, tokens = model_and_tokens(args.model)
    mesh = init_device_mesh(device, (ranks,))
    for block in next(m for m in model.modules() if isinstance(m, nn.ModuleList)):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = build_optimizer(model, args)

    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=out.parent / "stopped")
        set_model_state_dict(model, state["model"])
        if "optimizer" in load:
            set_optimizer_state_dict(model, optimizer, state["optimizer"])

    for step in steps:
        order = torch.Generator().manual_seed(step)
        starts = torch.randint(len(tokens) - LENGTH - 1, (BATCH, 1), generator=order)
        batch = tokens[starts + torch.arange(LENGTH + 1)].chunk(ranks)[rank].to(device)
        output = model(batch[:, :-1])
        logits = getattr(output, "logits", output)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    loss = loss.detach() / ranks
    dist.all_reduce(loss)
    state = {"model": get_model_state_dict(model), "loss": loss.item()}
    if out.name == "stopped":
        state["optimizer"] = get_state_dict(model, optimizer)[1]
    dcp.save(state, checkpoint_id=out)
    warnings.filterwarnings("ignore", "barrier.*current context")  # the right device is current
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


def run(
    args: argparse.Namespace, out: Path, ranks: int, steps: range, *load: str
) -> tuple[Tensor, float]:
    """Train in new processes, and return all the weights as one vector, and the last loss."""
    torch.multiprocessing.spawn(train, (ranks, args, out, steps, list(load)), ranks)
    dcp_to_torch_save(out, out / "whole.pt")
    state = torch.load(out / "whole.pt", weights_only=True)
    return torch.cat([weight.flatten() for weight in state["model"].values()]), state["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model, such as distilbert/distilgpt2")
    parser.add_argument("--library", choices=["bitsandbytes", "torchao"], default="bitsandbytes")
    parser.add_argument("--steps", type=int, help="default: 60, or 10 with --model")
    args = parser.parse_args()
    end = args.steps or (10 if args.model else 60)
    if end < 2:
        parser.error("--steps must be at least 2")
    stop = end // 2
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for determinism
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // 3, 1)))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        setting = f"{args.library} AdamW8bit under FSDP2 on {device_type()}"
        print(f"{setting}, stopped at step {stop} of {end}", flush=True)
        stopped, _ = run(args, folder / "stopped", 2, range(stop))
        unbroken, loss = run(args, folder / "unbroken", 2, range(end))
        print(f"{'unbroken, 2 ranks':<34} loss {loss:.6f}", flush=True)
        distances = []
        for title, ranks, load in (
            ("resumed on 2 ranks", 2, ("model", "optimizer")),
            ("resumed on 3 ranks", 3, ("model", "optimizer")),
            ("resumed without optimizer state", 2, ("model",)),
        ):
            weights, loss = run(args, folder / str(len(distances)), ranks, range(stop, end), *load)
            distances.append(float((weights - unbroken).norm() / (unbroken - stopped).norm()))
            verdict = f"off by {distances[-1]:.3%} of the distance trained since the stop"
            if torch.equal(weights, unbroken):
                verdict = "equal the unbroken run's, bit for bit"
            print(f"{title:<34} loss {loss:.6f}   weights {verdict}", flush=True)
    if distances[0] != 0 or distances[1] >= distances[2]:
        sys.exit("The resume did not match the unbroken run.")


if __name__ == "__main__":
    main()
