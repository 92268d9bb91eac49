"""Tensor subclasses that wrap other tensors, such as torchao's, alone or inside a DTensor.

Note [Sharding inner tensors]
A DTensor says how its wrapper is cut, but not how the inner tensors are. An inner tensor counts as
cut wherever its size is in proportion to the shard's, and as replicated otherwise. A wrong guess
does no harm. If a tensor is not really cut, another layout derives another shape for it. If it is
not really replicated, the save finds that the replicas differ, and keeps each rank's version. In
both cases the same layout loads exactly, and `checks` refuses any other.
"""

import dataclasses
import enum
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.packed.format.datafile import DTYPE_NAMES
from fsdp_lowbit_state.packed.live.quantized import weight as weights
from fsdp_lowbit_state.packed.live.quantized.weight import QuantizedWeight
from fsdp_lowbit_state.packed.live.shards import RankMap, Segment, Shard, of_tensor
from fsdp_lowbit_state.tensors.layout import Grid

DESCRIPTION = ".quantization"  # follows the weight's name
_SCALAR = bool | int | float | str | None

# These hold the weight itself, and quantize it only on its way into a matmul or an all-gather.
_TRAINING_WRAPPERS = {
    "BitNetTrainingLinearWeight",
    "Int8MixedPrecisionTrainingLinearWeight",
    "TrainingWeightWrapperBaseTensor",
    "WeightWithDynamicFloat8CastTensor",
}
# NF4's inner tensors are all flat, so their shapes do not tell which of them are cut.
_CUT_WITH_ROWS = {"NF4Tensor": ("quantized_data", "quantized_scalers", "quantization_factor")}


def is_wrapper(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not isinstance(tensor, DTensor)
    return is_dense and hasattr(tensor, "__tensor_flatten__")


def is_training_wrapper(tensor: Tensor) -> bool:
    return is_wrapper(tensor) and any(
        x.__name__ in _TRAINING_WRAPPERS for x in type(tensor).__mro__
    )


def unwrapped(shard: Shard) -> Shard:
    """A training wrapper's weight as a plain tensor, which therefore loads with or without one."""
    upstream.FLOAT8_TRAINING.require()
    wrapper: Any = shard.tensor
    inner = getattr(wrapper, wrapper.__tensor_flatten__()[0][0])
    return dataclasses.replace(shard, tensor=inner.detach())


def drop_cached_scale(wrapper: Any) -> None:
    """A scale of the old weight is wrong. Without one, the next all-gather computes it."""
    if hasattr(wrapper, "_precomputed_scale"):
        wrapper._precomputed_scale = None


def drop_gathered_wrappers(models: Sequence[nn.Module]) -> None:
    """Have FSDP2 make its gathered wrappers again, if it offloads to the CPU.

    They keep their own copies of the inner tensors that are not gathered, such as NF4's mean.
    """
    for module in nn.ModuleList(models).modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
            for param in (param for group in groups if group for param in group.fsdp_params):
                if param.offload_to_cpu and is_wrapper(param.sharded_param._local_tensor):
                    vars(param).pop("_unsharded_param", None)


class WrappedWeight(QuantizedWeight):
    """A weight whose parts are its inner tensors, named as in torchao's safetensors files.

    Args:
        value: The wrapper, or a DTensor of it.
        outer: The shard of ``value``.
    """

    def __init__(self, value: Tensor, outer: Shard, ranks: RankMap) -> None:
        upstream.OFFLOADED_WRAPPERS.require()
        self.name, self.parts, self._ranks = outer.name, {}, ranks
        self.settings = {"format": type(outer.tensor).__name__, "shape": list(value.shape)}
        module, dot, attribute = outer.name.rpartition(".")
        self._add_parts(outer, f"{module}{dot}_{attribute}_", "")
        self.settings["sharding"] = _sharding(value)
        self.description = weights.padded(json.dumps(self.settings).encode())
        self.parts[self.description] = of_tensor(self.name + DESCRIPTION, self.description, ranks)

    def _add_parts(self, outer: Shard, stem: str, path: str) -> None:
        """Add a wrapper's inner tensors. ``path`` leads to it, if it is inside another wrapper."""
        wrapper: Any = outer.tensor
        attributes, context = wrapper.__tensor_flatten__()
        self.settings[f"{path}inner tensors"] = sorted(attributes)
        self.settings |= {path + key: value for key, value in _context_settings(outer, context)}
        for attribute in attributes:
            inner, key = getattr(wrapper, attribute), path + attribute
            if not isinstance(inner, Tensor):
                continue
            if isinstance(inner, DTensor):
                shard = of_tensor(stem + key, inner, self._ranks)
            else:
                shard = _inner_shard(outer, stem + key, attribute, inner, self._ranks)
            if is_wrapper(shard.tensor):
                self.settings[f"{key}_format"] = type(shard.tensor).__name__
                self._add_parts(shard, stem, f"{key}_")
            else:
                self.settings[f"{key}.dtype"] = weights.dtype_name(inner.dtype)
                tensor, is_parameter = _storable(shard.tensor), outer.is_parameter
                self.parts[inner] = dataclasses.replace(
                    shard, tensor=tensor, is_parameter=is_parameter
                )


def _storable(tensor: Tensor) -> Tensor:
    """View the narrow dtypes that safetensors lacks, such as that of MX scales, as bytes."""
    is_unknown = tensor.dtype not in DTYPE_NAMES and tensor.itemsize == 1
    return tensor.detach().view(torch.uint8) if is_unknown else tensor.detach()


def _inner_shard(outer: Shard, name: str, attribute: str, inner: Tensor, ranks: RankMap) -> Shard:
    """Find which piece of a whole inner tensor this is. See Note [Sharding inner tensors]."""
    _, outer_shape, grid, _ = outer.segments[0]
    assert isinstance(grid, Grid)  # FSDP1 cannot flatten a wrapper
    shape, followed = list(inner.shape), set()
    for dim in {dim for dim, _ in grid.cuts}:
        count = math.prod(parts for own, parts in grid.cuts if own == dim)
        if size := _whole_size(outer.tensor, attribute, inner, dim, outer_shape[dim], count):
            shape[dim] = size
            followed.add(dim)

    cuts, holders = tuple(cut for cut in grid.cuts if cut[0] in followed), outer.ranks
    if cuts != grid.cuts:
        mesh = torch.tensor(outer.ranks, device="cpu").view([parts for _, parts in grid.cuts])
        own = zip(grid.cuts, (mesh == ranks.own).nonzero()[0].tolist(), strict=True)
        where = tuple(slice(None) if cut in cuts else at for cut, at in own)
        holders = tuple(mesh[where].flatten().tolist())
    segment, piece = Segment(name, tuple(shape), Grid(cuts)), holders.index(ranks.own)
    return dataclasses.replace(outer, tensor=inner, segments=(segment,), piece=piece, ranks=holders)


def _whole_size(
    wrapper: Tensor, attribute: str, inner: Tensor, dim: int, size: int, count: int
) -> int | None:
    """An inner tensor's size before ``count`` ranks shared ``size``, or None if it is not cut."""
    if (listed := _CUT_WITH_ROWS.get(type(wrapper).__name__)) is not None:
        return len(inner) * count if attribute in listed and dim == 0 else None
    has_same_dims = inner.dim() == wrapper.dim()
    if not (has_same_dims or (inner.dim() and dim == 0)):
        return None
    if inner.size(dim) == wrapper.size(dim):  # one element for each row, or each column
        return size
    has_blocks = has_same_dims and inner.size(dim) > 1 and wrapper.size(dim) % inner.size(dim) == 0
    return inner.size(dim) * count if has_blocks and size % count == 0 else None


def _sharding(value: Tensor) -> list[list[int | None]]:
    """For each dimension of the mesh, its size and the dimension of the tensor that it cuts."""
    if not isinstance(value, DTensor):
        return []
    pairs = zip(value.device_mesh.shape, value.placements, strict=True)
    return [[size, getattr(placement, "dim", None)] for size, placement in pairs]


def _context_settings(outer: Shard, context: Any) -> Iterator[tuple[str, Any]]:
    """What `__tensor_flatten__` returns beside the tensors, without what sharding changes."""
    items = context.items() if isinstance(context, dict) else [("context", context)]
    local, whole = outer.tensor.shape, outer.segments[0].shape
    for key, value in items:
        if key == "block_size" and isinstance(value, list | tuple) and len(value) == len(whole):
            # A block that spans the shard, such as a row, stands for one that spans the tensor.
            sides = zip(value, local, whole, strict=True)
            value = [size if 1 < block == own else block for block, own, size in sides]
        if key not in ("shape", "tensor_meta"):
            yield str(key), _to_json(value)


def _to_json(value: Any) -> Any:
    """Describe a setting. It is only ever compared, so this need not be reversible."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, torch.Size | torch.device):  # these depend on the rank
        return None
    if isinstance(value, torch.dtype):
        return weights.dtype_name(value)
    if isinstance(value, Tensor):
        return _to_json(value.tolist())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, _SCALAR):
        return value
    if name := getattr(value, "__qualname__", None):  # a class or a function
        return name
    attributes = getattr(value, "__dict__", {}).items()
    scalars = {key: x for key, x in attributes if isinstance(x, _SCALAR) and key[0] != "_"}
    return [type(value).__name__, _to_json(scalars)]
