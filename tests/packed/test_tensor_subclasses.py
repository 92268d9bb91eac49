"""torchao's tensor subclasses, and any other wrapper, come back exactly over another base."""

import argparse
import functools
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torchao import float8, optim, quantization
from torchao.prototype import quantized_training
from torchao.quantization.granularity import PerGroup

from fsdp_lowbit_state import CheckpointError, InvalidStateError, load, save
from support.quantized import WIDTH, Run, around, check_refused, check_resume, rank, shard
from support.ranks import run_ranks
from support.training import mesh_1d, mesh_2d
from support.versions import is_before

needs_recent_torchao = pytest.mark.skipif(
    is_before("torchao", "0.18"), reason="this torchao has other classes and configs"
)


def plain():
    return nn.Linear(WIDTH, WIDTH)  # without a bias, gloo would refuse an all-gather of float8


def quantized(config):
    quantization.quantize_(model := nn.Sequential(plain()), config)
    return model[0]


def int8():
    return quantized(quantization.Int8WeightOnlyConfig())


def fp8():
    return quantized(quantization.Float8WeightOnlyConfig())


def fp8_with(granularity):
    layer = plain()
    weight = quantization.Float8Tensor.from_hp(layer.weight.detach(), granularity=granularity)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def fp8_by_tensor():
    return fp8_with(quantization.PerTensor())


def fp8_by_block():
    return fp8_with(quantization.granularity.PerBlock((1, 32)))


def int4(group=32):
    return quantized(quantization.IntxWeightOnlyConfig(torch.int4, PerGroup(group)))


def packed_int4():
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return quantized(PrototypeInt4WeightOnlyConfig(group_size=32))


def nf4(block_size=64):
    layer = plain()
    layer.weight = nn.Parameter(quantization.to_nf4(layer.weight, block_size, 16), False)
    return layer.requires_grad_(False)


def int8_training():
    return quantized(quantized_training.int8_weight_only_quantized_training())


def bitnet():
    return quantized(quantized_training.bitnet_training())


def float8_training():
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return float8.convert_to_float8_training(plain(), config=config)


def tied():
    first, second = int8_training(), plain()
    second.weight = first.weight
    return nn.Sequential(first, second)


def start(make_layer, seed, layout="single", optimizer=torch.optim.AdamW, device="cpu"):
    with torch.device(device):
        model = around(make_layer, seed)
    if make_layer in (int8, fp8, int4, packed_int4):  # no gradient passes through these
        model[:2].requires_grad_(False)
    return Run(shard(model, layout, device), optimizer, device=device)


@needs_recent_torchao
@pytest.mark.parametrize("weights", ["all", "trainable"])
@pytest.mark.parametrize("layer", [int8, fp8, int4, packed_int4, nf4])
def test_a_frozen_weight_resumes(layer, weights, tmp_path):
    def same_base(seed):
        model = start(layer, 0).model
        torch.manual_seed(seed)
        model[2].reset_parameters()
        return Run(model)

    build = functools.partial(start, layer) if weights == "all" else same_base
    report = check_resume(build, tmp_path, weights)
    assert any(name.startswith("model/1.") for name in report.exact) == (weights == "all")


TRAINED = {
    "int8": (int8_training, optim.AdamW8bit),
    "int8-tied": (tied, optim.AdamW4bit),
    "float8": (float8_training, torch.optim.AdamW),
    "float8-8bit": (float8_training, optim.AdamW8bit),
}


def resume_trained(name, layout, weights, folder, device="cpu"):
    layer, optimizer = TRAINED[name]
    build = functools.partial(start, layer, layout=layout, optimizer=optimizer, device=device)
    report = check_resume(build, folder, weights)
    assert {"optimizer/1.weight", "optimizer/1.0.weight"} & {*report.exact}


@pytest.mark.parametrize("weights", ["all", "trainable"])
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_weight_resumes_with_its_moments(name, weights, tmp_path):
    resume_trained(name, "single", weights, tmp_path)


@pytest.mark.sample
@pytest.mark.parametrize("name", ["int8", "float8", "float8-8bit"])
def test_a_trained_weight_resumes_under_fsdp2(name, rank_device, tmp_path):
    run_ranks(2, resume_trained, name, "fsdp2", "trainable", tmp_path, rank_device)


def resume_nf4(layout, device, folder):
    check_resume(functools.partial(start, nf4, layout=layout, device=device), folder)


@needs_recent_torchao
@pytest.mark.parametrize("layout", ["fsdp2", "fsdp2-offload"])
def test_nf4_resumes_under_fsdp2(layout, rank_device, tmp_path):
    run_ranks(2, resume_nf4, layout, rank_device, tmp_path)


def test_a_weight_that_was_trained_and_then_frozen(tmp_path):
    saved = start(int8_training, 0, optimizer=optim.AdamW8bit).train([0])
    save(tmp_path, saved.model, saved.optimizer, weights="trainable")
    for seed in (1, 2):
        (resumed := start(int8_training, seed)).model[1].requires_grad_(False)
        load(tmp_path, resumed.model, weights="trainable")
        assert torch.equal(resumed.outputs(), saved.outputs())
        save(tmp_path, resumed.model, weights="trainable")


def test_a_model_with_a_load_hook(tmp_path):
    seen = []
    save(tmp_path, (saved := start(int8_training, 0)).model)
    resumed = start(int8_training, 1)
    resumed.model.register_load_state_dict_pre_hook(lambda _, found, *args: seen.extend(found))
    load(tmp_path, resumed.model)
    assert seen == list(saved.model.state_dict())
    assert torch.equal(resumed.outputs(), saved.outputs())


def test_a_diverged_scale_does_not_replace_a_good_checkpoint(tmp_path):
    save(tmp_path, model := around(int8_training, 0))
    model[1].weight.scale[0] = torch.nan
    with pytest.raises(CheckpointError, match=r"diverged: 'model/1\._weight_scale'"):
        save(tmp_path, model)


def load_over_a_precomputed_scale(folder):
    saved, resumed = (start(float8_training, seed, "fsdp2") for seed in (0, 1))
    with torch.no_grad():
        saved.model[1].weight.mul_(3)
    for run in (saved, resumed):
        float8.precompute_float8_dynamic_scale_for_fsdp(run.model)
    save(folder, saved.model)
    load(folder, resumed.model)
    assert torch.equal(resumed.outputs(), saved.outputs())


def test_float8_training_drops_the_scale_of_the_old_weight(tmp_path):
    run_ranks(2, load_over_a_precomputed_scale, tmp_path)


@pytest.mark.parametrize("layer", [float8_training, bitnet])
def test_a_training_wrapper_is_saved_as_its_plain_weight(layer, tmp_path):
    save(tmp_path, around(layer, 0))
    load(tmp_path, model := around(plain, 1))
    assert torch.equal(model[1].weight, around(plain, 0)[1].weight)
    save(tmp_path, around(plain, 2))
    load(tmp_path, model := around(layer, 1))
    assert torch.equal(model[1].weight, around(plain, 2)[1].weight)


def reshard(layer, layout, source, target):
    run = start(layer, 1, layout, optim.AdamW8bit)
    assert not load(source, run.model, run.optimizer).requantized
    save(target, run.model, run.optimizer)


@pytest.mark.parametrize(
    "layer", [int8_training, float8_training, pytest.param(nf4, marks=needs_recent_torchao)]
)
def test_fsdp2_reshards(layer, tmp_path):
    saved = start(layer, 0, optimizer=optim.AdamW8bit).train([0])
    save(tmp_path / "0", saved.model, saved.optimizer)
    run_ranks(2, reshard, layer, "fsdp2", tmp_path / "0", tmp_path / "1")
    resumed = start(layer, 2, optimizer=optim.AdamW8bit)
    load(tmp_path / "1", resumed.model, resumed.optimizer)
    assert torch.equal(resumed.outputs(), saved.outputs())


def distributed(layer, seed, placements):
    """Cut a quantized weight, as torchao's tensor parallelism does."""
    mesh = mesh_1d("cpu") if len(placements) == 1 else mesh_2d("cpu")
    local = whole = around(layer, seed)[1].weight.detach()
    for placement, size, at in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if placement.is_shard():
            step = -(-WIDTH // size)
            stop = min(step * (at + 1), WIDTH)
            local = torch.ops.aten.slice.Tensor(local, placement.dim, step * at, stop, 1)
    weight = DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=(WIDTH, 1))
    return holding(weight)


def redistribute(layer, placements, source, target):
    load(source, model := distributed(layer, 1, placements))
    found, expected = (x.weight.to_local() for x in (model, distributed(layer, 0, placements)))
    assert torch.equal(found.dequantize(), expected.dequantize())
    save(target, model)


@needs_recent_torchao
@pytest.mark.sample
@pytest.mark.parametrize("layer", [fp8, fp8_by_tensor, fp8_by_block])
@pytest.mark.parametrize(
    "layouts",
    [
        [(2, [Shard(0)]), (2, [Shard(1)]), (3, [Shard(0)])],
        pytest.param(
            [(4, [Shard(0), Shard(1)]), (4, [Replicate(), Shard(0)])], marks=pytest.mark.slow
        ),
    ],
    ids=["1d", "2d"],
)
def test_rows_and_columns_reshard(layer, layouts, tmp_path):
    save(tmp_path / "0", saved := holding(around(layer, 0)[1].weight.detach()))
    for index, (world_size, placements) in enumerate(layouts):
        folders = (tmp_path / str(index), tmp_path / str(index + 1))
        run_ranks(world_size, redistribute, layer, placements, *folders)
    load(tmp_path / str(len(layouts)), resumed := holding(around(layer, 2)[1].weight.detach()))
    assert torch.equal(resumed.weight.dequantize(), saved.weight.dequantize())


@needs_recent_torchao
@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (int4, lambda: int4(64), r"block_size was \[1, 32\], and is now \[1, 64\]"),
        (nf4, lambda: nf4(32), "block_size was 64, and is now 32"),
        (int8, fp8, "format was 'Int8Tensor', and is now 'Float8Tensor'"),
        (
            fp8,
            lambda: quantized(quantization.Float8WeightOnlyConfig(torch.float8_e5m2)),
            "qdata.dtype was 'float8_e4m3fn', and is now 'float8_e5m2'",
        ),
        (int8, plain, "was saved as 'Int8Tensor', but is not quantized"),
        (plain, int8, "was not quantized at the save, but is 'Int8Tensor' now"),
    ],
)
def test_another_quantization_is_refused(saved, live, message, tmp_path):
    save(tmp_path, around(saved, 0))
    check_refused(tmp_path, Run(around(live, 1)), rf"'1\.weight' .*{message}")


@needs_recent_torchao
def test_the_names_are_those_of_torchao_s_safetensors(tmp_path):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    save(tmp_path, model := around(int8, 0))
    names = {*flatten_tensor_state_dict(model.state_dict())[0], "1.weight.quantization"}
    assert {*json.loads((tmp_path / "manifest.json").read_text())["sections"]["model"]} == names


@needs_recent_torchao
def test_scales_of_a_dtype_that_safetensors_lacks(tmp_path):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    saved, resumed = (
        nn.ParameterList([MXTensor.to_mx(torch.randn(32, 64) * size, torch.float8_e4m3fn, 32)])
        for size in (1, 100)
    )
    save(tmp_path, saved)
    load(tmp_path, resumed)
    assert torch.equal(resumed[0].dequantize(torch.float32), saved[0].dequantize(torch.float32))


class Scaled(torch.Tensor):
    """A wrapper that the package has never heard of."""

    def __new__(cls, values, scale, power=1):
        return cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values, scale, power=1):
        self.codes, self.scale, self.power = values, scale, power

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.power

    @staticmethod
    def __tensor_unflatten__(inner, power, size, stride):
        return Scaled(inner["codes"], inner["scale"], power)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        assert func in (torch.ops.aten.detach.default, torch.ops.aten.view.default)
        return Scaled(args[0].codes, args[0].scale, args[0].power)


def holding(weight):
    (model := nn.Module()).register_buffer("weight", weight)
    return model


def test_nested_wrappers_in_a_buffer(tmp_path):
    def build(value, power=1):
        inner = Scaled(torch.full((4, 4), value), torch.tensor(value + 1), power)
        return holding(Scaled(inner, torch.tensor(value + 2)))

    save(tmp_path, build(1.0), weights="trainable")
    load(tmp_path, model := build(5.0), weights="trainable")
    found = (model.weight.codes.codes.mean(), model.weight.codes.scale, model.weight.scale)
    assert found == (1, 2, 3)
    with pytest.raises(InvalidStateError, match="codes_context was 1, and is now 2"):
        load(tmp_path, build(1.0, power=2))

    save(tmp_path, build(1.0, argparse.Namespace(bits=4)))
    with pytest.raises(InvalidStateError, match=r"was .*'bits': 4.*, and is now .*'bits': 8"):
        load(tmp_path, build(1.0, argparse.Namespace(bits=8)))


def scale_each_shard(scale_shape, folder):
    power = 1 if scale_shape else 1 + rank()  # the context may depend on the rank too

    def build(value, placement):
        local = torch.full((2, 4) if placement == Shard(0) else (4, 2), value)
        scaled = Scaled(local, torch.full(scale_shape, value + rank() / 1e4), power)
        return holding(DTensor.from_local(scaled, mesh_1d("cpu"), [placement]))

    save(folder, saved := build(1.0, Shard(0)))
    load(folder, resumed := build(2.0, Shard(0)))
    assert torch.equal(resumed.weight.to_local().scale, saved.weight.to_local().scale)
    with pytest.raises(InvalidStateError, match=r"'weight' cannot be resharded.*'_weight_scale'"):
        load(folder, build(2.0, Shard(1)))


@pytest.mark.parametrize("scale_shape", [(), (1, 1), (3,)])
def test_a_scale_for_each_shard_loads_only_on_the_same_layout(scale_shape, tmp_path):
    run_ranks(2, scale_each_shard, scale_shape, tmp_path)
    model = holding(Scaled(torch.zeros(4, 4), torch.zeros(scale_shape)))
    with pytest.raises(InvalidStateError, match=r"'weight' cannot be resharded.*not touched"):
        load(tmp_path, model)


def save_dtensors_in_a_wrapper(folder):
    values = distribute_tensor(torch.arange(6.0).view(3, 2), mesh_1d("cpu"), [Shard(0)])
    save(folder, holding(Scaled(values, torch.tensor(float(dist.get_world_size())))))


def test_a_dtensor_inside_a_wrapper(tmp_path):
    run_ranks(2, save_dtensors_in_a_wrapper, tmp_path)
    load(tmp_path, model := holding(Scaled(torch.zeros(3, 2), torch.tensor(0.0))))
    assert (model.weight.codes.flatten().tolist(), model.weight.scale) == ([*range(6)], 2)
