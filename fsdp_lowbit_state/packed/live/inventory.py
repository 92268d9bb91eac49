"""Lists what this rank holds of a model, and restores its modules' own state after a load."""

from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Mapping, Sequence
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
from fsdp_lowbit_state.packed.live.quantized import bitsandbytes, subclasses
from fsdp_lowbit_state.packed.live.quantized.weight import QuantizedWeight
from fsdp_lowbit_state.packed.live.shards import RankMap, Shard, of_flat_parameter, of_tensor
from fsdp_lowbit_state.schema import names


class _StateDict(NamedTuple):
    """Entries of a module's state dict, which a load may have to pass to ``load_state_dict``."""

    module: nn.Module
    entries: dict[str, Any]
    name_of: dict[str, str]  # each key's name in the checkpoint


class Inventory:
    """The models' tensors and extra state. Only an FSDP1 model with hooks needs to communicate."""

    @torch.no_grad()
    def __init__(self, models: Sequence[nn.Module], ranks: RankMap) -> None:
        self.shards: dict[Tensor, Shard] = {}  # by the tensor in the state dict
        self.unlisted: dict[Tensor, Shard] = {}  # the wrappers, and parameters that hooks remove
        self.live: set[Tensor] = set()  # the parameters and buffers, unlike tensors that hooks make
        self.aliases: dict[str, str] = {}  # the other names of tied tensors
        self.objects: dict[str, Any] = {}  # the modules' extra state
        self.optional: set[str] = set()  # names that release 0.2.0 did not save
        self.quantized: dict[str, QuantizedWeight] = {}  # see Note [Quantized weights]
        self.owners: dict[Tensor, Tensor] = {}  # the weight that each part in `shards` belongs to
        self._descriptions: dict[Tensor, Tensor] = {}  # by weight
        self._training_wrappers: dict[Tensor, Tensor] = {}  # by the tensor in the state dict
        self._models = models
        self._ranks = ranks
        self._state_dicts: list[_StateDict] = []
        self._fsdp1_state_dicts: list[_StateDict] = []  # without the parameters
        self._fsdp1_hook_entries: list[_StateDict] = []  # with only the entries that hooks add

        for model in models:
            quantized_layers = list(bitsandbytes.find(model))
            with bitsandbytes.plain_state_dicts([model]):
                if FullyShardedDataParallel.fsdp_modules(model):
                    self._add_fsdp1(model)
                else:
                    self._add_state_dict(model)
            self.live.update(model.parameters(), model.buffers())
            if quantized_layers:
                self._add_bitsandbytes(model, quantized_layers)

        counts = Counter(part.name for shard in self.shards.values() for part in shard.segments)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise _repeated_error(repeated[0])

    def _add_state_dict(self, model: nn.Module) -> None:
        entries = model.state_dict(keep_vars=True)
        self._state_dicts.append(_StateDict(model, entries, self._add(model, entries)))
        for key, param in model.named_parameters():
            if param not in self.shards and param not in self.unlisted:
                self.unlisted[param] = of_tensor(name_of_key(model, key), param, self._ranks)

    def _add(self, model: nn.Module, entries: dict[str, Any], prefix: str = "") -> dict[str, str]:
        """Add entries of a state dict, and return the name of each key."""
        name_of = {key: name_of_key(model, prefix + key) for key in entries}
        for key, value in entries.items():
            name = name_of[key]
            if not isinstance(value, Tensor) or key.endswith(names.EXTRA_STATE):
                self.objects[name] = value
            else:
                self._add_tensor(name, value)
        return name_of

    def _add_tensor(self, name: str, value: Tensor) -> None:
        shard = of_tensor(name, value, self._ranks)
        if subclasses.is_training_wrapper(shard.tensor):
            self._training_wrappers[value] = shard.tensor
            shard = subclasses.unwrapped(shard)
        if subclasses.is_wrapper(shard.tensor):
            self.unlisted.setdefault(value, shard)
            self._add_quantized(subclasses.WrappedWeight(value, shard, self._ranks), value)
        else:
            self._add_shard(value, shard)

    def _add_shard(self, tensor: Tensor, shard: Shard) -> None:
        if (first := self.shards.setdefault(tensor, shard)).name != shard.name:
            self.aliases[shard.name] = first.name

    def _add_quantized(self, weight: QuantizedWeight, owner: Tensor) -> None:
        if self.quantized.setdefault(weight.name, weight) is weight:
            for tensor, shard in weight.parts.items():
                self._add_shard(tensor, shard)
                self.owners[tensor] = owner
            self._descriptions[owner] = weight.description
        elif self.owners[self.quantized[weight.name].description] is not owner:
            raise _repeated_error(weight.name)

    def _add_bitsandbytes(self, model: nn.Module, found: Sequence[bitsandbytes.Found]) -> None:
        """Add the scales of the codes that have been added, under each name that the codes have."""
        by_name = {part.name: x for x, shard in self.shards.items() for part in shard.segments}
        by_name |= {alias: by_name[name] for alias, name in self.aliases.items() if name in by_name}
        for path, param, make_weight in found:
            own_names = [name_of_key(model, path)]
            if own_names[0] not in by_name:  # a hook has renamed the codes, or left them out
                own_names = [name for name, tensor in by_name.items() if tensor is param]
            for name in (name for name in own_names if name not in self.quantized):
                weight = make_weight(name, self.shards[by_name[name]], self._ranks)
                for tensor, shard in weight.parts.items():
                    self.optional.add(shard.name)
                    # A hook or an override may have listed a copy of the part.
                    if (listed := by_name.get(shard.name, tensor)) is not tensor:
                        self.shards.pop(listed, None)
                self._add_quantized(weight, by_name[name])

    def _add_fsdp1(self, model: nn.Module) -> None:
        """Add the flat parameters and the other entries of the state dict, without gathering."""
        units: dict[Any, list[str]] = {}
        for name, unit in upstream.fsdp1_units(model).items():
            units.setdefault(unit.handle, []).append(name)
        for handle, unit_names in units.items():
            self.shards.update(of_flat_parameter(handle, unit_names, self._ranks))
            prefix = unit_names[0].removesuffix(handle.flat_param._fqns[0])
            for tie in handle.flat_param._shared_param_infos:
                alias = _fsdp1_name(prefix, tie.module_name, tie.param_name)
                self.aliases[alias] = _fsdp1_name(prefix, tie.prim_module_name, tie.prim_param_name)

        entries: dict[str, Any] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            if not isinstance(module, FullyShardedDataParallel):
                module._save_to_state_dict(entries, f"{path}." if path else "", keep_vars=True)
        flattened = [name for unit_names in units.values() for name in unit_names]
        # A 4-bit layer registers its view of the flat parameter as a parameter of its own.
        views = {*map(names.without_inner_wrappers, flattened), *self.aliases}
        entries = {
            key: value
            for key, value in entries.items()
            if not hasattr(value, "_fsdp_flattened") and name_of_key(model, key) not in views
        }
        self._fsdp1_state_dicts.append(_StateDict(model, entries, self._add(model, entries)))

        for prefix, module in hooks.fsdp1_scopes(model, flattened).items():
            added = {}
            if any(map(hooks.on_save, module.modules())):
                known = names.NameIndex([*flattened, *self.aliases, *entries])
                with hooks.sharded_state_dicts(module):
                    added = {
                        key: value
                        for key, value in module.state_dict().items()
                        if prefix + key not in known
                        and not (isinstance(value, DTensor) or hasattr(value, "local_shards"))
                    }
            name_of = self._add(model, added, prefix)
            self.optional.update(name_of.values())
            self._fsdp1_hook_entries.append(_StateDict(module, added, name_of))

    def restore_module_state(self, objects: Mapping[str, Any], loaded: Container[Shard]) -> None:
        """Bring all that the models hold beside their own tensors in line with the load."""
        for weight in self.quantized.values():
            if (description := self.shards[weight.description]) in loaded:
                weight.finish_load(description.tensor)
        for tensor, wrapper in self._training_wrappers.items():
            if self.shards.get(tensor) in loaded:
                subclasses.drop_cached_scale(wrapper)
        if any(isinstance(x, subclasses.WrappedWeight) for x in self.quantized.values()):
            subclasses.drop_gathered_wrappers(self._models)
        bitsandbytes.drop_cached_codes(self._models)
        with bitsandbytes.plain_state_dicts(self._models):
            self._load_state_dicts(objects, loaded)

    def _load_state_dicts(self, objects: Mapping[str, Any], loaded: Container[Shard]) -> None:
        """Give the modules their extra state and the tensors of their hooks, and run load hooks."""

        def is_loaded(tensor: Tensor) -> bool:
            if tensor in self.owners:  # a scale that a hook has listed
                return False
            key = tensor if tensor in self.shards else self._descriptions.get(tensor, tensor)
            return self.shards.get(key) in loaded

        def restored(state_dict: _StateDict) -> dict[str, Any]:
            _, entries, name_of = state_dict
            tensors = {k: v for k, v in entries.items() if name_of[k] not in self.objects}
            found = OrderedDict((k, v) for k, v in tensors.items() if is_loaded(v))
            found |= {key: objects[name] for key, name in name_of.items() if name in objects}
            vars(found).update(getattr(entries, "__dict__", {}))  # the modules' versions
            return found

        for state_dict in self._state_dicts:
            model, found = state_dict.module, restored(state_dict)
            is_live = all(isinstance(x, Tensor) and x in self.live for x in found.values())
            if not is_live or any(map(hooks.on_load, model.modules())):
                ignored = getattr(model.load_state_dict(found, strict=False), "unexpected_keys", ())
                # A module may save a tensor that it cannot load. That tensor must not have changed.
                current = model.state_dict() if found.keys() & ignored else {}
                for key in sorted(found.keys() & ignored):
                    if isinstance(found[key], Tensor) and not torch.equal(current[key], found[key]):
                        raise unloadable_error(key)
        for model, _, name_of in self._fsdp1_state_dicts:
            for key, name in name_of.items():
                if name in objects:
                    model.get_submodule(key.rpartition(".")[0]).set_extra_state(objects[name])
        for state_dict in self._fsdp1_hook_entries:
            with hooks.sharded_state_dicts(state_dict.module):
                entries = state_dict.module.state_dict()
                entries.update(restored(state_dict))
                state_dict.module.load_state_dict(entries, strict=False)

    def mark_trained(self, shards: Iterable[Shard]) -> None:
        chosen = set(shards)
        tensors = (tensor for tensor, shard in self.shards.items() if shard in chosen)
        history.mark_trained(self.owners.get(tensor, tensor) for tensor in tensors)


def unloadable_error(name: str) -> InvalidStateError:
    return InvalidStateError(
        f"The model cannot load {name!r}, and its current value differs from the saved value. "
        "Build the model from the base weights that it was saved with."
    )


def _repeated_error(name: str) -> CheckpointError:
    return CheckpointError(f"Two tensors are called {name!r}. Rename one of them.")


def _fsdp1_name(prefix: str, module: str, param: str) -> str:
    return names.without_inner_wrappers(prefix + (f"{module}.{param}" if module else param))
