"""bitsandbytes' 4-bit and 8-bit weights, whose scales are attributes of the weight or its layer.

The parts have the names of the layers' own state dicts. They are not taken from those state dicts,
which lack the scales under FSDP, and which the layers cannot load again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from fsdp_lowbit_state.packed.live.quantized import weight as weights
from fsdp_lowbit_state.packed.live.quantized.weight import QuantizedWeight, Settings
from fsdp_lowbit_state.packed.live.shards import RankMap, Shard, of_tensor
from fsdp_lowbit_state.tensors.layout import Shape

FOUR_BIT, EIGHT_BIT = "bitsandbytes 4-bit", "bitsandbytes 8-bit"


class FourBitWeight(QuantizedWeight):
    """A weight with a ``QuantState``. Its description also holds the offset of nested scales.

    Attributes:
        tensors: The parts, by their keys in the ``QuantState``.
    """

    def __init__(
        self, layer: nn.Module, state: Any, name: str, codes: Shard, ranks: RankMap
    ) -> None:
        self._layer, self._state, self.name = layer, state, name
        self.tensors = tensors = state.as_dict(packed=True)
        self._description_key = key = f"quant_state.bitsandbytes__{state.quant_type}"
        if state.nested:
            tensors[key] = weights.padded(bytes(tensors[key].tolist()))
        self.description = tensors[key]
        self.parts = {x: of_tensor(f"{name}.{key}", x, ranks) for key, x in tensors.items()}
        self.settings = four_bit_settings(weights.parse(self.description), codes.tensor.dtype)

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Take the ``tensors`` of a weight that has the same settings."""
        for key, tensor in self.tensors.items():
            if key != self._description_key:
                tensor.copy_(saved[key])
        self.finish_load(saved[self._description_key])

    def finish_load(self, description: Tensor) -> None:
        state = self._state
        if state.nested:
            offset = weights.parse(description)["nested_offset"]
            state.offset = state.offset.new_tensor(offset, dtype=torch.float32)
            state.state2.code = self.tensors["nested_quant_map"]  # which was a copy
        # After a `deepcopy` the layer has a state of its own, which it would use under FSDP.
        if _quant_state(self._layer) is not None:
            self._layer.quant_state = state


class EightBitWeight(QuantizedWeight):
    """A weight with one scale for each row. The first forward pass moves them to the layer."""

    def __init__(
        self, holders: list[Any], scales: Tensor, name: str, codes: Shard, ranks: RankMap
    ) -> None:
        self._holders, self._scales, self._codes, self.name = holders, scales, codes.tensor, name
        self.description = torch.zeros((), dtype=torch.uint8, device="cpu")  # means row-major
        tensors = {scales: scales_name(name), self.description: f"{name}_format"}
        self.parts = {tensor: of_tensor(own, tensor, ranks) for tensor, own in tensors.items()}
        self.settings = eight_bit_settings(0, codes.segments[0].shape)

    def finish_load(self, description: Tensor) -> None:
        for holder in self._holders:  # they may hold copies, such as after a `deepcopy`
            if holder.SCB is not None:
                holder.CB, holder.SCB = self._codes, self._scales


def four_bit_description_names(name: str) -> list[str]:
    return [f"{name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")]


def four_bit_settings(description: Settings, storage: torch.dtype) -> Settings:
    """Leave out the dtype of the decoded weight, which may change as a plain weight's may."""
    is_nested = "nested_blocksize" in description
    if is_nested and not isinstance(description["nested_offset"], float):
        raise ValueError("the nested offset is not a number")
    return {
        "format": FOUR_BIT,
        **{key: description[key] for key in ("shape", "quant_type", "blocksize")},
        "compress_statistics": is_nested,
        "nested_blocksize": description.get("nested_blocksize"),
        "quant_storage": weights.dtype_name(storage),
    }


def scales_name(name: str) -> str:
    return f"{name.removesuffix('weight')}SCB"


def eight_bit_settings(weight_format: int, shape: Shape) -> Settings:
    return {"format": EIGHT_BIT, "shape": list(shape), "weight_format": weight_format}


class Found(NamedTuple):
    """A quantized weight, whose name in the checkpoint and whose codes are not yet known."""

    path: str
    param: Any  # None if FSDP1 has flattened it
    make_weight: Callable[[str, Shard, RankMap], QuantizedWeight]


def find(model: nn.Module) -> Iterator[Found]:
    for path, layer in model.named_modules(remove_duplicate=False):
        params: dict[str, Any] = dict(layer.named_parameters(recurse=False))
        by_layer = {"weight": _quant_state(layer)}
        if isinstance(layer, ParametrizationList):  # as `replace_parameter_4bit` makes it
            by_layer = {"original": _quant_state(layer[0])}
        for key in params | by_layer:
            param, own_path = params.get(key), f"{path}.{key}".lstrip(".")
            if state := _quant_state(param) or by_layer.get(key):
                _undo_cpu_packing(layer, state)
                yield Found(own_path, param, functools.partial(FourBitWeight, layer, state))
            elif param is not None and param.dtype == torch.int8 and key == "weight":
                holders = [x for x in (param, vars(layer).get("state")) if hasattr(x, "SCB")]
                if scales := [holder.SCB for holder in holders if holder.SCB is not None]:
                    make_weight = functools.partial(EightBitWeight, holders, scales[0])
                    yield Found(own_path, param, make_weight)


def _quant_state(holder: Any) -> Any:
    state = getattr(holder, "__dict__", {}).get("quant_state")
    return state if type(state).__name__ == "QuantState" else None


def _undo_cpu_packing(layer: nn.Module, state: Any) -> None:
    """An evaluation on a CPU with AVX-512 rearranges a layer, until its next state dict."""
    if getattr(state, "packing_format_for_cpu", False):
        layer._save_to_state_dict({}, "", keep_vars=True)
    # That leaves plain scales transposed, and so breaks the layer (as of bitsandbytes 0.51).
    if state.absmax.dim() == 2 and not getattr(state, "packing_format_for_cpu", True):
        state.absmax = state.absmax.T.flatten().float()


@contextlib.contextmanager
def plain_state_dicts(models: Sequence[nn.Module]) -> Iterator[None]:
    """Have the layers list only their parameters and buffers. The embeddings would raise."""
    layers = [
        layer
        for layer in nn.ModuleList(models).modules()
        if type(layer)._save_to_state_dict.__module__.startswith("bitsandbytes.")
    ]
    for layer in layers:
        vars(layer)["_save_to_state_dict"] = functools.partial(nn.Module._save_to_state_dict, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer._save_to_state_dict


def drop_cached_codes(models: Sequence[nn.Module]) -> None:
    """With ``has_fp16_weights``, a layer evaluates with the codes of its last training step."""
    for layer in nn.ModuleList(models).modules():
        state: Any = vars(layer).get("state")
        if type(state).__name__ == "MatmulLtState" and state.has_fp16_weights:
            state.reset_grads()
