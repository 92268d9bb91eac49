"""Refuses tensors that are far larger than the files that hold them.

With a stride of 0, four bytes make a tensor of any size, and reading it would never end. Expanded
masks, tied weights and 4-bit codes are also larger than their bytes, so the limits are generous.
"""

import math
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_ALWAYS_ALLOWED_BYTES = 1 << 30
_MAX_RATIO = 256
# For all tensors of a folder together. `dcp_writer` stores 8 MiB of zeros in about 1.5 KiB.
_MAX_FOLDER_RATIO = 8192


def check(
    path: Path, tensors: list[SavedTensor], stored_bytes: int, *, is_one_file: bool = False
) -> None:
    # An empty dimension counts as 1, so that it cannot hide a huge dimension.
    sizes = [math.prod(max(n, 1) for n in x.shape) * x.dtype.itemsize for x in tensors]
    total_ratio = _MAX_RATIO if is_one_file else _MAX_FOLDER_RATIO
    for declared, ratio in (max(sizes, default=0), _MAX_RATIO), (sum(sizes), total_ratio):
        if declared > _ALWAYS_ALLOWED_BYTES + ratio * stored_bytes:
            raise CheckpointError(
                f"{str(path)!r} declares tensors of at least 2^{declared.bit_length() - 1} bytes, "
                f"far more than its files hold ({stored_bytes:,} bytes). The checkpoint is damaged "
                "or has a huge expanded tensor. Save it again without that tensor."
            )
