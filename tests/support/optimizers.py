"""The table of optimizers. Supporting another one means adding a row."""

from functools import partial

import bitsandbytes as bnb
import torch
from torchao import optim as ao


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
OPTIMIZERS = TORCH | TORCHAO | BITSANDBYTES

# These have no adapter.
ORDINARY = {
    "torch.SGD": torch.optim.SGD,
    "torch.SGD-momentum": partial(torch.optim.SGD, momentum=0.9),
    "torch.NAdam": torch.optim.NAdam,
}

# One for each way of storing moments, and the control.
KINDS = ["torch.AdamW", "ao.AdamW8bit", "ao.AdamW4bit", "ao.AdamWFp8", "bnb.AdamW8bit"]


def is_low_bit(name):
    return any(bits in name for bits in ("8bit", "4bit", "Fp8"))


def decoded_by_library(state):
    """One parameter's local moments in fp32, in order, without any code of ours."""
    if "state1" not in state:
        shards = [_local(value) for key, value in state.items() if key != "step"]
        return [x.dequantize() if hasattr(x, "codes") else x.float() for x in shards]
    moments = []
    for n in "12":
        if (data := state.get(f"state{n}")) is None:
            continue
        is_stacked = n == "1" and "state2" in state and data.dim() > state["state2"].dim()
        for i, part in enumerate(data if is_stacked else [data]):
            if part.dtype == torch.uint8:
                scales = state[f"absmax{n}"][i] if is_stacked else state[f"absmax{n}"]
                part = torch.ops.bitsandbytes.dequantize_blockwise(
                    part.to(scales.device), scales, state[f"qmap{n}"], 256, torch.float32
                )
            moments.append(part.clone())
    return moments


def holds_codes(optimizer):
    values = [_local(value) for state in optimizer.state.values() for value in state.values()]
    return any(hasattr(x, "codes") or getattr(x, "dtype", None) == torch.uint8 for x in values)


def allocation(optimizer):
    """The type, dtype, device, shape and size of everything in the live state."""

    def describe(value):
        if not isinstance(value, torch.Tensor):
            return type(value)
        if hasattr(value, "placements"):
            return value.dtype, value.shape, value.placements, describe(_local(value))
        parts = [describe(getattr(value, name)) for name in getattr(value, "tensor_attrs", [])]
        size = None if parts else value.untyped_storage().nbytes()
        is_paged = getattr(value, "is_paged", False)
        return type(value), value.dtype, value.device, value.shape, size, is_paged, parts

    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [{k: describe(v) for k, v in optimizer.state.get(p, {}).items()} for p in params]


def _local(value):
    return getattr(value, "_local_tensor", value)
