"""Takes further state past FSDP1, which handles only moments that all ranks have, in one dtype."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import bundles, encoding, fields
from fsdp_lowbit_state.optimizer import restoring
from fsdp_lowbit_state.optimizer.routes import exchange
from fsdp_lowbit_state.schema import rules


def process_groups(model: nn.Module) -> list[dist.ProcessGroup]:
    """The group over which the model is sharded, and any over which it is replicated."""
    any_unit = next(iter(upstream.fsdp1_units(model).values())).state
    return [any_unit.process_group, *filter(None, [getattr(any_unit, "_inter_node_pg", None)])]


class Gather:
    """Splits this rank's state into what FSDP1 can gather, and the rest. Collective.

    Attributes:
        state: The entries to give to FSDP1.
        stateless: The parameters for which no rank gives it any.
    """

    def __init__(self, adapter: Adapter, model: nn.Module, state: Mapping[Any, Any]) -> None:
        self._adapter, self._names = adapter, upstream.fsdp1_names(model)
        self._units = upstream.fsdp1_units(model)
        own = {slot.param: slot for slot in slots(adapter.optimizer)}
        own = {param: slot for param, slot in own.items() if param in self._names}
        split = {p: adapter.split_saved(state.get(slot.index, {})) for p, slot in own.items()}

        self._groups = process_groups(model)
        described = {self._names[p][0]: _describe(rest, p) for p, (_, rest) in split.items()}
        versions = defaultdict(list)
        for of_rank in exchange.from_all_ranks(
            {k: x for k, x in described.items() if x}, self._groups
        ):
            for name, description in of_rank.items():
                versions[name].append(description)
        self._agreed = {name: _agreed(own) for name, own in versions.items()}
        self._differing = {
            name: dict.fromkeys(key for x in own for key in x if key not in self._agreed[name])
            for name, own in versions.items()
        }

        # FSDP1 expects the same moments of all the parameters in a unit.
        self._moments: dict[Any, dict[str, torch.dtype]] = defaultdict(dict)
        for name in self._agreed:
            self._moments[self._unit(name)] |= self._own_moments(name)
        self._aside: dict[str, dict[str, Any]] = defaultdict(dict)
        self.state: dict[int, Any] = {}
        self.stateless = set()
        for param, (known, rest) in split.items():
            entry = known | self._set_aside(own[param], rest, bool(known))
            self.state |= {own[param].index: entry} if entry else {}
            if not (known or self._own_moments(self._names[param][0])):
                self.stateless.add(param)

    def _unit(self, name: str) -> Any:
        return id(self._units[name]) if name in self._units else name

    def _own_moments(self, name: str) -> dict[str, torch.dtype]:
        agreed = self._agreed.get(name, {})
        return {key: value for key, value in agreed.items() if isinstance(value, torch.dtype)}

    def _set_aside(self, slot: Slot, rest: dict[str, Any], has_known: bool) -> dict[str, Tensor]:
        """Keep the fields that FSDP1 must not see, and return the others."""
        param, (name, *other_parts) = slot.param, self._names[slot.param]
        agreed, moments = self._agreed.get(name, {}), self._own_moments(name)
        shared = {key: value[1] for key, value in agreed.items() if key not in moments}
        keys = {key: found[1] for key in rest if (found := bundles.parse_key(key))}
        differing = {key: rest[key] for key in self._differing.get(name, ()) if key in rest}
        if not bundles.is_flat_shard(param):  # its replicas count as equal, as under DDP
            shared |= differing
        elif self._differing.get(name):
            shared |= dict.fromkeys(self._differing[name], fields.PLACEHOLDER)
            self._aside[name] |= self._bundle(param, differing) if param.numel() else {}
        self._aside[name] |= shared | {key: rest[key] for key in keys}
        for part in other_parts:
            self._aside[part] |= shared | {k: rest[k] for k in keys if keys[k] == bundles.ANY}

        of_unit = self._moments[self._unit(name)]
        if not (of_unit and (moments or has_known) and param.numel()):
            return {}
        dtypes = [*of_unit.values(), *([torch.float32] if self._adapter.is_portable else [])]
        dtype = functools.reduce(torch.promote_types, dtypes)
        filler = torch.zeros((), dtype=dtype, device=param.device).expand(param.shape)
        return {key: rest[key].to(dtype) if key in moments else filler for key in of_unit}

    def _bundle(self, param: Tensor, differing: Mapping[str, Any]) -> dict[str, Tensor]:
        encoder = encoding.Encoder(self._adapter.further.scope, param)
        nodes = {k: encoder.encode(x) for k, x in differing.items() if not fields.is_placeholder(x)}
        bundle = bundles.Bundle(bundles.shard_of(param), [param.numel()], nodes, encoder.tensors)
        return bundles.to_keys(bundles.DIFFERING, bundle)

    def complete(self, state: dict[Any, Any], is_full: bool) -> dict[Any, Any]:
        """Put what was set aside into the state that FSDP1 has gathered. Collective."""
        state = dict(state)
        for name, *other_parts in self._names.values():
            fillers = self._moments[self._unit(name)].keys() - self._own_moments(name).keys()
            for part in (x for x in (name, *other_parts) if fillers and x in state):
                state[part] = {key: x for key, x in state[part].items() if key not in fillers}
        aside = exchange.with_all_bundles(self._aside, self._groups) if is_full else self._aside
        for name, entry in aside.items():
            state |= {name: state.get(name, {}) | entry} if entry else {}
        return state


def _describe(rest: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """The dtype of each moment, and each scalar with its exact spelling. None for anything else."""
    described: dict[str, Any] = {}
    for key, value in rest.items() if param.numel() else ():
        if bundles.parse_key(key):
            continue
        if fields.is_moment(key, value, param) and param.dim():
            described[key] = value.dtype if value.is_floating_point() else None
        elif fields.is_scalar(value):
            value = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
            described[key] = (fields.spelling(value), value)
        else:
            described[key] = None
    return described


def _agreed(versions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    def comparable(value: Any) -> Any:
        return value[0] if isinstance(value, tuple) else value

    return {
        key: value
        for key, value in versions[0].items()
        if value is not None and all(comparable(x.get(key)) == comparable(value) for x in versions)
    }


def set_aside(adapter: Adapter, state: dict[Any, Any], names: Sequence[str]) -> dict[str, Any]:
    """Remove from a named state dict the further fields that FSDP1 cannot cut, and return them."""
    aside = {}
    for name in (name for name in names if name in state):
        _, rest = restoring.split_entry(adapter, state[name])
        own = {k: x for k, x in rest.items() if bundles.parse_key(k) or not _has_dimensions(x)}
        if own:
            aside[name] = own
            state[name] = {key: value for key, value in state[name].items() if key not in own}
        if not (state[name] or adapter.is_portable):
            del state[name]
    return aside


def _has_dimensions(value: Any) -> bool:
    return isinstance(value, Tensor) and len(value.size()) > 0


def from_first_rank(aside: Mapping[str, Any], group: dist.ProcessGroup | None) -> dict[str, Any]:
    """Broadcast what `set_aside` returned for each optimizer. Bundles go one entry at a time."""

    def broadcast(value: Any) -> Any:
        box = [upstream.tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), value)]
        dist.broadcast_object_list(box, group=group, group_src=0)
        return box[0]

    def if_small(entry: Mapping[str, Any]) -> Any:
        return None if any(map(bundles.parse_key, entry)) else entry

    outline = {key: {name: if_small(x) for name, x in own.items()} for key, own in aside.items()}
    return {
        key: {name: x or broadcast(aside.get(key, {}).get(name)) for name, x in own.items()}
        for key, own in broadcast(outline).items()
    }


def put_back(
    adapter: Adapter, model: nn.Module, state: dict[Any, Any], aside: Mapping[str, Any]
) -> None:
    """Add what was set aside to this rank's entries. All ranks raise the same refusals."""
    names = upstream.fsdp1_names(model)
    for slot in slots(adapter.optimizer):
        param, parts = slot.param, [aside.get(name, {}) for name in names.get(slot.param, ())]
        if not any(parts):
            continue
        with rules.naming_parameter(names[param][0], param.shape):
            if len(parts) > 1:  # a flat parameter has one value for all its parts
                scalars = [_describe(part, param) for part in parts]
                for key in sorted({key for own in scalars for key in own} - {*_agreed(scalars)}):
                    raise bundles.unshardable_error(key)
            for part in parts:
                fields.choose(param, *bundles.split(part))
        entry = {key: value for part in reversed(parts) for key, value in part.items()}
        if bundles.is_flat_shard(param) and not param.numel():
            # FSDP1 has put the live entry here. The load keeps it, unless a bundle replaces it.
            parsed = {key: found for key in entry if (found := bundles.parse_key(key))}
            own = bundles.shard_of(param)
            entry = {
                k: entry[k]
                for k, found in parsed.items()
                if found[0] in bundles.OF_OPTIMIZER or found[1] == own
            }
            state[slot.index] = adapter.split_saved(state.get(slot.index, {}))[0]
        state[slot.index] = state.get(slot.index, {}) | entry
