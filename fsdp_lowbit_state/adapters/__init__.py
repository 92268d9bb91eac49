"""Everything that an adapter for another optimizer library is written with."""

from fsdp_lowbit_state.adapters.base import Adapter, Slot
from fsdp_lowbit_state.adapters.registry import register_adapter
from fsdp_lowbit_state.schema.algorithms import Algorithm
from fsdp_lowbit_state.tensors.codecs import Codec
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment, QuantizedMoment

__all__ = [
    "Adapter",
    "Algorithm",
    "Codec",
    "Moment",
    "PlainMoment",
    "QuantizedMoment",
    "Slot",
    "register_adapter",
]
