"""Bad state raises our own error, which names the parameter, before anything has changed."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_lowbit_state import InvalidStateError, make_fsdp_checkpointable
from support.optimizers import bnb_buffers
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import Run, Setup

NAMES = ["torch.AdamW", "ao.AdamW4bit", "bnb.AdamW8bit"]


def _change(key, function):
    return lambda state: state.update({key: function(state[key])})


def _poke(key, value):
    return lambda state: state[key].view(-1)[-1].fill_(value)


DAMAGE = {
    "transposed": (_change("exp_avg", torch.t), r"'exp_avg' has the shape \[384, 128\]"),
    "flattened": (_change("exp_avg", torch.flatten), r"has the shape \[49152\]"),
    "missing": (lambda state: state.pop("exp_avg_sq"), "'exp_avg_sq' is missing"),
    "renamed": (lambda state: state.update(m=state.pop("exp_avg")), "another algorithm"),
    "no-step": (lambda state: state.pop("step"), "'step' is not a count"),
    "nan-step": (_change("step", lambda x: x * torch.nan), "'step' is not a count"),
    "nan": (_poke("exp_avg", torch.nan), "'exp_avg' holds NaN"),
    "nan-second": (_poke("exp_avg_sq", torch.nan), "'exp_avg_sq' holds NaN"),
    "infinite": (_poke("exp_avg", torch.inf), "'exp_avg' holds NaN or infinity"),
    "negative": (_poke("exp_avg_sq", -1), "cannot be negative"),
    "bare-codes": (_change("exp_avg", lambda x: x.to(torch.uint8)), "without their scales"),
    "not-a-tensor": (_change("exp_avg", lambda x: None), "NoneType, not a tensor"),
}


def assert_refused(run, state_dict, message):
    before = run.optimizer.state_dict()
    with pytest.raises(InvalidStateError, match=message):
        run.optimizer.load_state_dict(state_dict)
    torch.testing.assert_close(run.optimizer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_entry(name, damage):
    saved = Run(Setup(name), seed=1).train(3).optimizer.state_dict()
    spoil, message = DAMAGE[damage]
    spoil(saved["state"][15])
    assert_refused(Run(Setup(name)).train(2), saved, rf"15 \(shape \[128, 384\]\).*{message}")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved.pop("param_groups"), "Expected an optimizer's state dict"),
        (lambda saved: saved["param_groups"].pop(), "has 2 parameter groups, but"),
        (lambda saved: saved["param_groups"][1]["params"].pop(), r"hold \[12, 5\] parameters"),
        (lambda saved: saved["param_groups"][1].pop("betas"), r"group 1.*lack \['betas'\]"),
        (lambda saved: saved["param_groups"][1].update(betas=0.9), "group 1.*betas"),
        (lambda saved: saved["param_groups"][1].update(lr=torch.nan), "finite lr"),
        (lambda saved: saved["param_groups"][1].update(maximize=True), "maximize=True"),
        (lambda saved: saved["state"].update({"w": saved["state"].pop(1)}), "'w' would be lost"),
    ],
)
def test_damaged_groups(spoil, message):
    saved = Run(Setup("ao.AdamW8bit"), seed=1).train(3).optimizer.state_dict()
    spoil(saved)
    assert_refused(Run(Setup("ao.AdamW8bit")).train(2), saved, message)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_poke("absmax1", torch.nan), "holds NaN"),
        (_change("absmax2", lambda x: x[:-1]), "191 scales do not describe"),
        (lambda state: state.pop("qmap1"), "qmap1 or absmax1 is missing"),
        (lambda state: state.update(projector=torch.zeros(100)), "projector"),
    ],
)
def test_damaged_codes(spoil, message):
    saved = Run(Setup("bnb.AdamW8bit", wrap=False)).train(3).optimizer.state_dict()
    spoil(bnb_buffers(saved["state"][15]))
    assert_refused(Run(Setup("bnb.AdamW8bit")).train(2), saved, message)


def test_the_parameter_is_named_where_a_name_is_known():
    model = torch.nn.Linear(3, 2)
    optimizer = make_fsdp_checkpointable(torch.optim.AdamW(model.named_parameters()))
    saved = optimizer.state_dict()
    saved["state"][1]["exp_avg"].fill_(torch.nan)
    with pytest.raises(InvalidStateError, match="parameter 'bias'"):
        optimizer.load_state_dict(saved)

    optimizer = make_fsdp_checkpointable(torch.optim.AdamW(model.parameters()))
    saved = get_optimizer_state_dict(model, optimizer)
    saved["state"]["bias"]["exp_avg"].fill_(torch.nan)
    with pytest.raises(InvalidStateError, match="parameter 'bias'"):
        set_optimizer_state_dict(model, optimizer, saved)


def load_the_other_rank_s_file(name, layout, message, folder):
    run = Run(Setup(name, layout)).train(3)
    ROUTES["per-rank"].save(run, folder)
    dist.barrier()
    saved = torch.load(folder / f"rank{1 - dist.get_rank()}.pt")["optim"]
    # Even where the shapes agree.
    saved["state"] = {15: saved["state"][15]} if layout == "fsdp2" else saved["state"]
    with pytest.raises(InvalidStateError, match=message):
        run.optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("fsdp2", r"is the shard \[.*\], but this rank holds \["),
        ("fsdp1", "has the shape"),
        ("fsdp1-flat", "another rank's shards"),
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_another_rank_s_shard(name, layout, message, tmp_path):
    run_ranks(2, load_the_other_rank_s_file, name, layout, message, tmp_path)


def load_damaged_files(layout, route, folder):
    run = Run(Setup("bnb.AdamW8bit", layout)).train(2)
    ROUTES[route].save(run, folder)
    intact = (folder / "full.pt").read_bytes()
    for spoil, message in DAMAGE.values():
        dist.barrier()
        if dist.get_rank() == 0:
            (folder / "full.pt").write_bytes(intact)
            saved = torch.load(folder / "full.pt")
            spoil(saved["optim"]["state"]["even.down.weight"])
            torch.save(saved, folder / "full.pt")
        dist.barrier()
        with pytest.raises(InvalidStateError, match=f"'even.down.weight'.*{message}"):
            ROUTES[route].load(run, folder)


@pytest.mark.parametrize(
    ("layout", "route"),
    [
        ("ddp", "full"),
        ("fsdp2", "broadcast"),
        ("fsdp1", "fsdp1-full"),
        ("fsdp1", "broadcast"),
        ("fsdp1-flat", "fsdp1-rank0"),
    ],
)
def test_a_damaged_full_checkpoint_is_refused_on_every_rank(layout, route, tmp_path):
    run_ranks(2, load_damaged_files, layout, route, tmp_path)


def load_without_converting():
    run = Run(Setup("ao.AdamW8bit", "fsdp1")).train(2)
    with ROUTES["fsdp1-sharded"].settings(run):
        saved = FSDP.optim_state_dict(run.model, run.optimizer)
    with pytest.raises(InvalidStateError, match="optim_state_dict_to_load"):
        run.optimizer.load_state_dict(saved)


def test_fsdp1_s_sharded_state_dict_needs_converting_back():
    run_ranks(2, load_without_converting)


def test_text_from_a_checkpoint_is_escaped():
    run = Run(Setup("torch.AdamW"))
    saved = run.optimizer.state_dict()
    saved["state"][0]["\x1b[2J"] = torch.zeros(1)
    with pytest.raises(InvalidStateError) as caught:
        run.optimizer.load_state_dict(saved)
    assert "\x1b" not in str(caught.value)
