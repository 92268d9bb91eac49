"""Transformer Engine's ``FusedAdam``.

Note [Masters wait for the first step]
Master weights depend on the model's weights in two cases: a checkpoint has none, so they are taken
from the weights; or they are stored as remainders, so the weights are their high halves. But the
model may be loaded after the optimizer, and with weights that were rounded another way (to even,
or from a master in fp16), which would move a master by a whole bf16 step. So a load only records
which masters are pending, and the next step completes them. Loading never changes the model.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.schema import algorithms, native
from fsdp_lowbit_state.schema.algorithms import MASTER
from fsdp_lowbit_state.tensors import sharding
from fsdp_lowbit_state.tensors.moments import Moment, ScaledMoment, WeightsAsMaster, writable_flat

# For each parameter, the high halves of its master on the host, or None to take the weights.
_Pending = dict[Tensor, Tensor | None]


def _weights(param: Tensor) -> Moment:
    return WeightsAsMaster(sharding.local(param).detach())


class _SplitMaster(Moment):
    """An fp32 master whose bits are ``(bf16 weight << 16) + signed remainder``."""

    def __init__(self, param: Tensor, remainders: Tensor, pending: _Pending) -> None:
        self._param, self._remainders, self._pending = param, remainders, pending
        self.shape, self.device = remainders.shape, remainders.device

    def read(self, start: int, stop: int) -> Tensor:
        if (weights := self._pending.get(self._param)) is None:
            weights = sharding.local(self._param).detach()
        high = weights.reshape(-1)[start:stop].to(self.device).view(torch.int16)
        return ((high.int() << 16) + self._remainders.reshape(-1)[start:stop]).view(torch.float32)

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        high = torch.empty(self.shape.numel(), dtype=torch.int16, device="cpu")
        with writable_flat(self._remainders) as low:
            for start, values in source.chunks(self.device):
                bits, part = values.float().view(torch.int32), slice(start, start + len(values))
                low[part] = bits.short()
                high[part] = ((bits + 0x8000) >> 16).short()
        self._pending[self._param] = high.view(torch.bfloat16).view(self.shape)


class _EmptyAndZeroShards:
    """Lets shards train that are empty, or whose gradient is zero, as sharding makes common."""

    _pending: _Pending
    _doubted: dict[Tensor, str | int]

    def _apply_scale(self, name: str, unscaled: Tensor, scaled: Any, scale: Tensor) -> None:
        if unscaled.numel() == 0:  # an empty shard has no maximum
            return
        super()._apply_scale(name, unscaled, scaled, scale)  # type: ignore[misc]
        if _is_quantized(scaled):  # zeros have been divided by a scale of zero
            scaled._data.masked_fill_(scale[0] == 0, 0)

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        if state_name == MASTER:  # the caller's master replaces the loaded one
            self._pending.pop(param, None)
            self._doubted.pop(param, None)
        super().set_scaled_state(param, state_name, unscaled_state)  # type: ignore[misc]


class FusedAdamAdapter(Adapter):
    flags = frozenset({"step"})
    mixin = _EmptyAndZeroShards
    counts_by_group = True

    @classmethod
    def handles(cls, optimizer: Optimizer) -> bool:
        return hasattr(optimizer, "store_param_remainders") and not any(
            _is_quantized(sharding.local(slot.param)) for slot in slots(optimizer)
        )

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        if self.optimizer.master_weights:
            self.algorithm = algorithms.ADAM_WITH_MASTERS
        if not hasattr(optimizer, "_pending"):
            self.optimizer._pending, self.optimizer._doubted = {}, {}
            optimizer.register_step_pre_hook(_complete_masters)
        self._pending: _Pending = self.optimizer._pending
        self._steps: dict[int, int] = {}  # the highest that this load has given each group

    def describes(self, key: str) -> bool:
        return key in self._moment_names

    def allocate(self, slot: Slot) -> None:
        # The public `initialize_state` would make whole fp32 copies of the weights on the device.
        is_split = self.optimizer.store_param_remainders and slot.param.dtype == torch.bfloat16
        for name in self.algorithm.moment_names(slot.group):
            self.optimizer._initialize_state(slot.param, name, True, is_split and name == MASTER)
        if self.algorithm.has_masters and slot.param.dtype == torch.float32:
            self.take_master_from_weights(slot)  # see `moments`

    def clear(self, slot: Slot) -> None:
        super().clear(slot)
        self._pending.pop(slot.param, None)
        self.optimizer._doubted.pop(slot.param, None)
        self.set_step(slot, 0)

    def moments(self, slot: Slot) -> Mapping[str, Moment]:
        param = slot.param
        moments = {name: _stored(self.optimizer, param, name) for name in self.state(slot)}
        is_pending = param in self._pending and self._pending[param] is None
        # An fp32 parameter is given a master too, but the kernel never updates it.
        if MASTER in moments and (is_pending or param.dtype == torch.float32):
            moments[MASTER] = _weights(param)
        return moments

    def take_master_from_weights(self, slot: Slot) -> None:
        if not isinstance(master := _stored(self.optimizer, slot.param, MASTER), _SplitMaster):
            master.fill(_weights(slot.param))
            self._pending[slot.param] = None

    def doubt_master(self, slot: Slot) -> None:
        # FusedAdam gives an fp32 parameter a master, and leaves it at the initial weights.
        if slot.param.dtype != torch.float32:
            self.optimizer._doubted[slot.param] = slot.name

    def get_step(self, slot: Slot) -> float:
        return float(slot.group.get("step", 0))

    def set_step(self, slot: Slot, step: int) -> None:
        other = self._steps.get(slot.group_index)
        if other and step and other != step:
            warnings.warn(
                "FusedAdam has one step count for each group, so parameters that are behind move "
                "on to the highest in theirs.",
                stacklevel=1,
            )
        if other is None or step > other:
            self._steps[slot.group_index] = slot.group["step"] = step
            if self.optimizer.capturable:
                slot.group["step"] = torch.tensor([step], device=slot.param.device).int()


def _is_quantized(tensor: Tensor) -> bool:
    return hasattr(tensor, "_quantizer")


def _stored(optimizer: Any, param: Tensor, name: str) -> Moment:
    if not isinstance(value := optimizer.state[param][name], Tensor):
        raise ValueError(f"it has state that no adapter can read: {name!r}")
    shard: Any = sharding.local(value)
    if _is_quantized(shard):
        return ScaledMoment(shard._data.view(torch.float8_e4m3fn), shard._scale_inv, 448)
    if shard.dtype == torch.float16:
        return ScaledMoment(shard, optimizer._scales[param][name], 32752)
    if shard.dtype == torch.int16:
        return _SplitMaster(param, shard, optimizer._pending)
    return native.tensor_moment(shard)


def _rounds_to(master: Moment, weights: Moment) -> bool:
    """Within a bf16 step of each weight, and an fp16 master's resolution near zero."""
    return all(
        torch.allclose(master.read(at, at + len(x)), x, 2**-7, 2**-12 * float(x.abs().max()))
        for at, x in weights.chunks(weights.device)
    )


@torch.no_grad()
def _complete_masters(optimizer: Any, args: Any, kwargs: Any) -> None:
    """See Note [Masters wait for the first step]. A frozen parameter waits until it trains."""
    for param in [param for param in optimizer._doubted if param.requires_grad]:
        if not _rounds_to(_stored(optimizer, param, MASTER), _weights(param)):
            raise InvalidStateError(
                f"The loaded master weights of parameter {optimizer._doubted[param]!r} are not the "
                "model's weights, which this step would overwrite. Load the model from the same "
                "checkpoint. If its parameters were fp32, FusedAdam never updated these masters: "
                f"delete {MASTER!r} from the saved state, and load it again."
            )
        del optimizer._doubted[param]
    for param in [param for param in optimizer._pending if param.requires_grad]:
        high = optimizer._pending.pop(param)
        if not optimizer.state.get(param):
            continue
        if high is None:
            _stored(optimizer, param, MASTER).fill(_weights(param))
        else:
            sharding.local(param).copy_(high)
