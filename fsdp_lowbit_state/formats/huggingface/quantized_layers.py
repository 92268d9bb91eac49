"""Recognises the tensors of quantized layers, whose bits mean nothing in another dtype."""

import re
from collections.abc import Mapping

import torch

from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

# bitsandbytes' quant_state, whose codes may lie in any dtype, and other libraries' integer codes.
_CODES = re.compile(r"(.*\.)?(weight\..+|q?weight|_?weight_(packed|q?data)|\w+_blocks)")


def codes_and_scales(weights: Mapping[str, SavedTensor]) -> set[str]:
    """The names of all the tensors in the layers that hold codes, except for their biases."""
    quantized = {_layer(name) for name, x in weights.items() if _holds_codes(name, x.dtype)}
    return {name for name in weights if _layer(name) in quantized and not name.endswith("bias")}


def _holds_codes(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return dtype != torch.bool and not dtype.is_complex and bool(_CODES.fullmatch(name))


def _layer(name: str) -> str:
    """Both ``fc.weight.absmax`` and ``fc.weight_scale`` belong to ``fc``."""
    parts = name.split(".")
    return ".".join(parts[: parts.index("weight") if "weight" in parts else -1])
