"""The table of optimizers. Supporting another one means adding a row."""

from functools import cache, partial

import bitsandbytes as bnb
import pytest
import torch
from torchao import optim as ao

from support import flashoptim, old_bitsandbytes, transformer_engine
from support.decoding import local

_compile = torch.compile
_compile_once = cache(_compile)


def _compile_torchao_s_step_once(model=None, **options):
    """torchao calls this for each parameter in each step, which takes longer than the step."""
    is_step = model is ao.adam.single_param_adam
    return (_compile_once if is_step else _compile)(model, **options)


torch.compile = _compile_torchao_s_step_once


def _bitsandbytes(name):
    options = {"momentum": 0.9} if "SGD" in name or "LARS" in name else {}
    if name == "AdEMAMix8bit":
        options = {"t_alpha": 4, "t_beta3": 4}
    return partial(getattr(bnb.optim, name), **options)


TORCH = {
    "torch.Adam": torch.optim.Adam,
    "torch.AdamW": torch.optim.AdamW,
    "torch.AdamW-amsgrad": partial(torch.optim.AdamW, amsgrad=True),
    "torch.AdamW-foreach": partial(torch.optim.AdamW, foreach=True),
    "torch.AdamW-fused": partial(torch.optim.AdamW, fused=True),
}
TORCHAO = {
    **{
        f"ao.{name}{bits}": getattr(ao, name + bits)
        for name in ("Adam", "AdamW")
        for bits in ("8bit", "4bit", "Fp8")
    },
    **{
        f"ao.AdamW{bits}-amsgrad": partial(getattr(ao, f"AdamW{bits}"), amsgrad=True)
        for bits in ("8bit", "4bit", "Fp8")
    },
    "ao.AdamW8bit-block2048": partial(ao.AdamW8bit, block_size=2048),
    "ao.AdamW4bit-block32": partial(ao.AdamW4bit, block_size=32),
    "ao._AdamW": ao._AdamW,
}
BITSANDBYTES = {
    f"bnb.{name}": _bitsandbytes(name)
    for name, value in vars(bnb.optim).items()
    if isinstance(value, type) and issubclass(value, torch.optim.Optimizer)
}
NESTS = "state_dict" in vars(bnb.optim.optimizer.Optimizer8bit)
needs_nesting = pytest.mark.skipif(
    not NESTS, reason="this bitsandbytes fails to save flat parameters, so no such file exists"
)
CANNOT_STEP = old_bitsandbytes.CANNOT_STEP
OPTIMIZERS = TORCH | TORCHAO | BITSANDBYTES


def _fused_adam(moments, second_moments=None, **options):
    def build(groups, lr):
        if groups[0]["params"][0].is_cuda:
            from transformer_engine.pytorch.optimizers import FusedAdam
        else:
            FusedAdam = transformer_engine.load()
        if options.get("capturable"):
            groups = [group | {"lr": torch.tensor(group.get("lr", lr))} for group in groups]
        dtypes = {"exp_avg_dtype": moments, "exp_avg_sq_dtype": second_moments or moments}
        return FusedAdam(groups, lr=lr, **dtypes | {"master_weights": True} | options)

    return build


# Apart, since they can be built only in processes that are ranks.
FUSED_ADAM = {
    "te.fp32": _fused_adam(torch.float32),
    "te.remainders": _fused_adam(torch.float32, store_param_remainders=True),
    "te.bf16-capturable": _fused_adam(torch.bfloat16, capturable=True),
    "te.fp16": _fused_adam(torch.float16, master_weight_dtype=torch.float16),
    "te.fp8-remainders": _fused_adam(torch.uint8, torch.float16, store_param_remainders=True),
    "te.fp8-no-masters": _fused_adam(torch.uint8, master_weights=False),
}


def _flash(name, **options):
    return lambda groups, lr: getattr(flashoptim.load(), name)(groups, lr=lr, **options)


# These too can be built only in ranks. All but those without masters need 16-bit parameters.
FLASHOPTIM = {
    "flash.AdamW": _flash("FlashAdamW"),
    "flash.AdamW-32": _flash("FlashAdamW", master_weight_bits=32),
    "flash.AdamW-no-masters": _flash("FlashAdamW", master_weight_bits=None),
    "flash.AdamW-uncompressed": _flash("FlashAdamW", compress_state_dict=False),
    "flash.Adam-unquantized": _flash("FlashAdam", quantize=False, check_numerics=True),
    "flash.Lion": _flash("FlashLion", decouple_lr=True),
    "flash.SGD": _flash("FlashSGD"),
    "flash.SGDW-unfused": _flash("FlashSGDW", momentum=0.9, nesterov=True, fused=False),
}

# These have no adapter.
ORDINARY = {
    "torch.SGD": torch.optim.SGD,
    "torch.SGD-momentum": partial(torch.optim.SGD, momentum=0.9),
    "torch.NAdam": torch.optim.NAdam,
    "torch.RMSprop": torch.optim.RMSprop,
}

# One for each way of storing moments, and the control.
KINDS = ["torch.AdamW", "ao.AdamW8bit", "ao.AdamW4bit", "ao.AdamWFp8", "bnb.AdamW8bit"]


def is_low_bit(name):
    return any(bits in name for bits in ("8bit", "4bit", "Fp8"))


def bnb_buffers(entry):
    """Where one parameter's entry in bitsandbytes' own state dict has its tensors."""
    return entry["__bnb_optimizer_quant_state__"] if NESTS else entry


def holds_codes(optimizer):
    values = [local(value) for state in optimizer.state.values() for value in state.values()]
    return any(hasattr(x, "codes") or getattr(x, "dtype", None) == torch.uint8 for x in values)


def allocation(optimizer):
    """The type, dtype, device, shape and size of everything in the live state."""

    def describe(value):
        if not isinstance(value, torch.Tensor):
            return type(value)
        if hasattr(value, "placements"):
            return value.dtype, value.shape, value.placements, describe(local(value))
        parts = [describe(getattr(value, name)) for name in getattr(value, "tensor_attrs", [])]
        size = None if parts else value.untyped_storage().nbytes()
        is_paged = getattr(value, "is_paged", False)
        return type(value), value.dtype, value.device, value.shape, size, is_paged, parts

    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [{k: describe(v) for k, v in optimizer.state.get(p, {}).items()} for p in params]
