"""Presents the state that FlashOptim saved by itself as portable moments and master weights."""

from collections.abc import Mapping, Set
from typing import Any

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.source import Parameter, Source
from fsdp_lowbit_state.schema import flashoptim, rules
from fsdp_lowbit_state.schema.algorithms import MASTER
from fsdp_lowbit_state.tensors import companded, error_bits
from fsdp_lowbit_state.tensors.moments import ReadOnlyMoment
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_NO_WEIGHTS = rules.Problem(
    "The master weights are FlashOptim's error bits, and the checkpoint has no 16-bit weights "
    "under the same names to complete them",
    flashoptim.SAVE_AGAIN,
    is_error=False,
)


class ErrorsAlone(SavedTensor):
    """Holds the place of a master until the parameter has been matched to its weight."""


class _Checked(ReadOnlyMoment):
    """Reports a fault that only reading finds as the checkpoint's.

    Unless its blocks start afresh in each shard, it has a codec, so that its codes can be packed.
    """

    def __init__(self, moment: companded.SavedCodes) -> None:
        self._moment, self.shape, self.dtype = moment, moment.shape, torch.float32
        self.codec = moment.codec if moment.shards == 1 else None

    @property
    def codes(self) -> torch.Tensor:
        return self._moment.codes.view(True).view(torch.uint8)

    @property
    def scales(self) -> torch.Tensor:
        for _ in self.chunks(self.device):  # checks that they belong to the codes
            pass
        scales = self._moment.scales.load().view(torch.float16)
        return companded.codec_scales(scales, self._moment.codes.dtype)

    def read(self, start: int, stop: int) -> torch.Tensor:
        try:
            return self._moment.read(start, stop)
        except ValueError as error:
            raise CheckpointError(f"{error}. {flashoptim.SAVE_AGAIN}") from None


class _Master(ReadOnlyMoment):
    def __init__(self, weights: SavedTensor, fractions: SavedTensor) -> None:
        self._weights, self._fractions = weights, fractions
        self.shape, self.dtype = torch.Size(weights.shape), torch.float32

    def read(self, start: int, stop: int) -> torch.Tensor:
        return error_bits.join(self._weights.read(start, stop), self._fractions.read(start, stop))


def shard_counts(source: Source, state: Mapping[str, Any]) -> set[int]:
    """From how many shards the moments may have been gathered, before they were saved."""
    # Lightning numbers a gathered state dict as `state_dict()` does, but moves it to the host.
    is_as_it_was = all(map(str.isdecimal, state)) and any(
        tensor.device != "cpu" for tensor in trees.tensors(state)
    )
    is_dcp = any(file.suffix == ".distcp" for file in source.files)
    return flashoptim.common_shard_counts(state.values(), seems_unsharded=is_dcp or is_as_it_was)


def moments(
    fields: Mapping[str, Any], group: Mapping[str, Any], counts: Set[int]
) -> dict[str, Any]:
    """Raises ``ValueError`` if codes, scales and error bits are incomplete."""
    native = [value for name, value in fields.items() if flashoptim.is_native_field(name)]
    shards = max(len(getattr(value, "pieces", ())) for value in native)
    counts, result = {shards} if shards > 1 else counts, {}
    for name, value in flashoptim.saved_moments(fields, group, counts).items():
        if isinstance(value, companded.SavedCodes):
            value = SavedTensor.of_moment(_Checked(value), torch.float32)
        elif name == flashoptim.ERROR_FRACTIONS:
            name, value = MASTER, ErrorsAlone.of_moment(value, torch.float32)
        result[name] = value
    return result


def complete_master(source: Source, parameter: Parameter) -> None:
    fractions, weights = parameter.moments[MASTER], parameter.weight
    if weights and weights.shape == fractions.shape and weights.dtype.itemsize == 2:
        master = _Master(weights, fractions)
        parameter.moments[MASTER] = SavedTensor.of_moment(master, torch.float32)
    else:
        source.conversion_blocker = _NO_WEIGHTS
