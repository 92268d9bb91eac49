"""The host memory into which `async_save` copies the state. It is kept for the next save."""

import contextlib
import itertools
import mmap
import sys
from collections.abc import Iterable

import numpy
import torch
from torch import Tensor

from fsdp_lowbit_state.runtime import devices

_ALIGNMENT = 64
_MADV_WIPEONFORK = 18  # Python's mmap module has no name for it


class Snapshot:
    def __init__(self) -> None:
        self.buffer: Tensor | None = None

    def take(self, holders: Iterable[dict[str, Tensor]]) -> None:
        """Replace the tensors in the dicts by copies. The previous copies must be out of use."""
        arrays = [(holder, key, live) for holder in holders for key, live in holder.items()]
        sizes = (x.nbytes + -x.nbytes % _ALIGNMENT for _, _, x in arrays)
        starts = list(itertools.accumulate(sizes, initial=0))
        accelerators = {live.device for _, _, live in arrays if not live.is_cpu}
        is_pinned = any(map(devices.can_pin_in_place, accelerators))
        buffer = self._reserve(starts[-1], pinned=is_pinned)
        for (holder, key, live), start in zip(arrays, starts, strict=False):
            copy = buffer[start : start + live.nbytes].view(live.dtype).view(live.shape)
            holder[key] = copy.copy_(live, non_blocking=is_pinned)
        devices.synchronize(live for _, _, live in arrays)

    def _reserve(self, size: int, *, pinned: bool) -> Tensor:
        old = self.buffer
        if old is not None and len(old) >= size and (not pinned or old.is_pinned()):
            return old
        self.buffer = old = None  # free the old buffer before allocating the new one
        memory = _allocate(max(size, _ALIGNMENT))
        if pinned:
            devices.pin_in_place(memory)
        self.buffer = torch.from_numpy(memory)
        return self.buffer


def _allocate(size: int) -> numpy.ndarray:
    """Allocate memory that forked processes, such as DataLoader workers, do not inherit.

    Otherwise Linux would copy pinned pages at each fork, and other pages at the next snapshot.
    """
    mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):  # huge pages fill much faster
            with contextlib.suppress(OSError):  # not every kernel has both
                mapping.madvise(advice)
    return numpy.frombuffer(mapping, numpy.uint8)
