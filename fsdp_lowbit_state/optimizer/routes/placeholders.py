"""Empty tensors for ``dcp.load`` to fill, made from a checkpoint's metadata."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import BytesStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.tensor import DTensor

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.further import bundles
from fsdp_lowbit_state.optimizer import attach, parameters, templates
from fsdp_lowbit_state.schema import flashoptim, names
from fsdp_lowbit_state.tensors import sharding

KeyPath = tuple[Any, ...]
Items = Mapping[KeyPath, Any]  # DCP's metadata for each value of a tree, by its path in that tree


class Unsaved(BytesStorageMetadata):
    """Marks a key that a reader can fill if a template has it, but that is never added to one."""


def tree(items: Items) -> dict[Any, Any]:
    """A tree with the saved paths, in which tensors are whole and on the host."""
    root: dict[Any, Any] = {}
    for path, item in items.items():
        upstream.set_element(root, path, _whole(item))
    return root


def _whole(item: Any) -> Tensor | None:
    if not isinstance(item, TensorStorageMetadata):
        return None
    return torch.empty(item.size, dtype=item.properties.dtype, device="cpu")


class EntryMaker:
    """Makes the entries of one optimizer's parameters, sharded as its state dict would be."""

    def __init__(self, origin: templates.Origin) -> None:
        self._origin = origin
        self._is_portable = attach.is_portable(origin.optimizer)
        algorithm = attach.adapter_of(origin.optimizer).algorithm
        self._unused = {  # moments that a load would skip
            slot.param: algorithm.accepted - {*algorithm.moment_names(slot.group)}
            for slot in (slots(origin.optimizer) if self._is_portable else ())
        }

    def make(self, name: str, param: Tensor, items: Items) -> dict[Any, Any]:
        entry: dict[Any, Any] = {}
        has_bundle = any(bundles.parse_key(path[0]) for path in items)
        for path, item in items.items():
            if path[0] in self._unused.get(param, ()):
                continue
            if bundles.parse_key(path[0]):
                own = (bundles.shard_of(param), self._shard_of_all)
                if self._origin.is_full or bundles.is_needed(path[0], *own):
                    entry[path[0]] = _whole(item)
                continue
            is_shaped = isinstance(item, TensorStorageMetadata) and len(item.size) > 0
            value = self._tensor(name, param, path, item, has_bundle) if is_shaped else _whole(item)
            upstream.set_element(entry, path, value)
        return entry

    def live_containers(self, param: Tensor, items: Items) -> dict[str, Any]:
        """The live lists and dicts that have just the saved tensors' paths and shapes.

        They know what DCP does not record: the types of the keys, and the tensors' strides.
        """
        if self._origin.is_full or self._is_portable or bundles.is_flat_shard(param):
            return {}
        found = {}
        for field, value in self._origin.optimizer.state.get(param, {}).items():
            if type(value) in (dict, list):
                saved = {
                    tuple(map(str, path[1:])): getattr(item, "size", None)
                    for path, item in items.items()
                    if path[0] == field
                }
                pairs = value.items() if isinstance(value, dict) else enumerate(value)
                if saved == {(str(key),): getattr(x, "shape", None) for key, x in pairs}:
                    found[field] = value.copy()
        return found

    @functools.cached_property
    def _units(self) -> dict[str, Any]:
        model = self._origin.model
        units = {} if model is None else parameters.fsdp1_units(model)
        return {names.without_inner_wrappers(name): unit.state for name, unit in units.items()}

    @functools.cached_property
    def _shard_of_all(self) -> str:
        return bundles.shard_of_all(slot.param for slot in slots(self._origin.optimizer))

    def _tensor(
        self, name: str, param: Tensor, path: KeyPath, item: TensorStorageMetadata, has_bundle: bool
    ) -> Any:
        dtype = item.properties.dtype
        if self._is_portable and flashoptim.is_native_field(path[0]):
            if path[0] != flashoptim.ERROR_BITS:
                return self._flashoptim_blocks(name, param, item)
        elif self._is_portable and dtype.is_floating_point:
            dtype = torch.promote_types(dtype, torch.float32)  # torchao's moments may claim bf16
        if self._origin.is_full:
            return torch.empty(item.size, dtype=dtype, device="cpu")

        like = sharding_example(self._origin.optimizer, param, path, item.size)
        if isinstance(like, DTensor):
            shard = torch.empty(like.to_local().shape, dtype=dtype, device="cpu")
            return sharding.sharded_like(like, shard)
        # With a bundle, the tensor is read whole, and the load then cuts it.
        if like is None and isinstance(param, DTensor) and len(item.chunks) > 1 and not has_bundle:
            raise InvalidStateError(
                f"{path[0]!r} of parameter {name!r} was saved in shards, with the shape "
                f"{list(item.size)}, and the optimizer has no state that shows how to shard it. "
                "Take the template from get_state_dict, or after a first step."
            )

        fsdp = self._units.get(name)
        if fsdp is None or fsdp.sharding_strategy == ShardingStrategy.NO_SHARD:
            return torch.empty(item.size, dtype=dtype, device="cpu")
        # As FSDP1 cuts its sharded state dicts. Only this rank's chunk is allocated.
        whole = torch.empty((), dtype=dtype, device=fsdp.compute_device).expand(item.size)
        place = (fsdp.rank, fsdp.world_size, fsdp._device_handle.device_count(), fsdp.process_group)
        return upstream.fsdp1_chunk(whole, *place).cpu()

    def _flashoptim_blocks(self, name: str, param: Tensor, item: TensorStorageMetadata) -> Any:
        """FlashOptim's own codes or scales. Its blocks can be cut only where they were before."""
        if name in self._units and not self._origin.is_full:
            raise InvalidStateError(
                f"The state of parameter {name!r} is FlashOptim's own codes and scales, which "
                "FSDP1 cannot shard. Run `fsdp-lowbit-state convert --to dcp` on the checkpoint."
            )
        shards, dtype = len(item.chunks), item.properties.dtype
        is_cut_alike = shards == flashoptim.shard_count(param) and not self._origin.is_full
        if not (isinstance(param, DTensor) and is_cut_alike and flashoptim.is_cut_by_rows(param)):
            whole = torch.empty(item.size, dtype=dtype, device="cpu")
            flashoptim.saved_shard_counts[whole] = {shards}
            return whole
        shard = torch.empty(item.chunks[0].sizes, dtype=dtype, device="cpu")
        return DTensor.from_local(shard, param.device_mesh, param.placements)


def sharding_example(optimizer: Any, param: Any, path: KeyPath, shape: torch.Size) -> Tensor | None:
    """Find a live tensor that shows how to shard a saved one: the same field, or the parameter."""
    if path and bundles.parse_key(path[0]):
        return None
    live = getattr(optimizer, "state", {}).get(param, {})
    for key in path:
        if isinstance(live, list | tuple):
            live = dict(enumerate(live))
        live = live.get(key) if isinstance(live, Mapping) else None
    candidates = [param] if attach.is_portable(optimizer) else [live, param]
    return next((x for x in candidates if isinstance(x, Tensor) and x.shape == shape), None)


def saved_under(root: KeyPath, metadata: Metadata) -> Items:
    """What a checkpoint holds under ``root``, by the rest of each path."""
    start, depth = [str(part) for part in root], len(root)
    return {
        tuple(path[depth:]): metadata.state_dict_metadata[key]
        for key, path in metadata.planner_data.items()
        if len(path) > depth
        and [str(part) for part in path[:depth]] == start
        and not isinstance(metadata.state_dict_metadata.get(key, Unsaved()), Unsaved)
    }


def section(items: Items, key: str) -> Mapping[Any, Items]:
    """The items of each parameter in ``state``, or of each group in ``param_groups``."""
    found: dict[Any, dict[KeyPath, Any]] = {}
    for path, item in items.items():
        if path[0] == key and len(path) > 1:
            found.setdefault(path[1], {})[path[2:]] = item
    return found
