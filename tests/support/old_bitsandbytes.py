"""Importing this lets bitsandbytes step on the CPU, where a release has no kernels for that.

Allocation, settings and the 32-bit update are still the library's. The 8-bit update decodes,
runs the 32-bit one, and rounds to the nearest code.
"""

import os
from pathlib import Path

import torch
from bitsandbytes import functional
from torch.nn.functional import pad

BLOCK = 256
IS_NEEDED = not torch._C._dispatch_has_computed_kernel_for_dispatch_key(
    "bitsandbytes::optimizer_update_8bit_blockwise", "CPU"
)
_FAULTS = {
    ("LARS", "LARS32bit"): "has no kernel for it on any device",
    ("AdEMAMix32bit", "PagedAdEMAMix32bit"): "allocates only one of its two first moments",
    ("LAMB8bit", "LARS8bit"): "has it only with block_wise=False, for CUDA, and that is refused",
}
# The rows of the table of optimizers that are skipped, and why.
CANNOT_STEP = {
    f"bnb.{name}": f"this bitsandbytes {why}"
    for names, why in _FAULTS.items()
    for name in names
    if IS_NEEDED
}


def environment():
    """For a script of ours that steps in a process of its own."""
    tests = Path(__file__).parents[1]
    path = os.pathsep.join(map(str, (tests / "support/startup", tests)))
    return os.environ | ({"PYTHONPATH": path} if IS_NEEDED else {})


def _blocks(values, scales, size=BLOCK):
    """AdEMAMix stacks two moments, each with its own row of scales."""
    rows = values.reshape(*scales.shape[:-1], -1)
    return pad(rows, (0, -rows.shape[-1] % size)).view(*scales.shape, size)


def _unblocked(blocks, like):
    rows = blocks.flatten(-2)
    return rows[..., : like.numel() // rows.shape[:-1].numel()].reshape(like.shape)


def _decode(codes, codebook, scales):
    return _unblocked(_blocks(codebook[codes.int()], scales) * scales[..., None], codes)


def _encode(values, codes, codebook, scales, block_size=BLOCK):
    blocks = _blocks(values, scales, block_size)
    scales.copy_(blocks.abs().amax(-1))
    scaled = (blocks / scales[..., None]).nan_to_num(0)
    codes.copy_(_unblocked(torch.bucketize(scaled, (codebook[1:] + codebook[:-1]) / 2), codes))


def quantize_blockwise(values, codebook, block_size):
    """Those releases' quantizer for the CPU overwrites the codebook, and can crash the process."""
    if not (IS_NEEDED and values.is_cpu):
        return torch.ops.bitsandbytes.quantize_blockwise(values, codebook, block_size)
    codes = torch.empty_like(values, dtype=torch.uint8)
    scales = torch.empty(-(-values.numel() // block_size))
    _encode(values, codes, codebook, scales, block_size)
    return codes, scales


def _stand_in():
    update_32bit = functional.optimizer_update_32bit
    update_8bit = functional.optimizer_update_8bit_blockwise
    is_on_gpu = functional.is_on_gpu

    def any_32bit(name, g, *args, **kwargs):
        # CUDA's table of kernels has this alias, and the CPU's lacks it.
        update_32bit("adam" if name == "lamb" and g.is_cpu else name, g, *args, **kwargs)

    def cpu_8bit(
        name, g, p, state1, state2, beta1, beta2, beta3, alpha, eps, step, lr,
        qmap1, qmap2, absmax1, absmax2, weight_decay=0.0, **kwargs,
    ):  # fmt: skip
        buffers = [(state1, qmap1, absmax1), (state2, qmap2, absmax2)]
        moments = [None if buffer[0] is None else _decode(*buffer) for buffer in buffers]
        first, second = moments
        settings = (beta1, eps, step, lr, second, beta2, beta3, alpha, weight_decay)
        update_32bit(name, g, p, first, *settings, **kwargs)
        for moment, buffer in zip(moments, buffers, strict=True):
            if moment is not None:
                _encode(moment, *buffer)

    def any_8bit(name, g, *args, **kwargs):
        (cpu_8bit if g.is_cpu else update_8bit)(name, g, *args, **kwargs)

    functional.is_on_gpu = lambda tensors: tensors[0].is_cpu or is_on_gpu(tensors)
    functional.optimizer_update_32bit = any_32bit
    functional.optimizer_update_8bit_blockwise = any_8bit


if IS_NEEDED:
    _stand_in()
