"""What every kind of quantized weight tells a save and a load.

Note [Quantized weights]
A quantized weight is stored as several plain tensors, its *parts*: scales, codebooks, and the codes
unless the state dict has those as a plain tensor. A load fills the parts in place, like any other
tensor. One part, the *description*, says how the weight was quantized. Codes mean nothing under
other settings, so a load compares the descriptions before it changes anything.
"""

import json
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.packed.live.shards import Shard

Settings = dict[str, Any]  # JSON values. "format" names the library's kind of weight.
_PADDED_BYTES = 256


class QuantizedWeight:
    """One quantized weight of a live model.

    Attributes:
        name: The weight's name in the checkpoint.
        settings: What must be the same in a checkpoint that is loaded.
        parts: The parts' shards, by the tensors that they view.
        description: The key of the description in ``parts``.
    """

    name: str
    settings: Settings
    parts: dict[Tensor, Shard]
    description: Tensor

    def finish_load(self, description: Tensor) -> None:
        """Update whatever the library derives from the parts, now that they have been filled."""


def padded(text: bytes) -> Tensor:
    """Add spaces to JSON, so that it has the same shape on ranks whose numbers differ."""
    text += b" " * (-len(text) % _PADDED_BYTES)
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def parse(description: Tensor) -> Settings:
    return {**json.loads(bytes(description.tolist()))}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
