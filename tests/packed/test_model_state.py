"""A packed checkpoint keeps what hooks, wrappers and freezing add to a run."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from fsdp_lowbit_state import (
    InvalidStateError,
    load,
    make_fsdp_checkpointable,
    save,
)
from fsdp_lowbit_state.packed.live import hooks
from support.ranks import run_ranks
from support.training import local_weights, mesh_1d

LAYOUTS = ["single", "fsdp1", "fsdp1-flat", "fsdp2"]


def shard(model, layout):
    if layout == "fsdp2":
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh_1d("cpu"))
    if not layout.startswith("fsdp1"):
        return model
    return FSDP(
        model,
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
        use_orig_params=layout == "fsdp1",
        device_id=torch.device("cpu"),
    )


def layers(seed, layout="single"):
    torch.manual_seed(seed)
    parts = [nn.Linear(8, 8) for _ in range(3)]
    parts[0].requires_grad_(False)
    return shard(nn.Sequential(*parts), layout)


def step(model, optimizer):
    model(torch.ones(2, 8)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def freeze_midway(layout, kind, is_rebuilt, folder):
    def build(seed):
        torch.manual_seed(0)
        base = nn.Linear(8, 8).requires_grad_(False)
        torch.manual_seed(seed)
        return shard(nn.Sequential(base, nn.Linear(8, 8), nn.Linear(8, 8)), layout)

    def optimizer_of(model):
        return kind([param for param in model.parameters() if param.requires_grad], lr=0.01)

    optimizer = optimizer_of(model := build(0))
    step(model, make_fsdp_checkpointable(optimizer) if is_rebuilt else optimizer)
    model[1].requires_grad_(False)
    optimizer = optimizer_of(model) if is_rebuilt else optimizer
    save(folder / "first", model, optimizer, weights="trainable")

    for source, target in (("first", "second"), ("second", "third")):
        (resumed := build(1))[1].requires_grad_(False)
        report = load(folder / source, resumed, weights="trainable")
        assert torch.equal(local_weights(resumed), local_weights(model))
        assert not any(name.startswith("model/0.") for name in report.exact)
        save(folder / target, resumed, weights="trainable")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_that_was_trained_and_then_frozen(layout, tmp_path):
    cases = [(torch.optim.AdamW, False), (torch.optim.AdamW, True), (torch.optim.SGD, True)]
    run_ranks(1 if layout == "single" else 2, each, freeze_midway, layout, cases, tmp_path)


def each(function, layout, cases, folder):
    for index, case in enumerate(cases):
        function(layout, *case, folder / str(index))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, None])
def test_a_layer_that_is_frozen_straight_after_a_stock_load_or_a_save(kind, tmp_path):
    model = layers(0)
    if kind is None:
        save(tmp_path, model, torch.optim.SGD(model.parameters()))
    else:
        step(other := layers(0), saved := kind(other.parameters()))
        make_fsdp_checkpointable(kind(model.parameters())).load_state_dict(saved.state_dict())
    model[1].requires_grad_(False)
    save(tmp_path, model, weights="trainable")
    assert "model/1.weight" in load(tmp_path, layers(1), weights="trainable").exact


@pytest.mark.parametrize("weights", ["all", "trainable"])
def test_hooks_that_save_a_weight_in_another_form(weights, tmp_path):
    def negate(module, state_dict, prefix, *args):
        state_dict[f"{prefix}weight"] = -state_dict[f"{prefix}weight"]

    def build(seed):
        (model := layers(seed))[1].register_state_dict_post_hook(negate)
        model[1].register_load_state_dict_pre_hook(negate)
        return model, torch.optim.AdamW(model.parameters())

    step(*(saved := build(0)))
    save(tmp_path, *saved, weights=weights)
    assert "optimizer/1.weight" in load(tmp_path, *(resumed := build(1)), weights=weights).exact
    assert torch.equal(resumed[0][1].weight, saved[0][1].weight)


def test_a_base_that_was_loaded_does_not_count_as_trained(tmp_path):
    save(tmp_path / "base", layers(0))
    load(tmp_path / "base", model := layers(1))
    model[1].requires_grad_(False)
    save(tmp_path / "adapter", model, weights="trainable")
    report = load(tmp_path / "adapter", model, weights="trainable")
    assert report.exact == ("model/2.weight", "model/2.bias")


class Counter(nn.Module):
    """Keeps its state in plain attributes, as torchmetrics does."""

    def __init__(self, seed):
        super().__init__()
        self.total, self.label = torch.tensor([float(seed)]), f"seed {seed}"

    def forward(self, x):
        return x

    def state_dict(self, *, destination=None, prefix="", keep_vars=False):
        destination = super().state_dict(destination=destination, prefix=prefix)
        destination.update({f"{prefix}total": self.total.clone(), f"{prefix}label": self.label})
        return destination

    def _load_from_state_dict(self, state_dict, prefix, *args):
        self.total, self.label = (state_dict.pop(prefix + key) for key in ("total", "label"))


def run_hooks(layout, has_weight_hooks, folder):
    calls = []

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Counter(seed))
        if has_weight_hooks:
            model.register_load_state_dict_pre_hook(lambda *args: calls.append("before"))
            model[0].register_load_state_dict_post_hook(lambda *args: calls.append("after"))
        return shard(model, layout)

    save(folder, saved := build(3))
    assert not calls
    load(folder, resumed := build(4))
    assert calls == ["before", "after"] * has_weight_hooks
    assert (resumed[2].total.item(), resumed[2].label) == (3, "seed 3")
    assert torch.equal(resumed(torch.ones(8)), saved(torch.ones(8)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_s_hooks_and_overrides_run(layout, tmp_path):
    run_ranks(1 if layout == "single" else 2, each, run_hooks, layout, [[True], [False]], tmp_path)


def test_a_load_hook_sees_and_may_change_the_saved_weights(tmp_path):
    def double(module, state_dict, prefix, *args):
        state_dict[f"{prefix}bias"] = 2 * state_dict[f"{prefix}bias"]

    def remember(module, result):
        module.cached = module.bias.sum().item()

    save(tmp_path, saved := layers(0))
    model = layers(1)
    model[1].register_load_state_dict_pre_hook(double)
    model[2].register_load_state_dict_post_hook(remember)
    load(tmp_path, model)
    assert torch.equal(model[1].bias, 2 * saved[1].bias)
    assert model[2].cached == saved[2].bias.sum().item()


def test_a_tensor_that_a_module_saves_and_cannot_load_must_match(tmp_path):
    def build(value):
        def add(module, state_dict, *args):
            state_dict["constant"] = torch.tensor(value)

        (model := layers(0)).register_state_dict_post_hook(add)
        return model

    save(tmp_path, build(1.0))
    load(tmp_path, build(1.0))
    with pytest.raises(InvalidStateError, match="cannot load 'constant'"):
        load(tmp_path, build(2.0))


def has_no_hooks(layout):
    model = layers(0, layout)
    assert not any(hooks.on_load(module) or hooks.on_save(module) for module in model.modules())


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_fsdp_s_own_hooks_do_not_count(layout):
    run_ranks(2, has_no_hooks, layout)


def test_one_saved_weight_does_not_fill_two(tmp_path):
    save(tmp_path, nn.ModuleDict({"fc": nn.Linear(2, 2)}))
    parts = {"fc": nn.Linear(2, 2), "module": nn.ModuleDict({"fc": nn.Linear(2, 2)})}
    with pytest.raises(
        InvalidStateError, match=r"Missing: .*'model/module\.fc\.weight'.*not touched"
    ):
        load(tmp_path, nn.ModuleDict(parts))


def test_one_group_loads_into_two_that_keep_what_sets_them_apart(tmp_path):
    model = layers(0)
    step(model, saved := torch.optim.AdamW(model.parameters(), lr=0.5, weight_decay=0.1))
    save(tmp_path, model, saved)
    weights, biases = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "weight_decay": 0}]
    load(tmp_path, model, optimizer := torch.optim.AdamW(groups))
    assert [(g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [(0.5, 0.1), (0.5, 0)]
