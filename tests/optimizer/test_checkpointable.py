"""How we attach to an optimizer, and what ``state_dict()`` then returns."""

import copy
import pickle
import subprocess
import sys
from collections import Counter

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor.debug import CommDebugMode
from torchao.optim import AdamW8bit

import fsdp_lowbit_state
from fsdp_lowbit_state import UnsupportedOptimizerError, make_fsdp_checkpointable
from support.decoding import decoded_by_library
from support.optimizers import KINDS, OPTIMIZERS, allocation
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import Run, Setup

LIBRARIES = ["torch.AdamW", "ao.AdamW8bit", "bnb.AdamW8bit"]


def stepped(optimizer):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.randn_like(param)
    optimizer.step()
    return optimizer


def matrix():
    return [torch.nn.Parameter(torch.randn(64, 64))]


def test_the_public_names():
    assert fsdp_lowbit_state.__all__ == [
        "Adapter",
        "CheckpointError",
        "InvalidStateError",
        "LoadReport",
        "LowBitStateError",
        "PackedReader",
        "UnsupportedOptimizerError",
        "UnsupportedVersionError",
        "async_save",
        "disable",
        "enable",
        "latest",
        "load",
        "make_fsdp_checkpointable",
        "register_adapter",
        "save",
    ]
    assert all(getattr(fsdp_lowbit_state, name) for name in fsdp_lowbit_state.__all__)


def test_libraries_are_imported_only_when_used_and_files_load_without_any(tmp_path):
    torch.save(Run(Setup("ao.AdamW4bit")).train(1).optimizer.state_dict(), tmp_path / "state.pt")
    program = """
import sys, torch
assert torch.load("state.pt", weights_only=True)["state"][1]["exp_avg"].any()
assert "fsdp_lowbit_state" not in sys.modules
import fsdp_lowbit_state
assert "torch.distributed.checkpoint" not in sys.modules
fsdp_lowbit_state.make_fsdp_checkpointable(torch.optim.AdamW([torch.zeros(1)])).state_dict()
assert not {"torchao", "bitsandbytes", "accelerate", "transformers", "lightning"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_portable_state_is_what_the_library_decodes(name, device):
    run = Run(Setup(name, device=device)).train(3)
    portable = run.optimizer.state_dict()["state"]
    params = [param for group in run.optimizer.param_groups for param in group["params"]]
    assert list(portable) == [i for i, param in enumerate(params) if param.requires_grad]
    for index, state in portable.items():
        for value in state.values():
            assert (type(value), value.dtype, value.device.type) == (
                torch.Tensor,
                torch.float32,
                "cpu",
            )
        found = [value for key, value in state.items() if key != "step"]
        if params[index] is run.model.unused:
            assert not any(value.any() for value in state.values())
        elif device == "cpu" or "AdEMAMix" not in name or params[index].numel() % 256 == 0:
            expected = decoded_by_library(run.optimizer.state[params[index]])
            torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("name", KINDS)
def test_every_adam_has_the_same_portable_settings_and_keeps_its_own_keys(name):
    optimizer = make_fsdp_checkpointable(OPTIMIZERS[name]([("weight", *matrix())]))
    (live,), (group,) = optimizer.param_groups, optimizer.state_dict()["param_groups"]
    types = {"lr": torch.Tensor, "betas": tuple, "eps": float, "weight_decay": float}
    types |= {"amsgrad": bool, "params": list}
    assert {key: type(group[key]) for key in types} == types
    rest = [{key: x[key] for key in x.keys() - types.keys()} for x in (group, live)]
    assert rest[0] == rest[1]
    assert group["param_names"] == ["weight"]
    assert group["lr"].dtype == torch.float64


@pytest.mark.parametrize("name", LIBRARIES)
def test_it_is_in_place_idempotent_and_keeps_the_name(name):
    optimizer = OPTIMIZERS[name](matrix())
    original = type(optimizer)
    assert make_fsdp_checkpointable(optimizer) is optimizer
    wrapped = type(optimizer)
    assert type(make_fsdp_checkpointable(optimizer)) is wrapped
    assert isinstance(optimizer, original)
    assert str(wrapped) == str(original)
    assert len(optimizer._optimizer_step_post_hooks) == 1
    assert not OPTIMIZERS[name](matrix()).state_dict()["state"], "other instances are untouched"


@pytest.mark.parametrize("name", LIBRARIES)
def test_it_does_not_change_training_whenever_it_is_called(name):
    expected = Run(Setup(name, wrap=False)).train(6).weights()
    for at in (0, 3):
        run = Run(Setup(name, wrap=False)).train(at)
        make_fsdp_checkpointable(run.optimizer)
        get_optimizer_state_dict(run.model, run.optimizer)
        assert bool(run.optimizer.state) == (at > 0)
        assert torch.equal(run.train(6 - at).weights(), expected)


@pytest.mark.parametrize("name", LIBRARIES)
def test_nothing_is_shared_with_the_live_state(name):
    run = Run(Setup(name)).train(2)
    scribbled = run.optimizer.state_dict()
    run.optimizer.load_state_dict(scribbled)
    for entry in (*scribbled["state"].values(), *scribbled["param_groups"]):
        for value in entry.values():
            if isinstance(value, torch.Tensor):
                value.fill_(torch.nan)
    assert torch.equal(run.train(1).weights(), Run(Setup(name)).train(3).weights())


@pytest.mark.parametrize("name", LIBRARIES)
def test_loading_an_earlier_state_rolls_back(name):
    run = Run(Setup(name)).train(3)
    earlier, allocated = run.optimizer.state_dict(), allocation(run.optimizer)
    run.train(3).optimizer.load_state_dict(earlier)
    assert allocation(run.optimizer) == allocated
    torch.testing.assert_close(run.optimizer.state_dict(), earlier, rtol=0, atol=0)


@pytest.mark.parametrize("name", LIBRARIES)
def test_each_hook_fires_once_and_sees_portable_state(name):
    optimizer, calls = stepped(OPTIMIZERS[name](matrix())), Counter()

    def after_save(optimizer, state_dict):
        calls.update(["after_save"])
        return {"renamed": state_dict["state"][0]["exp_avg"], "all": state_dict}

    def before_load(optimizer, state_dict):
        calls.update(["before_load"])
        return state_dict["all"]

    optimizer.register_state_dict_pre_hook(lambda _: calls.update(["before_save"]))
    optimizer.register_load_state_dict_pre_hook(before_load)
    make_fsdp_checkpointable(make_fsdp_checkpointable(optimizer))
    optimizer.register_state_dict_post_hook(after_save)
    optimizer.register_load_state_dict_post_hook(lambda _: calls.update(["after_load"]))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == dict.fromkeys(["before_save", "after_save", "before_load", "after_load"], 1)


def test_a_subclass_s_overrides_and_the_user_s_own_keys_survive():
    class Counting(AdamW8bit):
        def state_dict(self):
            return super().state_dict() | {"count": 5}

        def load_state_dict(self, state_dict):
            self.count = state_dict["count"]
            super().load_state_dict(state_dict)

    source, target = (make_fsdp_checkpointable(stepped(Counting(matrix()))) for _ in range(2))
    source.param_groups[0]["name"], source.state["tokens"] = "matrices", 99
    saved = source.state_dict()
    assert type(saved["state"][0]["exp_avg"]) is torch.Tensor
    target.load_state_dict(saved)
    assert (target.count, target.param_groups[0]["name"], target.state["tokens"]) == (
        5,
        "matrices",
        99,
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_stay_checkpointable(duplicate):
    optimizer = make_fsdp_checkpointable(stepped(torch.optim.AdamW(matrix())))
    assert type(duplicate(optimizer)) is type(optimizer)
    torch.testing.assert_close(duplicate(optimizer).state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(
    "param",
    [
        torch.randn(32, 16, 3, 3).to(memory_format=torch.channels_last),
        torch.randn(128, 64).t(),
        torch.tensor(1.5),
        torch.randn(0, 4),
        torch.randn(70, 70, dtype=torch.float16),
        torch.randn(70, 70, dtype=torch.float64),
    ],
    ids=["channels-last", "transposed", "scalar", "empty", "fp16", "fp64"],
)
@pytest.mark.parametrize("name", ["torch.AdamW", "bnb.AdamW8bit", "bnb.AdamW32bit"])
def test_unusual_parameters(name, param):
    source, target = (
        make_fsdp_checkpointable(OPTIMIZERS[name]([torch.nn.Parameter(param.clone())], eps=1e-3))
        for _ in range(2)
    )
    target.load_state_dict(stepped(source).state_dict())
    ((saved,), (restored,)) = source.state.values(), target.state.values()
    torch.testing.assert_close(
        decoded_by_library(restored), decoded_by_library(saved), rtol=0, atol=0
    )
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_complex_state_stays_complex():
    params = [torch.nn.Parameter(torch.randn(5, dtype=torch.complex64))]
    source, target = (make_fsdp_checkpointable(torch.optim.Adam(params)) for _ in range(2))
    target.load_state_dict(stepped(source).state_dict())
    torch.testing.assert_close(target.state[params[0]], source.state[params[0]], rtol=0, atol=0)


def test_a_second_moment_is_not_lost_in_fp16():
    param = torch.nn.Parameter(torch.ones(2, dtype=torch.float16))
    optimizer = make_fsdp_checkpointable(torch.optim.AdamW([param]))
    saved = optimizer.state_dict()
    saved["state"][0] |= {"step": 1, "exp_avg_sq": torch.tensor([1e-12, 0])}
    optimizer.load_state_dict(saved)
    assert optimizer.state[param]["exp_avg_sq"].tolist() == [2**-24, 0]


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_scheduler_that_also_moves_the_betas(name):
    def build():
        torch.manual_seed(0)
        optimizer = make_fsdp_checkpointable(OPTIMIZERS[name](matrix()))
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)

    (source, schedule), (target, _) = build(), build()
    for _ in range(3):
        stepped(source)
        schedule.step()
    target.load_state_dict(source.state_dict())
    for key, value in source.param_groups[0].items():
        if key != "params":
            assert target.param_groups[0][key] == value
            assert type(target.param_groups[0][key]) is type(value) or key == "weight_decay"


def test_groups_that_share_a_rate_go_on_sharing_it():
    groups = [{"params": matrix()}, {"params": matrix()}]
    optimizer = make_fsdp_checkpointable(AdamW8bit(groups, lr=torch.tensor(0.5)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["lr"] is optimizer.param_groups[1]["lr"]


def test_a_compiled_torch_step():
    def train(wrap):
        torch.manual_seed(0)
        optimizer = wrap(torch.optim.AdamW(matrix()))
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        stepped(optimizer).load_state_dict(optimizer.state_dict())
        return stepped(optimizer).param_groups[0]["params"][0]

    with torch.compiler.set_stance("default"):
        assert torch.equal(train(make_fsdp_checkpointable), train(lambda optimizer: optimizer))


def convert_on_one_rank(layout):
    for name in LIBRARIES:
        run = Run(Setup(name, layout)).train(2)
        if dist.get_rank() == 1:  # a collective would hang
            with CommDebugMode() as mode:
                saved = run.optimizer.state_dict()
                run.optimizer.load_state_dict(saved)
            assert mode.get_total_counts() == 0
            param, moment = run.optimizer.param_groups[0]["params"][1], saved["state"][1]["exp_avg"]
            assert (moment.shape, moment.dtype) == (param.shape, torch.float32)
            assert getattr(moment, "placements", None) == getattr(param, "placements", None)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_neither_method_communicates(layout):
    run_ranks(2, convert_on_one_rank, layout, fresh=True)


def wrap_then_shard(folder):
    """As accelerate does for FSDP2: the optimizer is made first, and its parameters swapped."""
    for name in LIBRARIES:
        run, early = Run(Setup(name, "fsdp2")), Run(Setup(name))
        early.optimizer.load_state_dict(early.optimizer.state_dict())
        for group, sharded in zip(
            early.optimizer.param_groups, run.optimizer.param_groups, strict=True
        ):
            group["params"] = sharded["params"]
        run.optimizer, run.scheduler = early.optimizer, early.scheduler
        ROUTES["dcp"].save(run.train(3), folder / name)
        ROUTES["dcp"].load(run, folder / name)
        assert torch.equal(run.train(1).weights(), Run(Setup(name, "fsdp2")).train(4).weights())


def test_it_may_be_called_before_sharding(tmp_path):
    run_ranks(2, wrap_then_shard, tmp_path)


def _accelerate(optimizer):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(optimizer)


def _lightning(optimizer):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    return LightningOptimizer(optimizer)


def _fabric(optimizer):
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu").setup_optimizers(optimizer)


@pytest.mark.parametrize("is_wrapper_first", [True, False])
@pytest.mark.parametrize("framework", [_accelerate, _lightning, _fabric])
@pytest.mark.parametrize("name", LIBRARIES)
def test_the_frameworks_wrappers(name, framework, is_wrapper_first):
    inner = OPTIMIZERS[name](matrix())
    wrapper = framework(inner if is_wrapper_first else make_fsdp_checkpointable(inner))
    assert make_fsdp_checkpointable(wrapper) is wrapper
    stepped(inner)
    saved = wrapper.state_dict()
    assert torch.equal(saved["state"][0]["exp_avg"], decoded_by_library(*inner.state.values())[0])
    stepped(inner)
    wrapper.load_state_dict(saved)
    torch.testing.assert_close(inner.state_dict(), saved, rtol=0, atol=0)


class AdamWithAverage(torch.optim.AdamW):
    def step(self):
        super().step()
        for param, state in self.state.items():
            state["average"] = param.detach().clone()


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adafactor, AdamWithAverage])
def test_ordinary_optimizers_work_as_they_did(kind):
    optimizer = stepped(make_fsdp_checkpointable(kind(matrix())))
    assert isinstance(optimizer, kind)
    assert type(optimizer).__name__ == kind.__name__
    entry, live = optimizer.state_dict()["state"][0], next(iter(optimizer.state.values()))
    assert list(entry) == list(live)
    assert all(entry[name] is live[name] for name in live)


class Mystery(torch.Tensor):
    pass


class KeepsAMystery(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["nested"] = [param.grad.as_subclass(Mystery)]


class QuantizesToAMystery(AdamW8bit):
    @staticmethod
    def _subclass_zeros(p, signed, block_size):
        return torch.zeros_like(p).as_subclass(Mystery)


class KeepsAFunction(bnb.optim.AdamW8bit):
    def init_state(self, group, p, gindex, pindex):
        super().init_state(group, p, gindex, pindex)
        self.state[p]["projector"] = lambda grad: grad


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(KeepsAMystery, "Mystery"), (QuantizesToAMystery, "Mystery"), (KeepsAFunction, "projector")],
)
def test_unknown_state_is_refused_as_soon_as_it_exists(kind, cause):
    message = rf"parameter 0 \(shape \[64, 64\]\).*{cause}.*register_adapter"
    with pytest.raises(UnsupportedOptimizerError, match=message):
        make_fsdp_checkpointable(stepped(kind(matrix())))
    optimizer = make_fsdp_checkpointable(kind(matrix()))
    with pytest.raises(UnsupportedOptimizerError, match=message):
        stepped(optimizer)
    with pytest.raises(UnsupportedOptimizerError, match=message):
        optimizer.state_dict()


def test_what_is_no_optimizer_is_refused():
    with pytest.raises(UnsupportedOptimizerError, match="but got a Linear"):
        make_fsdp_checkpointable(torch.nn.Linear(2, 2))


def test_torch_still_takes_its_step_on_other_optimizers():
    """Also tells us when torch stops doing so, and our amendment can go."""
    run = Run(Setup("torch.AdamW", wrap=False))
    make_fsdp_checkpointable(torch.optim.AdamW(matrix()))
    get_optimizer_state_dict(run.model, run.optimizer)
    assert run.optimizer.state[run.model.unused]["step"] == 1
