"""``torch.optim.Adam`` and ``AdamW``."""

import inspect

import torch
from torch.optim import Adam, Optimizer

from fsdp_lowbit_state.adapters.base import Adapter, Slot


class TorchAdamAdapter(Adapter):
    @classmethod
    def handles(cls, optimizer: Optimizer) -> bool:
        # A subclass with a step of its own may keep any state.
        return inspect.unwrap(type(optimizer).step) is inspect.unwrap(Adam.step)

    def allocate(self, slot: Slot) -> None:
        # Adam allocates only inside its step, so this repeats what it does there.
        param, group = slot.param, slot.group
        is_double = torch.get_default_dtype() == torch.float64 and not group["fused"]
        state = self.optimizer.state[param]
        state["step"] = torch.zeros(
            (),
            dtype=torch.float64 if is_double else torch.float32,
            device=param.device if group["capturable"] or group["fused"] else "cpu",
        )
        for name in self.algorithm.moment_names(group):
            state[name] = torch.zeros_like(param)
