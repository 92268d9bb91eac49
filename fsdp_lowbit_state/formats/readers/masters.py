"""Rebuilds master weights of which Transformer Engine has saved only the remainders."""

import dataclasses

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.schema.algorithms import MASTER
from fsdp_lowbit_state.schema.rules import Problem
from fsdp_lowbit_state.tensors.moments import ReadOnlyMoment
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_NO_WEIGHTS = Problem(
    "Its master weights are remainders, which mean nothing without bf16 weights of the same names",
    "Load it and the model into FusedAdam(store_param_remainders=True), then call "
    "make_fsdp_checkpointable and save again.",
    is_error=False,
)
_SHIFTED = (
    "Master weights do not match the model's, so the optimizer's state is that of other elements. "
    "Megatron-Core before 0.20.1 shifts it when it saves padded buckets as fully_reshardable. "
    "Resume from the weights alone, and call fsdp_lowbit_state.enable() before the next save."
)


class _Master(ReadOnlyMoment):
    """Megatron-Core saves remainders cast to fp32, so only the values tell them from masters."""

    def __init__(self, saved: SavedTensor, weights: SavedTensor | None, is_checked: bool) -> None:
        self._saved, self._weights, self._is_checked = saved.to(torch.float32), weights, is_checked
        self.shape, self.dtype = torch.Size(saved.shape), saved.dtype

    def read(self, start: int, stop: int) -> Tensor:
        values = self._saved.read(start, stop)
        is_whole = not (values[:64].frac().any() or values.frac().any())
        if self._weights is None:
            # A new bias or gain is whole numbers too.
            if is_whole and self.dtype.is_floating_point and values.abs().max() > 1:
                raise CheckpointError(str(_NO_WEIGHTS))
            return values
        weights = self._weights.read(start, stop)
        if (
            is_whole
            and weights.dtype == torch.bfloat16
            and not torch.equal(weights.float(), values)
        ):
            return ((weights.view(torch.int16).int() << 16) + values.int()).view(torch.float32)
        # Even fp8 weights are closer to their masters than this.
        if self._is_checked and (values - weights).abs().max() > weights.abs().max() / 8 + 1e-4:
            raise CheckpointError(_SHIFTED)
        return values


def rebuild(source: Source) -> None:
    for optimizer in source.optimizers:
        for parameter in optimizer.parameters.values():
            if not (saved := parameter.moments.get(MASTER)):
                continue
            weight = parameter.weight if parameter.shape == saved.shape else None
            if weight is None and saved.dtype == torch.int16:
                source.conversion_blocker = _NO_WEIGHTS
            master = _Master(saved, weight, is_checked=source.format == "megatron")
            rebuilt = SavedTensor.of_moment(master, torch.float32)
            parameter.moments[MASTER] = dataclasses.replace(rebuilt, fingerprint=saved.fingerprint)
