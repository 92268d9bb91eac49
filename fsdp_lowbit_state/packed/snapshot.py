"""The host memory into which `async_save` copies the state. It is kept for the next save."""

import itertools
import weakref
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from fsdp_lowbit_state.packed.records import Record

_ALIGNMENT = 64
_buffer: Tensor | None = None


def take(records: Sequence[Record]) -> None:
    """Make the records point at copies. The previous snapshot must no longer be in use."""
    arrays = [(record.arrays, key, x) for record in records for key, x in record.arrays.items()]
    sizes = (x.nbytes + -x.nbytes % _ALIGNMENT for _, _, x in arrays)
    starts = list(itertools.accumulate(sizes, initial=0))
    is_on_gpu = any(x.is_cuda for _, _, x in arrays)
    buffer = _reserve(starts[-1], pinned=is_on_gpu)
    for (holder, key, live), start in zip(arrays, starts, strict=False):
        copy = buffer[start : start + live.nbytes].view(live.dtype).view(live.shape)
        holder[key] = copy.copy_(live, non_blocking=live.is_cuda)
    for device in {x.device for _, _, x in arrays if x.is_cuda}:
        torch.cuda.synchronize(device)


def _reserve(size: int, *, pinned: bool) -> Tensor:
    global _buffer
    if _buffer is None or len(_buffer) < size or (pinned and not _buffer.is_pinned()):
        _buffer = None  # before the new one is made
        memory = numpy.empty(max(size, _ALIGNMENT), numpy.uint8)
        if pinned:
            # torch's pinned allocator would round the size up to a power of two.
            runtime, address = torch.cuda.cudart(), memory.ctypes.data
            torch.cuda.check_error(runtime.cudaHostRegister(address, memory.nbytes, 0))
            weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
        _buffer = torch.from_numpy(memory)
    return _buffer
