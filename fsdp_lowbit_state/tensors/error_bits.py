"""FlashOptim's master weights: each 16-bit weight, plus an integer that tells its rounding error.

The integer's full range stands for half the gap between the weight and the next larger magnitude.

Note [Masters between two weights]
A load never changes the model, which may also be loaded later. So it measures a master's error from
the nearest weight. That is the saved weight too, unless the master is within the range of two
weights, as about one in 250 is with ``int8`` errors. Those few errors wait on the host in both
versions, and the model's weight chooses between them whenever they are used, until the next step.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fsdp_lowbit_state.tensors.moments import Moment, writable_flat

_EXPONENT_BITS = 0x7F800000


class _Undecided(NamedTuple):
    indices: Tensor
    other_weights: Tensor
    from_other: Tensor
    from_nearest: Tensor


_undecided = WeakTensorKeyDictionary()  # by the tensor of errors


class CorrectedMaster(Moment):
    """The fp32 master of live weights and their errors. Filling it changes only the errors."""

    def __init__(self, weights: Tensor, errors: Tensor) -> None:
        self._weights, self._errors = weights, errors
        self.shape, self.device = errors.shape, errors.device
        settle(weights, errors)

    def read(self, start: int, stop: int) -> Tensor:
        weights, errors = (x.reshape(-1)[start:stop] for x in (self._weights, self._errors))
        return join(weights, to_fractions(errors))

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        found = []
        with writable_flat(self._errors) as flat:
            for start, masters in source.chunks(self.device):
                masters = masters.to(self.device, torch.float32)
                nearest = masters.to(self._weights.dtype)
                errors = _errors(masters, nearest, flat.dtype)
                flat[start : start + len(errors)].copy_(errors)

                others = _next_nearest(masters, nearest)
                (at,) = ((masters - others).abs_() <= _half_gaps(others)).nonzero(as_tuple=True)
                from_other = _errors(masters[at], others[at], flat.dtype)
                found.append([x.cpu() for x in (at + start, others[at], from_other, errors[at])])
        if found:
            _undecided[self._errors] = _Undecided(*map(torch.cat, zip(*found, strict=True)))
            settle(self._weights, self._errors)


class ErrorFractions(Moment):
    """The errors alone, from -1 to 1, which is how they are loaded from FlashOptim's own files."""

    def __init__(self, errors: Tensor) -> None:
        self._errors, self.shape, self.device = errors, errors.shape, errors.device

    def read(self, start: int, stop: int) -> Tensor:
        return to_fractions(self._errors.reshape(-1)[start:stop]).float()

    def fill(self, source: Moment, *, keep_positive: bool = False) -> None:
        with writable_flat(self._errors) as flat:
            for start, fractions in source.chunks(self.device):
                errors = _from_fractions(fractions.to(self.device, copy=True), flat.dtype)
                flat[start : start + len(errors)].copy_(errors)


def is_unsettled(errors: Tensor) -> bool:
    return errors in _undecided


def settle(weights: Tensor, errors: Tensor, *, for_good: bool = False) -> None:
    """Fit loaded errors to the present weights. See Note [Masters between two weights]."""
    if not is_unsettled(errors):
        return
    waiting = _undecided.pop(errors) if for_good else _undecided[errors]
    indices, others, from_other, from_nearest = (x.to(errors.device) for x in waiting)
    errors.put_(indices, torch.where(weights.take(indices) == others, from_other, from_nearest))


def join(weights: Tensor, fractions: Tensor) -> Tensor:
    """The fp32 masters of 16-bit weights, given their errors from -1 to 1."""
    return (fractions * _half_gaps(weights)).add_(weights).float()


def to_fractions(errors: Tensor) -> Tensor:
    return errors.to(_exact_dtype(errors.dtype)).div_(torch.iinfo(errors.dtype).max)


def _from_fractions(fractions: Tensor, dtype: torch.dtype) -> Tensor:
    return fractions.mul_(torch.iinfo(dtype).max).round_().to(dtype)


def _errors(masters: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    differences = (masters - weights).to(_exact_dtype(dtype))
    return _from_fractions(differences.div_(_half_gaps(weights)), dtype)


def _next_nearest(masters: Tensor, nearest: Tensor) -> Tensor:
    """If a master is exactly a weight, only the next larger magnitude can reach down to it."""
    direction = torch.where(masters == nearest, masters, masters - nearest)
    return nearest.nextafter(torch.full_like(nearest, math.inf).copysign_(direction))


def _exact_dtype(dtype: torch.dtype) -> torch.dtype:
    """In fp32, some neighbouring ``int16`` errors would give the same master."""
    return torch.float32 if dtype == torch.int8 else torch.float64


def _half_gaps(weights: Tensor) -> Tensor:
    limits = torch.finfo(weights.dtype)
    bits = weights.float().abs_().clamp_(min=limits.tiny).view(torch.int32)
    return bits.bitwise_and_(_EXPONENT_BITS).view(torch.float32).mul_(limits.eps / 2)
