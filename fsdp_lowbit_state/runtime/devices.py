"""Synchronization and pinned memory, for any type of accelerator."""

import weakref
from collections.abc import Iterable

import numpy
import torch


def is_in_use() -> bool:
    """Whether this process has initialized an accelerator. This call does not initialize any."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return False
    module = torch.get_device_module(accelerator)
    return hasattr(module, "is_initialized") and module.is_initialized()  # MPS has no such call


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Finish the work that is queued on the tensors' devices. Other threads use other streams."""
    for device in {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}:
        torch.accelerator.synchronize(device)


def can_pin_in_place(device: torch.device) -> bool:
    """Whether `pin_in_place` supports the device. CUDA and ROCm are supported."""
    return hasattr(torch.get_device_module(device), "cudart")


def pin_in_place(memory: numpy.ndarray) -> None:
    """Pin an array until it is freed. torch's allocator would round up to a power of two."""
    module, address = torch.get_device_module(), memory.ctypes.data
    runtime = module.cudart()
    module.check_error(runtime.cudaHostRegister(address, memory.nbytes, 0))
    weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
