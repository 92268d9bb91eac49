"""The adapter for any other optimizer. It describes nothing, so all the state is further state."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter, Slot
from fsdp_lowbit_state.schema import algorithms, rules
from fsdp_lowbit_state.tensors.moments import Moment


class DefaultAdapter(Adapter):
    is_portable = False

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.algorithm = algorithms.Algorithm(type(optimizer).__name__)

    def describes(self, key: str) -> bool:
        return False

    def state(self, slot: Slot) -> dict[str, Any]:
        return {}

    def allocate(self, slot: Slot) -> None:
        pass

    def clear(self, slot: Slot) -> None:
        pass

    def check_saved_state(
        self, slot: Slot, shared: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Iterator[rules.Problem]:
        return iter(())

    def prepare_load(
        self, slot: Slot, shared: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Mapping[str, Moment]:
        return {}
