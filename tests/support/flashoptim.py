"""Runs FlashOptim without CUDA: Triton's interpreter executes the library's own kernels in NumPy.

The library's source is imported unmodified. It takes the simulated GPU for CUDA where there is one,
and otherwise the CPU.
"""

import functools
import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy
import torch
import wrapt
from torch.utils._pytree import tree_map_only

_FOLDERS = [str(Path(sys.prefix) / name) for name in ("no-deps", "no-deps-triton")]
_MAX_BLOCK = 1 << 16


@functools.cache
def load():
    """Return the package. This changes the process for good, so it is called only in ranks."""
    sys.path += _FOLDERS
    if torch.cuda.is_available() and not hasattr(torch, "sim"):
        return importlib.import_module("flashoptim")
    os.environ["TRITON_INTERPRET"] = "1"
    package = importlib.import_module("flashoptim")
    _complete_interpreter(package.optimizers)
    _replace_cuda(package.optimizers, "sim" if hasattr(torch, "sim") else "cpu")
    return package


def _complete_interpreter(module):
    """The interpreter has no libdevice, and truncates to bf16 where a GPU rounds to even."""
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    def in_fp32(function):
        def call(*args):
            arrays = [x.handle.data if isinstance(x, tl.tensor) else [x] for x in args]
            result = function(*(numpy.asarray(x, numpy.float32) for x in arrays))
            like = next(x for x in args if isinstance(x, tl.tensor))
            kind = tl.block_type(tl.float32, like.shape) if like.shape else tl.float32
            return tl.tensor(interpreter.TensorHandle(result, tl.float32), kind)

        return call

    def convert_float(values, source, target, rounding):
        assert {source, target} == {tl.float32, tl.bfloat16}
        tensor = torch.from_numpy(values.copy())
        if target == tl.float32:
            return tensor.view(torch.bfloat16).float().numpy()
        return tensor.bfloat16().view(torch.uint16).numpy()

    module.libdevice = SimpleNamespace(pow=in_fp32(numpy.power), copysign=in_fp32(numpy.copysign))
    interpreter._convert_float = convert_float
    # A CUDA build of torch has imported Triton already, so its own helpers would be compiled.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)


def _replace_cuda(module, device_type):
    class Torch(wrapt.ObjectProxy):
        cuda = SimpleNamespace(
            is_available=lambda: True,
            get_device_properties=lambda device: SimpleNamespace(multi_processor_count=1),
        )

    module.torch = Torch(torch)
    is_cuda = property(lambda tensor: tensor.device.type == device_type)
    holder = module._MaybeQuantizedTensor
    holder.set_data = mock.patch.object(torch.Tensor, "is_cuda", is_cuda)(holder.set_data)
    for name, kernel in list(vars(module).items()):
        if name.endswith("_kernel"):
            setattr(module, name, _Kernel(kernel, device_type))


class _Kernel:
    """Launches a kernel, but like CUDA only on tensors of one GPU.

    The interpreter's time goes by the number of blocks, so it gets large ones. No result depends on
    their size, which the library itself leaves to an autotuner.
    """

    def __init__(self, kernel, device_type):
        self._kernel = kernel.fn if hasattr(kernel, "configs") else kernel
        self._device_type = device_type

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            tensors = [x for x in args if isinstance(x, torch.Tensor)]
            assert all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
            (device,) = {x.device for x in tensors}
            assert device.type == self._device_type, "Triton cannot reach a CPU tensor"
            size = min(max(1 << tensors[0].numel().bit_length(), 32), _MAX_BLOCK)
            key = "BLOCK_SIZE" if "BLOCK_SIZE" in kwargs else "BLOCK_SIZE_N"
            self._kernel[grid](*args, **kwargs | {key: size})

        return launch


def live_state(optimizer):
    """A copy of each parameter's state as the kernels see it, read without any code of ours."""

    def read(value):
        if isinstance(value, torch.Tensor):
            return value.to("cpu", copy=True)
        return [read(value.kernel_tensor), read(value.kernel_scales_or_self)]

    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [{k: read(x) for k, x in optimizer.state.get(param, {}).items()} for param in params]


def assert_same(found, expected):
    found, expected = tree_map_only(torch.Tensor, torch.Tensor.cpu, (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
