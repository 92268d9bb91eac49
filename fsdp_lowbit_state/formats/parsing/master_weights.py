"""Rebuilds the fp32 master weights where Transformer Engine saved only their remainders.

A remainder is the low 16 bits of a master weight. The bf16 weight has the high 16 bits.
"""

import dataclasses

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.parsing import flashoptim
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.schema import algorithms, rules
from fsdp_lowbit_state.tensors.moments import ReadOnlyMoment
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_NO_WEIGHTS = rules.Problem(
    "The master weights are remainders, and the bf16 weights that complete them are missing",
    "Load the optimizer and the model with FusedAdam(store_param_remainders=True), then call "
    "make_fsdp_checkpointable and save again.",
    is_error=False,
)
_SHIFTED = (
    "Master weights do not match the model's, so the optimizer state belongs to other elements. "
    "Megatron-Core before 0.20.1 shifts the state when it saves padded buckets as "
    "fully_reshardable. Resume from the weights alone, and call fsdp_lowbit_state.enable() before "
    "the next save."
)


class _RebuiltMaster(ReadOnlyMoment):
    """Megatron-Core casts remainders to fp32, so only their integer values identify them."""

    def __init__(self, saved: SavedTensor, weights: SavedTensor | None, may_shift: bool) -> None:
        self._saved, self._weights, self._may_shift = saved.to(torch.float32), weights, may_shift
        self.shape, self.dtype = torch.Size(saved.shape), saved.dtype

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = self._saved.read(start, stop)
        are_integers = not (values[:64].frac().any() or values.frac().any())
        if self._weights is None:
            # An untrained bias or gain holds integers too, but only 0 or 1.
            if are_integers and self.dtype.is_floating_point and values.abs().max() > 1:
                raise CheckpointError(str(_NO_WEIGHTS))
            return values
        weights = self._weights.read(start, stop)
        if are_integers and weights.dtype == torch.bfloat16 and not values.equal(weights.float()):
            return ((weights.view(torch.int16).int() << 16) + values.int()).view(torch.float32)
        # Even fp8 weights are closer to their masters than this.
        if self._may_shift and (values - weights).abs().max() > weights.abs().max() / 8 + 1e-4:
            raise CheckpointError(_SHIFTED)
        return values


def rebuild(source: Source) -> None:
    for parameter in (x for optimizer in source.optimizers for x in optimizer.parameters.values()):
        if isinstance(saved := parameter.moments.get(algorithms.MASTER), flashoptim.ErrorsAlone):
            flashoptim.complete_master(source, parameter)
        elif saved:
            weight = parameter.weight if parameter.shape == saved.shape else None
            if weight is None and saved.dtype == torch.int16:
                source.conversion_blocker = _NO_WEIGHTS
            master = _RebuiltMaster(saved, weight, may_shift=source.format == "megatron")
            rebuilt = SavedTensor.of_moment(master, torch.float32)
            rebuilt = dataclasses.replace(rebuilt, fingerprint=saved.fingerprint)
            parameter.moments[algorithms.MASTER] = rebuilt
