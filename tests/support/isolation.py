"""Keeps one call in a pooled rank from affecting the next.

What is easy to put back is put back. After any other change, the rank is replaced. Only the
package's own lazy patches and caches stay, so a test of their first use asks for fresh ranks.
"""

import contextlib
import gc
import os
import random
import resource
import signal
import sys
import threading
import warnings
from unittest import mock

import numpy
import torch
import torch.distributed as dist

_SEED = 271828  # not one that a test would choose, so that "another seed" is another
_MAX_GROUPS = 16  # each has a thread that polls, and DTensor's caches may still refer to it
_WATCHED_MODULES = ("fsdp_lowbit_state", "support", "bitsandbytes.functional")


@contextlib.contextmanager
def undoing_changes():
    """Start a call from the libraries' defaults, and afterwards restore the process's settings."""
    reset_libraries()
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(_SEED)
    for index in range(torch.sim.device_count() if hasattr(torch, "sim") else 0):
        torch.accelerator.reset_peak_memory_stats(index)
    folder = os.getcwd()
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "argv", list(sys.argv)),
        warnings.catch_warnings(),
        torch.compiler.set_stance("force_eager"),  # or torchao would compile for each shape
    ):
        yield
    os.chdir(folder)
    gc.collect()  # the package looks through all live objects for FSDP1's flat parameters


def reset_libraries():
    """Empty the singletons of accelerate and bitsandbytes."""
    from accelerate.state import AcceleratorState, GradientState
    from bitsandbytes.optim import GlobalOptimManager

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    GlobalOptimManager.get_instance().initialize()


class ProcessState:
    """A record of what a call may change for good."""

    def __init__(self):
        self._settings, self._definitions = _settings(), _definitions()

    def changes(self):
        """Name what has changed since this record was made."""
        settings, definitions = _settings(), _definitions()
        return (
            *(name for name, value in self._settings.items() if settings[name] != value),
            *(name for name, old in self._definitions.items() if definitions.get(name) is not old),
        )


def _settings():
    import accelerate

    limits = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
    return {
        "user": os.geteuid(),
        "limits": [resource.getrlimit(limit) for limit in limits],
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "tracing": (sys.gettrace(), threading.gettrace()),
        "import path": list(sys.path),
        "Transformer Engine's stand-in": "transformer_engine" in sys.modules,
        "enable()": accelerate.Accelerator.prepare_optimizer,
        "default dtype": torch.get_default_dtype(),
        "autograd": torch.is_grad_enabled(),
        "determinism": torch.are_deterministic_algorithms_enabled(),
        "default group": dist.group.WORLD,
        "too many groups": len(dist.distributed_c10d._world.pg_map) > _MAX_GROUPS,
    }


def _definitions():
    """The functions, classes and constants of the modules that tests patch."""
    return {
        f"{module_name}.{name}": value
        for module_name, module in list(sys.modules.items())
        if module is not None and module_name.startswith(_WATCHED_MODULES)
        for name, value in vars(module).items()
        if callable(value) or name.isupper()
    }
