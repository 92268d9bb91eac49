"""Keeps the strides that a file of ``torch.save`` records. A matrix product rounds by them."""

from typing import Any

import torch

from fsdp_lowbit_state.tensors.moments import PlainMoment
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor


def is_strided(value: Any) -> bool:
    """Whether ``value`` is a saved tensor whose elements are not in row-major order."""
    if not isinstance(value, SavedTensor) or len(value.shape) < 2 or len(value.pieces) != 1:
        return False
    moment = value.pieces[0].open(False)
    is_whole = isinstance(moment, PlainMoment) and moment.shape == value.shape
    return is_whole and not value.view(False).is_contiguous()


def load(tensor: SavedTensor) -> torch.Tensor:
    """Like `SavedTensor.load`, but the dimensions keep their order in memory."""
    if not is_strided(tensor):
        return tensor.load()
    return tensor.view(True).to(tensor.dtype, copy=True)
