"""A stand-in for bitsandbytes' managed memory, which needs a real GPU."""

import bitsandbytes.functional as bnb_functional
import torch
from bitsandbytes.optim import ademamix, optimizer


def use_stand_in_allocator(setattr, on_cpu=True):
    """Take over paging, and return the list of the buffers that have been allocated.

    Like the real ones, the buffers are CPU tensors to torch and are never freed, and prefetching
    any other tensor fails. CUDA's kernels can reach them because they are pinned.
    """
    allocated = []

    def get_paged(*shape, dtype, device):
        buffer = torch.full(shape, 77, dtype=dtype, pin_memory=device.type == "cuda")
        buffer.is_paged, buffer.page_deviceid = True, 0
        allocated.append(buffer)
        return buffer

    def prefetch_tensor(tensor, to_cpu=False):
        if not any(tensor.data_ptr() == buffer.data_ptr() for buffer in allocated):
            raise RuntimeError("invalid argument")

    setattr(bnb_functional, "get_paged", get_paged)
    setattr(bnb_functional, "fill", torch.Tensor.fill_)
    setattr(bnb_functional, "prefetch_tensor", prefetch_tensor)
    for module in (optimizer, ademamix):
        if hasattr(module, "_PAGED_DEVICE_TYPES"):  # older releases page on any device
            setattr(module, "_PAGED_DEVICE_TYPES", ("cuda", "sim", *["cpu"] * on_cpu))
    return allocated
