"""Makes ``dcp.load`` read all that was saved for a protected optimizer.

DCP reads only the keys of its template. A new optimizer's template lacks the state of frozen
parameters, a scheduler's keys and the groups that were not rebuilt, and with the default adapter it
may lack all the state. We complete the template in the planner, which has the metadata.
Note [Marks] in `templates` says how an optimizer's part of a template is recognised.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, LoadPlan, Metadata

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.further import bundles
from fsdp_lowbit_state.optimizer import by_name, parameters, restoring, templates
from fsdp_lowbit_state.optimizer.attach import is_portable
from fsdp_lowbit_state.optimizer.routes import members, placeholders
from fsdp_lowbit_state.optimizer.templates import Origin
from fsdp_lowbit_state.schema import flashoptim, param_groups, state_dicts
from fsdp_lowbit_state.schema.algorithms import MASTER


class _Template:
    """The part of a template that is an optimizer's state dict, or several merged into one.

    Attributes:
        unread: DCP's keys that were not saved, and keep the template's value.
        numbered: DCP's keys for values under a parameter's number, with their true paths.
        left_over: DCP's keys for each parameter that has saved state, but no place here.
    """

    def __init__(
        self, root: placeholders.KeyPath, node: Any, origins: Iterable[Origin], is_partial: bool
    ) -> None:
        self._root, self._node, self._is_partial = root, node, is_partial
        self._is_flat = "param_groups" not in node
        self._origins = list(origins)
        self._makers = {origin: placeholders.EntryMaker(origin) for origin in self._origins}
        self._required = {
            key for origin in self._origins for key in _required_settings(origin.optimizer)
        }
        self._owners = {
            s.param: origin for origin in self._origins for s in slots(origin.optimizer)
        }
        self._has_model = all(origin.model is not None for origin in self._origins)
        self._is_numbered = not self._is_flat and not state_dicts.has_names(node)
        self._index = parameters.ParameterIndex(_names(self._origins, self._is_numbered))
        self.unread: set[str] = set()
        self.numbered: dict[str, placeholders.KeyPath] = {}
        self.left_over: dict[str, set[str]] = {}

    def complete(self, metadata: Metadata) -> bool:
        """Add saved keys and drop unsaved optional ones. Return False if nothing was saved."""
        saved = placeholders.saved_under(self._root, metadata)
        if self._is_flat:
            saved = {(*self._split(path[0]), *path[1:]): item for path, item in saved.items()}
        groups, state = (placeholders.section(saved, key) for key in ("param_groups", "state"))
        if not groups:
            if state_dicts.HELD in self._root:
                members.require_nothing_lost(origin.optimizer for origin in self._origins)
                self._node.clear()
            return False
        if not self._is_partial and state_dicts.HELD not in self._node:
            members.require_all_levels((x[1] for x in saved if x[0] == state_dicts.HELD), 0)
        if any((flashoptim.MASTER_BYTES,) in items for items in groups.values()):
            self._required -= {"amsgrad", "eps"}  # FlashOptim has no amsgrad, and its Lion no eps
        (self._complete_flat_groups if self._is_flat else self._complete_groups)(groups)
        matches = self._index.match(state)
        for name, items in state.items():
            self._complete_entry(name, matches.get(name), items)
        if matches:  # otherwise the load is left to fail on a missing key
            self._drop_unsaved_entries(set(matches.values()))
        else:
            self._drop_bundles()
        if (restoring.SHARD_MARKS,) not in saved:
            self._node.pop(restoring.SHARD_MARKS, None)
        return True

    def _complete_groups(self, saved: Mapping[Any, placeholders.Items]) -> None:
        groups = self._node["param_groups"]
        others = groups[len(saved) :] if self._is_partial else []
        completed = []
        for at in sorted(saved):
            own = groups[at] if at < len(groups) else {}
            required = {key: value for key, value in own.items() if key in self._required}
            completed.append(required | _settings(saved[at], own))
        groups[:] = completed + others

    def _complete_flat_groups(self, saved: Mapping[Any, placeholders.Items]) -> None:
        """Keep unsaved keys, since the code that unflattens may look up every live key."""
        live: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in self._node.items():
            match self._split(key):
                case ("param_groups", name, setting):
                    live[name][setting] = value
        for name in live.keys() & saved.keys():
            settings, prefix = _settings(saved[name], live[name]), f"param_groups.{name}."
            for key in live[name].keys() - settings.keys() - self._required:
                self.unread.add(self._key(prefix + key))
                implied = param_groups.IMPLIED_SETTINGS | {param_groups.GROUP_KEY: name}
                if (flashoptim.MASTER_BYTES,) not in saved[name]:
                    implied[flashoptim.DECOUPLE_LR] = False
                settings[key] = implied.get(key, live[name][key])
            self._node |= {prefix + key: value for key, value in settings.items()}

    def _complete_entry(self, name: str, key: str | None, items: placeholders.Items) -> None:
        param = self._index.params[key] if key else None
        if key is None or param not in self._owners:
            self._complete_other(name, items, is_in_model=key is not None)
            return
        maker = self._makers[origin := self._owners[param]]
        # If no master was saved, remove the template's, so that the load takes it from the weights.
        stale = {MASTER} if is_portable(origin.optimizer) and (MASTER,) not in items else set()
        if is_portable(origin.optimizer):
            fields = {path[0] for path in items if path}
            stale |= flashoptim.superseded_fields(fields, origin.optimizer.defaults)
        has_bundle = any(bundles.parse_key(path[0]) for path in items)

        def is_kept(field: str, value: Any) -> bool:
            """A field that was not saved stays, so that another algorithm's checkpoint fails."""
            if field in stale or bundles.parse_key(field) or isinstance(value, dict | list | tuple):
                return False
            if (item := items.get((field,))) is None:
                return not has_bundle
            size = getattr(item, "size", None)
            if not isinstance(value, Tensor) or size is None:
                return False
            return value.size() == size or (len(size) > 0 < len(value.size()) and not has_bundle)

        if self._is_flat:
            prefix = f"state.{name}."
            for field, value in self._flat_entries.get(name, {}).items():
                if not is_kept(field, value):
                    del self._node[prefix + field]
            lacking = {p: x for p, x in items.items() if prefix + _dotted(p) not in self._node}
            made = maker.make(key, param, lacking)
            self._node |= {prefix + _dotted(p): _get(made, p) for p in lacking if p[0] in made}
            return

        place = int(name) if self._is_numbered else name
        # A copy, since torch's state dict shares each entry with the live state.
        entry = {k: x for k, x in self._node["state"].get(place, {}).items() if is_kept(k, x)}
        entry |= {} if has_bundle else maker.live_containers(param, items)
        lacking = {path: item for path, item in items.items() if path[0] not in entry}
        self._node["state"][place] = entry | maker.make(key, param, lacking)
        if self._is_numbered:
            # DCP would put what is no tensor under the number as a string, beside the entry.
            self.numbered |= {
                self._key("state", name, *path): (*self._root, "state", place, *path)
                for path in items
            }

    @functools.cached_property
    def _flat_entries(self) -> dict[str, dict[str, Any]]:
        """Each parameter's fields in a flattened template, as they were before any change."""
        entries: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in self._node.items():
            section, name, *path = self._split(key)
            if section == "state":
                entries[name][_dotted(tuple(path))] = value
        return entries

    def _drop_unsaved_entries(self, saved: set[str]) -> None:
        """Drop the entries of parameters that had no gradient, so that they load as no state.

        In a partial load, a trainable parameter without a saved entry keeps its current state.
        """
        unsaved = {
            name
            for name in self._index.params.keys() - saved
            if (param := self._index.params[name]) in self._owners
            and not (self._is_partial and param.requires_grad)
        }
        if self._is_flat:
            entries = {("state", name) for name in unsaved}
            for key in [key for key in self._node if self._split(key)[:2] in entries]:
                del self._node[key]
        else:
            state = self._node["state"]
            matches = self._index.match(map(str, state))
            for key in [key for key in state if matches.get(str(key)) in unsaved]:
                del state[key]

    def _drop_bundles(self) -> None:
        """A checkpoint from without this package has none, and it may have no entries either."""
        if self._is_flat:
            for name, entry in self._flat_entries.items():
                for field in filter(bundles.parse_key, entry):
                    del self._node[f"state.{name}.{field}"]
            return
        for name, entry in self._node["state"].items():
            if isinstance(entry, Mapping):
                kept = {key: x for key, x in entry.items() if not bundles.parse_key(key)}
                self._node["state"][name] = kept

    def _complete_other(self, name: str, items: placeholders.Items, is_in_model: bool) -> None:
        """Deal with a key of the saved state that is not one of our optimizers' parameters."""
        is_extra = () in items or (self._is_numbered and not name.isdigit())
        if is_extra and not self._is_flat:  # a key of the user's or of the optimizer's own
            if name not in self._node["state"]:
                self._node["state"] |= placeholders.tree({(name, *p): x for p, x in items.items()})
        elif is_in_model or not self._has_model:
            self.left_over[name] = {self._key("state", name, *path) for path in items}

    def _split(self, key: str) -> placeholders.KeyPath:
        if key == state_dicts.HELD:
            return (key, "")
        return state_dicts.split_flat_key(key, self._index)

    def _key(self, *path: Any) -> str:
        return _dotted((*self._root, *path))


def _required_settings(optimizer: Any) -> Iterable[str]:
    """A checkpoint that lacks one of these settings is from another algorithm."""
    return (
        param_groups.REQUIRED_SETTINGS
        if is_portable(optimizer)
        else getattr(optimizer, "defaults", ())
    )


def _names(origins: Sequence[Origin], is_numbered: bool) -> dict[Tensor, list[str]]:
    optimizers, names = [origin.optimizer for origin in origins], dict[Tensor, list[str]]()
    for model in {
        origin.model for origin in origins if origin.model is not None and not is_numbered
    }:
        names |= parameters.trained_names(model, optimizers)
    for origin in (origin for origin in origins if origin.model is None or is_numbered):
        names |= {
            x.param: [str(x.index if is_numbered else x.name)] for x in slots(origin.optimizer)
        }
    return names


def _settings(items: placeholders.Items, live: Mapping[str, Any]) -> dict[str, Any]:
    """New placeholders: in a flattened template, the parameters of a group share one tensor."""
    settings = placeholders.tree(items)
    for key, value in settings.items():
        if isinstance(value, Tensor) and isinstance(live.get(key), Tensor):
            settings[key] = value.to(live[key].device)
    return settings


def _dotted(path: placeholders.KeyPath) -> str:
    return ".".join(map(str, path))


def _get(node: Any, path: placeholders.KeyPath) -> Any:
    return _get(node[path[0]], path[1:]) if path else node


def _find_marked(
    node: Any, root: placeholders.KeyPath, marks: Mapping[int, Origin]
) -> Iterator[tuple[placeholders.KeyPath, Any, set[Origin]]]:
    """Yield each marked state dict within ``node``, with its path and its origins."""
    if isinstance(node, list):
        for index, child in enumerate(node):
            yield from _find_marked(child, (*root, index), marks)
    elif isinstance(node, dict):
        if state_dicts.is_state_dict(node):
            settings = [value for group in node["param_groups"] for value in group.values()]
        else:
            settings = [v for k, v in node.items() if str(k).startswith("param_groups.")]
        if origins := {marks[id(value)] for value in settings if id(value) in marks}:
            yield root, node, origins
            held = state_dicts.HELD
            yield from _find_marked(node.get(held), (*root, held), marks)
        else:
            for key, child in node.items():
                yield from _find_marked(child, (*root, key), marks)


@upstream.set_up_planner.patch
def _set_up_planner(
    original: Callable[..., None],
    self: Any,
    state_dict: dict[str, Any],
    metadata: Metadata | None = None,
    is_coordinator: bool = False,
) -> None:
    completed = []
    if metadata and metadata.planner_data and self.flatten_state_dict:
        for found in list(_find_marked(state_dict, (), templates.origins())):
            template = _Template(*found, is_partial=self.allow_partial_load)
            completed += [template] if template.complete(metadata) else []
    original(self, state_dict, metadata, is_coordinator)
    self._optimizer_templates = completed
    for template in completed:
        self.mappings |= {k: v for k, v in template.numbered.items() if k in self.mappings}
        self.state_dict = {k: v for k, v in self.state_dict.items() if k not in template.unread}


class _LeftOver(dict[str, set[str]]):
    """Saved state that this rank does not load. Another pipeline stage may load it."""


@upstream.create_local_plan.patch
def _create_local_plan(original: Callable[..., LoadPlan], self: Any) -> LoadPlan:
    if not (completed := getattr(self, "_optimizer_templates", None)):
        return original(self)
    # Otherwise DCP takes a rank's empty shard under FSDP1 for a sign of torch 2.3's format.
    with replaced(self, "flatten_state_dict", False):
        plan = original(self)
    left_over = _LeftOver(item for template in completed for item in template.left_over.items())
    if self.allow_partial_load or not left_over:
        return plan
    return dataclasses.replace(plan, planner_data=left_over)


@upstream.create_global_plan.patch
def _create_global_plan(
    original: Callable[..., list[LoadPlan]], self: Any, global_plan: list[LoadPlan]
) -> list[LoadPlan]:
    if suspects := [x.planner_data for x in global_plan if isinstance(x.planner_data, _LeftOver)]:
        read = {item.storage_index.fqn for plan in global_plan for item in plan.items}
        unread = {name for own in suspects for name, keys in own.items() if read.isdisjoint(keys)}
        by_name.refuse_mismatch([], sorted(unread), "DefaultLoadPlanner(allow_partial_load=True)")
    return original(self, global_plan)


@upstream.dcp_load.patch
def raising_refusals(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Raise our own errors unwrapped. DCP's wrapper is not even an ``Exception``."""
    try:
        return original(*args, **kwargs)
    except CheckpointException as wrapper:
        for error, _ in wrapper.failures.values():
            if isinstance(error, InvalidStateError):
                raise InvalidStateError(*error.args) from wrapper
        raise
