"""Recognises the tensors of quantized layers, whose bits mean nothing in another dtype."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from fsdp_lowbit_state.formats.huggingface.configs import USE_THE_MODEL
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


def loading_blocker(weights: Mapping[str, SavedTensor], config: dict[str, Any]) -> str | None:
    """Why ``from_pretrained`` could not rebuild the quantized layers, and what to do about it."""
    described = {x["weight"]: x["kind"] for x in map(_DESCRIPTION.fullmatch, weights) if x}
    for weight, kind in described.items():
        if kind == "quantization":
            what = f"{weight!r} is a tensor subclass, which only its library can describe"
            return f"{what}. {USE_THE_MODEL}"

    parts = (config, config.get("text_config") or {})
    settings: Any = next(filter(None, (part.get("quantization_config") for part in parts)), {})
    has_scales = {4: bool(described), 8: any(name.endswith(".SCB") for name in weights)}
    for bits, is_saved in has_scales.items():
        if is_saved and not settings.get(f"load_in_{bits}bit"):
            return (
                f"The weights have bitsandbytes' {bits}-bit layers, but the config does not, so "
                "from_pretrained would take their codes for weights. Pass a folder that "
                "model.config.save_pretrained wrote as --config."
            )
    for bits, is_saved in has_scales.items():
        if settings.get(f"load_in_{bits}bit") and not is_saved:
            what = f"The config has {bits}-bit layers, but the weights lack their scales"
            return f"{what}. {USE_THE_MODEL}"
    # A model with code of its own may well have integer weights.
    for name, weight in () if settings or "auto_map" in config else weights.items():
        if name.endswith(".weight") and weight.dtype in (torch.int8, torch.uint8):
            return f"{name!r} holds codes, but the config has no quantization. {USE_THE_MODEL}"
    return None


def _holds_codes(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return dtype != torch.bool and bool(_INTEGER_CODES.fullmatch(name.rpartition(".")[2]))


def _owner(name: str) -> str:
    return name.rpartition(".")[0]
