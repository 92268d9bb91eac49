"""torchao's 8-bit, 4-bit and fp8 Adam and AdamW."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchao.optim.subclass_4bit import OptimState4bit
from torchao.optim.subclass_8bit import OptimState8bit
from torchao.optim.subclass_fp8 import OptimStateFp8

from fsdp_lowbit_state import sharding
from fsdp_lowbit_state.adapters.base import Adapter, Slot

_QUANTIZED = (OptimState8bit, OptimState4bit, OptimStateFp8)


def _on_dequantized(func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    return func(*(x.dequantize() if isinstance(x, _QUANTIZED) else x for x in args), **kwargs)


# torchao's amsgrad step takes the maximum of a quantized moment, which its own tensor classes
# do not implement (as of 0.18).
for _quantized_class in _QUANTIZED:
    _quantized_class.implements(torch.ops.aten.maximum.default)(_on_dequantized)


class _Fp32Buffers:
    """Lets bf16 DTensor parameters train.

    A quantized buffer claims its parameter's dtype, but forgets the claim inside a DTensor, which
    then disagrees with its own shard. It decodes to fp32, so we have both say that.
    """

    def _new_buffer(self, p: Tensor, signed: bool) -> Tensor:
        buffer = super()._new_buffer(p, signed)  # type: ignore[misc]
        if isinstance(p, DTensor) and p.dtype != torch.float32:
            shard = sharding.local(buffer)
            if isinstance(shard, _QUANTIZED):
                return sharding.sharded_like(p, shard.to(torch.float32))
        return buffer


class TorchAOAdapter(Adapter):
    mixin = _Fp32Buffers

    def allocate(self, slot: Slot) -> None:
        state = self.optimizer.state[slot.param]
        state["step"] = torch.tensor(0.0)
        for name in self.algorithm.moment_names(slot.group):
            signed = name in self.algorithm.first_moments
            state[name] = self.optimizer._new_buffer(slot.param, signed)
