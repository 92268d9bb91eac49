"""bitsandbytes' 4-bit and 8-bit layers come back exactly, also over another base.

The checkpoints in four_bit_layers/ must open in every release. Never write them again.
`write_old_checkpoints` made them on two ranks, with a release that could not load nested scales.
"""

import copy
import functools
from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed.checkpoint as dcp
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import InvalidStateError, PackedReader, load, save
from fsdp_lowbit_state.packed.live.inventory import Inventory
from support.quantized import WIDTH, Run, around, check_refused, check_resume, rank, shard
from support.ranks import run_ranks
from support.training import mesh_1d

OLD = Path(__file__).parent / "four_bit_layers"


def four_bit(quant_type="nf4", nested=True, storage=torch.uint8, blocksize=64, size=WIDTH):
    options = {"compress_statistics": nested, "quant_storage": storage, "quant_type": quant_type}
    layer = bnb.nn.Linear4bit(size, size, bias=False, **options)
    layer.weight.blocksize = blocksize
    return layer.to("cpu")


def eight_bit(has_fp16_weights=False, threshold=0.0):
    options = {"has_fp16_weights": has_fp16_weights, "threshold": threshold}
    return bnb.nn.Linear8bitLt(WIDTH, WIDTH, bias=False, **options).to("cpu")


def parametrized():
    layer = nn.Linear(WIDTH, WIDTH)
    replace_parameter_4bit(layer, "weight", compress_statistics=True)
    return layer


def plain():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def used_twice(make_layer):
    return nn.Sequential(*[make_layer()] * 2)


LAYERS = {
    "nf4": functools.partial(four_bit, nested=False),
    "nf4-nested": four_bit,
    "fp4": functools.partial(four_bit, "fp4", nested=False, storage=torch.bfloat16),
    "fp4-nested": functools.partial(four_bit, "fp4", storage=torch.float16, blocksize=128),
    "nf4-parametrized": parametrized,
    "nf4-used-twice": functools.partial(used_twice, four_bit),
    "parametrized-used-twice": functools.partial(used_twice, parametrized),
    "int8": eight_bit,
    "int8-outliers": functools.partial(eight_bit, threshold=6.0),
    "int8-fp16-weights": functools.partial(eight_bit, has_fp16_weights=True),
    "int8-copied": lambda: copy.deepcopy(eight_bit()),
    "int8-used-twice": functools.partial(used_twice, eight_bit),
    "embedding-nf4": lambda: bnb.nn.EmbeddingNF4(32, WIDTH).to("cpu"),
    "embedding-fp4": lambda: bnb.nn.EmbeddingFP4(32, WIDTH).to("cpu"),
    "embedding-int8": lambda: bnb.nn.Embedding8bit(32, WIDTH).to("cpu"),
}


def start(make_layer, seed, layout="single"):
    return Run(shard(around(make_layer, seed), layout))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_resumes_over_another_base(layer, tmp_path):
    check_resume(functools.partial(start, LAYERS[layer]), tmp_path)


@pytest.mark.parametrize("layer", ["nf4-nested", "int8", "int8-fp16-weights"])
def test_a_layer_that_has_not_run_loads_into_one_that_has(layer, tmp_path):
    save(tmp_path, (saved := start(LAYERS[layer], 0)).model)
    load(tmp_path, (resumed := start(LAYERS[layer], 1).train([0])).model)
    if layer != "nf4-nested":  # an evaluation would reuse the codes of the last training step
        saved.model.eval().requires_grad_(False), resumed.model.eval().requires_grad_(False)
    assert torch.equal(resumed.outputs(), saved.outputs())


@pytest.mark.parametrize("layer", ["nf4", "nf4-nested", "int8"])
def test_a_model_with_a_load_hook(layer, tmp_path):
    calls = []

    def hooked(seed):
        run = start(LAYERS[layer], seed)
        run.model.register_load_state_dict_post_hook(lambda *args: calls.append(seed))
        return run

    check_resume(hooked, tmp_path)
    assert calls == [1, 2]


@pytest.mark.parametrize("layer", ["nf4", "nf4-nested"])
def test_a_layer_that_an_evaluation_has_packed_for_the_cpu(layer, tmp_path):
    saved, resumed = start(LAYERS[layer], 0), start(LAYERS[layer], 1)
    before = saved.outputs()
    for run in (saved, resumed):
        run.model.eval(), run.outputs(), run.model.train()
    save(tmp_path, saved.model)
    load(tmp_path, resumed.model)
    assert torch.equal(resumed.outputs(), saved.outputs())
    # Packing has rounded the scales to bf16.
    torch.testing.assert_close(resumed.outputs(), before, atol=0.01, rtol=0)


def test_the_names_are_those_of_the_layers_state_dicts(tmp_path):
    saved, other = (around(lambda: nn.Sequential(four_bit(), eight_bit()), seed) for seed in (0, 1))
    save(tmp_path, saved)
    assert {*load(tmp_path, other).exact} == {f"model/{key}" for key in saved.state_dict()}

    # bitsandbytes itself can build the weight from the saved tensors.
    found = PackedReader(tmp_path).read_metadata().state_dict_metadata
    state = {key: torch.empty(x.size, dtype=x.properties.dtype) for key, x in found.items()}
    dcp.load(state, storage_reader=PackedReader(tmp_path))
    parts = {key: value for key, value in state.items() if key.startswith("model.1.0.weight.")}
    weight = bnb.nn.Params4bit.from_prequantized(state["model.1.0.weight"], parts, device="cpu")
    assert torch.equal(decoded(weight), decoded(saved[1][0].weight))


def decoded(weight):
    return bnb.functional.dequantize_4bit(weight.data, weight.quant_state)


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (four_bit, lambda: four_bit("fp4"), "quant_type was 'nf4', and is now 'fp4'"),
        (four_bit, lambda: four_bit(blocksize=128), "blocksize was 64, and is now 128"),
        (four_bit, lambda: four_bit(nested=False), "compress_statistics was True"),
        (lambda: four_bit(nested=False), four_bit, "compress_statistics was False"),
        (
            lambda: four_bit(storage=torch.float16),
            lambda: four_bit(storage=torch.bfloat16),
            "quant_storage was 'float16', and is now 'bfloat16'",
        ),
        (lambda: four_bit(size=128), four_bit, r"shape was \[128, 128\]"),
        (four_bit, eight_bit, "format was 'bitsandbytes 4-bit', and is now 'bitsandbytes 8-bit'"),
        (four_bit, plain, "was saved as 'bitsandbytes 4-bit', but is not quantized"),
        (eight_bit, plain, "was saved as 'bitsandbytes 8-bit', but is not quantized"),
        (plain, four_bit, "was not quantized at the save"),
        (plain, eight_bit, "was not quantized at the save"),
    ],
)
def test_another_quantization_is_refused(saved, live, message, tmp_path):
    save(tmp_path, around(saved, 0))
    check_refused(tmp_path, run := start(live, 1), rf"'1\.weight' .*{message}")
    if plain not in (saved, live) and "shape" not in message:  # an unsaved base does not matter
        save(tmp_path, around(saved, 0), weights="trainable")
        load(tmp_path, run.model, weights="trainable")
        assert torch.equal(run.model[0].weight, around(saved, 0)[0].weight)


def test_a_damaged_description_is_refused(tmp_path):
    def replace(module, state_dict, prefix, *args):
        state_dict[f"{prefix}weight.quant_state.bitsandbytes__nf4"] = torch.tensor(list(b"[1"))

    (model := around(plain, 0))[1].register_state_dict_post_hook(replace)
    save(tmp_path, model)
    check_refused(tmp_path, start(four_bit, 1), "does not describe a quantized weight")


def resume_sharded(layout, device, nested, storage, weights, folder):
    def start(seed):
        make_layer = functools.partial(four_bit, nested=nested, storage=storage)
        model = around(make_layer, seed, base_seed=seed if weights == "all" else 0).to(device)
        run = Run(shard(model, layout, device), device=device)
        sizes = [getattr(p, "_local_tensor", p).nbytes for p in run.model.parameters()]
        assert layout == "ddp" or max(sizes) < WIDTH * WIDTH // 2
        return run

    report = check_resume(start, folder, weights)
    assert ("model/1.weight.absmax" in report.exact) == (weights == "all")


@pytest.mark.sample("layout,weights", "rank_device", "nested,storage")
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1-flat", "fsdp2"])
@pytest.mark.parametrize("weights", ["all", "trainable"])
@pytest.mark.parametrize(("nested", "storage"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_sharded_4_bit_layer_resumes(layout, weights, nested, storage, rank_device, tmp_path):
    run_ranks(2, resume_sharded, layout, rank_device, nested, storage, weights, tmp_path)


@pytest.mark.sample
@pytest.mark.parametrize("layout", ["fsdp1-offload", "fsdp1-flat-offload", "fsdp2-offload"])
def test_an_offloaded_4_bit_layer_resumes(layout, gpu, tmp_path):
    run_ranks(2, resume_sharded, layout, gpu, True, torch.bfloat16, "all", tmp_path)


def resume_unsharded_base(layer, layout, folder):
    def start(seed):
        model = around(LAYERS[layer], seed)
        if layout == "fsdp1":
            return Run(FSDP(model, ignored_states=[model[1]], device_id=torch.device("cpu")))
        ignored = set(model[1].parameters())
        return Run(fully_shard(model, mesh=mesh_1d("cpu"), ignored_params=ignored))

    check_resume(start, folder)


@pytest.mark.sample
@pytest.mark.parametrize("layer", ["nf4-nested", "int8"])
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_integer_codes_that_fsdp_ignores(layer, layout, tmp_path):
    run_ranks(2, resume_unsharded_base, layer, layout, tmp_path)


def resume_replicated(layer, folder):
    """DDP broadcasts the codes and not the scales, so each rank has a model of its own."""
    check_resume(lambda seed: start(LAYERS[layer], 10 * seed + rank(), "ddp"), folder)


@pytest.mark.parametrize("layer", ["nf4-nested", "int8"])
def test_ranks_with_different_scales_each_get_their_own(layer, tmp_path):
    run_ranks(2, resume_replicated, layer, tmp_path)


def reshard(source, layout, target):
    """In bf16, some of the codes look like NaN, whose bits must survive too."""
    make_layer = functools.partial(four_bit, storage=torch.bfloat16)
    load(source, (run := start(make_layer, 1, layout)).model)
    assert torch.equal(run.outputs(), start(make_layer, 0).outputs())
    save(target, run.model)


def test_a_4_bit_layer_reshards(tmp_path):
    model = around(functools.partial(four_bit, storage=torch.bfloat16), 0)
    assert model[1].weight.isnan().any()
    save(tmp_path / "0", model)
    layouts = [(3, "fsdp1-flat"), (2, "fsdp2"), (2, "fsdp1"), (1, "single")]
    for index, (world_size, layout) in enumerate(layouts):
        run_ranks(world_size, reshard, tmp_path / str(index), layout, tmp_path / str(index + 1))


def load_and_then_shard(folder):
    make_layer = functools.partial(four_bit, storage=torch.float32)
    save(folder, (saved := start(make_layer, 0)).model)
    load(folder, model := copy.deepcopy(around(make_layer, 1)))
    assert torch.equal(Run(shard(model, "fsdp2")).outputs(), saved.outputs())


def test_a_copied_layer_that_is_sharded_after_the_load(tmp_path):
    run_ranks(2, load_and_then_shard, tmp_path)


def small(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(four_bit(nested=x, storage=torch.float32, size=16) for x in (True, False))
    )


def write_old_checkpoints(folder):
    for layout in ("single", "fsdp1", "fsdp2"):
        save(folder / layout, shard(small(0), layout))
    torch.save([decoded(layer.weight) for layer in small(0)], folder / "expected.pt")


@pytest.mark.parametrize("layout", ["single", "fsdp1", "fsdp2"])
def test_an_old_checkpoint_loads_over_another_base(layout):
    load(OLD / layout, model := small(1))
    found = [decoded(layer.weight) for layer in model]
    torch.testing.assert_close(found, torch.load(OLD / "expected.pt"), rtol=1e-6, atol=0)


def load_codes_without_scales(layout, folder):
    make_layer = functools.partial(four_bit, storage=torch.float32)
    with pytest.MonkeyPatch.context() as patch:  # as release 0.2.0 saved a sharded layer
        patch.setattr(Inventory, "_add_bitsandbytes", lambda *args: None)
        save(folder, (saved := start(make_layer, 0, "fsdp2")).model)
    resumed = Run(shard(around(make_layer, 1, base_seed=0), layout))
    load(folder, resumed.model)
    assert torch.equal(resumed.outputs(), saved.outputs())
    check_refused(folder, start(make_layer, 1, layout), r"cannot load '1\.weight'")


@pytest.mark.parametrize("layout", ["fsdp1-flat", "fsdp2"])
def test_codes_that_were_saved_without_scales_need_the_same_base(layout, tmp_path):
    run_ranks(2, load_codes_without_scales, layout, tmp_path)


def test_codes_are_not_loaded_without_some_of_their_scales(tmp_path):
    def hide(module, state_dict, prefix, *args):
        state_dict |= {prefix + key: value for key, value in entries.items()}

    entries = four_bit().state_dict()
    del entries["weight.nested_absmax"]
    (model := around(plain, 0))[1].register_state_dict_post_hook(hide)
    save(tmp_path, model)
    with pytest.raises(InvalidStateError, match=r"has no '1\.weight\.nested_absmax'.*not touched"):
        load(tmp_path, around(four_bit, 1))
