"""What saving and loading need to know of the accelerator, whichever type it is."""

import weakref

import numpy
import torch


def is_in_use() -> bool:
    """Whether this process has started an accelerator. Asking does not start one."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return False
    module = torch.get_device_module(accelerator)
    return hasattr(module, "is_initialized") and module.is_initialized()  # MPS has no such call


def can_pin_in_place(device: torch.device) -> bool:
    """Whether `pin_in_place` works for the device. It does for CUDA and ROCm."""
    return hasattr(torch.get_device_module(device), "cudart")


def pin_in_place(memory: numpy.ndarray) -> None:
    """Pin an array for as long as it lives. torch's own allocator rounds up to a power of two."""
    module, address = torch.get_device_module(), memory.ctypes.data
    runtime = module.cudart()
    module.check_error(runtime.cudaHostRegister(address, memory.nbytes, 0))
    weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
