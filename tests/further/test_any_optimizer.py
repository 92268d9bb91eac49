"""Whatever trains, resumes bit for bit. Its state is resharded, or else refused by name."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from fsdp_lowbit_state import InvalidStateError, load, save, tools
from fsdp_lowbit_state.integrations import loading
from support import any_optimizer
from support.any_optimizer import ROUTES_OF, TABLE, Run, check_resume
from support.ranks import run_ranks
from support.routes import ROUTES

CELLS = [(name, layout) for name, row in TABLE.items() for layout in row.layouts]


def on_ranks(layout, function, *args, device="cpu", **options):
    backend = "simccl" if device == "sim" else None
    return run_ranks(1 if layout == "single" else 2, function, *args, backend=backend, **options)


def check_routes(name, layout, routes, folder, options):
    for route in (route for route in routes if route in TABLE[name].routes):
        try:
            check_resume(name, layout, route, folder / route, **options)
            if route in ("packed", "dcp") and dist.get_rank() == 0:
                assert tools.verify(folder / route).ok, tools.verify(folder / route).problems
        except BaseException as error:
            raise AssertionError(route) from error


@pytest.mark.sample("name", "layout")
@pytest.mark.parametrize(("name", "layout"), CELLS)
def test_every_route_resumes_exactly(name, layout, tmp_path):
    arguments = (name, layout, ROUTES_OF[layout], tmp_path, {})
    on_ranks(layout, check_routes, *arguments, device=TABLE[name].device)


@pytest.mark.sample("layout")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("galore-torch GaLoreAdamW", "single"),
        ("transformers Adafactor", "ddp"),
        ("transformers Adafactor", "fsdp1"),
        ("came-pytorch CAME", "fsdp1-flat"),
        ("prodigyopt Prodigy", "fsdp1"),
        ("grokadamw GrokAdamW", "single"),
        ("torch NAdam", "fsdp2"),
        ("adam-mini Adam_mini", "fsdp2"),
        ("torch-optimi StableAdamW", "fsdp1"),
        ("state on the local shard", "fsdp2"),
        ("attributes", "fsdp1"),
        ("a bitsandbytes subclass", "fsdp1"),
        ("a wrapper", "fsdp2"),
    ],
)
def test_state_keeps_its_dtype_and_its_device_beside_bf16_weights(name, layout, gpu, tmp_path):
    """torch's own load would cast it to bf16, and move it to the GPU."""
    options = {"dtype": torch.bfloat16, "device": gpu}
    world_size = 1 if layout == "single" else 2
    run_ranks(world_size, check_routes, name, layout, ROUTES_OF[layout], tmp_path, options)


def resume_before_the_first_step(name, layout, folder):
    for route in ("packed", "per-rank"):
        check_resume(name, layout, route, folder / route, at=0)


@pytest.mark.parametrize("name", ["apollo-torch APOLLOAdamW", "pytorch-optimizer Lookahead"])
def test_state_from_the_constructor_is_saved_too(name, tmp_path):
    run_ranks(2, resume_before_the_first_step, name, "ddp", tmp_path)


def roll_back(name, layout, folder):
    """A load replaces the state of an optimizer that has trained on."""
    for route in ("packed", "dcp"):
        run = Run(name, layout).train(3)
        ROUTES[route].save(run, folder / route)
        ROUTES[route].load(run.train(3), folder / route)
        run.step = 3
        assert torch.equal(run.train(4).weights(), any_optimizer.unbroken(name, layout)), route


@pytest.mark.parametrize("name", ["attributes", "nested state", "grokadamw GrokAdamW", "a wrapper"])
def test_a_rollback(name, tmp_path):
    run_ranks(2, roll_back, name, "fsdp1", tmp_path)


def whole_state(run):
    """The live state that can be compared between layouts without FSDP1, by name and field."""
    optimizers = [run.optimizer, getattr(run.optimizer, "optimizer", run.optimizer)]
    found = {}
    for name, param in run.model.named_parameters():
        entries = [vars(optimizer)["state"].get(param, {}) for optimizer in optimizers]
        entries += [{"mean": getattr(run.optimizer, "means", {}).get(param)}]
        for field, value in (item for entry in entries for item in entry.items()):
            value = vars(value) if field == "projector" else value
            leaves = [x.full_tensor() if isinstance(x, DTensor) else x for x in tree_leaves(value)]
            numbers = [x for x in leaves if type(x) in (torch.Tensor, int, float)]
            found[name.removeprefix("module."), field] = numbers
    return found


def save_on(name, layout, route, folder):
    folder.mkdir(exist_ok=True)
    ROUTES[route].save(run := Run(name, layout).train(3), folder)
    return None if layout.startswith("fsdp1") else whole_state(run)


def load_on(name, layout, route, folder):
    ROUTES[route].load(run := Run(name, layout, seed=1), folder)
    return run


def reshard(name, layout, route, source, target):
    """Load, and save again for a process that can see all of the state."""
    run = load_on(name, layout, route, source)
    target.mkdir(exist_ok=True)
    ROUTES[route].save(run, target)
    assert run.train(2).weights().isfinite().all()


def state_after_loading(*args):
    return whole_state(load_on(*args))


@pytest.mark.sample("name", "route")
@pytest.mark.parametrize("route", ["packed", "dcp", "full"])
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("adam-mini Adam_mini", "fsdp2", "fsdp2"),
        ("galore-torch GaLoreAdamW", "fsdp2", "fsdp2"),
        ("a rate that all ranks share", "fsdp2", "fsdp2"),
        ("pytorch-optimizer SOAP", "ddp", "ddp"),
        ("schedulefree AdamWScheduleFree", "fsdp2", "fsdp1-flat"),
        ("torch-optimi StableAdamW", "ddp", "fsdp1"),
        ("attributes", "fsdp2", "fsdp1"),
        ("a wrapper", "fsdp2", "fsdp1"),
    ],
)
def test_moments_and_dtensors_reshard(name, first, second, route, tmp_path):
    """From two ranks to four, and from those to one process."""
    saved, _ = run_ranks(2, save_on, name, first, route, tmp_path / "two")
    run_ranks(4, reshard, name, second, route, tmp_path / "two", tmp_path / "four")
    (loaded,) = run_ranks(1, state_after_loading, name, "single", route, tmp_path / "four")
    # The wrapper's optimizer quantizes some moments only if they are not sharded.
    keys = [key for key in saved if name != "a wrapper" or key[1] in ("slow", "step")]
    assert any(saved[key] for key in keys)
    for key in keys:
        torch.testing.assert_close(loaded[key], saved[key], rtol=0, atol=0, msg=str(key))


def refuse(name, layout, route, folder, field):
    run = Run(name, layout, seed=1)
    before = run.weights().clone()
    loaders = {
        "packed": lambda: load(folder, run.model, run.optimizer),
        "dcp": lambda: loading.load_folder(run.model, run.optimizer, folder, "optim"),
    }
    with pytest.raises(InvalidStateError, match=f"'({field})'.*(layout|reshard)"):
        loaders[route]()
    assert torch.equal(run.weights(), before)


@pytest.mark.sample("name", "route")
@pytest.mark.parametrize("route", ["packed", "dcp"])
@pytest.mark.parametrize(
    ("name", "first", "second", "field"),
    [
        ("transformers Adafactor", "fsdp1", "fsdp1", "RMS"),
        ("transformers Adafactor", "fsdp1-flat", "ddp", "RMS"),
        ("transformers Adafactor", "ddp", "fsdp1", "exp_avg_sq_row|exp_avg_sq_col"),
        ("pytorch-optimizer SOAP", "ddp", "fsdp1", "GG|Q"),
        ("a slice of each parameter", "fsdp1", "fsdp1", "s|p0"),
        ("state on the local shard", "fsdp2", "fsdp2", "largest|extremes"),
        ("nested state", "ddp", "fsdp2", "parts|history"),
        ("unknown codes", "ddp", "fsdp2", "codes"),
    ],
)
def test_other_state_is_refused_on_another_layout(name, first, second, field, route, tmp_path):
    run_ranks(2, save_on, name, first, route, tmp_path)
    run_ranks(4, refuse, name, second, route, tmp_path, field)


def resume_from_another_format(name, layout, folder):
    ROUTES["dcp"].save(Run(name, layout).train(3), folder / "dcp")
    save(folder / "packed", (run := Run(name, layout).train(3)).model, run.optimizer)
    if dist.get_rank() == 0:
        tools.convert(folder / "packed", folder / "converted", to="dcp")
    dist.barrier()
    for source in ("dcp", "converted"):
        (run := Run(name, layout, seed=1)).step = 3
        load(folder / source, run.model, run.optimizer)
        assert torch.equal(run.train(4).weights(), any_optimizer.unbroken(name, layout)), source


@pytest.mark.sample("layout")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("galore-torch GaLoreAdamW", "ddp"),
        ("pytorch-optimizer SOAP", "ddp"),
        ("torch Adafactor", "ddp"),
        ("torch NAdam", "fsdp2"),
        ("adam-mini Adam_mini", "fsdp2"),
        ("transformers Adafactor", "fsdp1"),
        ("attributes", "fsdp1"),
        ("hooks", "fsdp1"),
        ("a bitsandbytes subclass", "fsdp2"),
    ],
)
def test_load_reads_it_from_a_dcp_folder_and_after_a_conversion(name, layout, tmp_path):
    run_ranks(2, resume_from_another_format, name, layout, tmp_path)
