"""Rebuilds master weights of which Transformer Engine has saved only the remainders."""

import dataclasses

import torch
from torch import Tensor

from fsdp_lowbit_state import names
from fsdp_lowbit_state.algorithms import MASTER
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.formats.tensors import Piece, SavedTensor
from fsdp_lowbit_state.moments import Moment
from fsdp_lowbit_state.packed import layout

_SHIFTED = (
    "Master weights do not match the model's, so the optimizer's state is that of other elements. "
    "Megatron-Core before 0.20.1 shifts it when it saves padded buckets as fully_reshardable. "
    "Resume from the weights alone, and call fsdp_lowbit_state.enable() before the next save."
)


class _Master(Moment):
    """Megatron-Core saves remainders cast to fp32, so only the values tell them from masters."""

    def __init__(self, saved: SavedTensor, weights: SavedTensor | None, is_checked: bool) -> None:
        self._saved, self._weights, self._is_checked = saved.to(torch.float32), weights, is_checked
        self.shape, self.device = torch.Size(saved.shape), torch.device("cpu")
        self.dtype = saved.dtype

    def read(self, start: int, stop: int) -> Tensor:
        values = self._saved.read(start, stop)
        is_whole = not (values[:64].frac().any() or values.frac().any())
        if self._weights is None:
            # A new bias or gain is whole numbers too.
            if is_whole and (not self.dtype.is_floating_point or values.abs().max() > 1):
                raise CheckpointError(
                    "The master weights are remainders, which mean nothing without the bf16 "
                    "weights of the same names. Give the checkpoint that has the model too."
                )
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

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        raise NotImplementedError("a checkpoint is read-only")


def rebuild(source: Source) -> None:
    weights = {names.canonical(name): x for name, x in source.weight_tensors().items()}
    for optimizer in source.optimizers:
        for name, parameter in optimizer.parameters.items():
            if saved := parameter.moments.get(MASTER):
                own = weights.get(names.canonical(str(name)))
                own = own if own and own.shape == saved.shape else None
                master = _Master(saved, own, is_checked=source.format == "megatron")
                parameter.moments[MASTER] = _tensor(master, saved)


def _tensor(master: _Master, saved: SavedTensor) -> SavedTensor:
    piece = Piece(layout.whole(saved.shape), lambda verified: master)
    return dataclasses.replace(saved, dtype=torch.float32, pieces=[piece])
