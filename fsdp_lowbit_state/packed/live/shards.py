"""Finds which pieces of the model's tensors this rank holds, and which ranks hold the rest."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.schema import names
from fsdp_lowbit_state.tensors import sharding
from fsdp_lowbit_state.tensors.layout import Box, Flat, Grid, Layout, Shape, numel


class Segment(NamedTuple):
    """This rank's piece of a named tensor."""

    name: str
    shape: Shape
    layout: Layout
    start: int = 0  # where it begins in the shard


@dataclass(frozen=True, eq=False)
class Shard:
    """One local tensor of the model. It has several segments if it is a flat parameter."""

    tensor: Tensor
    segments: tuple[Segment, ...]
    piece: int  # the index of this rank's piece in each segment's layout
    ranks: tuple[int, ...]  # the rank that holds each piece of this replica
    topology: str  # for people to read
    is_parameter: bool = True

    @property
    def name(self) -> str:
        return self.segments[0].name

    def boxes(self, segment: Segment) -> list[Box]:
        return segment.layout.boxes(segment.shape, self.piece)


class RankMap:
    """Translates global ranks into ranks of the group that saves or loads."""

    def __init__(self, group_ranks: Sequence[int]) -> None:
        self._index = {rank: index for index, rank in enumerate(group_ranks)}
        self.own = self._index[dist.get_rank()] if dist.is_initialized() else 0
        self.only_own: tuple[int, ...] = (self.own,)  # the holders of an unsharded tensor
        self.of_mesh = functools.cache(self._of_mesh)

    def of(self, ranks: Sequence[int]) -> tuple[int, ...]:
        if outside := [rank for rank in ranks if rank not in self._index]:
            raise CheckpointError(
                f"The model has shards on rank {outside[0]}, which is not in the process_group."
            )
        return tuple(self._index[rank] for rank in ranks)

    def _of_mesh(self, mesh: Any, dims: tuple[int, ...]) -> tuple[int, ...]:
        """The ranks whose coordinates differ from ours only in ``dims``, in row-major order."""
        where = [slice(None) if d in dims else at for d, at in enumerate(mesh.get_coordinate())]
        order = [sorted(dims).index(dim) for dim in dims]
        return self.of(mesh.mesh[tuple(where)].permute(order).flatten().tolist())


def of_tensor(name: str, value: Tensor, ranks: RankMap) -> Shard:
    layout, holders, topology = Grid(), ranks.only_own, "whole"
    if isinstance(value, DTensor):
        layout, holders = _grid(name, value, ranks)
        topology = _describe(value.placements, value.device_mesh.shape)
    segments, local = (Segment(name, tuple(value.shape), layout),), _detached(_local(value))
    piece, is_parameter = holders.index(ranks.own), isinstance(value, nn.Parameter)
    return Shard(local, segments, piece, holders, topology, is_parameter)


def _grid(name: str, value: DTensor, ranks: RankMap) -> tuple[Grid, tuple[int, ...]]:
    """How a DTensor is cut, and the rank that holds each piece of this replica."""
    mesh, placements = value.device_mesh, value.placements
    cuts: dict[int, Any] = {d: p for d, p in enumerate(placements) if not isinstance(p, Replicate)}
    if mesh.get_coordinate() is not None and all(hasattr(cut, "dim") for cut in cuts.values()):
        # A `split_factor` marks the cut that FSDP2 makes after tensor parallelism has cut.
        dims = tuple(sorted(cuts, key=lambda d: hasattr(cuts[d], "split_factor")))
        grid = Grid(tuple((cuts[d].dim % value.ndim, mesh.size(d)) for d in dims))
        holders = ranks.of_mesh(mesh, dims)
        boxes = grid.boxes(tuple(value.shape), holders.index(ranks.own))
        is_plain = not any(hasattr(cut, "split_factor") for cut in cuts.values())
        if sum(map(numel, boxes)) == _local(value).numel() and (
            is_plain or boxes in ([], [sharding.box(value)])
        ):
            return grid, holders
    raise CheckpointError(
        f"{name!r} is placed as {placements} on {mesh}, which does not give this rank one box of "
        "it. Redistribute it to Shard and Replicate placements."
    )


@functools.lru_cache(maxsize=32)
def _describe(placements: Any, mesh_shape: Shape) -> str:
    return f"DTensor {list(placements)} on a mesh of {list(mesh_shape)}"


def is_opaque(tensor: Tensor) -> bool:
    """Whether a tensor is sparse, or is a subclass that wraps other tensors."""
    return hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided


def _local(tensor: Tensor) -> Tensor:
    """`to_local` may return a view, which for a wrapper is another object, or is not supported."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _detached(tensor: Tensor) -> Tensor:
    return tensor if is_opaque(tensor) else tensor.detach().as_subclass(Tensor)


def _reshard(handle: Any) -> None:
    """Leave an FSDP1 unit with one copy of its weights, as it has after a backward pass.

    Otherwise a load would fill one copy, and training would continue from the other copy.
    """
    flat = handle.flat_param
    # A forward pass alone can leave gathered weights, which the next pass would use.
    is_gathered = handle.uses_sharded_strategy and not handle.needs_unshard()
    # CPU offload makes `_local_shard` a pinned copy, and `Module.to` replaces only the parameter.
    if is_gathered or flat.data_ptr() != flat._local_shard.data_ptr():
        handle.reshard(is_gathered)


def of_flat_parameter(
    handle: Any, unit_names: list[str], ranks: RankMap
) -> Iterator[tuple[Tensor, Shard]]:
    flat, holders = handle.flat_param, ranks.only_own
    if handle._fsdp_extension is not None:
        raise CheckpointError("FSDP1 with tensor parallelism is not supported. Use FSDP2 for that.")
    if handle.uses_sharded_strategy:
        holders = ranks.of(dist.get_process_group_ranks(handle.process_group))
    _reshard(handle)
    piece, size = holders.index(ranks.own), flat._local_shard.numel()

    starts = itertools.accumulate(flat._numels_with_padding, initial=0)
    offsets = list(itertools.compress(starts, (not padding for padding in flat._is_padding_mask)))
    segments = [
        Segment(names.without_inner_wrappers(name), tuple(shape), Flat(offset, size, len(holders)))
        for name, shape, offset in zip(unit_names, flat._shapes, offsets, strict=True)
    ]
    topology = f"FSDP1 in {len(holders)} shards, use_orig_params={handle._use_orig_params}"
    if handle._use_orig_params:
        for param, segment in zip(flat._params, segments, strict=True):
            yield param, Shard(_detached(param), (segment,), piece, holders, topology)
    else:
        placed = tuple(
            segment._replace(start=max(offset - piece * size, 0))
            for segment, offset in zip(segments, offsets, strict=True)
        )
        yield flat, Shard(flat._local_shard.detach(), placed, piece, holders, topology)
