"""Lists what this rank holds of a model, and gives its modules their state back after a load."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import CheckpointError, InvalidStateError
from fsdp_lowbit_state.optimizer import history
from fsdp_lowbit_state.optimizer.parameters import name_of_key
from fsdp_lowbit_state.packed.live import hooks
from fsdp_lowbit_state.packed.live.shards import Ranks, Shard, of_flat_parameter, of_tensor
from fsdp_lowbit_state.schema import names
from fsdp_lowbit_state.schema.names import NameIndex


class Scales(NamedTuple):
    """What decodes a 4-bit weight of bitsandbytes."""

    absmax: Shard
    fixed: list[Shard]  # what the layer saves a copy of, and cannot load


class _StateDict(NamedTuple):
    """Entries of a module's state dict, which a load may have to hand back to it."""

    module: nn.Module
    entries: dict[str, Any]
    name_of: dict[str, str]


@dataclass
class Inventory:
    shards: dict[Tensor, Shard] = field(default_factory=dict)  # by what the modules hold
    aliases: dict[str, str] = field(default_factory=dict)  # further names of tied tensors
    objects: dict[str, Any] = field(default_factory=dict)  # the modules' extra state
    live: set[Tensor] = field(default_factory=set)  # the parameters and buffers themselves
    unlisted: dict[Tensor, Shard] = field(default_factory=dict)  # parameters that hooks replace
    scales: dict[Shard, Scales] = field(default_factory=dict)  # by the shard that has the codes
    optional: set[str] = field(default_factory=set)  # names that release 0.2.0 did not save
    state_dicts: list[_StateDict] = field(default_factory=list)
    fsdp1_state_dicts: list[_StateDict] = field(default_factory=list)  # without the parameters
    fsdp1_hooked: list[_StateDict] = field(default_factory=list)  # with only what hooks add

    def add(
        self, model: nn.Module, entries: Mapping[str, Any], ranks: Ranks, prefix: str = ""
    ) -> dict[str, str]:
        """Add entries of a state dict, and return the name of each key."""
        name_of = {key: name_of_key(model, prefix + key) for key in entries}
        for key, value in entries.items():
            name = name_of[key]
            if not isinstance(value, Tensor) or key.endswith(names.EXTRA_STATE):
                self.objects[name] = value
            elif value not in self.shards:
                self.shards[value] = of_tensor(name, value, ranks)
            elif name != (first := self.shards[value].segments[0].name):
                self.aliases[name] = first
        return name_of

    def restore_module_state(self, objects: Mapping[str, Any], loaded: Container[Shard]) -> None:
        """Give the modules their extra state and what their hooks had made, and run load hooks."""

        def restored(state_dict: _StateDict) -> dict[str, Any]:
            _, entries, name_of = state_dict
            tensors = {k: v for k, v in entries.items() if name_of[k] not in self.objects}
            found = OrderedDict((k, v) for k, v in tensors.items() if self.shards[v] in loaded)
            found |= {key: objects[name] for key, name in name_of.items() if name in objects}
            vars(found).update(getattr(entries, "__dict__", {}))  # the modules' versions
            return found

        for state_dict in self.state_dicts:
            model, found = state_dict.module, restored(state_dict)
            is_live = all(isinstance(x, Tensor) and x in self.live for x in found.values())
            if not is_live or any(map(hooks.on_load, model.modules())):
                ignored = getattr(model.load_state_dict(found, strict=False), "unexpected_keys", ())
                _require_unchanged(model, {key: found[key] for key in found.keys() & ignored})
        for model, _, name_of in self.fsdp1_state_dicts:
            for key, name in name_of.items():
                if name in objects:
                    model.get_submodule(key.rpartition(".")[0]).set_extra_state(objects[name])
        for state_dict in self.fsdp1_hooked:
            with hooks.sharded_state_dicts(module := state_dict.module):
                (entries := module.state_dict()).update(restored(state_dict))
                module.load_state_dict(entries, strict=False)

    def mark_trained(self, shards: Iterable[Shard]) -> None:
        chosen = set(shards)
        history.mark_trained(tensor for tensor, shard in self.shards.items() if shard in chosen)

    def synchronize(self) -> None:
        """Finish the work that is queued, since other threads will use other streams."""
        for device in {shard.tensor.device for shard in self.shards.values()}:
            if device.type not in ("cpu", "meta"):
                torch.accelerator.synchronize(device)


def _require_unchanged(model: nn.Module, ignored: Mapping[str, Tensor]) -> None:
    """A module may save a tensor that it cannot load."""
    own = model.state_dict() if ignored else {}
    tensors = {key: saved for key, saved in ignored.items() if isinstance(saved, Tensor)}
    if changed := sorted(key for key, saved in tensors.items() if not torch.equal(own[key], saved)):
        raise InvalidStateError(
            f"The model cannot load {changed[0]!r}, and its own differs from the saved one. Build "
            "it from the base weights that it was saved with."
        )


@torch.no_grad()
def take_inventory(models: Sequence[nn.Module], group_ranks: Sequence[int]) -> Inventory:
    """List the models' tensors. Only an FSDP1 model with state-dict hooks has to communicate.

    Args:
        group_ranks: The global rank of each rank that takes part in the checkpoint.
    """
    inventory, ranks = Inventory(), Ranks(group_ranks)
    for model in models:
        if FullyShardedDataParallel.fsdp_modules(model):
            _take_fsdp1(model, inventory, ranks)
        else:
            entries = model.state_dict(keep_vars=True)
            name_of = inventory.add(model, entries, ranks)
            inventory.state_dicts.append(_StateDict(model, entries, name_of))
            for key, param in model.named_parameters():
                if param not in inventory.shards:
                    inventory.unlisted[param] = of_tensor(name_of_key(model, key), param, ranks)
        inventory.live.update(model.parameters(), model.buffers())
        _take_scales(model, inventory, ranks)

    seen: set[str] = set()
    for name, *_ in (segment for shard in inventory.shards.values() for segment in shard.segments):
        if name in seen:
            raise CheckpointError(f"Two tensors are called {name!r}. Give the parts other names.")
        seen.add(name)
    return inventory


def _take_scales(model: nn.Module, inventory: Inventory, ranks: Ranks) -> None:
    """Find the scales of bitsandbytes' 4-bit layers, which their state dicts lack once sharded."""
    layers = [
        (path, module)
        for path, module in model.named_modules()
        if type(vars(module).get("quant_state")).__name__ == "QuantState"
    ]
    if not layers:
        return
    by_name = {shard.segments[0].name: shard for shard in inventory.shards.values()}
    for path, layer in layers:
        weight: Any = getattr(layer, "weight", None)
        if (codes := inventory.shards.get(weight)) is None:
            continue
        state = getattr(weight, "quant_state", None) or layer.quant_state
        prefix, shards = f"{path}.weight.".lstrip("."), {}
        for key, value in state.as_dict(packed=True).items():
            if (shard := by_name.get(name_of_key(model, prefix + key))) is None:
                name = f"{codes.segments[0].name}.{key}"
                shard = inventory.shards.setdefault(value, of_tensor(name, value, ranks))
                inventory.optional.add(name)
            shards[key] = shard
        fixed = [shard for key, shard in shards.items() if not key.endswith("absmax")]
        inventory.scales[codes] = Scales(shards["absmax"], fixed)


def _take_fsdp1(model: nn.Module, inventory: Inventory, ranks: Ranks) -> None:
    """Add the flat parameters and the other entries of the state dict, with no gather."""
    units: dict[Any, list[str]] = {}
    for name, unit in upstream.fsdp1_units(model).items():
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
    entries = {key: x for key, x in entries.items() if not hasattr(x, "_fsdp_flattened")}
    name_of = inventory.add(model, entries, ranks)
    inventory.fsdp1_state_dicts.append(_StateDict(model, entries, name_of))

    flattened = [name for unit_names in units.values() for name in unit_names]
    for prefix, module in hooks.fsdp1_scopes(model, flattened).items():
        added = {}
        if any(map(hooks.on_save, module.modules())):
            known = NameIndex([*flattened, *inventory.aliases, *entries])
            with hooks.sharded_state_dicts(module):
                added = {
                    key: value
                    for key, value in module.state_dict().items()
                    if prefix + key not in known
                    and not (isinstance(value, DTensor) or hasattr(value, "local_shards"))
                }
        name_of = inventory.add(model, added, ranks, prefix)
        inventory.optional.update(name_of.values())
        inventory.fsdp1_hooked.append(_StateDict(module, added, name_of))
