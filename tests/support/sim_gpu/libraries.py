"""Introduces the simulated GPU to libraries that go by a list of known devices.

Only their choice of device changes. Sharding, offloading and checkpointing stay their own.
"""

import functools
import importlib
import os
from unittest import mock

import torch
import wrapt
from torch.utils._pytree import tree_leaves, tree_map_only


def adapt(extension):
    """Each library is adapted when it is imported, or now if it has been."""
    for module, hook in {
        "accelerate": _accelerate,
        "bitsandbytes": functools.partial(_bitsandbytes, extension),
        "lightning": _lightning,
        "peft.utils.save_and_load": _peft,
        "torch.distributed._shard.sharded_tensor": _sharded_tensor,
        "torch.distributed.device_mesh": _device_mesh,
    }.items():
        wrapt.register_post_import_hook(hook, module)


def _sharded_tensor(module):
    """A rank that holds no shard asks CUDA where the tensor is."""
    current_device = mock.patch.object(torch.cuda, "current_device", torch.sim.current_device)
    ops, getter = module._SHARDED_OPS, torch.Tensor.device.__get__
    ops[getter] = current_device(ops[getter])
    module.ShardedTensor.to = current_device(module.ShardedTensor.to)


def _device_mesh(module):
    """After ``init_process_group(device_id=...)`` a mesh splits groups, which simccl cannot."""

    def split_group(split_ranks, timeout=None, **options):
        return torch.distributed.new_subgroups_by_enumeration(split_ranks, timeout)[0]

    module.split_group = split_group


def _accelerate(accelerate):
    state = accelerate.PartialState
    prepare_backend, set_device = state._prepare_backend, state.set_device

    def prepare_simccl(self, cpu=False, *args):
        if cpu or "LOCAL_RANK" not in os.environ:
            return prepare_backend(self, cpu, *args)
        return "simccl", accelerate.DistributedType.MULTI_GPU

    def set_sim_device(self):
        if self._cpu:
            return set_device(self)
        self.device = torch.device("sim", self.local_process_index)
        torch.sim.set_device(self.device)

    state._prepare_backend, state.set_device = prepare_simccl, set_sim_device
    accelerate.accelerator.is_bf16_available = lambda *args: True


def _lightning(lightning):
    """The simulated GPU takes the place of CUDA, the only device on which FSDP is allowed."""
    for package in (lightning.fabric, lightning.pytorch):
        cuda = package.accelerators.CUDAAccelerator
        cuda.is_available = staticmethod(torch.sim.is_available)
        cuda.auto_device_count = staticmethod(lambda: int(os.environ.get("WORLD_SIZE", 1)))
        cuda.parse_devices = staticmethod(lambda count: list(range(int(count))))
        cuda.get_parallel_devices = staticmethod(lambda ids: [torch.device("sim", i) for i in ids])
        cuda.setup_device = staticmethod(torch.sim.set_device)
        cuda.setup = cuda.teardown = lambda *args: None
    # With device ids, these would build DDP on a CUDA stream.
    lightning.fabric.strategies.DDPStrategy._determine_ddp_device_ids = lambda self: None
    lightning.pytorch.strategies.DDPStrategy.determine_ddp_device_ids = lambda self: None


def _peft(module):
    """safetensors loads onto the devices that it knows by name."""
    load_file = module.safe_load_file

    def load_through_the_host(path, device="cpu"):
        return {name: tensor.to(device) for name, tensor in load_file(path).items()}

    module.safe_load_file = load_through_the_host


def _bitsandbytes(extension, bnb):
    """Like CUDA's, these kernels ignore strides, and reach the paged buffers in host memory."""
    importlib.import_module("support.old_bitsandbytes")  # whose CPU kernels these then call

    def in_memory_order(tensor):
        return extension.host_view(tensor).as_strided((tensor.numel(),), (1,)).view(tensor.shape)

    def on_host(update):
        def kernel(name, grad, *args, **kwargs):
            if grad.is_sim:
                tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
                devices = {x.device for x in tensors if not getattr(x, "is_paged", False)}
                if devices != {grad.device}:
                    raise RuntimeError(f"Input tensors need to be on the same GPU: {devices}")
                call = (grad, args, kwargs)
                grad, args, kwargs = tree_map_only(torch.Tensor, in_memory_order, call)
            update(name, grad, *args, **kwargs)

        return kernel

    for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise"):
        setattr(bnb.functional, name, on_host(getattr(bnb.functional, name)))
