"""How torchao and bitsandbytes lay out their state, live or in the state dicts that they write.

Neither library is imported, so a checkpoint of either loads where only the other is installed.
Every function raises ``ValueError`` on what it does not recognise, and callers add the context.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.schema import algorithms
from fsdp_lowbit_state.tensors.codecs import Codec, float_codebook
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment, QuantizedMoment

_TORCHAO_CLASSES = ("OptimState8bit", "OptimState4bit", "OptimStateFp8")
_TORCHAO_MIN_ABSMAX = 1e-12
_FP8 = torch.float8_e4m3fn
_FP8_CODEBOOK = float_codebook(_FP8)

BNB_NESTED_KEY = "__bnb_optimizer_quant_state__"
_BNB_BLOCK_SIZES = (256, 2048)  # since 0.44, and before
_BNB_KEYS = {"step", "state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2", "max1", "max2"}
# Each step writes these before it reads them, or they belong to features that have been removed.
_BNB_SCRATCH_KEYS = {"unorm_vec", "new_max1", "new_max2", "gnorm_vec"}
BNB_FIELDS = frozenset({*_BNB_KEYS, *_BNB_SCRATCH_KEYS, BNB_NESTED_KEY})


class BnbLayout(NamedTuple):
    """What differs between the state that bitsandbytes' kernels leave on one device and another.

    Attributes:
        ignores_strides: GPU kernels use a buffer in memory order, even if it has inherited the
            strides of a channels-last parameter.
        shifts_scales: The CUDA kernel looks for the scales of AdEMAMix's slow moment at
            ``numel // 256``. If the last block is short, that is one place earlier than on the
            CPU, and the very last scale stays zero.
    """

    ignores_strides: bool = True
    shifts_scales: bool = False


_BNB_LAYOUTS = {
    "cpu": BnbLayout(ignores_strides=False),
    "meta": BnbLayout(ignores_strides=False),
    "cuda": BnbLayout(shifts_scales=True),
}
_OTHER_GPUS = BnbLayout()

_codec = functools.lru_cache(maxsize=32)(Codec)  # thousands of moments share two or three


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def tensor_moment(tensor: Any) -> Moment:
    """View an ordinary floating-point tensor, or one of torchao's subclasses."""
    kind = type(tensor)
    if is_torchao_class(f"{kind.__module__}.{kind.__name__}"):
        return torchao_moment(tensor.shape, tensor.codes, tensor.scale, vars(tensor).get("qmap"))
    if not is_plain(tensor):
        raise ValueError(f"its state holds a {kind.__name__}, which no adapter can read")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError("a moment is a sparse or meta tensor")
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.itemsize < 2:
        raise ValueError(f"a moment holds {tensor.dtype} codes, without their scales")
    return PlainMoment(tensor)


def is_torchao_class(name: str) -> bool:
    """Whether a dotted name is that of a quantized moment, in any module that it has lived in."""
    return name.startswith("torchao.") and name.endswith(_TORCHAO_CLASSES)


def torchao_moment(
    shape: Sequence[int], codes: Tensor, scale: Tensor, qmap: Tensor | None = None
) -> Moment:
    block_size = math.prod(shape) // scale.numel()
    if qmap is not None:
        codec = _codec(tuple(qmap.tolist()), block_size, _TORCHAO_MIN_ABSMAX)
    elif codes.dtype == _FP8:
        codec = _codec(_FP8_CODEBOOK, block_size, _TORCHAO_MIN_ABSMAX / torch.finfo(_FP8).max)
    else:
        raise ValueError(f"a moment holds {codes.dtype} codes, without their codebook")
    return QuantizedMoment(codes, scale, codec, shape)


def is_bnb_state(state: Mapping[str, Any]) -> bool:
    return "state1" in state or BNB_NESTED_KEY in state


def has_projections(groups: Sequence[Mapping[str, Any]]) -> bool:
    """Whether these are GaLore's groups. Its moments are those of a projection of the gradient."""
    return any("update_proj_gap" in group for group in groups)


def guess_bnb_algorithm(
    state: Mapping[str, Any], group: Mapping[str, Any], expected: algorithms.Algorithm | None
) -> algorithms.Algorithm:
    """The algorithm that wrote an unnested ``state``. An ambiguous case goes to ``expected``.

    bitsandbytes saves no name, but each of its optimizers fills in the settings differently.
    """
    betas = tuple(group.get("betas", (0, 0)))
    is_clipped = "unorm_vec" in state
    if len(betas) == 3:
        return algorithms.ADEMAMIX
    if "state2" in state:
        return algorithms.LAMB if is_clipped else algorithms.ADAM
    if is_clipped:
        return algorithms.LARS
    if not any(betas):
        return algorithms.ADAGRAD
    if group.get("eps"):
        return algorithms.RMSPROP
    # Lion's second beta is close to 1. SGD's is its dampening, which is rarely anything but 0.
    is_doubtful = 0 < betas[-1] < betas[0] and expected == algorithms.SGD
    return algorithms.LION if betas[-1] and not is_doubtful else algorithms.SGD


def bnb_layout(device: torch.device) -> BnbLayout:
    """The layout that a step on ``device`` expects, and leaves."""
    return _BNB_LAYOUTS.get(device.type, _OTHER_GPUS)


def guess_bnb_layout(state: Mapping[str, Any], device: torch.device) -> BnbLayout:
    """Guess the layout of state that we did not see stepping, from AdEMAMix's scales if any."""
    layout, codes, scales = bnb_layout(device), state.get("state1"), state.get("absmax1")
    if not (
        isinstance(codes, Tensor) and isinstance(scales, Tensor) and _is_stacked(codes, scales)
    ):
        return layout
    if not (tail := codes[0].numel() % _BNB_BLOCK_SIZES[0]) or not scales.any():
        return layout
    # Unless they are shifted, a block that has had a gradient has a scale in the second row.
    lacks_a_scale = ((scales[0] != 0) & (scales[1] == 0)).any()
    tail_is_used = len(codes[1].reshape(-1)[-tail:].unique()) > 1
    is_shifted = scales[1, -1] == 0 and (lacks_a_scale or tail_is_used)
    return layout._replace(shifts_scales=bool(is_shifted))


def change_bnb_layout(state: dict[str, Any], old: BnbLayout, new: BnbLayout) -> None:
    """Rearrange live state in place, so that another device's kernel finds the same moments."""
    for key in state.keys() & {"state1", "state2"}:
        state[key] = (
            _in_memory_order(state[key]) if old.ignores_strides else state[key]
        ).contiguous()
    codes, scales = state["state1"], state.get("absmax1")
    if scales is not None and _is_stacked(codes, scales):
        slow = _slow_scales(codes, scales, old).clone()
        scales[1, -1] = 0
        _slow_scales(codes, scales, new).copy_(slow)


def bnb_moments(
    state: Mapping[str, Any],
    algorithm: algorithms.Algorithm,
    device: torch.device,
    layout: BnbLayout | None = None,
) -> dict[str, Moment]:
    """View the moments in the unnested ``state`` of a parameter on ``device``."""
    if unknown := sorted(state.keys() - _BNB_KEYS - _BNB_SCRATCH_KEYS):
        raise ValueError(f"it has state that no adapter can read: {unknown}")
    layout = layout or guess_bnb_layout(state, device)
    if layout.ignores_strides:
        state = {key: _in_memory_order(value) for key, value in state.items()}
    buffers = [_bnb_buffer(state, n) for n in "12" if f"state{n}" in state]
    if algorithm == algorithms.ADEMAMIX:
        buffers[:1] = _split_ademamix(*buffers[0], layout)
    return {
        name: _bnb_moment(*buffer)
        for name, buffer in zip(algorithm.moment_names({}), buffers, strict=False)
    }


def _in_memory_order(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.is_contiguous():
        return value
    return torch.as_strided(value, (value.numel(),), (1,)).view(value.shape)


# The values or the codes; and for codes, their scales and codebook.
_Buffer = tuple[Tensor, Tensor | None, Tensor | None]


def _bnb_buffer(state: Mapping[str, Any], n: str) -> _Buffer:
    data = state[f"state{n}"]
    if not isinstance(data, Tensor):
        raise ValueError(f"state{n} is a {type(data).__name__}, not a tensor")
    if data.dtype != torch.uint8:
        return data, None, None
    if f"qmap{n}" not in state or not {f"absmax{n}", f"max{n}"} & state.keys():
        raise ValueError(f"state{n} holds codes, but qmap{n} or absmax{n} is missing")
    if f"absmax{n}" in state:
        scales = state[f"absmax{n}"]
    else:  # `block_wise=False` of older releases has one scale for all
        scales = state[f"max{n}"].expand(-(-data.numel() // _BNB_BLOCK_SIZES[0]))
    return data, scales, state[f"qmap{n}"]


def _is_stacked(data: Tensor, scales: Tensor | None) -> bool:
    """AdEMAMix stacks its two first moments in one buffer, and their scales in another."""
    return data.shape[:1] == (2,) and (scales is None or scales.shape[:-1] == (2,))


def _slow_scales(codes: Tensor, scales: Tensor, layout: BnbLayout) -> Tensor:
    blocks, has_short_block = scales.shape[1], codes[0].numel() % _BNB_BLOCK_SIZES[0]
    start = blocks - 1 if has_short_block and layout.shifts_scales else blocks
    return scales.view(-1)[start : start + blocks]


def _split_ademamix(
    data: Tensor, scales: Tensor | None, codebook: Tensor | None, layout: BnbLayout
) -> list[_Buffer]:
    if not _is_stacked(data, scales):
        raise ValueError("state1 does not hold AdEMAMix's two first moments")
    if scales is None:
        return [(data[0], None, None), (data[1], None, None)]
    return [(data[0], scales[0], codebook), (data[1], _slow_scales(data, scales, layout), codebook)]


def _bnb_moment(data: Tensor, scales: Tensor | None, codebook: Tensor | None) -> Moment:
    if scales is None or codebook is None:
        return tensor_moment(data)
    block_size = next(
        (size for size in _BNB_BLOCK_SIZES if -(-data.numel() // size) == scales.numel()),
        _BNB_BLOCK_SIZES[0],
    )
    return QuantizedMoment(data, scales, _codec(tuple(codebook.tolist()), block_size), data.shape)
