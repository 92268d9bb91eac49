"""Plans a packed save and its loads on 8 to 4,096 ranks, in one process.

The model has the 722 tensors of a 70B Llama, made narrow so that an eighth of it fits in memory. It
is a real FSDP2 one, of which this process holds one rank's shards, on a fake process group. It runs
the real planners, and plays the coordinator with that rank's plan in every place.
"""

import argparse
import gc
import pickle
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from fsdp_lowbit_state import make_fsdp_checkpointable
from fsdp_lowbit_state.packed import saving
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.loading import Loader
from fsdp_lowbit_state.storage.local import open_storage

Figures = Iterator[tuple[str, str]]


def narrow_llama(
    rank: int, ranks: int, layers: int, is_hybrid: bool = False
) -> Callable[[], Arguments]:
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    with torch.device("meta"):
        parts: list[nn.Module] = [nn.Embedding(131072, 4) for _ in range(2)]
        for _ in range(layers):
            linears = (nn.Linear(4, rows, bias=False) for rows in [8192] * 5 + [28672] * 2)
            parts.append(nn.Sequential(*linears, nn.RMSNorm(8192), nn.RMSNorm(8192)))
    model = nn.Sequential(*parts)
    mesh = init_device_mesh("cpu", (ranks,))
    if is_hybrid:
        mesh = init_device_mesh("cpu", (ranks // 8, 8), mesh_dim_names=("replicas", "shards"))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    optimizer = make_fsdp_checkpointable(bnb.optim.AdamW8bit(model.parameters()))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
        param.detach().to_local().fill_(1)
    optimizer.step()
    return lambda: Arguments(model, optimizer, None, None, "all", range(ranks))


def timed(work: Callable[[], Any]) -> tuple[Any, str]:
    gc.collect()
    start = time.perf_counter()
    result = work()
    return result, f"{time.perf_counter() - start:.2f}"


def sent(plans: list[Any]) -> list[Any]:
    """A collective pickles each rank's message on its own."""
    return [pickle.loads(pickle.dumps(plan)) for plan in plans]


def plan_a_save(folder: Path, ranks: int, layers: int) -> Figures:
    state = narrow_llama(0, ranks, layers)
    saver = saving.Saver(lambda: saving.LocalState(open_storage(folder), state()))
    description, taken = timed(saver.describe)
    yield "save: a rank's plan, s", taken
    yield "save: its message, KB", f"{len(pickle.dumps(description)) / 1000:.0f}"

    plan, taken = timed(lambda: saver.plan(sent([description] * ranks)))
    yield "save: the coordinator's plan, s", taken
    yield "save: a rank finds what to write, s", timed(lambda: saver.select(plan))[1]
    # Every rank's shards have the same shapes, so one rank's files do for all.
    written = saver.write(plan)
    yield "save: the commit, s", timed(lambda: saver.commit(sent([written] * ranks)))[1]
    saver.close()
    yield "the manifest, KB", f"{(folder / manifest.NAME).stat().st_size / 1000:.0f}"


def plan_a_hybrid_save(folder: Path, ranks: int, layers: int) -> Figures:
    """Replicas of eight ranks each, among which the coordinator shares out the tensors."""
    state = narrow_llama(0, ranks, layers, is_hybrid=True)
    saver = saving.Saver(lambda: saving.LocalState(open_storage(folder), state()))
    description, descriptions = saver.describe(), []
    for first in range(0, ranks, 8):
        descriptions += [description._replace(holders=[(range(first, first + 8),)])] * 8
    _, taken = timed(lambda: saver.plan(sent(descriptions)))
    saver.close()
    yield "hybrid save: the coordinator's plan, s", taken


def plan_a_load(folder: Path, ranks: int, layers: int, title: str) -> Figures:
    loader = Loader(folder, narrow_llama(ranks // 3, ranks, layers))
    claim, taken = timed(loader.plan)
    yield f"load on {title}: a rank's plan, s", taken
    _, taken = timed(lambda: loader.check(sent([claim] * ranks)))
    yield f"load on {title}: the coordinator's plan, s", taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512, 4096])
    parser.add_argument("--layers", type=int, default=80)
    args = parser.parse_args()
    gc.disable()  # as `save` and `load` do
    rows = defaultdict(list, {"ranks": args.ranks, "---": ["---"] * len(args.ranks)})
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as name:
            for title, figure in (
                *plan_a_save(Path(name), ranks, args.layers),
                *plan_a_hybrid_save(Path(name), ranks, args.layers),
                *plan_a_load(Path(name), ranks, args.layers, "as many"),
                *plan_a_load(Path(name), ranks * 3 // 4, args.layers, "3/4 as many"),
            ):
                rows[title].append(figure)
    for title, cells in rows.items():
        print("| " + " | ".join(map(str, [title, *cells])) + " |")


if __name__ == "__main__":
    main()
