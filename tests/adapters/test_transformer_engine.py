"""Transformer Engine's own FusedAdam, always in ranks: see `support.transformer_engine`."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import fsdp_lowbit_state
from fsdp_lowbit_state import InvalidStateError, make_fsdp_checkpointable
from fsdp_lowbit_state.integrations.loading import load_folder
from fsdp_lowbit_state.tensors import moments
from support import transformer_engine
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import LAYOUTS, Run, Setup

BF16, FP16, FP8, FP32 = torch.bfloat16, torch.float16, torch.uint8, torch.float32
MASTER = "master_param"
REMAINDERS = {"master_weights": True, "store_param_remainders": True}

RESUMES = {
    ("te.fp8-remainders", "fsdp2", BF16): ["packed-async", "dcp", "broadcast"],
    ("te.fp8-remainders", "fsdp1", BF16): ["packed", "dcp", "fsdp1-rank0"],
    ("te.fp8-no-masters", "fsdp1-flat", BF16): ["packed"],
    ("te.fp16", "fsdp2", BF16): ["packed", "dcp-flatten"],
    ("te.fp16", "fsdp1-flat", BF16): ["full"],
    ("te.bf16-capturable", "fsdp2", BF16): ["packed", "per-rank"],
    ("te.fp32", "fsdp2", FP32): ["packed", "stateful"],
}


def _saved(run, route, folder):
    folder.mkdir(parents=True, exist_ok=True)
    if (future := ROUTES[route].save(run, folder)) is not None:
        future.result()
    return folder


def _check_resumes(folder, device):
    for index, ((name, layout, dtype), routes) in enumerate(RESUMES.items()):
        setup = Setup(name, layout, dtype, device)
        run = Run(setup).train(3)
        folders = {route: _saved(run, route, folder / f"{index}-{route}") for route in routes}
        schedule, before = copy.deepcopy(run.scheduler.state_dict()), run.weights()
        assert not torch.equal(run.train(2).weights(), before)
        for route in routes:
            resumed = Run(setup, seed=1)
            report = ROUTES[route].load(resumed, folders[route])
            assert report is None or not report.requantized, (setup, report.requantized)
            resumed.scheduler.load_state_dict(schedule)
            assert torch.equal(resumed.train(2).weights(), run.weights()), (setup, route)
            assert [int(group["step"]) for group in resumed.optimizer.param_groups] == [5, 5]


def test_resumes_exactly(tmp_path):
    run_ranks(2, _check_resumes, tmp_path, "cpu", fresh=True)


@pytest.mark.cuda
@pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="is not installed")
def test_resumes_exactly_with_the_real_kernels(tmp_path):
    run_ranks(1, _check_resumes, tmp_path, "cuda", backend="nccl", timeout=300, fresh=True)


def _whole(run):
    options = StateDictOptions(full_state_dict=True)
    return get_optimizer_state_dict(run.model, run.optimizer, options=options)["state"]


def _assert_equal(found, expected, fields):
    for name in found:
        for field in fields if "frozen" not in name else ():
            assert torch.equal(found[name][field], expected[name][field]), (name, field)


def _check_moves(folder):
    fields = ["step", "exp_avg", "exp_avg_sq"]
    for source, target, route in [
        (("te.remainders", "fsdp1"), ("te.fp32", "fsdp2"), "packed"),
        (("te.fp8-remainders", "fsdp2"), ("te.remainders", "fsdp1-flat"), "packed"),
        (("te.fp16", "fsdp2"), ("te.remainders", "fsdp1"), "dcp"),
        (("te.remainders", "fsdp2"), ("torch.AdamW", "fsdp1"), "packed"),
    ]:
        run, moved = Run(Setup(*source, BF16)).train(2), Run(Setup(*target, BF16), seed=1)
        ROUTES[route].load(moved, _saved(run, route, folder / "-".join(source)))
        shared = ["step"] if "torch" in target[0] else [*fields, MASTER]
        _assert_equal(_whole(moved), _whole(run), shared)

    # From a run without masters, in which `unused` is behind, into one that has stale masters.
    run = Run(Setup("torch.AdamW", "fsdp2", BF16)).train(2)
    weights = {k: {MASTER: p.full_tensor().float()} for k, p in run.model.named_parameters()}
    for name, layout, route in [
        ("te.fp32", "fsdp2", "broadcast"),
        ("te.fp32", "fsdp1", "packed"),
        ("te.remainders", "fsdp1", "full"),
    ]:
        moved = Run(Setup(name, layout, BF16), seed=1).train(3)
        ROUTES[route].load(moved, _saved(run, route, folder / route))
        _assert_equal(state := _whole(moved), weights, [MASTER])
        _assert_equal(state, _whole(run), fields[1:])
        assert [group["step"] for group in moved.optimizer.param_groups] == [2, 2]

    # The template has masters of its own, which the checkpoint has nothing to replace with.
    moved = Run(Setup("te.fp32", "fsdp2", BF16), seed=1).train(3)
    ROUTES["dcp"].load(moved, _saved(run, "dcp", folder / "dcp"))
    _assert_equal(_whole(moved), weights, [MASTER])
    load_folder(moved.model, moved.train(2).optimizer, folder / "dcp", "optim")
    assert [group["step"] for group in moved.optimizer.param_groups] == [2, 2]

    # What sharding does to FusedAdam on its own.
    run = Run(Setup("te.remainders", "fsdp1", BF16, wrap=False)).train(1)
    with pytest.raises(AssertionError) as failure:
        ROUTES["dcp"].load(run, _saved(run, "dcp", folder / "bare"))
    # torch 2.9's assertion has no message.
    assert "int16" in str(failure.value) or "dtype == info.dtype" in str(failure.traceback[-1])


def _check_all_ranks_get_the_step(folder):
    """Rank 1 holds nothing but a parameter that has never had a gradient."""

    def build():
        return nn.ParameterList([torch.ones(8), torch.ones(8)])

    model = build()
    model, adam = _train(model, make_fsdp_checkpointable(torch.optim.AdamW(model.parameters())), 2)
    fsdp_lowbit_state.save(folder, model, adam)
    saved = get_optimizer_state_dict(model, adam)
    options = StateDictOptions(full_state_dict=True)
    for load in (
        lambda *targets: fsdp_lowbit_state.load(folder, *targets),
        lambda *targets: set_optimizer_state_dict(*targets, saved, options=options),
    ):
        model = LAYOUTS["fsdp1"](build(), "cpu")
        optimizer = make_fsdp_checkpointable(transformer_engine.load()(model.parameters()))
        load(model, optimizer)
        assert optimizer.param_groups[0]["step"] == 2


def test_all_ranks_get_the_step_of_a_group(tmp_path):
    run_ranks(2, _check_all_ranks_get_the_step, tmp_path, fresh=True)


def test_moves_between_layouts_and_optimizers(tmp_path):
    run_ranks(2, _check_moves, tmp_path, fresh=True)


def _build(seed=0, *, wrap=True, shape=(64, 80), dtype=BF16, **options):
    torch.manual_seed(seed)
    model = nn.ParameterList([torch.randn(shape).to(dtype)])
    optimizer = transformer_engine.load()(model.parameters(), **options)
    return model, make_fsdp_checkpointable(optimizer) if wrap else optimizer


def _train(model, optimizer, steps=1, size=1.0):
    for step in range(steps):
        noise = torch.randn(model[0].shape, generator=torch.Generator().manual_seed(step))
        model[0].grad = (noise * size).to(model[0].dtype)
        optimizer.step()
    return model, optimizer


def _state(optimizer):
    return optimizer.state_dict()["state"][0]


def _masters_survive_ties_and_either_order(folder):
    model, optimizer = _train(*_build(master_weights=True))
    master = optimizer.state[model[0]][MASTER]
    master.view(torch.int32)[::2].bitwise_and_(-0x10000).bitwise_or_(0x8000)
    model[0].data.copy_(master)  # to even
    weights, saved = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    _train(model, optimizer)
    for is_model_first in (True, False):
        other, loading = _build(1, **REMAINDERS)
        loads = [(loading, saved), (other, weights)]
        for target, state in reversed(loads) if is_model_first else loads:
            target.load_state_dict(state)
        assert torch.equal(other[0], weights["0"])
        assert torch.equal(_state(loading)[MASTER], saved["state"][0][MASTER])
        _train(other, loading)
        assert loading.state[other[0]][MASTER].dtype == torch.int16
        assert torch.equal(_state(loading)[MASTER], master)


def _missing_masters_follow_weights_that_are_loaded_later(folder):
    for options in (REMAINDERS, {"master_weights": True}):
        model, optimizer = _train(*_build())
        other, loading = _build(1, **options)
        assert torch.equal(_state(loading)[MASTER], other[0].float())
        loading.load_state_dict(optimizer.state_dict())
        other.load_state_dict(model.state_dict())
        _train(model, optimizer), _train(other, loading)
        torch.testing.assert_close(other[0], model[0], rtol=2**-7, atol=0)


def _a_master_that_the_user_sets_is_kept(folder):
    (model, optimizer), (other, loading) = _build(master_weights=True), _build(master_weights=True)
    master = model[0].detach().float() + 1e-4
    optimizer.initialize_state(model[0], False)
    optimizer.set_scaled_state(model[0], MASTER, master)
    loading.load_state_dict(optimizer.state_dict())  # at step 0
    assert torch.equal(_state(loading)[MASTER], master)
    loading.load_state_dict(_train(*_build())[1].state_dict())
    loading.set_scaled_state(other[0], MASTER, master)
    assert torch.equal(_state(loading)[MASTER], master)


def _masters_that_plain_adamw_has_carried_along_are_passed_over(folder):
    model, optimizer = _train(*_build(master_weights=True))
    adam = torch.optim.AdamW(model.parameters())
    adam.load_state_dict(optimizer.state_dict())
    adam.param_groups[0]["lr"] = 0.1
    _train(model, adam, 3)
    assert MASTER in _state(adam)
    optimizer.load_state_dict(adam.state_dict())
    assert torch.equal(_state(optimizer)[MASTER], model[0].float())


def _the_master_of_an_fp32_parameter_is_the_parameter(folder):
    model, optimizer = _train(*_build(dtype=FP32, master_weights=True))
    assert not torch.equal(optimizer.state[model[0]][MASTER], model[0])
    assert torch.equal(_state(optimizer)[MASTER], model[0])


def _masters_that_fused_adam_never_updated_are_refused(folder):
    for dtype in (FP32, BF16):
        model, bare = _train(*_build(wrap=False, dtype=dtype, master_weights=True, lr=0.1), 3)
        for options in (REMAINDERS, {"master_weights": True, "master_weight_dtype": FP16}):
            other, loading = _build(1, **options)
            through_rank_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_optimizer_state_dict(other, loading, bare.state_dict(), options=through_rank_0)
            other.load_state_dict(model.state_dict())
            if dtype == FP32:
                with pytest.raises(InvalidStateError, match="never updated these masters"):
                    _train(other, loading)
                assert torch.equal(other[0], model[0].to(BF16))
                saved = bare.state_dict()
                del saved["state"][0][MASTER]
                loading.load_state_dict(saved)
            _train(other, loading)
            assert (other[0] - model[0]).abs().max() < 0.2


def _scales_are_recovered(folder):
    for dtype in (FP16, FP8):
        options = {"exp_avg_dtype": dtype, "exp_avg_sq_dtype": dtype}
        for size in torch.logspace(-12, 12, 25).tolist():
            _, optimizer = _train(*_build(wrap=False, **options), 2, size)
            expected, (other, loading) = _state(optimizer), _build(**options)
            loading.load_state_dict(make_fsdp_checkpointable(optimizer).state_dict())
            for name, values in expected.items():
                assert torch.equal(loading.get_unscaled_state(other[0], name), values)


def _second_moments_are_not_rounded_to_zero(folder):
    saved = _train(*_build())[1].state_dict()
    saved["state"][0]["exp_avg_sq"][0, 0] = 1e-30
    for dtype in (FP16, FP8):
        _, loading = _build(exp_avg_sq_dtype=dtype)
        loading.load_state_dict(saved)
        found, expected = _state(loading)["exp_avg_sq"], saved["state"][0]["exp_avg_sq"]
        torch.testing.assert_close(found, expected, rtol=2**-4, atol=float(expected.max()) / 1e5)
        assert found[0, 0] > 0


def _native_state_loads_unchanged(folder):
    options = {"master_weights": True, "exp_avg_dtype": FP16}
    saved = _train(*_build(wrap=False, **options), 2)[1].state_dict()
    before = copy.deepcopy(saved["state"][0])
    model, loading = _build(**options)
    adam = make_fsdp_checkpointable(torch.optim.AdamW(model.parameters()))
    keys = set(adam.param_groups[0])
    for optimizer in (loading, adam):
        optimizer.load_state_dict(saved)
    torch.testing.assert_close(saved["state"][0], before, rtol=0, atol=0)
    torch.testing.assert_close(
        _state(loading), before | {"step": torch.tensor(2.0)}, rtol=0, atol=0
    )
    assert set(adam.param_groups[0]) == keys
    assert _state(adam)["step"] == 2

    _build(wrap=False, **options)[1].load_state_dict(saved)
    assert not torch.equal(saved["state"][0]["exp_avg"], before["exp_avg"])


def _native_remainders_are_refused(folder):
    saved = _train(*_build(wrap=False, **REMAINDERS))[1].state_dict()
    _, bare = _build(wrap=False, master_weights=True)
    bare.load_state_dict(saved)
    assert _state(bare)[MASTER].max() > 30000
    for state_dict in (saved, bare.state_dict()):
        with pytest.raises(InvalidStateError, match="before calling make_fsdp_checkpointable"):
            _build(**REMAINDERS)[1].load_state_dict(state_dict)


def _empty_and_zero_shards_train(folder):
    with pytest.raises(RuntimeError, match="aminmax"):
        _train(*_build(wrap=False, shape=(0, 4), exp_avg_dtype=FP16))
    assert _state(_train(*_build(shape=(0, 4), exp_avg_dtype=FP16))[1])["step"] == 1
    for wrap in (False, True):
        model, _ = _train(*_build(wrap=wrap, exp_avg_dtype=FP8), 2, size=0)
        assert model[0].isfinite().all() == wrap


def _settings_and_steps(folder):
    dcp.save({"optim": _train(*_build(bias_correction=False))[1]}, checkpoint_id=folder)
    with pytest.raises(InvalidStateError, match="bias_correction=False"):
        dcp.load({"optim": _build()[1]}, checkpoint_id=folder)
    (_, optimizer), (_, uncorrected) = _train(*_build(), 3), _build(bias_correction=False)
    for saving, loading in [(optimizer, uncorrected), (uncorrected, optimizer)]:
        with pytest.raises(InvalidStateError, match="bias_correction"):
            loading.load_state_dict(saving.state_dict())
    optimizer.load_state_dict(_build()[1].state_dict())
    assert optimizer.param_groups[0]["step"] == 0

    params = [nn.Parameter(torch.ones(2)) for _ in range(2)]
    adam = torch.optim.AdamW(params)
    for param in params:
        param.grad = torch.ones(2)
        adam.step()
    loading = make_fsdp_checkpointable(transformer_engine.load()(params))
    with pytest.warns(UserWarning, match="one step count for each group"):
        loading.load_state_dict(adam.state_dict())
    assert loading.param_groups[0]["step"] == 2


def _packed_fp8_takes_one_byte(folder):
    options = {"shape": (300, 301), "exp_avg_dtype": FP8, "exp_avg_sq_dtype": FP8}
    fsdp_lowbit_state.save(folder, *_train(*_build(**options)))
    assert sum(file.stat().st_size for file in folder.iterdir()) < 300 * 301 * 4.1
    assert fsdp_lowbit_state.load(folder, *_build(**options)).low_bit_fraction == 1


def _stock_dcp_reads_the_masters_of_a_packed_checkpoint(folder):
    (model, optimizer), target = _train(*_build(master_weights=True)), _build(master_weights=True)
    fsdp_lowbit_state.save(folder, model, optimizer)
    state = {"optimizer": get_optimizer_state_dict(*target)}
    dcp.load(state, storage_reader=fsdp_lowbit_state.PackedReader(folder))
    set_optimizer_state_dict(*target, state["optimizer"])
    assert torch.equal(_state(target[1])[MASTER], _state(optimizer)[MASTER])


def _a_flat_parameter_gets_no_zero_masters(folder):
    saving = Run(Setup("te.fp32", "single", BF16)).train(2)
    del saving.optimizer.state[saving.model.unused]  # as if it had been added since the last step
    flat = Run(Setup("te.fp32", "fsdp1-flat", BF16))
    with pytest.raises(InvalidStateError, match="only some of the parameters"):
        ROUTES["packed"].load(flat, _saved(saving, "packed", folder))
    ROUTES["full"].load(flat, _saved(saving, "full", folder))
    assert torch.equal(_whole(flat)["unused"][MASTER], saving.model.unused.float())


def _check_on_one_rank(folder):
    moments.CPU_CHUNK = 1000
    for check in [
        _masters_survive_ties_and_either_order,
        _missing_masters_follow_weights_that_are_loaded_later,
        _a_master_that_the_user_sets_is_kept,
        _masters_that_plain_adamw_has_carried_along_are_passed_over,
        _the_master_of_an_fp32_parameter_is_the_parameter,
        _masters_that_fused_adam_never_updated_are_refused,
        _scales_are_recovered,
        _second_moments_are_not_rounded_to_zero,
        _native_state_loads_unchanged,
        _native_remainders_are_refused,
        _empty_and_zero_shards_train,
        _settings_and_steps,
        _packed_fp8_takes_one_byte,
        _stock_dcp_reads_the_masters_of_a_packed_checkpoint,
        _a_flat_parameter_gets_no_zero_masters,
    ]:
        check(folder / check.__name__)


def test_on_one_rank(tmp_path):
    run_ranks(1, _check_on_one_rank, tmp_path, fresh=True)
