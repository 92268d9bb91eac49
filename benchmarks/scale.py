"""Plans a packed save of a 70B model on 1,024 ranks, and its load on 768, in one process.

The model is a real FSDP2 one, of which this process holds one rank's shards, on a fake process
group. It runs the real planners, and plays the coordinator with that rank's plan in every place.
"""

import argparse
import pickle
import tempfile
import time
from collections.abc import Callable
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
from fsdp_lowbit_state.packed import manifest, saving
from fsdp_lowbit_state.packed.inventory import State
from fsdp_lowbit_state.packed.loading import PackedLoadPlanner


def llama_70b(rank: int, ranks: int, layers: int) -> Callable[[], State]:
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    shapes = [(8192, 8192)] * 2 + [(1024, 8192)] * 2 + [(28672, 8192)] * 2 + [(8192, 28672)]
    with torch.device("meta"):
        parts = [nn.Embedding(131072, 8192) for _ in range(2)]
        for _ in range(layers):
            linears = (nn.Linear(columns, rows, bias=False) for rows, columns in shapes)
            parts.append(nn.Sequential(*linears, nn.RMSNorm(8192), nn.RMSNorm(8192)))
    model = nn.Sequential(*parts)
    mesh = init_device_mesh("cpu", (ranks,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    optimizer = make_fsdp_checkpointable(bnb.optim.AdamW8bit(model.parameters()))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
        param.detach().to_local().fill_(1)
    optimizer.step()
    return lambda: State.of(model, optimizer, None, None, "all", range(ranks))


def timed(title: str, work: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result = work()
    print(f"| {title} | {time.perf_counter() - start:.2f} |", flush=True)
    return result


def sent(plans: list[Any]) -> list[Any]:
    """DCP pickles each rank's message on its own."""
    return [pickle.loads(pickle.dumps(plan)) for plan in plans]


def plan_a_save(folder: Path, ranks: int, layers: int) -> None:
    state = llama_70b(0, ranks, layers)
    planner = saving.PackedSavePlanner(lambda: saving.collect(state()), 0)
    writer = saving.PackedWriter(folder, planner)
    writer.set_up_storage_writer(True)
    plan = timed(
        "save: own plan", lambda: planner.set_up_planner({}) or planner.create_local_plan()
    )

    description, plans = plan.planner_data, []
    for rank in range(ranks):  # the key of a sample ends in the index of its piece
        samples = {key | rank: sample for key, sample in description.samples.items()}
        plans.append(type(plan)([], planner_data=description._replace(samples=samples)))

    def coordinate() -> Any:
        return sent(writer.prepare_global_plan(planner.create_global_plan(sent(plans))[0]))[0]

    plan = timed("save: coordinator's plan", coordinate)
    plan = timed("save: finding what to write", lambda: planner.finish_plan(plan))
    # Every rank's shards have the same shapes, so one rank's files do for all.
    results = writer.write_data(plan, planner).value()
    timed("save: coordinator's commit", lambda: writer.finish(None, sent([results] * ranks)))


def plan_a_load(folder: Path, rank: int, ranks: int, layers: int) -> None:
    planner = PackedLoadPlanner(folder, llama_70b(rank, ranks, layers), rank, ranks)
    title = f"load: own plan, rank {rank}"
    plan = timed(title, lambda: planner.set_up_planner({}) or planner.create_local_plan())
    if rank == 0:
        timed("load: coordinator's plan", lambda: planner.create_global_plan(sent([plan] * ranks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help="a power of two, up to 1024")
    parser.add_argument("--layers", type=int, default=80)
    args = parser.parse_args()
    print("| step | seconds |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        plan_a_save(Path(name), args.ranks, args.layers)
        for rank in (0, args.ranks // 3):
            plan_a_load(Path(name), rank, args.ranks * 3 // 4, args.layers)
        print(f"\nThe manifest has {Path(name, manifest.NAME).stat().st_size} bytes.")


if __name__ == "__main__":
    main()
