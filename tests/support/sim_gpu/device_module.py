"""``torch.sim``, the counterpart of ``torch.cuda``."""

import contextlib
import types

import torch
from torch import accelerator


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return accelerator.current_device_index() if index is None else index


def _do_nothing(*args, **kwargs):
    pass


def _check_error(code):
    if code:
        raise RuntimeError(f"the runtime returned error {code}")


def create(extension):
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: int(not extension.pin(address, size)),
        cudaHostUnregister=lambda address: int(not extension.unpin(address)),
    )
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        # Without this, torch 2.9 never counts the device as started, and `synchronize` skips it.
        _lazy_init=_do_nothing,
        device_count=lambda: extension.DEVICES,
        current_device=accelerator.current_device_index,
        set_device=lambda device: accelerator.set_device_index(_index(device)),
        device=lambda device: accelerator.device_index(_index(device)),
        Stream=torch.Stream,
        Event=torch.Event,
        current_stream=accelerator.current_stream,
        default_stream=accelerator.current_stream,
        stream=contextlib.nullcontext,
        synchronize=accelerator.synchronize,
        empty_cache=_do_nothing,
        cudart=lambda: runtime,
        check_error=_check_error,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Kernels draw from the CPU's generator, which callers seed, save and restore anyway.
        _is_in_bad_fork=lambda: False,
        manual_seed=_do_nothing,
        manual_seed_all=_do_nothing,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=_do_nothing,
    )
    return module
