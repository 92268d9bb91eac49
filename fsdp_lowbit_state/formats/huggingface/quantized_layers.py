"""Recognises the tensors of quantized layers, whose bits mean nothing in another dtype."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

# Says how a weight was quantized: by bitsandbytes, whose codes may lie in any dtype, or by torchao.
_DESCRIPTION = re.compile(r"(?P<weight>.+)\.(?P<kind>quant_state\.bitsandbytes__\w+|quantization)")
_INTEGER_CODES = re.compile(r"q?weight|_?weight_(packed|q?data)|\w+_blocks")


def codes_and_scales(weights: Mapping[str, SavedTensor]) -> set[str]:
    """The names of all the tensors in the layers that hold codes, except for their biases."""
    described = {found["weight"] for found in map(_DESCRIPTION.fullmatch, weights) if found}
    codes = described | {name for name, x in weights.items() if _holds_codes(name, x.dtype)}
    owners = codes | set(map(_owner, codes))  # of `fc.weight.absmax`, and of `fc.weight_scale`
    return {name for name in weights if _owner(name) in owners and not name.endswith("bias")}


def loading_blocker(names: Collection[str], config: dict[str, Any]) -> str | None:
    """Why ``from_pretrained`` could not rebuild the model's quantized layers from these tensors."""
    described = {x["weight"]: x["kind"] for x in map(_DESCRIPTION.fullmatch, names) if x}
    for weight, kind in described.items():
        if kind == "quantization":
            return f"{weight!r} is a tensor subclass, which only its library can describe"
    if (config.get("quantization_config") or {}).get("load_in_4bit") and not described:
        return "The config has 4-bit layers, but the weights lack their scales"
    return None


def _holds_codes(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return dtype != torch.bool and bool(_INTEGER_CODES.fullmatch(name.rpartition(".")[2]))


def _owner(name: str) -> str:
    return name.rpartition(".")[0]
