"""Lets the frameworks run FSDP on the CPU, which they otherwise refuse or silently replace by DDP.

This changes torch and accelerate for good, so it is called only in processes that are ranks.
"""

import contextlib
import functools
import os

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.fsdp import FullyShardedDataParallel, _flat_param, _optim_utils


@functools.cache
def allow_fsdp_on_the_cpu():
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"

    # FSDP1's offloading of state dicts corrupts tensors that are on the CPU already.
    _flat_param.FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()
    unflatten = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)

    init = FullyShardedDataParallel.__init__
    FullyShardedDataParallel.__init__ = lambda *args, **kwargs: init(
        *args, **kwargs | {"device_id": torch.device("cpu")}
    )

    init_state = AcceleratorState.__init__

    def init_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        init_state(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self._mixed_precision)

    AcceleratorState.__init__ = init_with_fsdp
