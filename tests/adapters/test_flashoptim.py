"""FlashOptim's own optimizers and kernels, always in fresh ranks: see `support.flashoptim`."""

import copy
import functools
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import fsdp_lowbit_state
from fsdp_lowbit_state import InvalidStateError, make_fsdp_checkpointable
from fsdp_lowbit_state.tensors import moments
from support import flashoptim
from support.optimizers import OPTIMIZERS, allocation
from support.ranks import run_ranks
from support.routes import ROUTES
from support.sampling import slow
from support.training import Run, Setup

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MASTER, MOMENTS = "master_param", ["exp_avg", "exp_avg_sq"]

RESUMES = {
    "usual": {
        ("flash.AdamW", "fsdp2", BF16): ["packed", "dcp"],
        ("flash.AdamW-32", "fsdp1", BF16): ["packed-async", "full"],
    },
    "fsdp2": {
        ("flash.AdamW", "fsdp2", BF16): ["full", "broadcast", "dcp-flatten", "per-rank"],
        ("flash.AdamW-32", "fsdp2", FP16): ["packed", "stateful"],
        ("flash.Adam-unquantized", "fsdp2", BF16): ["packed", "dcp-async"],
        ("flash.Lion", "fsdp2-tp", BF16): ["packed", "dcp"],
        ("flash.SGD", "fsdp2", BF16): ["packed", "dcp"],
    },
    "others": {
        ("flash.AdamW", "ddp", BF16): ["packed", "dcp", "per-rank"],
        ("flash.AdamW", "fsdp1", BF16): ["dcp", "fsdp1-rank0", "fsdp1-sharded"],
        ("flash.AdamW", "fsdp1-flat", BF16): ["packed", "dcp", "fsdp1-full"],
        ("flash.AdamW-no-masters", "fsdp1", FP32): ["packed", "dcp"],
        ("flash.SGDW-unfused", "fsdp1-flat", BF16): ["packed", "full"],
    },
}


def _saved(run, route, folder):
    folder.mkdir(parents=True, exist_ok=True)
    if (future := ROUTES[route].save(run, folder)) is not None:
        future.result()
    return folder


def _check_resumes(cases, folder, device):
    for index, ((name, layout, dtype), routes) in enumerate(cases.items()):
        setup = Setup(name, layout, dtype, device)
        run = Run(setup).train(3)
        before, live = run.weights(), flashoptim.live_state(run.optimizer)
        allocated = allocation(run.optimizer)
        folders = {route: _saved(run, route, folder / f"{index}-{route}") for route in routes}
        flashoptim.assert_same(flashoptim.live_state(run.optimizer), live)
        schedule = copy.deepcopy(run.scheduler.state_dict())
        assert not torch.equal(run.train(2).weights(), before)
        assert run.weights().isfinite().all()
        for route in routes:
            resumed = Run(setup, seed=1)
            report = ROUTES[route].load(resumed, folders[route])
            assert report is None or not report.requantized, (setup, report.requantized)
            assert allocation(resumed.optimizer) == allocated, (setup, route)
            resumed.scheduler.load_state_dict(schedule)
            assert torch.equal(resumed.train(2).weights(), run.weights()), (setup, route)
            flashoptim.assert_same(*(flashoptim.live_state(x.optimizer) for x in (resumed, run)))


@pytest.mark.parametrize("cases", ["usual", slow("fsdp2"), slow("others")])
def test_resumes_exactly(cases, gpu, tmp_path):
    run_ranks(2, _check_resumes, RESUMES[cases], tmp_path, gpu, fresh=True, timeout=600)


def _whole(run):
    options = StateDictOptions(full_state_dict=True)
    state = get_optimizer_state_dict(run.model, run.optimizer, options=options)["state"]
    return {name: entry for name, entry in state.items() if "frozen" not in name}


def _assert_close(found, expected, fields, tolerance):
    for name, entry in expected.items():
        for field in fields:
            error = (found[name][field].cpu() - entry[field].cpu()).norm()
            assert error <= tolerance * entry[field].cpu().norm(), (name, field)


def _save(setup, folder):
    run = Run(setup).train(3)
    for route in ("packed", "dcp"):
        _saved(run, route, folder / route)
    return _whole(run), _whole(run.train(1))


def _load(setup, folder):
    found = []
    for route in ("packed", "dcp"):
        run = Run(setup, seed=1)
        ROUTES[route].load(run, folder / route)
        found.append(_whole(run))
        assert run.train(1).weights().isfinite().all()
    return found


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, "single"), pytest.param(3, "fsdp1", marks=pytest.mark.slow)]
)
def test_reshards(ranks, layout, gpu, tmp_path):
    source, target = (Setup("flash.AdamW", x, BF16, gpu) for x in ("fsdp2", layout))
    saved, later = run_ranks(2, _save, source, tmp_path, fresh=True)[0]
    for found in run_ranks(ranks, _load, target, tmp_path, fresh=True)[0]:
        _assert_close(found, saved, ["step", MASTER], 0)
        _assert_close(found, saved, MOMENTS, 0.02)
        with pytest.raises(AssertionError):  # so that bound is tighter than one step's change
            _assert_close(found, later, MOMENTS, 0.02)


def _check_conversions(folder, device):
    flash = Run(Setup("flash.AdamW", "fsdp2", BF16, device)).train(2)
    for name, layout, route, tolerance in [
        ("torch.AdamW", "fsdp1", "dcp", 0.005),
        ("ao.AdamW8bit", "fsdp2", "packed", 0.05),
        ("bnb.AdamW8bit", "fsdp2", "full", 0.05),
    ]:
        other = Run(Setup(name, layout, BF16, device), seed=1)
        keys = [set(group) for group in other.optimizer.param_groups]
        ROUTES[route].load(other, _saved(flash, route, folder / name))
        _assert_close(_whole(other), _whole(flash), ["step", *MOMENTS], tolerance)
        assert [set(group) for group in other.optimizer.param_groups] == keys

        back = Run(flash.setup, seed=2)
        ROUTES[route].load(back, _saved(other.train(1), route, folder / f"from-{name}"))
        _assert_close(state := _whole(back), _whole(other), ["step", *MOMENTS], 0.02)
        weights = {k: {MASTER: p.full_tensor().float()} for k, p in back.model.named_parameters()}
        _assert_close(weights, state, [MASTER], 0)
    assert back.train(1).weights().isfinite().all()


@pytest.mark.slow
def test_converts_to_and_from_the_other_adams(gpu, tmp_path):
    run_ranks(2, _check_conversions, tmp_path, gpu, fresh=True)


def _check_fused_adam(folder):
    flash = Run(Setup("flash.AdamW-32", dtype=BF16)).train(2)
    fused = Run(Setup("te.fp32", dtype=BF16), seed=1)
    ROUTES["packed"].load(fused, _saved(flash, "packed", folder / "flash"))
    _assert_close(_whole(fused), _whole(flash), ["step", MASTER, *MOMENTS], 0)

    # Remainders round ties away from zero, and FlashOptim to even.
    fused = Run(Setup("te.remainders", dtype=BF16)).train(3)
    ROUTES["full"].load(flash, _saved(fused, "full", folder / "fused"))
    found, expected = _whole(flash), _whole(fused)
    for name in expected:
        torch.testing.assert_close(found[name][MASTER], expected[name][MASTER], rtol=2e-7, atol=0)

    plain = Run(Setup("flash.AdamW", dtype=BF16, wrap=False)).train(2)
    with pytest.raises(InvalidStateError, match="error bits give master weights only with"):
        fused.optimizer.load_state_dict(plain.optimizer.state_dict())


@pytest.mark.slow
@pytest.mark.skipif(
    torch.cuda.is_available() or sys.platform != "linux", reason="needs Triton's interpreter"
)
def test_error_bits_are_fused_adam_s_masters(tmp_path):
    run_ranks(1, _check_fused_adam, tmp_path, fresh=True)


# The checks below are small, and share one rank.


def _pair(device, name="FlashAdamW", dtype=BF16, seed=0, model=None, **options):
    torch.manual_seed(seed)
    model = (model or nn.Linear(100, 41)).to(device, dtype)
    build = OPTIMIZERS.get(name) or getattr(flashoptim.load(), name)
    return model, make_fsdp_checkpointable(build(model.parameters(), **options))


def _train(model, optimizer, steps=2):
    for step in range(steps):
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=generator)
            param.grad = torch.empty_like(param).copy_(grad)
        optimizer.step()
    return model, optimizer


def _assert_same_run(first, second):
    flashoptim.assert_same(*(flashoptim.live_state(pair[1]) for pair in (first, second)))
    flashoptim.assert_same(*(list(pair[0].parameters()) for pair in (first, second)))


def check_portable_state_is_what_the_library_decodes(device, folder):
    for dtype, bits in [(BF16, 24), (BF16, 32), (FP16, 24), (FP16, 32)]:
        model, optimizer = _train(*_pair(device, dtype=dtype, master_weight_bits=bits))
        entry, live = optimizer.state_dict()["state"][0], optimizer.state[model.weight]
        expected = {name: live[name].materialize() for name in MOMENTS}
        expected[MASTER] = optimizer.get_fp32_model_state_dict(model)["weight"]
        assert not torch.equal(expected[MASTER], model.weight.float())
        for name, values in expected.items():
            torch.testing.assert_close(entry[name], values.cpu(), rtol=5e-7, atol=0)


def check_other_state_is_quantized_as_the_library_would(device, folder):
    state = _train(*_pair(device, "torch.AdamW", FP32))[1].state_dict()
    model, optimizer = _pair(device)
    optimizer.load_state_dict(state)
    for name, spec in optimizer.quantized_state_spec.items():
        values, ours = state["state"][0][name].to(device), optimizer.state[model.weight][name]
        codes, scales = flashoptim.load().optimizers.quantize(values, **vars(spec))
        assert torch.equal(ours.scales, scales)
        assert (ours.quantized != codes).float().mean() < 0.002  # ties, and second moments kept

    # The library would lose these second moments, and then divide by `eps`.
    for value in (1e-30, 1e30, torch.inf):
        state["state"][0]["exp_avg_sq"].fill_(1e-30)[:, ::7] = value
        optimizer.load_state_dict(state)
        loaded = optimizer.state[model.weight]["exp_avg_sq"].materialize()
        assert ((loaded > 0) & loaded.isfinite()).all()


def _one_row_for_each_weight(device, dtype, bits, columns):
    model = nn.Linear(columns, 6, bias=False)
    return _pair(device, "FlashSGD", dtype, model=model, master_weight_bits=bits)


def check_every_error_survives_in_either_order(device, folder):
    """Also errors that no step leaves, as after the user has changed the weights."""
    for dtype, bits, top in [(BF16, 24, 127), (BF16, 32, 32767), (FP16, 24, 127)]:
        errors = torch.arange(-top, top + 1)
        weights = torch.tensor([1, 1 + torch.finfo(dtype).eps, -2, -0.3, 0, 2e-6])

        build = functools.partial(_one_row_for_each_weight, device, dtype, bits, len(errors))
        model, optimizer = build()
        model.weight.data.copy_(weights[:, None])
        errors = errors.to(device, torch.int8 if bits == 24 else torch.int16).repeat(6, 1)
        optimizer.state[model.weight]["error_bits"] = errors
        masters = optimizer.state_dict()["state"][0][MASTER]
        for is_model_first in (True, False):
            new_model, new = build()
            if is_model_first:
                new_model.load_state_dict(model.state_dict())
            before = new_model.weight.clone()
            new.load_state_dict(optimizer.state_dict())
            assert torch.equal(new_model.weight, before)
            new.state_dict()
            new_model.load_state_dict(model.state_dict())
            found = new.get_fp32_model_state_dict(new_model)["weight"]
            assert torch.equal(new.state[new_model.weight]["error_bits"], errors)
            torch.testing.assert_close(found.cpu(), masters, rtol=2e-7, atol=1e-44)


def check_gradient_release(device, folder):
    def train(model, steps):
        for step in steps:
            inputs = torch.randn(8, 100, generator=torch.Generator().manual_seed(step))
            model(inputs.to(device, BF16)).square().sum().backward()
            assert model.weight.grad is None

    run, resumed = _pair(device, lr=0.02), _pair(device, seed=1)
    handles = [flashoptim.load().enable_gradient_release(*pair) for pair in (run, resumed)]
    train(run[0], [0, 1])
    resumed[1].load_state_dict(run[1].state_dict())  # the hooks must see the loaded rate too
    resumed[0].load_state_dict(run[0].state_dict())
    for model, _ in (run, resumed):
        train(model, [2, 3])
    _assert_same_run(resumed, run)
    assert all(handle.active for handle in handles)


def check_fp32_and_channels_last_parameters(device, folder):
    def build(seed):
        model = nn.Sequential(nn.Conv2d(5, 7, 3), nn.BatchNorm2d(7)).to(device)
        nn.init.constant_(model[1].weight, seed)
        flashoptim.load().cast_model(model.to(memory_format=torch.channels_last))
        assert not model[0].weight.is_contiguous()
        return model, flashoptim.load().FlashAdamW(model.parameters(), fused=False)

    run = _train(*build(0))
    weights, native = copy.deepcopy((run[0].state_dict(), run[1].state_dict()))
    portable = make_fsdp_checkpointable(run[1]).state_dict()
    expected = run[1].state[run[0][0].weight]["exp_avg"].materialize().cpu()
    torch.testing.assert_close(portable["state"][0]["exp_avg"], expected, rtol=5e-7, atol=0)
    fsdp_lowbit_state.save(folder, *run)
    _train(*run, steps=1)
    for state in (native, portable, None):
        model, optimizer = build(1)
        if state is None:
            assert not fsdp_lowbit_state.load(folder, model, optimizer).requantized
        else:
            make_fsdp_checkpointable(optimizer).load_state_dict(state)
            model.load_state_dict(weights)
        _assert_same_run(_train(model, optimizer, steps=1), run)


def check_packed_size(device, folder):
    for bits, dtype, size in [(None, FP32, 2.25), (24, BF16, 6.25)]:
        model = nn.Linear(256, 256, bias=False)
        pair = _train(*_pair(device, dtype=dtype, model=model, master_weight_bits=bits), steps=1)
        fsdp_lowbit_state.save(path := folder / str(bits), *pair, weights="none")
        stored = sum(file.stat().st_size for file in path.iterdir())
        assert size < stored / 256**2 < size + 0.2


def check_weight_decay_keeps_its_effect(device, folder):
    def decay_of_a_step(model, optimizer):
        model.weight.data.fill_(1)
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        optimizer.step()
        return 1 - model.weight[0, 0].item()

    options = {"dtype": FP32, "master_weight_bits": None, "decouple_lr": True}
    flash, other = (
        _pair(device, lr=0.1, weight_decay=0.01, **options),
        _pair(device, "torch.AdamW", FP32),
    )
    flash[1].param_groups[0]["lr"] = 0.05
    assert decay_of_a_step(*flash) == pytest.approx(0.005, rel=1e-4)
    fsdp_lowbit_state.save(folder, *flash)
    fsdp_lowbit_state.load(folder, *other)
    assert decay_of_a_step(*other) == pytest.approx(0.005, rel=1e-4)

    del other[1].param_groups[0]["initial_lr"]  # as without a scheduler
    back = _pair(device, lr=0.3, **options)
    back[1].load_state_dict(other[1].state_dict())
    assert back[1].param_groups[0]["initial_lr"] == 0.05
    assert decay_of_a_step(*back) == pytest.approx(0.005, rel=1e-4)

    for route in ("dcp", "dcp-flatten"):
        back = _pair(device, lr=0.3, **options)
        source, target = (SimpleNamespace(model=x, optimizer=y) for x, y in (other, back))
        ROUTES[route].load(target, _saved(source, route, folder.with_name(route)))
        assert decay_of_a_step(*back) == pytest.approx(0.005, rel=1e-4)


def check_lion_and_sgd_load_their_like(device, folder):
    bnb, lion = _train(*_pair(device, "bnb.Lion32bit", FP32))[1], _pair(device, "FlashLion")[1]
    values = bnb.state_dict()["state"][0]["lion_exp_avg"]
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0, "params": [0, 1]}]
    plain_lion = {"state": {0: {"exp_avg": values}}, "param_groups": groups}
    for state in (bnb.state_dict(), plain_lion):
        lion.load_state_dict(state)
        _assert_close(
            lion.state_dict()["state"], {0: {"lion_exp_avg": values}}, ["lion_exp_avg"], 0.02
        )
    bnb.load_state_dict(state := _train(*_pair(device, "FlashLion"))[1].state_dict())
    _assert_close(bnb.state_dict()["state"], state["state"], ["lion_exp_avg"], 0)
    with pytest.raises(InvalidStateError, match="another algorithm"):
        _pair(device)[1].load_state_dict(lion.state_dict())

    model, sgd = _pair(device, "FlashSGD", momentum=0.5)
    state = _train(model, torch.optim.SGD(model.parameters(), momentum=0.9))[1].state_dict()
    sgd.load_state_dict(state)
    expected = {
        k: {"momentum_buffer": x["momentum_buffer"].float()} for k, x in state["state"].items()
    }
    _assert_close(sgd.state_dict()["state"], expected, ["momentum_buffer"], 0.02)
    assert sgd.param_groups[0]["momentum"] == 0.9


def _run_checks(folder, device):
    moments.CPU_CHUNK = moments.ACCELERATOR_CHUNK = 3000  # so that the weights have several
    for name, check in globals().items():
        if name.startswith("check_"):
            check(device, folder / name)
    _check_resumes({("flash.AdamW", "single", BF16): ["packed", "per-rank"]}, folder, device)


def test_one_process(gpu, tmp_path):
    run_ranks(1, _run_checks, tmp_path, gpu, fresh=True)
