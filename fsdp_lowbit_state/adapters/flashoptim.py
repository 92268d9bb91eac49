"""FlashOptim's Adam, Lion and SGD."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from flashoptim import FlashAdam, FlashLion, FlashSGD
from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.schema import algorithms, native
from fsdp_lowbit_state.schema.algorithms import MASTER
from fsdp_lowbit_state.schema.flashoptim import (
    DECOUPLE_LR,
    ERROR_BITS,
    ERROR_FRACTIONS,
    LION_MOMENT,
    MASTER_BYTES,
    QUANTIZE,
)
from fsdp_lowbit_state.tensors import companded, error_bits, sharding
from fsdp_lowbit_state.tensors.moments import Moment, WeightsAsMaster


class _SettlesErrorBits:
    """See Note [Masters between two weights]. Gradient release would bypass a step hook."""

    state: dict[Tensor, dict[str, Any]]

    def step_param(self, p: Tensor, group: dict[str, Any] | None = None) -> None:
        if p.requires_grad and p.grad is not None:
            _settle(p, self.state.get(p, {}), for_good=True)
        super().step_param(p, group)  # type: ignore[misc]

    def get_fp32_model_state_dict(self, model: torch.nn.Module) -> dict[str, Tensor]:
        for param, state in self.state.items():
            if isinstance(param, Tensor):
                _settle(param, state, for_good=False)
        return super().get_fp32_model_state_dict(model)  # type: ignore[misc]


class FlashOptimAdapter(Adapter):
    flags = frozenset({MASTER_BYTES, QUANTIZE})
    mixin = _SettlesErrorBits

    @classmethod
    def handles(cls, optimizer: Optimizer) -> bool:
        return isinstance(optimizer, FlashAdam | FlashLion | FlashSGD)

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        is_adam, is_lion = isinstance(optimizer, FlashAdam), isinstance(optimizer, FlashLion)
        algorithm = algorithms.ADAM if is_adam else algorithms.LION if is_lion else algorithms.SGD
        if not self.optimizer.quantized_state_spec:  # SGD without momentum
            algorithm = dataclasses.replace(algorithm, first_moments=())
        has_masters = any(x.group[MASTER_BYTES] > x.param.itemsize for x in slots(optimizer))
        self.algorithm = dataclasses.replace(
            algorithm, counts_steps=is_adam, has_masters=has_masters
        )
        self._portable_names = {"exp_avg": LION_MOMENT} if is_lion else {}
        for group in optimizer.param_groups:  # a checkpoint must say what `weight_decay` means
            group[DECOUPLE_LR] = bool(self.optimizer._decouple_lr)

    def describes(self, key: str) -> bool:
        return key in ("step", ERROR_BITS) or key in self.optimizer.quantized_state_spec

    def can_load(self, key: str) -> bool:
        """A full state dict is read twice: whole, and then in shards, with the errors decoded."""
        return key == ERROR_FRACTIONS or super().can_load(key)

    def allocate(self, slot: Slot) -> None:
        # The check would gather the weights, which may not have been loaded yet.
        with replaced(self.optimizer, "_check_numerics", False):
            self.optimizer._ensure_state_initialized(slot.param, slot.group)

    def moments(self, slot: Slot) -> Mapping[str, Moment]:
        state, weights = self.state(slot), _weights(slot.param)
        moments = {
            self._portable_names.get(name, name): _moment(value)
            for name, value in state.items()
            if name not in ("step", ERROR_BITS)
        }
        if ERROR_BITS in state:
            moments[MASTER] = error_bits.CorrectedMaster(weights, state[ERROR_BITS])
        elif self.algorithm.has_masters:  # only other parameters have error bits
            moments[MASTER] = WeightsAsMaster(weights)
        return moments

    def take_master_from_weights(self, slot: Slot) -> None:
        """New error bits are zero already."""

    def get_step(self, slot: Slot) -> float:
        return super().get_step(slot) if self.algorithm.counts_steps else 1

    def set_step(self, slot: Slot, step: int) -> None:
        if self.algorithm.counts_steps:
            super().set_step(slot, step)

    def prepare_load(
        self, slot: Slot, shared: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Mapping[str, Moment]:
        others = {name: dtype for name, dtype in dtypes.items() if name != ERROR_FRACTIONS}
        moments = dict(super().prepare_load(slot, shared, others))
        if ERROR_FRACTIONS in dtypes and ERROR_BITS in self.state(slot):
            moments[ERROR_FRACTIONS] = error_bits.ErrorFractions(self.state(slot)[ERROR_BITS])
        return moments


def _moment(value: Any) -> Moment:
    if not isinstance(value, upstream.flash_moment.value):
        return native.tensor_moment(sharding.local(value))
    if not value.is_quantized():
        return native.tensor_moment(value.data)
    codes, is_signed = value.quantized, value.quantized.dtype.is_signed
    if value._softsign != is_signed or value._sqrt == is_signed:
        raise ValueError("a moment is quantized in another way than FlashOptim's own are")
    if codes.is_contiguous():
        return companded.CompandedMoment(codes, value.scales)
    flat = companded.CompandedMoment(companded.memory_of(codes), value.scales)
    return companded.InMemoryOrder(flat, codes)


def _weights(param: Tensor) -> Tensor:
    return sharding.local(param.detach())


def _settle(param: Tensor, state: Mapping[str, Any], *, for_good: bool) -> None:
    if ERROR_BITS in state and error_bits.is_unsettled(state[ERROR_BITS]):
        error_bits.settle(_weights(param), state[ERROR_BITS], for_good=for_good)
