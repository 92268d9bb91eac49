"""torchao's 8-bit, 4-bit and fp8 Adam and AdamW."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchao.optim.subclass_4bit import OptimState4bit
from torchao.optim.subclass_8bit import OptimState8bit
from torchao.optim.subclass_fp8 import OptimStateFp8

from fsdp_lowbit_state.adapters.base import Adapter, Slot
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.schema.algorithms import Kind
from fsdp_lowbit_state.tensors import sharding
from fsdp_lowbit_state.tensors.moments import FiniteMoment, Moment, PlainMoment

_QUANTIZED = (OptimState8bit, OptimState4bit, OptimStateFp8)


def _on_dequantized(func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    return func(*(x.dequantize() if isinstance(x, _QUANTIZED) else x for x in args), **kwargs)


@upstream.dtensor_cache_key.patch
def _cache_key_with_shard(original: Callable[[DTensor], str], self: DTensor) -> str:
    shard: Any = self._local_tensor
    parts = [shard, *(getattr(shard, name) for name in getattr(shard, "tensor_attrs", ()))]
    return original(self) + repr([(type(x).__name__, x.dtype, tuple(x.shape)) for x in parts])


# torchao's amsgrad step takes the maximum of a quantized moment, which its own tensor classes
# do not implement (as of 0.18).
for _quantized_class in _QUANTIZED:
    _quantized_class.implements(torch.ops.aten.maximum.default)(_on_dequantized)


class _Fp32Buffers:
    """Lets bf16 DTensor parameters train.

    A quantized buffer claims its parameter's dtype, but forgets the claim inside a DTensor, which
    then disagrees with its own shard. The buffer decodes to fp32, so we declare both as fp32.
    """

    def _new_buffer(self, p: Tensor, signed: bool) -> Tensor:
        new_buffer = super()._new_buffer  # type: ignore[misc]
        if isinstance(p, DTensor) and p.dtype != torch.float32:
            in_fp32 = torch.empty((), dtype=torch.float32, device=p.device)
            shard = new_buffer(in_fp32.expand(p.to_local().shape), signed)
            if isinstance(shard, _QUANTIZED):
                return sharding.sharded_like(p, shard)
        return new_buffer(p, signed)


class TorchAOAdapter(Adapter):
    mixin = _Fp32Buffers

    def allocate(self, slot: Slot) -> None:
        state = self.optimizer.state[slot.param]
        state["step"] = torch.tensor(0.0)
        for name in self.algorithm.moment_names(slot.group):
            signed = self.algorithm.kind(name) is Kind.MOMENT
            state[name] = self.optimizer._new_buffer(slot.param, signed)

    def describes(self, key: str) -> bool:
        return key == "step" or key in self._moment_names

    def moments(self, slot: Slot) -> Mapping[str, Moment]:
        # torchao decays a moment with `lerp`, which makes NaN of infinity.
        return {
            name: FiniteMoment(moment.values)
            if isinstance(moment, PlainMoment) and self.algorithm.kind(name) is Kind.SECOND_MOMENT
            else moment
            for name, moment in super().moments(slot).items()
        }
