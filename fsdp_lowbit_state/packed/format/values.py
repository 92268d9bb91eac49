"""Serializes settings as JSON, and the user's objects as bytes."""

import io
import math
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.serialization import get_safe_globals, safe_globals

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format.datafile import DTYPE_NAMES, DTYPES

# NumPy's random state is an array, which `weights_only` reads only if these are allowed.
_NUMPY: list[Any] = [
    numpy.ndarray,
    numpy.dtype,
    numpy.empty(0).__reduce__()[0],
    numpy.float64().__reduce__()[0],
    *(type(numpy.dtype(code)) for code in "?bBhHiIlLqQefd"),
]


def to_json(value: Any) -> Any:
    """Tag the types that JSON lacks, as docs/format.md lists. Raise ``TypeError`` on others."""
    if type(value) is Tensor:
        return {"tensor": to_json(value.tolist()), "dtype": DTYPE_NAMES[value.dtype]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: to_json(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": [to_json(item) for item in value]}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"expected a number, string, list, tuple or dict, not a {type(value).__name__}")


def from_json(value: Any) -> Any:
    match value:
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"tensor": numbers, "dtype": dtype}:
            return torch.tensor(from_json(numbers), dtype=DTYPES[dtype], device="cpu")
        case {"dict": dict(items)}:
            return {key: from_json(item) for key, item in items.items()}
        case {"tuple": list(items)}:
            return tuple(map(from_json, items))
        case list():
            return list(map(from_json, value))
        case dict():
            raise ValueError(f"unknown tags {list(value)}")
    return value


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def to_bytes(key: str, value: Any) -> Tensor:
    """Serialize an object or its state dict, and make sure that it can be read back."""
    if isinstance(value, torch.optim.Optimizer):
        raise CheckpointError(f"{key!r} is an optimizer. Pass it in the list of optimizers.")
    state = value.state_dict() if is_stateful(value) else value
    leaves = upstream.tree_leaves(state)
    if any(hasattr(leaf, "placements") or hasattr(leaf, "local_shards") for leaf in leaves):
        raise CheckpointError(
            f"{key!r} holds sharded tensors, of which only one rank's shards would be saved. Make "
            "it a part of the model, for example with nn.ModuleDict."
        )
    try:
        data = _serialized(state)
        on_the_host = from_bytes(data)
        if any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in leaves):
            data = _serialized(on_the_host)  # without the GPU's index, which differs between ranks
    except Exception as error:
        raise CheckpointError(
            f"{key!r} could not be loaded again without running code. Give it state_dict and "
            "load_state_dict methods, or make it of tensors, numbers, strings and containers."
        ) from error
    return data


def _serialized(state: Any) -> Tensor:
    torch.save(state, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def allowing(*kinds: type) -> safe_globals:
    """Let ``weights_only`` read NumPy's arrays and these classes."""
    # Skip the classes that the user has allowed, since leaving the block would disallow them.
    return safe_globals([kind for kind in (*_NUMPY, *kinds) if kind not in get_safe_globals()])


def from_bytes(data: Tensor) -> Any:
    with allowing():
        return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)
