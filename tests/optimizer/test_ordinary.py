"""An optimizer without an adapter resumes exactly too, or is refused."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from schedulefree import AdamWScheduleFree
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.tensor import DTensor

from fsdp_lowbit_state import InvalidStateError, make_fsdp_checkpointable
from fsdp_lowbit_state.integrations import loading
from support import frameworks
from support.ranks import run_ranks
from support.routes import ROUTES
from support.small_runs import CASES, SmallRun, assert_trains_alike, for_each_case, saved
from support.training import mesh_2d


class RowWise(torch.optim.Optimizer):
    """Keeps a Python number, and like Adam-mini one value for each row, sharded as the rows are."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state, squares = self.state[param], param.grad.square()
                if param.dim() > 1 and len(param) > 1:
                    squares = squares.mean(1, keepdim=True)
                state["count"] = state.get("count", 0) + 1
                state["rows"] = state["rows"] + squares if "rows" in state else squares
                param -= group["lr"] * state["count"] * param.grad / (state["rows"].sqrt() + 1e-3)


def over_all(kind):
    return lambda a, b, c: kind([{"params": a + c}, {"params": b}])


def check_resume(kind, layout, route, folder):
    run = SmallRun(over_all(kind), layout).train()
    resumed = SmallRun(over_all(kind), layout, seed=1).train(0)
    ROUTES[route].load(resumed, saved(run, route, folder))
    assert_trains_alike(resumed, run)


@pytest.mark.parametrize("kind", [AdamWScheduleFree, torch.optim.NAdam])
def test_every_route(kind, tmp_path):
    cases = {layout: [*routes, "per-rank"] for layout, routes in CASES.items()}
    cases["fsdp2"].append("stateful")
    run_ranks(2, for_each_case, partial(check_resume, kind), tmp_path, cases)


def test_a_refused_load_leaves_no_placeholders_in_the_live_state(tmp_path):
    folder = saved(SmallRun(over_all(AdamWScheduleFree)).train(), "dcp", tmp_path)
    smaller = SmallRun(lambda a, b, c: AdamWScheduleFree(a + c)).train(0)
    with pytest.raises(InvalidStateError, match="does not hold"):
        ROUTES["dcp"].load(smaller, folder)
    assert not any(smaller.optimizer.state.values())


def check_state_of_another_shape(folder):
    for_each_case(partial(check_resume, RowWise), folder, {"fsdp2": CASES["fsdp2"]})

    run, resumed = (SmallRun(over_all(RowWise), "fsdp2") for _ in range(2))
    check_resume(RowWise, "fsdp2", "stateful", folder / "stateful")
    # Without this package's description of its placements, a new optimizer cannot shard it.
    unprotected = SmallRun(over_all(RowWise), "fsdp2", wrap=False).train()
    with pytest.raises(InvalidStateError, match=r"'rows' of parameter .* was saved in shards"):
        ROUTES["stateful"].load(resumed, saved(unprotected, "stateful", folder / "unprotected"))
    run.train()
    loading.load_folder(
        resumed.model, resumed.optimizer, saved(run, "dcp", folder / "dcp"), "optim"
    )
    for param, entry in resumed.optimizer.state.items():
        assert isinstance(entry["rows"], DTensor)
        assert (entry["rows"].placements, entry["count"]) == (param.placements, 2)

    flat, message = SmallRun(over_all(RowWise), "fsdp1"), r"'rows' has the shape \[6, 1\]"
    with pytest.raises(InvalidStateError, match=message):
        loading.load_folder(flat.model, flat.optimizer, folder / "dcp", "optim")
    with pytest.raises(InvalidStateError, match=message):
        ROUTES["full"].load(flat, folder / "fsdp2" / "full")


def test_python_numbers_under_a_parameter_s_number(tmp_path):
    check_resume(RowWise, "single", "stateful", tmp_path)


def test_state_that_is_not_shaped_like_its_parameter(tmp_path):
    run_ranks(2, check_state_of_another_shape, tmp_path)


def check_the_frameworks_loader(layout, route, folder):
    run = SmallRun(over_all(AdamWScheduleFree), layout).train()
    resumed = SmallRun(over_all(AdamWScheduleFree), layout, seed=1)  # which cannot step yet
    loading.load_folder(resumed.model, resumed.optimizer, saved(run, route, folder), "optim")
    torch.testing.assert_close(resumed.state(), run.state(), rtol=0, atol=0)

    other = SmallRun(over_all(torch.optim.RMSprop), layout)
    with pytest.raises(InvalidStateError, match="not saved by RMSprop"):
        loading.load_folder(other.model, other.optimizer, folder, "optim")


def test_the_frameworks_loader(tmp_path):
    cases = {layout: ["dcp"] for layout in CASES}
    run_ranks(2, for_each_case, check_the_frameworks_loader, tmp_path, cases)


@pytest.mark.sample("name")
@pytest.mark.parametrize(
    ("framework", "name", "layout", "files"),
    [
        ("Trainer", "torch.RMSprop", "fsdp1", "sharded"),
        ("Trainer", "torch.RMSprop", "fsdp2", "full"),
        ("Trainer", "torch.RMSprop", "ddp", "full"),
        ("Trainer", "schedulefree.AdamW", "fsdp1", "sharded"),
        ("Trainer", "schedulefree.AdamW", "fsdp2", "sharded"),
        ("accelerate", "torch.RMSprop", "fsdp1-flat", "sharded"),
        ("Fabric", "torch.RMSprop", "fsdp2", "sharded"),
    ],
)
def test_the_frameworks(framework, name, layout, files, tmp_path):
    run_ranks(2, frameworks.check_resume, frameworks.Job(framework, layout, files, name), tmp_path)


def test_state_from_a_mapped_file_outlives_the_file(tmp_path):
    run, resumed = (
        SmallRun(over_all(torch.optim.RMSprop)).train(),
        SmallRun(over_all(torch.optim.RMSprop)),
    )
    torch.save(run.optimizer.state_dict(), path := tmp_path / "optimizer.pt")
    resumed.optimizer.load_state_dict(loading.read_file(path))
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    torch.testing.assert_close(resumed.state(), run.state(), rtol=0, atol=0)


def load_rank_0_s_state_dict():
    hybrid = {"device_mesh": mesh_2d("cpu"), "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    for kind in (torch.optim.AdamW, torch.optim.RMSprop):
        for use_orig_params in (False, True):
            layer = torch.nn.Linear(8, 8, bias=False)  # whose shards are alike in shape
            model = FSDP(
                layer, device_id=torch.device("cpu"), use_orig_params=use_orig_params, **hybrid
            )
            optimizer, new = (make_fsdp_checkpointable(kind(model.parameters())) for _ in range(2))
            model(torch.ones(8)).sum().backward()
            optimizer.step()
            dist.broadcast_object_list(box := [optimizer.state_dict()])
            if dist.get_rank() % 2 == 0:  # rank 2 holds what rank 0 does
                new.load_state_dict(*box)
                found, saved = new.state_dict()["state"], box[0]["state"]
                torch.testing.assert_close(found, saved, rtol=0, atol=0)
            else:
                with pytest.raises(
                    InvalidStateError, match=r"another rank's shards.*\[0\].*\[32\]"
                ):
                    new.load_state_dict(*box)
            assert len(new.state) == (dist.get_rank() % 2 == 0)


def test_fsdp1_takes_a_state_dict_only_on_the_ranks_that_hold_its_shards():
    run_ranks(4, load_rank_0_s_state_dict)
