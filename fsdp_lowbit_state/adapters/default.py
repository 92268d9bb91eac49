"""The adapter for any other optimizer, whose state is ordinary tensors and numbers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter, Slot
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.schema import algorithms, native, rules
from fsdp_lowbit_state.tensors import sharding
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment

_MAX_FACTOR = 1 << 18  # elements


class DefaultAdapter(Adapter):
    """Knows nothing of the algorithm, so it tells each field's kind from its value."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.algorithm = algorithms.Algorithm(type(optimizer).__name__)

    def allocate(self, slot: Slot) -> None:
        self.optimizer.state[slot.param] = {}  # only a checkpoint can tell which fields it needs

    def check_live_state(self, slot: Slot) -> None:
        for tensor in filter(torch.is_tensor, upstream.tree_leaves(self.state(slot))):
            if not native.is_plain(shard := sharding.local(tensor)):
                why = f"its state is a {type(shard).__name__}, which no adapter can read"
                raise self._unsupported(slot, why)
        for problem in rules.check_not_quantized(self.state(slot)):
            raise self._unsupported(slot, problem.what)

    def export_state(self, slot: Slot) -> tuple[dict[str, Any], Mapping[str, Moment]]:
        shared, moments = {}, {}
        for name, value in self.state(slot).items():
            match _kind(name, value, slot.param):
                case algorithms.Kind.MOMENT:
                    moments[name] = PlainMoment(sharding.local(value))
                case algorithms.Kind.SHARED:
                    shared[name] = value
                case _:
                    why = f"its {name!r} is not shaped like it, so it cannot be packed"
                    raise self._unsupported(slot, why)
        return shared, moments

    def check_saved_state(
        self, slot: Slot, shared: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Iterator[rules.Problem]:
        return rules.check_not_quantized({**shared, **dtypes})

    def prepare_load(
        self, slot: Slot, shared: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Mapping[str, Moment]:
        self.allocate(slot)
        state, param = self.state(slot), slot.param
        is_on_device = slot.group.get("capturable") or slot.group.get("fused")
        for name, value in shared.items():
            if isinstance(value, Tensor):
                value = value.to(param.device if is_on_device or value.dim() else "cpu", copy=True)
            state[name] = value
        state |= {name: torch.zeros_like(param, dtype=dtype) for name, dtype in dtypes.items()}
        return {name: PlainMoment(sharding.local(state[name])) for name in dtypes}


def _kind(name: str, value: Any, param: Tensor) -> algorithms.Kind | None:
    if not isinstance(value, Tensor):
        return algorithms.Kind.SHARED if isinstance(value, int | float | None) else None
    is_placed_alike = getattr(value, "placements", None) == getattr(param, "placements", None)
    if name != "step" and value.shape == param.shape and is_placed_alike:
        return algorithms.Kind.MOMENT
    # Factors such as Adafactor's count as shared only if the parameter is not sharded.
    limit = _MAX_FACTOR if not isinstance(param, DTensor) and param.dim() > 1 else 1
    return algorithms.Kind.SHARED if type(value) is Tensor and value.numel() <= limit else None
