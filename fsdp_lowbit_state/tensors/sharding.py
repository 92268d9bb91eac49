"""Which part of which parameter this rank holds. Nothing here communicates.

A shard is a box of a DTensor parameter. Any other parameter counts as whole, since FSDP1 has
already cut its parameters down to this rank's flat range.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import instances
from fsdp_lowbit_state.tensors import layout

_flat_offsets = WeakTensorKeyDictionary()


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of ``tensor``, sharing its storage."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def box(tensor: Tensor) -> layout.Box:
    """Where ``local(tensor)`` lies in ``tensor``.

    For an unpickled DTensor, this is the box of the rank that saved it.
    """
    if not isinstance(tensor, DTensor):
        return layout.whole(tensor.shape)
    sizes, offsets = upstream.local_shape_and_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tuple(range(at, at + size) for at, size in zip(offsets, sizes, strict=False))


def cut_shard(whole: Tensor, like: Tensor) -> Tensor:
    """View the part of ``whole`` that this rank holds of ``like``."""
    return whole[layout.within(box(like), layout.whole(whole.shape))]


def same_shard(tensor: DTensor, param: Tensor) -> bool:
    """Whether two tensors of one shape hold the same elements here."""
    if (
        isinstance(param, DTensor)
        and tensor.device_mesh is param.device_mesh
        and tensor.placements == param.placements
    ):
        return True  # the usual case, and far quicker than finding the boxes
    return box(tensor) == box(param)


def flat_offsets(params: Sequence[Tensor]) -> list[int] | None:
    """Where this rank's range starts in each parameter, if FSDP1 has cut any of them."""
    cut = [param for param in params if hasattr(param, "_fsdp_flattened")]
    if cut:
        upstream.FSDP1.require()
    unknown = [param for param in cut if param not in _flat_offsets]
    # An original parameter has no link to the flat one that it is part of, so we search.
    is_flat = all(hasattr(param, "_shard_param_infos") for param in unknown)
    for param in unknown if is_flat else [*unknown, *instances(torch.nn.Parameter)]:
        if hasattr(param, "_shard_param_infos"):
            _note_offsets(param)
    if not cut or any(param not in _flat_offsets for param in cut):  # `gc.freeze` hides them
        return None
    return [_flat_offsets.get(param, 0) for param in params]


def _note_offsets(flat: Any) -> None:
    starts = [info.intra_param_start_idx for info in flat._shard_param_infos]
    for param, start in zip(flat._params or (), starts, strict=False):
        _flat_offsets[param] = start or 0
    offsets = (sum(flat._numels[:at]) + x for at, x in enumerate(starts) if x is not None)
    _flat_offsets[flat] = next(offsets, sum(flat._numels))


def describe(tensor: Tensor) -> str:
    return "[" + ", ".join(f"{part.start}:{part.stop}" for part in box(tensor)) + "]"


def sharded_like(param: Tensor, shard: Tensor) -> Tensor:
    """Wrap ``shard`` in a DTensor if ``param`` is one, without moving it."""
    if not isinstance(param, DTensor):
        return shard
    # `DTensor.from_local` would move the shard to the mesh's device.
    strides = torch.empty(param.shape, device="meta").stride()
    meta = upstream.tensor_meta(param.shape, strides, shard.dtype)
    return DTensor(shard, dataclasses.replace(param._spec, tensor_meta=meta), requires_grad=False)


def outline(like: Tensor, shape: torch.Size, placements: Sequence[Any]) -> Tensor:
    """A meta tensor of ``shape``. If ``like`` is a DTensor, it is placed on the same mesh."""
    whole = torch.empty(shape, device="meta")
    if not isinstance(like, DTensor):
        return whole
    sizes, _ = upstream.local_shape_and_offset(shape, like.device_mesh, placements)
    meta = upstream.tensor_meta(shape, whole.stride(), whole.dtype)
    spec = type(like._spec)(like.device_mesh, tuple(placements), meta)
    return DTensor(whole.new_empty(sizes), spec, requires_grad=False)
