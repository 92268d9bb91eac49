"""`load` keeps every weight and moment that still fits a changed model, and reports the rest."""

import copy
import warnings

import bitsandbytes as bnb
import peft
import pytest
import schedulefree
import torch
import torch.distributed as dist
from prodigyopt import Prodigy
from torch import nn

from fsdp_lowbit_state import CheckpointError, InvalidStateError, load, save
from support.changing import Design, Training, assert_kept, by_rank
from support.decoding import decoded_by_library
from support.optimizers import KINDS, holds_codes, is_low_bit
from support.ranks import run_ranks
from support.training import LAYOUTS, local_weights

BLOCK = ["down.bias", "down.weight", "gain", "up.bias", "up.weight"]
OLD = Design(hidden=(64, 64, 64, 32), offsets=("bias", "gone"), frozen=(1,))
# The embedding grows, block 0 gets narrower, 1 is unfrozen, 2 is frozen, and 3 is removed.
NEW = Design(256, (48, 64, 64), "layers", offsets=("new", "bias"), frozen=(2,))
RENAME = {"blocks": "layers"}
SHARDED = ["ddp", "fsdp2", "fsdp1", "fsdp1-flat"]


def both(*names):
    return [f"{section}/{name}" for section in ("model", "optimizer") for name in names]


def block(index):
    return [f"layers.{index}.{name}" for name in BLOCK]


def of_state(names):
    return [f"optimizer/{name}" for name in names]


MISSING = sorted(both("new") + of_state(block(1)))
UNEXPECTED = sorted(both("gone", *block(3)) + of_state(block(2)))
RESIZED = {
    key: shapes
    for name, shapes in {
        "embed.weight": ((96, 128), (256, 128)),
        "layers.0.up.weight": ((64, 128), (48, 128)),
        "layers.0.up.bias": ((64,), (48,)),
        "layers.0.down.weight": ((128, 64), (128, 48)),
    }.items()
    for key in both(name)
}


def save_old(optimizer, layout, device, folder):
    return Training(OLD, optimizer, layout, device=device).train().saved(folder / "old")


def load_new(optimizer, layout, device, folder, before):
    run = Training(NEW, optimizer, layout, seed=1, device=device)
    with pytest.raises(InvalidStateError, match=r"strict=False.*rename=.*settings=") as caught:
        load(folder / "old", run.model, run.optimizer, rename=RENAME)
    assert all(repr(name) in str(caught.value) for name in (*MISSING, *UNEXPECTED, *RESIZED))
    assert not caught.value.touched

    report = load(folder / "old", run.model, run.optimizer, strict=False, rename=RENAME)
    assert ([*report.missing], [*report.unexpected], report.resized) == (
        MISSING,
        UNEXPECTED,
        RESIZED,
    )
    assert "model/layers.2.gain" in report.exact
    assert not {*report.exact} & {*MISSING, *UNEXPECTED, *RESIZED}
    assert holds_codes(run.optimizer) or not is_low_bit(optimizer) or layout.startswith("fsdp1")

    old_names = {name: name.replace("layers", "blocks") for name in run.initial}
    is_4bit, is_coded = "4bit" in optimizer, is_low_bit(optimizer) or "fp8" in optimizer
    limits = {"error": 0.4 if is_4bit else 0.06 * is_coded, "leak": 0.5 * is_4bit}
    assert_kept(before, run.saved(folder / "new"), run.initial, old_names=old_names, **limits)
    assert local_weights(run.train().model).isfinite().all()


@pytest.mark.parametrize("optimizer", [*KINDS, "torch.SGD-momentum", "bnb.AdEMAMix8bit"])
def test_in_one_process(optimizer, tmp_path):
    load_new(optimizer, "single", "cpu", tmp_path, save_old(optimizer, "single", "cpu", tmp_path))


@pytest.mark.sample("layouts", "optimizer")
@pytest.mark.parametrize("optimizer", [*KINDS[:3], "bnb.AdamW8bit", "te.remainders", "te.fp32"])
@pytest.mark.parametrize(
    "layouts",
    [
        *((layout, 2, layout) for layout in SHARDED),
        ("fsdp2", 3, "fsdp1-flat"),
        ("fsdp1", 3, "fsdp2"),
    ],
    ids=str,
)
def test_on_any_layout(layouts, optimizer, tmp_path):
    old, ranks, new = layouts
    before, _ = run_ranks(2, save_old, optimizer, old, "cpu", tmp_path)
    run_ranks(ranks, load_new, optimizer, new, "cpu", tmp_path, before)


@pytest.mark.sample
@pytest.mark.parametrize("optimizer", ["ao.AdamW8bit", "bnb.PagedAdamW8bit"])
@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1-flat"])
def test_on_a_gpu(layout, optimizer, gpu, tmp_path):
    before, _ = run_ranks(2, save_old, optimizer, layout, gpu, tmp_path)
    run_ranks(2, load_new, optimizer, layout, gpu, tmp_path, before)


def load_over_trained_state(device, folder):
    """The second rank's shard is all new, and its paged buffers are reused."""
    name, layout = "bnb.PagedAdamW8bit", "fsdp1-flat"
    before = Training(Design(), name, layout, device=device).train().saved(folder / "old")
    run = Training(Design(2048), name, layout, seed=1, device=device).train()
    initial, _ = run.saved(folder / "trained")
    assert any(getattr(x["state1"], "is_paged", False) for x in run.optimizer.state.values())
    load(folder / "old", run.model, run.optimizer, strict=False)
    assert_kept(before, run.saved(folder / "new"), initial, error=0.06)
    assert {x["step"] for x in run.optimizer.state.values()} == {2}


def test_no_earlier_state_is_left_in_new_rows(gpu, tmp_path):
    run_ranks(2, load_over_trained_state, gpu, tmp_path)


@pytest.mark.parametrize("optimizer", KINDS)
@pytest.mark.parametrize("rows", [64, 128])
def test_the_old_rows_moments_are_exact_and_the_new_rows_are_zero(optimizer, rows, tmp_path):
    old = Training(Design(), optimizer).train()
    new = Training(Design(rows), optimizer, seed=1)
    save(tmp_path, old.model, old.optimizer)
    report = load(tmp_path, new.model, new.optimizer, strict=False)
    assert not report.requantized
    assert "2 resized" in repr(report)
    states = [run.optimizer.state[run.model.embed.weight] for run in (old, new)]
    assert states[1]["step"] == 2
    for saved, found in zip(*map(decoded_by_library, states), strict=True):
        assert torch.equal(found[:96], saved[:rows])
        assert not found[96:].any()


def grow_by_the_padding(folder):
    """The last rank's shard keeps its size, but its padding becomes a real element."""

    def build(size):
        model = nn.ParameterDict({"a": torch.rand(4), "b": torch.rand(size) + size})
        return LAYOUTS["fsdp1-flat"](model, "cpu")

    save(folder, build(3))
    load(folder, model := build(4), strict=False)
    return local_weights(model).int().tolist()


def test_padding_is_not_loaded_as_a_value(tmp_path):
    assert run_ranks(2, grow_by_the_padding, tmp_path) == [[0] * 4, [3, 3, 3, 4]]


def test_new_rows_are_not_rounded_to_the_saved_dtype(tmp_path):
    save(tmp_path, old := nn.Embedding(3, 5).bfloat16())
    expected = (new := nn.Embedding(4, 6)).weight.detach().clone()
    expected[:3, :5] = old.weight.detach()
    load(tmp_path, new, strict=False)
    assert torch.equal(new.weight, expected)


def stepped(model, kind=torch.optim.AdamW, groups=None, **options):
    optimizer = kind(groups or model.parameters(), **options)
    getattr(optimizer, "train", lambda: None)()
    for _ in range(2):
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        optimizer.step()
    return optimizer


def test_state_that_is_a_copy_of_the_weights_gets_the_new_rows(tmp_path):
    old, new = nn.Embedding(3, 5), nn.Embedding(4, 5)
    save(tmp_path, old, saved := stepped(old, schedulefree.AdamWScheduleFree))
    load(tmp_path, new, optimizer := schedulefree.AdamWScheduleFree(new.parameters()), strict=False)
    expected = torch.cat([saved.state[old.weight]["z"], new.weight[3:]])
    assert torch.equal(optimizer.state[new.weight]["z"], expected)


def test_what_cannot_be_cut_starts_fresh(tmp_path):
    old = nn.ParameterDict({"factored": torch.rand(3, 4), "reshaped": torch.rand(6)})
    new = nn.ParameterDict({"factored": torch.rand(5, 4), "reshaped": torch.zeros(2, 3)})
    save(tmp_path, old, stepped(old, torch.optim.Adafactor))
    report = load(tmp_path, new, optimizer := torch.optim.Adafactor(new.parameters()), strict=False)
    fresh = ("model/reshaped", "optimizer/factored", "optimizer/reshaped")
    assert report.missing == report.unexpected == fresh
    assert torch.equal(new["factored"][:3], old["factored"])
    assert not new["reshaped"].any()
    assert not optimizer.state


def test_a_quantized_weight_is_not_cut(tmp_path):
    def build(inputs):
        layer = bnb.nn.Linear4bit(
            inputs, 64, bias=True, quant_type="nf4", compress_statistics=False
        )
        return nn.Sequential(layer.to("cpu"))

    save(tmp_path, build(64))
    expected = copy.deepcopy((model := build(128)).state_dict())
    with pytest.raises(InvalidStateError, match=r"'0\.weight.*not touched"):
        load(tmp_path, model, strict=False)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_a_base_model_loads_under_peft_s_adapters(tmp_path):
    save(tmp_path, old := nn.Sequential(nn.Linear(4, 4)))
    model = peft.get_peft_model(
        nn.Sequential(nn.Linear(4, 4)), peft.LoraConfig(target_modules=["0"])
    )
    report = load(tmp_path, model, strict=False, rename={"": "base_model.model"})
    assert ["lora_" in name for name in report.missing] == [True, True]
    assert torch.equal(model(torch.ones(4)), old(torch.ones(4)))


def test_tying_and_untying(tmp_path):
    def build(*names, tied):
        model = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in names})
        if tied:
            model[names[1]].weight = model[names[0]].weight
        return model

    tied, untied = build("embed", "head", tied=True), build("embed", "head", tied=False)
    save(tmp_path / "untied", untied, stepped(untied))
    save(tmp_path / "tied", tied, saved := stepped(tied))
    expected = saved.state[tied.embed.weight]["exp_avg"]

    model = build("embed", "head", tied=True)
    report = load(tmp_path / "untied", model, torch.optim.AdamW(model.parameters()), strict=False)
    assert (report.missing, report.unexpected) == ((), tuple(both("head.weight")))
    assert torch.equal(model.head.weight, untied.embed.weight)
    for model in (build("embed", "head", tied=False), build("tokens", "head", tied=True)):
        load(tmp_path / "tied", model, optimizer := torch.optim.AdamW(model.parameters()))
        assert torch.equal(model.head.weight, tied.head.weight)
        assert torch.equal(optimizer.state[model.head.weight]["exp_avg"], expected)


class Noted(nn.Linear):
    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def parts(*names):
    model = nn.ModuleDict({name: Noted(2, 2) for name in names})
    for part in model.values():
        part.note = float(part.bias.detach()[0])
    return model


def nested(**children):
    return nn.ModuleDict(children)


@pytest.mark.parametrize(
    ("rename", "new", "paths"),
    [
        ({"a": "c"}, parts("c", "ab"), ["c", "ab"]),
        ({"a.": "ab.", "ab": "a"}, parts("a", "ab"), ["ab", "a"]),
        ({"": "net"}, nested(net=parts("a", "ab")), ["net.a", "net.ab"]),
        ({"a": "x.a", "": "y"}, nested(x=parts("a"), y=parts("ab")), ["x.a", "y.ab"]),
    ],
)
def test_a_strict_load_renames_whole_components(rename, new, paths, tmp_path):
    old = parts("a", "ab")
    save(tmp_path, old, saved := stepped(old))
    report = load(tmp_path, new, optimizer := torch.optim.AdamW(new.parameters()), rename=rename)
    for expected, path in zip(old.values(), paths, strict=True):
        found = new.get_submodule(path)
        assert f"optimizer/{path}.bias" in report.exact
        assert torch.equal(found.weight, expected.weight)
        assert found.note == expected.note
        torch.testing.assert_close(optimizer.state[found.bias], saved.state[expected.bias])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rename": {"a.w": "a.x"}}, InvalidStateError, r"no saved name starts with 'a\.w'"),
        ({"rename": {"a": "ab"}}, InvalidStateError, "would both be called 'ab"),
        ({"rename": {"": "typo"}}, InvalidStateError, "None of the saved tensors fits"),
        ({"rename": ["a"]}, CheckpointError, "rename must map"),
        ({"settings": "mine"}, CheckpointError, "settings must be 'saved' or 'current'"),
    ],
)
def test_bad_options_are_refused(options, error, message, tmp_path):
    save(tmp_path, parts("a", "ab"))
    with pytest.raises(error, match=f"{message}.*not touched"):
        load(tmp_path, parts("a", "ab"), strict=False, **options)


def test_new_objects_are_missing_and_keep_their_state(tmp_path):
    save(tmp_path, parts("a"))
    note = (model := parts("a", "b")).b.note
    report = load(tmp_path, model, extra={"scaler": torch.amp.GradScaler("cpu")}, strict=False)
    assert report.missing == (
        "extra/scaler",
        "model/b.bias",
        "model/b.weight",
        "module/b._extra_state",
    )
    assert model.b.note == note


def settings_of(optimizer, *keys):
    return [tuple(group.get(key) for key in keys) for group in optimizer.param_groups]


def test_regrouping_takes_the_saved_settings_that_fit(tmp_path):
    def groups(*own):
        return [{"params": model[names].parameters(), **more} for names, more in own]

    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    old = groups((slice(2), {}), (2, {"weight_decay": 0.2}), (3, {"weight_decay": 0.3}))
    save(tmp_path, model, saved := stepped(model, groups=old, lr=0.5, eps=0.1, weight_decay=0.1))
    new = groups((0, {"lr": 1}), (1, {"lr": 2}), (slice(2, 4), {}))
    optimizer = torch.optim.AdamW(new, weight_decay=0.9)
    with pytest.raises(InvalidStateError, match=r"differ in \['lr'\].*strict=False"):
        load(tmp_path, model, optimizer)
    with pytest.warns(UserWarning, match="keep their current values"):
        load(tmp_path, model, optimizer, strict=False)
    expected = [(1, 0.1, 0.1), (2, 0.1, 0.1), (0.5, 0.1, 0.9)]
    assert settings_of(optimizer, "lr", "eps", "weight_decay") == expected
    for param in model.parameters():
        torch.testing.assert_close(optimizer.state[param], saved.state[param], rtol=0, atol=0)


def test_a_new_group_does_not_take_a_removed_group_s_settings(tmp_path):
    def groups(model):
        return [{"params": part.parameters()} for part in model.values()]

    old, new = parts("a", "b"), parts("a", "c")
    save(tmp_path, old, stepped(old, groups=groups(old), lr=0.5))
    load(tmp_path, new, optimizer := torch.optim.AdamW(groups(new), lr=0.1), strict=False)
    assert settings_of(optimizer, "lr") == [(0.5,), (0.1,)]


def keep_current_settings(name, folder):
    old = Training(Design(), name, "fsdp2")
    torch.optim.lr_scheduler.ExponentialLR(old.optimizer, 0.5)
    before = old.train().saved(folder / "old")
    new = Training(Design(), name, "fsdp2", seed=1, groups=by_rank, lr=0.25)
    new.optimizer.param_groups[0] |= {"betas": (0.5, 0.75), "name": "matrices"}
    keys = ("lr", "betas", "weight_decay", "name", "initial_lr")
    expected = copy.deepcopy(settings_of(new.optimizer, *keys))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(folder / "old", new.model, new.optimizer, settings="current")
    assert settings_of(new.optimizer, *keys) == expected
    assert settings_of(new.optimizer, "step") == settings_of(old.optimizer, "step") * 2
    assert_kept(before, new.saved(folder / "new"), new.initial)


@pytest.mark.parametrize("name", ["ao.AdamW8bit", "te.fp32"])
def test_the_current_settings_are_kept(name, tmp_path):
    run_ranks(2, keep_current_settings, name, tmp_path)


@pytest.mark.parametrize(
    ("kind", "counters"),
    [
        (schedulefree.AdamWScheduleFree, ["k", "weight_sum", "train_mode"]),
        (Prodigy, ["k", "d_max"]),
    ],
)
def test_the_counters_in_a_group_are_no_settings(kind, counters, tmp_path):
    model = nn.ParameterList([torch.rand(5)])
    save(tmp_path, model, saved := stepped(model, kind, lr=0.5, eps=0.1))
    load(tmp_path, model, optimizer := kind(model.parameters(), lr=2, eps=0.2), settings="current")
    assert settings_of(optimizer, "lr", "eps", "k") == [(2, 0.2, 2)]
    assert settings_of(optimizer, *counters) == settings_of(saved, *counters)


def remove_a_layer_whose_replicas_differ(folder):
    old, new = (nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(n))) for n in (2, 1))
    old(torch.rand(4, 2) + dist.get_rank())
    old[1].weight.detach().add_(dist.get_rank())
    save(folder, old)
    assert not load(folder, new, strict=False).from_first_replica
    assert torch.equal(new[0].running_mean, old[0].running_mean)


def test_each_rank_keeps_its_own_values(tmp_path):
    run_ranks(2, remove_a_layer_whose_replicas_differ, tmp_path)


def load_stages(folder):
    model = parts(*[["a", "new"], ["b"]][dist.get_rank()])
    report = load(folder, model, strict=False, weights="trainable")
    return report.missing, report.unexpected


def test_pipeline_stages_get_one_report(tmp_path):
    save(tmp_path, parts("a", "b", "gone"))
    missing = ("model/new.bias", "model/new.weight", "module/new._extra_state")
    expected = (missing, ("model/gone.bias", "model/gone.weight"))
    assert run_ranks(2, load_stages, tmp_path) == [expected] * 2


def test_an_unchanged_model_resumes_exactly_without_strictness(tmp_path):
    old, new = (Training(OLD, "ao.AdamW4bit", seed=seed) for seed in (0, 1))
    save(tmp_path, old.train().model, old.optimizer)
    report = load(tmp_path, new.model, new.optimizer, strict=False)
    assert (report.missing, report.unexpected, report.resized) == ((), (), {})
    assert torch.equal(local_weights(new.train().model), local_weights(old.train().model))
