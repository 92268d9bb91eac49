"""A run can adopt this package midway: what the libraries wrote without it loads."""

import copy
import io

import bitsandbytes as bnb
import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torchao.optim import AdamW8bit

from fsdp_lowbit_state import make_fsdp_checkpointable
from fsdp_lowbit_state.schema import algorithms, native
from fsdp_lowbit_state.tensors import moments
from support.decoding import decoded_by_library
from support.optimizers import NESTS, OPTIMIZERS, allocation
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import Run, Setup
from support.versions import is_before


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_adoption(setup, route, folder):
    unwrapped = Setup(setup.optimizer, setup.layout, wrap=False)
    old = Run(unwrapped).train(5)
    ROUTES[route].save(old, folder)
    new = Run(setup, seed=1)
    ROUTES[route].load(new, folder)
    new.scheduler.load_state_dict(old.scheduler.state_dict())
    assert allocation(new.optimizer) == allocation(old.optimizer)
    assert torch.equal(new.train(2).weights(), old.train(2).weights())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_library_s_own_state_dict(name, tmp_path):
    check_adoption(Setup(name), "per-rank", tmp_path)


@pytest.mark.sample("layout")
@pytest.mark.parametrize(
    ("name", "layout", "route"),
    [
        ("torch.AdamW", "fsdp2", "dcp"),
        ("torch.AdamW", "fsdp1", "fsdp1-full"),
        ("ao.AdamW8bit", "fsdp2", "dcp"),
        ("ao.AdamW4bit", "fsdp2", "per-rank"),
        ("ao.AdamWFp8", "ddp", "broadcast"),
        ("bnb.AdamW8bit", "fsdp1", "per-rank"),
        ("bnb.AdamW8bit", "ddp", "broadcast"),
        ("bnb.AdamW8bit", "ddp", "full-flatten"),
    ],
)
def test_sharded_checkpoints(name, layout, route, tmp_path):
    run_ranks(2, check_adoption, Setup(name, layout), route, tmp_path, fresh=True)


def load_into_torch_adam(layout, folder):
    run = Run(Setup("torch.AdamW", layout))
    ROUTES["full"].load(run, folder)
    ROUTES["full"].save(run, folder)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp1-flat", "fsdp2"])
@pytest.mark.parametrize("name", ["bnb.AdamW8bit", "ao.AdamW4bit"])
def test_a_single_process_checkpoint_moves_to_fsdp(name, layout, tmp_path):
    old = Run(Setup(name, wrap=False)).train(5)
    ROUTES["full"].save(old, tmp_path)
    run_ranks(2, load_into_torch_adam, layout, tmp_path)
    state = torch.load(tmp_path / "full.pt")["optim"]["state"]
    for key, param in old.model.named_parameters():
        if param.requires_grad:
            first, second = decoded_by_library(old.optimizer.state[param])
            assert torch.equal(state[key]["exp_avg"], first)
            assert torch.equal(state[key]["exp_avg_sq"], second)


def old_bitsandbytes_state(block_size):
    """As releases before 0.44 wrote it: flat, in other blocks, and claiming to be paged."""
    torch.manual_seed(0)
    state, values = {"step": 7, "gnorm_vec": torch.zeros(100)}, []
    for n, signed in (("1", True), ("2", False)):
        codebook = bnb.functional.create_linear_map(signed)
        codes, scales = torch.ops.bitsandbytes.quantize_blockwise(
            torch.randn(50, 100) if signed else torch.rand(50, 100), codebook, block_size
        )
        values.append(
            bnb.functional.dequantize_blockwise(codes, None, scales, codebook, None, block_size)
        )
        codes.is_paged, codes.page_deviceid = True, 0
        state |= {f"state{n}": codes, f"qmap{n}": codebook}
        state[f"absmax{n}" if len(scales) > 1 else f"max{n}"] = scales
    group = {"lr": 0.5, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0, "params": [0]}
    return through_a_file({"state": {0: state}, "param_groups": [group]}), values


@pytest.mark.parametrize("block_size", [256, 2048, 8192], ids=["256", "2048", "not-block-wise"])
def test_old_bitsandbytes_files_decode_with_their_own_blocks_and_codebook(block_size):
    saved, (first, second) = old_bitsandbytes_state(block_size)
    param = torch.nn.Parameter(torch.zeros(50, 100))

    exact = make_fsdp_checkpointable(torch.optim.AdamW([param]))
    exact.load_state_dict(saved)
    assert torch.equal(exact.state[param]["exp_avg"], first)
    assert torch.equal(exact.state[param]["exp_avg_sq"], second)

    paged = make_fsdp_checkpointable(bnb.optim.PagedAdamW8bit([param]))
    paged.load_state_dict(saved)
    assert not hasattr(paged.state[param]["state1"], "is_paged")
    assert paged.state[param]["step"] == 7
    assert (decoded_by_library(paged.state[param])[0] - first).abs().max() < 0.0141 * 5
    param.grad = torch.ones_like(param)
    paged.step()


def test_ademamix_scales_where_the_cuda_kernel_puts_them():
    torch.manual_seed(0)
    codebook, numel = bnb.functional.create_dynamic_map(), 3 * 256 + 100
    codes = torch.randint(256, (2, numel), dtype=torch.uint8)
    scales = torch.tensor([[1.0, 2, 3, 4], [5, 6, 7, 0]])
    state = {"state1": codes, "absmax1": scales, "qmap1": codebook}
    slow = native.bnb_moments(state, algorithms.ADEMAMIX, codes.device)["ademamix_exp_avg_slow"]
    block_starts = torch.arange(numel) // 256 * 256
    expected = codebook[codes[1].long()] * scales.view(-1)[(numel + block_starts) // 256]
    assert torch.equal(moments.to_host(slow, torch.float32), expected)

    # From the CPU, where a last block without gradients also leaves the last scale at zero.
    codes[:, -100:], scales[:, -1] = 0, 0
    on_gpu = torch.device("cuda")
    slow = native.bnb_moments(state, algorithms.ADEMAMIX, on_gpu)["ademamix_exp_avg_slow"]
    assert torch.equal(slow.scales, scales[1])


@pytest.mark.parametrize("name", ["torch.AdamW", "ao.AdamW8bit", "bnb.AdamW8bit"])
def test_a_state_dict_that_shares_the_live_tensors(name):
    run = Run(Setup(name, wrap=False)).train(3)
    shared = run.optimizer.state_dict()
    expected = copy.deepcopy([decoded_by_library(s) for s in run.optimizer.state.values()])
    make_fsdp_checkpointable(run.optimizer).load_state_dict(shared)
    found = [decoded_by_library(state) for state in run.optimizer.state.values()]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Fp32LookingAdamW8bit(AdamW8bit):
    """As in torchao 0.13, whose quantized buffers looked like fp32 whatever the parameter."""

    @staticmethod
    def _subclass_zeros(p, signed, block_size):
        return AdamW8bit._subclass_zeros(p, signed, block_size).float()


def save_one_matrix(optimizer_class, wrap):
    # Rank 0 holds 8,192 elements of the weight, which divide into blocks, and rank 1 holds 8,064.
    module = torch.nn.Linear(127, 128, dtype=torch.bfloat16)
    model = FSDP(module, use_orig_params=True, device_id=torch.device("cpu"))
    optimizer = optimizer_class(model.parameters())
    if wrap:
        make_fsdp_checkpointable(optimizer)
    model(torch.randn(2, 127, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    return FSDP.optim_state_dict(model, optimizer)["state"]["weight"]["exp_avg"]


# Later releases nest their codes and scales, where FSDP1 does not see them as tensors.
BNB_ERROR = (
    "must match the size of tensor|Boolean value of Tensor" if NESTS else "dtype == info.dtype"
)


@pytest.mark.parametrize(
    ("optimizer_class", "error"),
    [
        # torch 2.9 has this as a bare `assert`, and 2.13 says "Expected dtype == info.dtype".
        (Fp32LookingAdamW8bit, r"dtype == info.dtype"),
        (AdamW8bit, r"dtype == info.dtype" if is_before("torchao", "0.18") else r"aten.cat"),
        (bnb.optim.AdamW8bit, BNB_ERROR),
    ],
)
def test_the_stock_fsdp1_save_fails_unwrapped_and_passes_wrapped(optimizer_class, error):
    with pytest.raises(AssertionError, match=error):
        run_ranks(2, save_one_matrix, optimizer_class, wrap=False, fresh=True)
    moment, _ = run_ranks(2, save_one_matrix, optimizer_class, wrap=True, fresh=True)
    assert (type(moment), moment.dtype, moment.shape) == (torch.Tensor, torch.float32, (128, 127))
