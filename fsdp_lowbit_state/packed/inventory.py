"""Lists what this rank has been asked to save or load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._optim_utils import _get_fqn_to_fsdp_param_info
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fsdp_lowbit_state import names
from fsdp_lowbit_state.errors import CheckpointError, InvalidStateError
from fsdp_lowbit_state.packed.shards import Ranks, Shard, of_flat_parameter, of_tensor


@dataclass
class Inventory:
    shards: dict[Tensor, Shard] = field(default_factory=dict)  # by what the modules hold
    aliases: dict[str, str] = field(default_factory=dict)  # further names of tied tensors
    objects: dict[str, Any] = field(default_factory=dict)  # the modules' extra state
    live: set[Tensor] = field(default_factory=set)  # the parameters and buffers themselves
    _entries: list[tuple[nn.Module, dict[str, Any], dict[str, str]]] = field(default_factory=list)

    def hand_back(self, objects: Mapping[str, Any], loaded: Sequence[Shard]) -> None:
        """Give the modules their extra state, and the tensors that their hooks had made."""
        filled = set(loaded)
        for model, entries, name_of in self._entries:
            state = {key: objects[name] for key, name in name_of.items() if name in objects}
            if FullyShardedDataParallel.fsdp_modules(model):
                for key, value in state.items():
                    model.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
                continue
            tensors = {
                k: v for k, v in entries.items() if k not in state and self.shards[v] in filled
            }
            if state or not self.live.issuperset(tensors.values()):
                ignored = model.load_state_dict(tensors | state, strict=False).unexpected_keys
                _require_unchanged(model, {key: tensors[key] for key in tensors.keys() & ignored})

    def synchronize(self) -> None:
        """Finish the work that is queued, since other threads will use other streams."""
        for device in {shard.tensor.device for shard in self.shards.values()}:
            if device.type == "cuda":
                torch.cuda.synchronize(device)


def _require_unchanged(model: nn.Module, ignored: Mapping[str, Tensor]) -> None:
    """A module may save what it cannot load, as bitsandbytes' 4-bit layers do."""
    own = model.state_dict() if ignored else {}
    if changed := sorted(key for key, saved in ignored.items() if not torch.equal(own[key], saved)):
        raise InvalidStateError(
            f"The model cannot load {changed[0]!r}, and its own differs from the saved one. Build "
            "it from the base weights that it was saved with."
        )


class State(NamedTuple):
    """The arguments of a save or a load, taken apart."""

    inventory: Inventory
    weights: list[Shard]
    optimizers: list[Any]
    objects: dict[str, dict[str, Any]]  # by kind: the modules' own, extra, and per_rank
    world_size: int

    @classmethod
    def of(
        cls,
        model: Any,
        optimizer: Any,
        extra: Any,
        per_rank: Any,
        weights: str,
        ranks: Sequence[int],
    ) -> "State":
        models = list(model) if isinstance(model, list | tuple) else [model]
        if wrong := [type(part).__name__ for part in models if not isinstance(part, nn.Module)]:
            raise CheckpointError(f"Expected a torch.nn.Module as the model, but got a {wrong[0]}.")
        if weights not in ("all", "trainable", "none"):
            raise CheckpointError(f"weights must be 'all', 'trainable' or 'none', not {weights!r}.")
        inventory = take(models, ranks)
        shards = [
            shard
            for tensor, shard in inventory.shards.items()
            if weights == "all"
            or (
                weights == "trainable"
                and (tensor.requires_grad if shard.is_parameter else tensor in inventory.live)
            )
        ]
        for shard in shards:
            _require_plain(shard.segments[0].name, shard.tensor)
        objects = {"module": {} if weights == "none" else inventory.objects}
        objects |= {"extra": dict(extra or {}), "per_rank": dict(per_rank or {})}
        if wrong := [
            key for given in objects.values() for key in given if not isinstance(key, str)
        ]:
            raise CheckpointError(
                f"The keys of extra and per_rank are strings, unlike {wrong[0]!r}."
            )
        several = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = [one for one in several if one is not None]
        return cls(inventory, shards, optimizers, objects, len(ranks))


@torch.no_grad()
def take(models: Sequence[nn.Module], group_ranks: Sequence[int]) -> Inventory:
    """List the models' tensors, without communicating.

    Args:
        group_ranks: The global rank of each rank that takes part in the checkpoint.
    """
    inventory, ranks = Inventory(), Ranks(group_ranks)
    for model in models:
        if FullyShardedDataParallel.fsdp_modules(model):
            entries = _take_fsdp1(model, inventory, ranks)
        else:
            entries = model.state_dict(keep_vars=True)
        inventory.live.update(model.parameters(), model.buffers())
        name_of = {key: names.of_key(model, key) for key in entries}
        inventory._entries.append((model, entries, name_of))
        for key, value in entries.items():
            name = name_of[key]
            if not isinstance(value, Tensor) or key.endswith(names.EXTRA_STATE):
                inventory.objects[name] = value
            elif value not in inventory.shards:
                inventory.shards[value] = of_tensor(name, value, ranks)
            elif name != (first := inventory.shards[value].segments[0].name):
                inventory.aliases[name] = first

    seen: set[str] = set()
    for name, *_ in (segment for shard in inventory.shards.values() for segment in shard.segments):
        if name in seen:
            raise CheckpointError(f"Two tensors are called {name!r}. Give the parts other names.")
        seen.add(name)
    return inventory


def _require_plain(name: str, tensor: Tensor) -> None:
    if is_traceable_wrapper_subclass(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise CheckpointError(
            f"{name!r} is a {type(tensor).__name__} with layout {tensor.layout} on "
            f"{tensor.device}. A packed checkpoint holds only dense, materialized, plain tensors."
        )


def _take_fsdp1(model: nn.Module, inventory: Inventory, ranks: Ranks) -> dict[str, Any]:
    """Add the flat parameters, and return the other entries of the state dict, with no gather."""
    units: dict[Any, list[str]] = {}
    for name, unit in _get_fqn_to_fsdp_param_info(model).items():
        units.setdefault(unit.handle, []).append(name)
    for handle, unit_names in units.items():
        inventory.shards.update(of_flat_parameter(handle, unit_names, ranks))
        prefix = unit_names[0].removesuffix(handle.flat_param._fqns[0])
        for tie in handle.flat_param._shared_param_infos:
            alias, first = (
                names.without_inner_wrappers(prefix + ".".join(filter(None, path)))
                for path in (
                    (tie.module_name, tie.param_name),
                    (tie.prim_module_name, tie.prim_param_name),
                )
            )
            inventory.aliases[alias] = first

    entries: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, FullyShardedDataParallel):
            module._save_to_state_dict(entries, f"{path}." if path else "", keep_vars=True)
    return {key: value for key, value in entries.items() if not hasattr(value, "_fsdp_flattened")}
