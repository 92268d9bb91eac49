"""The edges of further state: hooks, holders, classes from a file, and what is refused."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from fsdp_lowbit_state import (
    CheckpointError,
    InvalidStateError,
    PackedReader,
    UnsupportedOptimizerError,
    async_save,
    load,
    make_fsdp_checkpointable,
    save,
    tools,
)
from fsdp_lowbit_state.further import classes
from support import any_optimizer, frameworks, own_optimizers
from support.any_optimizer import Run, unbroken
from support.optimizers import ORDINARY
from support.ranks import run_ranks
from support.routes import ROUTES
from support.wrappers import Lookahead, PassThrough

GALORE = "galore-torch GaLoreAdamW"


def finishes_exactly(run, name, layout="single"):
    run.step = 3
    return torch.equal(run.train(any_optimizer.STEPS - 3).weights(), unbroken(name, layout))


def stepped(optimizer):
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer


class Keeping(own_optimizers.Base):
    """Keeps whatever it is given."""

    def __init__(self, params, value=None):
        super().__init__(params, 0.1)
        self.make = lambda: value

    def update(self, param, lr, state):
        state["kept"] = self.make()


def kept_after_each_route(value, folder):
    model = nn.Linear(2, 2, bias=False)
    saving = stepped(make_fsdp_checkpointable(Keeping(model.parameters(), value)))
    save(folder, model, saving)
    torch.save(saving.state_dict(), folder / "optimizer.pt")
    packed, stock = (make_fsdp_checkpointable(Keeping(model.parameters())) for _ in range(2))
    load(folder, model, packed)
    stock.load_state_dict(torch.load(folder / "optimizer.pt", weights_only=True))
    return [optimizer.state[model.weight]["kept"] for optimizer in (packed, stock)]


@pytest.mark.parametrize(
    "value",
    [
        {(1, "a"): {2.5, 3}, None: [b"\0\xff", 1j, float("-inf"), (), {}]},
        [torch.bfloat16, torch.Size([2, 3]), torch.device("cpu"), "text", True],
        SimpleNamespace(count=3, inner=SimpleNamespace(values=[1])),
    ],
    ids=["containers", "torch's types", "namespaces"],
)
def test_values_come_back_with_their_types(value, tmp_path):
    for kept in kept_after_each_route(value, tmp_path):
        assert repr(kept) == repr(value)


def test_tensors_come_back_with_their_strides_and_layouts(tmp_path):
    dense = torch.arange(24.0).view(4, 6)
    sparse = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2, 3], [4], check_invariants=True)
    value = [dense.t()[:2], dense[:0], dense.long(), sparse]
    for kept in kept_after_each_route(value, tmp_path):
        torch.testing.assert_close(kept, value, rtol=0, atol=0)
        assert (kept[0].stride(), kept[3].is_coalesced()) == ((1, 6), False)


@pytest.mark.parametrize(
    "value", [len, Path("a"), nn.Linear(1, 1), iter(())], ids=lambda x: type(x).__name__
)
def test_what_cannot_be_saved_is_refused_by_the_first_step(value):
    optimizer = make_fsdp_checkpointable(Keeping(nn.Linear(2, 2).named_parameters(), [value]))
    with pytest.raises(
        UnsupportedOptimizerError, match=f"'weight'.*'kept'.*{type(value).__name__}"
    ):
        stepped(optimizer)


@pytest.mark.parametrize(
    "name", ["subprocess:Popen", "pathlib:PosixPath", "torch.nn:Linear", "this:s", "os:system"]
)
def test_a_file_cannot_choose_a_class_from_elsewhere(name, capsys):
    """Not even one that the optimizer's module imports, if it is from the standard library."""
    assert subprocess.Popen
    state_dict = Run(GALORE, "single").train(1).optimizer.state_dict()
    for entry in state_dict["state"].values():
        if (tree := entry.get("fields@whole#tree")) is not None:
            document = json.loads(bytes(tree.tolist()))
            document["nodes"]["projector"]["class"] = name
            entry["fields@whole#tree"] = torch.tensor(list(json.dumps(document).encode())).byte()
    optimizer = Run(GALORE, "single").optimizer
    with pytest.raises(InvalidStateError, match="not a class of this optimizer's own code"):
        optimizer.load_state_dict(state_dict)
    assert not optimizer.state
    assert not capsys.readouterr().out  # importing `this` would print
    assert classes.find_class(name, (Keeping,)) is None


def test_a_damaged_description_is_refused_before_anything_changes():
    run = Run(GALORE, "single").train(3)
    state_dict = run.optimizer.state_dict()
    entry = next(x for x in state_dict["state"].values() if "fields@whole#tree" in x)
    for key in ("fields@whole#0", "fields@whole#tree"):
        damaged = {name: value for name, value in entry.items() if name != key}
        state = {k: damaged if x is entry else x for k, x in state_dict["state"].items()}
        with pytest.raises(InvalidStateError, match="description of its state is"):
            run.optimizer.load_state_dict(state_dict | {"state": state})
    assert finishes_exactly(run, GALORE)


def test_a_damaged_tensor_of_a_bundle_is_found(tmp_path):
    run = Run(GALORE, "single").train(3)
    save(tmp_path, run.model, run.optimizer)
    projection = run.optimizer.state[run.model.layer.mlp.weight]["projector"].ortho_matrix
    (file,) = tmp_path.glob("*.safetensors")
    data, values = file.read_bytes(), projection.contiguous().numpy().tobytes()
    assert data.count(values) == 1
    file.write_bytes(data.replace(values, values[::-1]))
    assert not tools.verify(tmp_path).ok
    with pytest.raises(CheckpointError, match="checksum"):
        load(tmp_path, run.model, run.optimizer)


@pytest.mark.parametrize("name", [GALORE, "pytorch-optimizer SOAP", "transformers Adafactor"])
def test_a_state_dict_from_before_this_package_loads(name, tmp_path):
    torch.save(
        (old := Run(name, "single", wrap=False).train(3)).optimizer.state_dict(), tmp_path / "x"
    )
    (new := Run(name, "single", seed=1)).model.load_state_dict(old.model.state_dict())
    new.optimizer.load_state_dict(torch.load(tmp_path / "x", weights_only=False))
    assert finishes_exactly(new, name)


def test_an_optimizer_without_this_package_loads_plain_state_and_fails_on_the_rest():
    soap, unprotected = (Run("transformers Adafactor", "single", wrap=x) for x in (True, False))
    unprotected.model.load_state_dict(soap.train(3).model.state_dict())
    unprotected.optimizer.load_state_dict(soap.optimizer.state_dict())
    assert finishes_exactly(unprotected, "transformers Adafactor")

    galore = Run(GALORE, "single", wrap=False)
    galore.optimizer.load_state_dict(Run(GALORE, "single").train(3).optimizer.state_dict())
    with pytest.raises(AttributeError, match="project"):  # instead of a new projection
        galore.train(1)


def test_a_conversion_and_the_packed_reader_keep_bundles(tmp_path):
    run = Run(GALORE, "single").train(3)
    save(tmp_path / "packed", run.model, run.optimizer)
    tools.convert(tmp_path / "packed", tmp_path / "optimizer.pt", to="torch")
    for source in ("file", "reader"):
        new = Run(GALORE, "single", seed=1)
        load(tmp_path / "packed", new.model)
        state = {"optimizer": get_optimizer_state_dict(new.model, new.optimizer)}
        if source == "reader":
            dcp.load(state, storage_reader=PackedReader(tmp_path / "packed"))
        else:
            state["optimizer"] = torch.load(tmp_path / "optimizer.pt")
        set_optimizer_state_dict(new.model, new.optimizer, state["optimizer"])
        assert finishes_exactly(new, GALORE), source


@pytest.mark.parametrize("name", ["torch.NAdam", "torch.RMSprop"])
def test_a_conversion_keeps_the_flags_of_torch_s_optimizers(name, tmp_path):
    """NAdam's ``decoupled_weight_decay`` changes its maths, and DCP asks for every flag."""
    options = {"decoupled_weight_decay": True} if "NAdam" in name else {}
    model = nn.Linear(2, 2)
    save(tmp_path / "packed", model, stepped(ORDINARY[name](model.parameters(), **options)))
    tools.convert(tmp_path / "packed", tmp_path / "dcp", to="dcp")
    state = {"optimizer": get_optimizer_state_dict(model, ORDINARY[name](model.parameters()))}
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    load(tmp_path / "packed", model, new := ORDINARY[name](model.parameters()))
    for group in (*state["optimizer"]["param_groups"], *new.param_groups):
        assert options.items() <= group.items()


def test_a_background_save_has_its_own_copy_of_a_bundle(tmp_path):
    model, value = nn.Linear(2, 2, bias=False), [torch.zeros(1 << 22)]
    future = async_save(tmp_path, model, stepped(Keeping(model.parameters(), value)))
    value[0].fill_(1)
    future.result()
    load(tmp_path, model, new := Keeping(model.parameters()))
    assert not new.state[model.weight]["kept"][0].any()


def test_hooks_run_once_in_a_packed_save_and_load(tmp_path):
    optimizer, calls = torch.optim.AdamW((model := nn.Linear(2, 2)).parameters()), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_state_dict_post_hook(lambda *_: calls.append("saved"))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    save(tmp_path, model, optimizer)
    load(tmp_path, model, optimizer)
    assert calls == ["save", "saved", "loaded"]


def test_hooks_may_read_portable_moments_add_to_entries_and_change_settings(tmp_path):
    model, seen = nn.Linear(64, 64), []

    def add(optimizer, state_dict):
        if state_dict["state"]:
            state_dict["state"][1]["norm"] = float(state_dict["state"][0]["exp_avg"].norm())

    def take(optimizer, state_dict):
        seen.append(state_dict["state"][1].pop("norm"))

    def halve(optimizer, state_dict):
        state_dict["param_groups"][0]["lr"] = state_dict["param_groups"][0]["lr"] / 2

    saving = stepped(any_optimizer.bnb.optim.AdamW8bit(model.parameters(), lr=0.5))
    saving.register_state_dict_post_hook(add)
    save(tmp_path, model, saving)
    loading = any_optimizer.bnb.optim.AdamW8bit(model.parameters())
    loading.register_load_state_dict_pre_hook(take)
    loading.register_load_state_dict_pre_hook(halve)
    load(tmp_path, model, loading)
    assert seen == [pytest.approx(0.1 * 64, rel=0.01)]
    assert loading.param_groups[0]["lr"] == 0.25


def test_a_wrapper_without_state_saves_like_the_optimizer_inside_it(tmp_path):
    inner = stepped(torch.optim.AdamW((model := nn.Linear(2, 2)).parameters()))
    save(tmp_path, model, PassThrough(inner))
    assert (
        make_fsdp_checkpointable(PassThrough(inner)).state_dict().keys()
        == inner.state_dict().keys()
    )
    load(tmp_path, model, new := torch.optim.AdamW(model.parameters()))
    torch.testing.assert_close(new.state_dict(), inner.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("route", ["packed", "dcp", "full"])
@pytest.mark.parametrize("is_saved_with_it", [True, False])
def test_a_wrapper_s_state_is_neither_dropped_nor_made_up(route, is_saved_with_it, tmp_path):
    runs = [Run("a wrapper", "single").train(1) for _ in range(2)]
    runs[is_saved_with_it].optimizer = runs[is_saved_with_it].optimizer.optimizer
    ROUTES[route].save(runs[0], tmp_path)
    with pytest.raises(InvalidStateError, match=r"Lookahead|optimizer\.1/"):
        ROUTES[route].load(runs[1], tmp_path)


def test_an_inner_optimizer_may_be_listed_too(tmp_path):
    run = Run("a wrapper", "single").train(3)
    save(tmp_path, run.model, [run.optimizer, run.optimizer.optimizer])
    new = Run("a wrapper", "single", seed=1)
    load(tmp_path, new.model, [new.optimizer, new.optimizer.optimizer])
    assert isinstance(new.optimizer, Lookahead)
    assert finishes_exactly(new, "a wrapper")


def test_a_state_dict_that_lacks_the_hidden_optimizers_is_refused():
    def layer_wise():
        inner = {param: torch.optim.RMSprop([param]) for param in nn.Linear(2, 2).parameters()}
        return LayerWiseDummyOptimizer(optimizer_dict=inner)

    with pytest.raises(InvalidStateError, match="lacks the state of the optimizers inside"):
        make_fsdp_checkpointable(layer_wise()).load_state_dict(layer_wise().state_dict())


def resume_zero(folder):
    name = "torch ZeroRedundancyOptimizer"
    (run := Run(name, "ddp").train(3)).optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save([run.model.state_dict(), run.optimizer.state_dict()], folder / "state.pt")
    dist.barrier()
    new = Run(name, "ddp", seed=1)
    for target, state in zip(
        (new.model, new.optimizer), torch.load(folder / "state.pt"), strict=True
    ):
        target.load_state_dict(state)
    assert finishes_exactly(new, name, "ddp")


def test_zero_s_own_state_dict_with_a_low_bit_optimizer(tmp_path):
    run_ranks(2, resume_zero, tmp_path)


def load_the_weights_last(folder, device):
    name = "torchao CPUOffloadOptimizer"
    run = Run(name, "single").train(3)
    save(folder, run.model, run.optimizer)
    state_dict = run.optimizer.state_dict()
    assert len(state_dict["offloaded"]) == 4
    assert all(x.is_cpu for x in run.optimizer.param_d2h_map.values())

    (new := Run(name, "single", seed=1)).optimizer.load_state_dict(state_dict)
    new.model.load_state_dict(run.model.state_dict())
    assert finishes_exactly(new, name)

    # A load of the weights alone must not be undone by the next step.
    load(folder, (new := Run(name, "single", seed=1)).model)
    assert (new.train(1).weights() - run.weights()).abs().max() < 0.1


def test_cpu_offload_refreshes_its_copies_of_the_weights(tmp_path):
    run_ranks(1, load_the_weights_last, tmp_path, "sim")


@pytest.mark.parametrize(
    "name", ["apollo-torch APOLLOAdamW", "pytorch-optimizer Lookahead", GALORE]
)
def test_a_changed_model_keeps_the_state_that_fits(name, tmp_path):
    save(tmp_path, (old := Run(name, "single").train(3)).model, old.optimizer)
    new = Run(name, "single", seed=1)
    new.model.embed = nn.Embedding(15, any_optimizer.WIDTH)
    new.model.score = nn.Sequential(nn.Linear(any_optimizer.WIDTH, 4))
    new.optimizer = any_optimizer.TABLE[name].build(new.model)
    report = load(tmp_path, new.model, new.optimizer, strict=False)
    assert "optimizer/layer.mlp.weight" in report.exact
    assert "optimizer/score.0.weight" in report.missing
    assert ("optimizer/embed.weight" in report.missing) == ("Lookahead" not in name)
    assert new.train(4).weights().isfinite().all()


@pytest.mark.sample("framework", "name")
@pytest.mark.parametrize("name", ["Lookahead", "OnShards"])
@pytest.mark.parametrize(
    ("framework", "layout", "files"),
    [
        ("accelerate", "fsdp1", "sharded"),
        ("accelerate", "fsdp1-flat", "full"),
        ("accelerate", "fsdp2", "sharded"),
        ("accelerate", "fsdp2", "full"),
        ("accelerate", "ddp", "packed"),
        ("Lightning", "fsdp1", "full"),
        ("Lightning", "fsdp2", "sharded"),
        ("Lightning", "ddp", "full"),
        ("Fabric", "fsdp1", "sharded"),
        ("Fabric", "fsdp1-flat", "full"),
        ("Fabric", "fsdp2", "full"),
        ("Fabric", "fsdp2", "packed"),
    ],
)
def test_the_frameworks(framework, layout, files, name, tmp_path):
    run_ranks(2, frameworks.check_resume, frameworks.Job(framework, layout, files, name), tmp_path)


@pytest.mark.parametrize("route", ["packed", "per-rank"])
def test_a_rollback_to_before_the_first_step_removes_the_groups_counts(route, tmp_path):
    name = "pytorch-optimizer SOAP"
    ROUTES[route].save(run := Run(name, "single"), tmp_path)
    ROUTES[route].load(run.train(3), tmp_path)
    run.step = 0
    assert torch.equal(run.train(any_optimizer.STEPS).weights(), unbroken(name, "single"))
