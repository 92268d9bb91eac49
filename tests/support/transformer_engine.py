"""Runs Transformer Engine's own ``FusedAdam`` and ``Float8Tensor`` on the CPU.

Their Python source is imported unmodified. Only the CUDA extension is replaced, by torch ops that
round as its kernels do.
"""

import enum
import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import torch

SOURCE = Path(sys.prefix) / "no-deps" / "transformer_engine"
_DTYPES = "Byte Int32 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1"


@functools.cache
def load():
    """Return ``FusedAdam``, and make it importable.

    This changes ``sys.modules`` for good, so it is called only in processes that are ranks.
    """
    assert "transformer_engine" not in sys.modules
    _module(
        "transformer_engine_torch",
        __getattr__=_absent,
        DType=enum.IntEnum("DType", [f"k{name}" for name in [*_DTYPES.split(), "Float8UE5M3"]]),
        multi_tensor_adam=_adam,
        multi_tensor_adam_param_remainder=_adam,
        multi_tensor_adam_capturable=_capturable_adam,
        multi_tensor_adam_capturable_master=_capturable_adam,
        create_empty_quantized_tensor=_empty_fp8,
        quantize=_cast_to_fp8,
    )
    # These packages' `__init__` would load the CUDA core, or import every layer.
    _package("", TE_DEVICE_TYPE="cpu", TE_PLATFORM=torch.cpu, __version__="2.22.0")
    for name in (".common", ".pytorch", ".pytorch.tensor", ".pytorch.tensor.storage"):
        _package(name)
    _module("transformer_engine.common.recipe", __getattr__=_absent)
    _module("transformer_engine.pytorch.dynamo", register_value_opaque_quantizer=lambda kind: kind)
    _module(
        "transformer_engine.pytorch.utils",
        __getattr__=_absent,
        devices_match=lambda a, b: a == b,
    )
    return importlib.import_module("transformer_engine.pytorch.optimizers").FusedAdam


def _module(name, **members):
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None))
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _package(name, **members):
    path = SOURCE.joinpath(*name.split("."))
    _module(f"transformer_engine{name}", __path__=[str(path)], **members)


class _Absent(type):
    """What can be imported and named, but not used."""

    def __getattr__(cls, name):
        return _absent(name)

    def __int__(cls):  # as a member of an enum
        return 0

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} has no substitute")


def _absent(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(name, (), {})


@torch.no_grad()
def _adam(chunk, skip, lists, lr, beta1, beta2, eps, step, is_adamw, corrects_bias, decay):
    for grad, param, first, second, *master in zip(*lists, strict=True):
        assert all(x.is_contiguous() and x.numel() == grad.numel() for x in (param, first, *master))
        has_remainders = bool(master) and master[0].dtype == torch.int16
        weight = _join(param, *master) if has_remainders else (master or [param])[0].float()
        grad = grad.float() if is_adamw else grad.float() + decay * weight
        m = beta1 * first.float() + (1 - beta1) * grad
        v = beta2 * second.float() + (1 - beta2) * grad * grad
        first.copy_(m)
        second.copy_(v)
        if corrects_bias:
            m, v = m / (1 - beta1**step), v / (1 - beta2**step)
        update = m / (v.sqrt() + eps)
        weight = weight - lr * (update + decay * weight if is_adamw else update)
        if has_remainders:
            _split(weight, param, *master)
        else:
            for target in (param, *master):
                target.copy_(weight)


def _capturable_adam(chunk, skip, lists, lr, beta1, beta2, eps, step, *rest):
    *rest, inverse_scale = rest
    assert step.dtype == torch.int32
    if not skip:
        lists = [[grad * inverse_scale for grad in lists[0]], *lists[1:]]
        _adam(chunk, skip, lists, lr.item(), beta1, beta2, eps, step.item(), *rest)


def _join(param, remainder):
    high = param.view(torch.int16) - (remainder < 0).short()
    return torch.stack([remainder, high], -1).view(torch.float32).squeeze(-1)


def _split(weight, param, remainder):
    """The high half goes up by one if the low half is negative, so ties round away from zero."""
    low, high = weight[..., None].view(torch.int16).unbind(-1)
    remainder.copy_(low)
    param.view(torch.int16).copy_(high + (low < 0).short())


def _empty_fp8(quantizer, shape, dtype, device, pin_memory):
    codes = torch.empty(shape, dtype=torch.uint8, device=device)
    return quantizer.create_tensor_from_data(codes, dtype)


def _cast_to_fp8(source, quantizer, target, skip=None):
    scaled = (source * quantizer.scale).clamp(-448, 448)
    target._data.copy_(scaled.to(torch.float8_e4m3fn).view(torch.uint8))
    target._scale_inv.copy_(quantizer.scale.reciprocal())
