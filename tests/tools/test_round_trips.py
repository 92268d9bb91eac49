"""What a real run has saved, with or without us, resumes exactly after any conversion."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import fsdp_lowbit_state
from fsdp_lowbit_state import CheckpointError, make_fsdp_checkpointable, tools
from support.decoding import decoded_by_library
from support.optimizers import BITSANDBYTES, OPTIMIZERS
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import Run, Setup


def load(run, target, folder, key, is_flattened=False):
    if target == "dcp":
        options = StateDictOptions(flatten_optimizer_state_dict=is_flattened)
        model, optimizer = get_state_dict(run.model, run.optimizer, options=options)
        dcp.load(state := {"model": model, key: optimizer}, checkpoint_id=folder / "dcp")
        set_state_dict(
            run.model,
            run.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state[key],
            options=options,
        )
    elif target == "packed":
        report = fsdp_lowbit_state.load(folder / "packed", run.model, run.optimizer)
        assert not report.requantized
    else:
        fsdp_lowbit_state.load(folder / "packed", run.model)
        state = torch.load(folder / "torch", weights_only=True)
        options = StateDictOptions(full_state_dict=True)
        set_optimizer_state_dict(run.model, run.optimizer, state, options=options)


def round_trips(name, layout, route, is_wrapped, folder):
    saving = Run(Setup(name, layout, wrap=is_wrapped)).train(3)
    schedule = copy.deepcopy(saving.scheduler.state_dict())
    (source := folder / "source").mkdir(exist_ok=True)
    if not is_wrapped:  # torch would take a step of its own for the parameter that has no state
        saving.model.unused.requires_grad_(False)
    ROUTES[route].save(saving, source)
    saving.model.unused.requires_grad_(True)
    expected = make_fsdp_checkpointable(saving.optimizer) and saving.train(3).weights()
    for target in ("packed", "dcp", "torch"):
        if dist.get_rank() == 0:
            assert tools.verify(source).problems == []
            tools.convert(source, folder / target, to=target)
            assert tools.diff(source, folder / target).identical
        dist.barrier()
        resumed = Run(Setup(name, layout), seed=1)
        key = "optim" if route.startswith("dcp") else "optimizer"
        load(resumed, target, folder, key, is_flattened=route == "dcp-flatten")
        resumed.scheduler.load_state_dict(schedule)
        assert torch.equal(resumed.train(3).weights(), expected), target


@pytest.mark.sample("is_wrapped")
@pytest.mark.parametrize(
    ("name", "layout", "route", "is_wrapped"),
    [
        ("ao.AdamW8bit", "fsdp2", "dcp", False),
        ("ao.AdamW4bit", "fsdp2", "dcp", False),
        ("bnb.AdamW8bit", "single", "dcp", False),
        ("bnb.Lion8bit", "single", "full", False),
        ("ao.AdamWFp8", "fsdp2", "packed", True),
        ("bnb.AdEMAMix8bit", "fsdp2", "packed", True),
        ("bnb.AdamW8bit", "fsdp1", "packed", True),
        ("bnb.AdamW8bit", "fsdp2", "dcp-flatten", True),
        ("ao.AdamW8bit-amsgrad", "fsdp1", "fsdp1-full", True),
        ("torch.AdamW", "fsdp1", "dcp", True),
    ],
)
def test_an_exact_resume(name, layout, route, is_wrapped, tmp_path):
    case = (name, layout, route, is_wrapped)
    run_ranks(1 if layout == "single" else 2, round_trips, *case, tmp_path, fresh=not is_wrapped)


def test_a_flattened_dcp_source_keeps_its_keys_for_stock_torch(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        first, second = ({"params": layer.parameters()} for layer in model)
        optimizer = torch.optim.AdamW([first | {"lr": 0.5 + seed}, second])
        model(torch.randn(4)).sum().backward()
        optimizer.step()
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        weights, state = get_state_dict(model, optimizer, options=options)
        return {"model": weights, "optim": state | {"epoch": seed}}

    def paths(name):
        return dcp.FileSystemReader(tmp_path / name).read_metadata().planner_data

    dcp.save(saved := build(0), checkpoint_id=tmp_path / "source")
    tools.convert(tmp_path / "source", tmp_path / "out", to="dcp")
    assert paths("out") == paths("source")
    dcp.load(loaded := build(1), checkpoint_id=tmp_path / "out")
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def save_sharded(folder):
    run = Run(Setup("ao.AdamW8bit", "fsdp2", wrap=False)).train(5)
    ROUTES["dcp"].save(run, folder)


def test_codes_stay_codes_in_a_packed_checkpoint(tmp_path):
    run_ranks(2, save_sharded, tmp_path / "source", fresh=True)
    tools.convert(tmp_path / "source", tmp_path / "packed", to="packed")
    before, after = (tools.inspect(tmp_path / name) for name in ("source", "packed"))
    assert after.optimizers[0].state == before.optimizers[0].state
    assert after.optimizers[0].state[0].precision.startswith("8-bit")
    assert after.bytes < before.bytes


def repack(name, layout, folder):
    saving = Run(Setup(name, layout)).train(3)
    schedule = copy.deepcopy(saving.scheduler.state_dict())
    fsdp_lowbit_state.save(folder / "source/pytorch_model_fsdp_0", saving.model, saving.optimizer)
    expected = saving.train(3).weights()
    if dist.get_rank() == 0:
        tools.convert(folder / "source", folder / "packed", to="packed")
        assert tools.diff(folder / "source", folder / "packed").identical
    dist.barrier()
    resumed = Run(Setup(name, layout), seed=1)
    fsdp_lowbit_state.load(folder / "packed", resumed.model, resumed.optimizer)
    resumed.scheduler.load_state_dict(schedule)
    assert torch.equal(resumed.train(3).weights(), expected)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("bnb.AdamW8bit", "single"), ("ao.AdamW4bit", "fsdp2"), ("bnb.AdamW8bit", "fsdp1-flat")],
)
def test_a_framework_s_packed_folder_converts_to_packed(name, layout, tmp_path):
    """Such a folder is not copied whole, so its codes have to be read from the packed files."""
    run_ranks(1 if layout == "single" else 2, repack, name, layout, tmp_path)
    if layout != "fsdp1-flat":  # whose blocks run across tensors, so they are decoded
        before, after = (tools.inspect(tmp_path / folder) for folder in ("source", "packed"))
        assert after.optimizers[0].state == before.optimizers[0].state


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if not name.startswith("torch.")])
def test_each_optimizer_s_own_file_decodes_as_its_library_does(name, tmp_path):
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in [(64, 96), (71, 65), (3,), ()]]
    optimizer = OPTIMIZERS[name](weights[:3] if name in BITSANDBYTES else weights, lr=1e-2)
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "own.pt")
    tools.convert(tmp_path / "own.pt", tmp_path / "state.pt", to="torch")

    converted = torch.load(tmp_path / "state.pt", weights_only=True)
    for entry, live in zip(converted["state"].values(), optimizer.state.values(), strict=True):
        moments = [value for key, value in entry.items() if key != "step"]
        torch.testing.assert_close(moments, decoded_by_library(live), rtol=0, atol=0)
    make_fsdp_checkpointable(optimizer).load_state_dict(converted)


def test_other_entries_are_carried_or_named(tmp_path):
    run = Run(Setup("torch.AdamW")).train(3)
    milestones = torch.optim.lr_scheduler.MultiStepLR(run.optimizer, [5, 9]).state_dict()
    others = {"scheduler": milestones, "step": 3, "rng": torch.get_rng_state(), "args": range(3)}
    model, optimizer = get_state_dict(run.model, run.optimizer)
    torch.save({"model": model, "optim": optimizer, **others}, tmp_path / "source.pt")

    done = tools.convert(tmp_path / "source.pt", tmp_path / "packed", to="packed")
    assert done.left_out == ["args"]
    extra = fsdp_lowbit_state.load(tmp_path / "packed", run.model, run.optimizer).extra
    assert torch.equal(extra.pop("rng"), others["rng"])
    assert extra == {"scheduler": milestones, "step": 3}

    assert tools.convert(tmp_path / "packed", tmp_path / "dcp", to="dcp").left_out == []
    dcp.load(template := {"step": 0, "rng": others["rng"] * 0}, checkpoint_id=tmp_path / "dcp")
    assert template["step"] == 3
    assert torch.equal(template["rng"], others["rng"])

    done = tools.convert(tmp_path / "dcp", tmp_path / "state.pt", to="torch")
    assert set(done.left_out) == {"the weights", "scheduler", "step", "rng"}


def test_several_optimizers(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 2))
    both = [
        OPTIMIZERS[n](m.parameters())
        for n, m in zip(("bnb.Adam8bit", "bnb.Lion"), model, strict=True)
    ]
    model(torch.randn(3, 64)).sum().backward()
    for optimizer in both:
        optimizer.step()
    torch.save({"optimizers": [one.state_dict() for one in both]}, source := tmp_path / "source.pt")

    with pytest.raises(CheckpointError, match=r"'optimizers.0', 'optimizers.1'.*--optimizer"):
        tools.convert(source, tmp_path / "state.pt", to="torch")
    done = tools.convert(source, tmp_path / "state.pt", to="torch", optimizer="optimizers.1")
    assert done.left_out == ["optimizers.0"]
    assert tools.inspect(tmp_path / "state.pt").optimizers[0].algorithm == "Lion"
    assert tools.diff(source, tmp_path / "state.pt", optimizer="optimizers.1").identical

    tools.convert(source, tmp_path / "packed", to="packed")
    expected = [make_fsdp_checkpointable(one).state_dict()["state"] for one in both]
    for optimizer in both:
        optimizer.state.clear()
    fsdp_lowbit_state.load(tmp_path / "packed", model, both, weights="none")
    torch.testing.assert_close(
        [one.state_dict()["state"] for one in both], expected, rtol=0, atol=0
    )


def test_an_unknown_algorithm_is_passed_on_as_it_is(tmp_path):
    run = Run(Setup("torch.NAdam")).train(3)
    torch.save(expected := run.optimizer.state_dict(), tmp_path / "source.pt")
    tools.convert(tmp_path / "source.pt", tmp_path / "state.pt", to="torch")
    found = torch.load(tmp_path / "state.pt")
    torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)
    assert found["param_groups"] == expected["param_groups"]
    tools.convert(tmp_path / "source.pt", tmp_path / "packed", to="packed")
    resumed = Run(Setup("torch.NAdam"), seed=1)
    fsdp_lowbit_state.load(tmp_path / "packed", resumed.model, resumed.optimizer, weights="none")
    found = resumed.optimizer.state_dict()
    torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)


@pytest.mark.parametrize("target", ["torch", "dcp", "packed"])
def test_tensors_of_many_chunks_and_odd_strides(target, tmp_path):
    shapes = {"rows": (3, 1500, 3001), "turned": (1100, 1031), "empty": (0, 4)}
    state = {k: {"step": 2, "exp_avg": torch.randn(shape)} for k, shape in shapes.items()}
    state["turned"]["exp_avg"] = state["turned"]["exp_avg"].t().bfloat16()
    for entry in state.values():
        entry["exp_avg_sq"] = entry["exp_avg"] ** 2
    torch.save({"state": state, "param_groups": [{"params": [*state]}]}, tmp_path / "source.pt")
    tools.convert(tmp_path / "source.pt", tmp_path / "between", to=target)
    tools.convert(tmp_path / "between", tmp_path / "state.pt", to="torch")
    found = torch.load(tmp_path / "state.pt", mmap=True)["state"]
    if target == "packed":  # which stores nothing of a tensor without elements
        assert found.pop("empty") == {}
        del state["empty"]
    for name, entry in state.items():
        for moment in ("exp_avg", "exp_avg_sq"):
            assert torch.equal(found[name][moment], entry[moment].float())
            assert found[name][moment].data_ptr() % 64 == 0
