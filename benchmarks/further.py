"""Optimizers without an adapter, and `load` beyond its own format, beside torch's own ways."""

import argparse
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from harness import (
    OPTIMIZERS,
    RESULT_COLUMNS,
    Result,
    build_model,
    contest,
    emptied,
    raw_io,
    result_cells,
    row,
    shard,
    size_of,
    table,
    with_state,
)
from routes import LAYOUTS

from fsdp_lowbit_state import load, make_fsdp_checkpointable
from support.routes import ROUTES

RANK = 8  # of the projections


class Projecting(torch.optim.Optimizer):
    """Has GaLore's kind of state. GaLore's own first step would take minutes for its SVDs."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {"lr": 0.1})

    def step(self) -> None:
        for param in self.param_groups[0]["params"]:
            shape = (len(param), max(param.shape[-1] // RANK, 1))
            make = partial(torch.full, fill_value=0.5, device=param.device)
            self.state[param] = {
                "step": 1,
                "moments": [make(shape), make(shape), make(shape[::-1])],
            }


# The optimizer, its layout, our route, and the route that works without us.
CASES = {
    "projections, packed": (Projecting, "whole", "packed", "per-rank"),
    "projections, torch.save": (Projecting, "whole", "per-rank", "per-rank"),
    "RMSprop, FSDP2, packed": (torch.optim.RMSprop, "FSDP2", "packed", "dcp"),
    "RMSprop, FSDP2, sharded": (torch.optim.RMSprop, "FSDP2", "dcp", "dcp"),
    "RMSprop, FSDP1, sharded": (torch.optim.RMSprop, "FSDP1", "fsdp1-sharded", "fsdp1-sharded"),
}


def _stepped(kind: Any, model: torch.nn.Module) -> Any:
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    (optimizer := kind(model.parameters())).step()
    model.zero_grad()
    return optimizer


def _saves_and_loads(
    args: argparse.Namespace, case: str, shape: str, size: int
) -> dict[str, Result]:
    (kind, layout, *routes), root = CASES[case], emptied(args.folder)
    model = LAYOUTS[layout](build_model(shape, size))
    optimizers = (make_fsdp_checkpointable(_stepped(kind, model)), _stepped(kind, model))
    runs = [SimpleNamespace(model=model, optimizer=x, setup=args) for x in optimizers]
    raw = partial(raw_io, root / "raw", partial(size_of, root / "ours"))
    results = {}
    for job, mode in (("save", "wb"), ("load", "rb")):
        ours, peer = (
            partial(getattr(ROUTES[route], job), run, root / name)
            for route, run, name in zip(routes, runs, ("ours", "peer"), strict=True)
        )
        before = (lambda name: emptied(root / name)) if job == "save" else str
        results[job] = contest(ours, {"peer": peer}, partial(raw, mode), args.repeats, before)
    return results


def _other_loads(args: argparse.Namespace, shape: str, size: int) -> Iterator[tuple[str, Result]]:
    """The peer is ``dcp.load`` of the same 8-bit optimizer's stock folder, into the saved model."""
    root, model = emptied(args.folder), shard(build_model(shape, size))
    optimizer = make_fsdp_checkpointable(with_state(OPTIMIZERS[args.optimizer](model.parameters())))
    run = SimpleNamespace(model=model, optimizer=optimizer, setup=args)
    for route in ("dcp", "packed"):
        ROUTES[route].save(run, root / route)
    peers = {"peer": partial(ROUTES["dcp"].load, run, root / "dcp")}

    def measure(route: str, *loaded: Any, **options: Any) -> Result:
        raw = partial(raw_io, root / "raw", partial(size_of, root / route), "rb")
        return contest(partial(load, root / route, *loaded, **options), peers, raw, args.repeats)

    yield "a DCP folder", measure("dcp", model, optimizer)
    grown = build_model(shape, size)
    for weights in (layer.weights for layer in grown):
        weights[0] = torch.zeros(len(weights[0]) + 64 * dist.get_world_size(), weights[0].shape[1])
    optimizer = OPTIMIZERS[args.optimizer](shard(grown).parameters())
    yield "packed, into grown weights", measure("packed", grown, optimizer, strict=False)


def further(args: argparse.Namespace) -> None:
    table("Optimizers without an adapter", "state and route", "model", "job", *RESULT_COLUMNS)
    for case in CASES:
        for shape in args.shapes:
            small, large = (_saves_and_loads(args, case, shape, size) for size in args.sizes)
            for job in large:
                row(case, shape, job, *result_cells(small[job], large[job]))


def other_loads(args: argparse.Namespace) -> None:
    table("Other sources and changed models", "load of", "model", *RESULT_COLUMNS)
    for shape in args.shapes:
        small, large = (dict(_other_loads(args, shape, size)) for size in args.sizes)
        for name in large:
            row(name, shape, *result_cells(small[name], large[name]))
