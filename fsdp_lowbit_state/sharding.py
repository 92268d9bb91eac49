"""Which part of which parameter this rank holds. Nothing here communicates.

A shard is a box of a DTensor parameter. Any other parameter is taken as it looks: FSDP1 has
already cut its parameters down to this rank's flat range.
"""

import dataclasses

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

# Private, but DCP places shards with the same two names, and there is no public way to ask.
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

Box = tuple[slice, ...]


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of ``tensor``, sharing its storage."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def box(tensor: Tensor) -> Box:
    """Where ``local(tensor)`` lies in ``tensor``.

    An unpickled DTensor answers for the rank that saved it.
    """
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    sizes, offsets = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=False))


def same_shard(tensor: DTensor, param: Tensor) -> bool:
    """Whether two tensors of one shape hold the same elements here."""
    if (
        isinstance(param, DTensor)
        and tensor.device_mesh is param.device_mesh
        and tensor.placements == param.placements
    ):
        return True  # the usual case, and far quicker than finding the boxes
    return box(tensor) == box(param)


def describe(tensor: Tensor) -> str:
    return "[" + ", ".join(f"{part.start}:{part.stop}" for part in box(tensor)) + "]"


def sharded_like(param: Tensor, shard: Tensor) -> Tensor:
    """Present a contiguous ``shard`` as ``param`` is presented, leaving it on its device."""
    if not isinstance(param, DTensor):
        return shard
    # `DTensor.from_local` would move the shard to the mesh's device.
    strides = torch.empty(param.shape, device="meta").stride()
    meta = TensorMeta(param.shape, strides, shard.dtype)
    return DTensor(shard, dataclasses.replace(param._spec, tensor_meta=meta), requires_grad=False)
