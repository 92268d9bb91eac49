"""A tiny run whose optimizer the test builds, for what does not depend on quantized state."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from fsdp_lowbit_state import make_fsdp_checkpointable
from support.routes import ROUTES
from support.training import local_weights, mesh_1d

_NAMED = ["dcp", "dcp-flatten", "full", "full-flatten", "broadcast"]
# The routes that go by the model's names, for each layout.
CASES = {
    "fsdp2": _NAMED,
    "fsdp1": [*_NAMED, "fsdp1-sharded", "fsdp1-rank0"],
    "fsdp1-flat": ["dcp", "broadcast", "fsdp1-sharded", "fsdp1-full"],
}


class SmallRun:
    """Three layers, of which the first two are alike in shape. The last has one row.

    Args:
        build: Makes the optimizer, given a list of each layer's parameters.
    """

    def __init__(self, build, layout="single", seed=0, wrap=True):
        self.setup = SimpleNamespace(device="cpu")
        torch.manual_seed(seed)
        self.layers = [nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1)]
        self.model = nn.Sequential(*self.layers)
        if layout == "fsdp2":
            for module in (*self.layers, self.model):
                fully_shard(module, mesh=mesh_1d("cpu"))
        elif layout != "single":
            self.model = FullyShardedDataParallel(
                self.model,
                auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
                device_id=torch.device("cpu"),
                use_orig_params=layout == "fsdp1",
            )
        self.optimizer = build(*(list(layer.parameters()) for layer in self.layers))
        if wrap:
            make_fsdp_checkpointable(self.optimizer)

    def train(self, steps=2):
        generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        getattr(self.optimizer, "train", lambda: None)()  # schedule-free's
        for _ in range(steps):
            self.model(torch.randn(4, 6, generator=generator)).square().mean().backward()
            self.optimizer.step()
            self.model.zero_grad()
        return self

    def state(self):
        options = StateDictOptions(full_state_dict=True)
        return get_optimizer_state_dict(self.model, self.optimizer, options=options)["state"]

    def settings(self, key):
        return [group[key] for group in self.optimizer.param_groups]


def saved(run, route, folder):
    folder.mkdir(parents=True, exist_ok=True)
    ROUTES[route].save(run, folder)
    return folder


def assert_same_state(run, other):
    expected = other.state()
    assert expected
    torch.testing.assert_close(run.state(), expected, rtol=0, atol=0)


def assert_trains_alike(run, other):
    assert torch.equal(local_weights(run.train().model), local_weights(other.train().model))


def for_each_case(check, folder, cases=CASES):
    for layout, routes in cases.items():
        for route in routes:
            try:
                check(layout, route, folder / layout / route)
            except BaseException as error:
                raise AssertionError(layout, route) from error
