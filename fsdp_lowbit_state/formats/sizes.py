"""Refuses tensors that are far larger than the files that are said to hold them.

With a stride of 0, four bytes make a tensor of any size, and reading it would never end. Expanded
masks, tied weights and 4-bit codes are also larger than their bytes, so the limits are generous.
"""

import math
from collections.abc import Iterable
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_ALWAYS_ALLOWED = 1 << 30  # bytes
_MAX_RATIO = 256
# For all tensors of a folder together. `dcp_writer` stores 8 MiB of zeros in about 1.5 KiB.
_MAX_TOTAL_RATIO = 8192


def declared_bytes(tensor: SavedTensor) -> int:
    """An empty dimension counts as 1, so that it cannot hide an absurd one."""
    return math.prod(max(size, 1) for size in tensor.shape) * tensor.dtype.itemsize


def check_bytes(path: Path, declared: int, stored: int, ratio: int = _MAX_RATIO) -> None:
    if declared > _ALWAYS_ALLOWED + ratio * stored:
        raise CheckpointError(
            f"{str(path)!r} declares tensors of at least 2^{declared.bit_length() - 1} bytes, far "
            f"more than its files hold ({stored:,} bytes). It is damaged, or has a huge expanded "
            "tensor: save it again without that tensor."
        )


def check_tensors(source: Source, tensors: Iterable[SavedTensor]) -> None:
    sizes = [declared_bytes(tensor) for tensor in tensors]
    stored = source.stored_bytes()
    check_bytes(source.path, max(sizes, default=0), stored)
    check_bytes(source.path, sum(sizes), stored, _MAX_TOTAL_RATIO)


def check(source: Source) -> None:
    rest = trees.tensors([source.weights, *source.others.values()])
    check_tensors(source, [*source.moments(), *rest])
