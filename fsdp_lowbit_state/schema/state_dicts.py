"""The structure of an optimizer's state dict: its outline, its entries, and its flattened form."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.schema import algorithms, flashoptim, native, param_groups

# The key of a state dict that has the state dicts of wrappers, or of the optimizers inside it.
HELD = "held_optimizers"


def is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    groups = value.get("param_groups")
    return (
        isinstance(value.get("state"), Mapping)
        and isinstance(groups, list | tuple)
        and all(isinstance(g, Mapping) and isinstance(g.get("params"), Sequence) for g in groups)
    )


def check_outline(state_dict: Any) -> None:
    if not isinstance(state_dict, Mapping):
        raise InvalidStateError(f"Expected a state dict, but found a {type(state_dict).__name__}.")
    if not is_state_dict(state_dict):
        raise InvalidStateError(
            "Expected an optimizer's state dict, with 'state' and a list of 'param_groups', but "
            f"found the keys {list(state_dict)[:8]}. Pass the optimizer's part of the checkpoint."
        )


def listed(groups: Iterable[Mapping[str, Any]], key: str = "params") -> list[Any]:
    """Join the groups' lists of parameters, or their lists under another key."""
    return [item for group in groups for item in group.get(key, ())]


def has_names(state_dict: Mapping[str, Any]) -> bool:
    return all(isinstance(key, str) for key in listed(state_dict["param_groups"]))


def renamed(state_dict: Mapping[str, Any], name_of: Mapping[Any, str]) -> dict[str, Any]:
    """Give the parameters other keys. A number also matches the string that DCP makes of it."""
    by_text = {str(key): name for key, name in name_of.items()}
    groups = state_dict["param_groups"]
    return {
        "state": {by_text.get(str(key), key): x for key, x in state_dict["state"].items()},
        "param_groups": [g | {"params": [by_text[str(k)] for k in g["params"]]} for g in groups],
    }


class ParsedEntry(NamedTuple):
    """One parameter's saved state, whichever library wrote it.

    Attributes:
        fields: Everything but the step. bitsandbytes' fields still have its own names.
        bnb_algorithm: The algorithm that wrote the entry, if it has bitsandbytes' own layout.
    """

    step: Any
    fields: dict[str, Any]
    bnb_algorithm: algorithms.Algorithm | None


def parse_entry(
    entry: Mapping[str, Any],
    group: Mapping[str, Any],
    expected: algorithms.Algorithm | None = None,
    live_group: Container[str] = (),
) -> ParsedEntry:
    """Parse an entry of a saved ``group``. The other arguments describe who loads it."""
    fields = dict(entry)
    fields.update(fields.pop(native.BNB_NESTED_KEY, {}))
    if "foreach" in group and "foreach" not in live_group:
        fields.pop(algorithms.MASTER, None)  # torch's Adam carries masters, but never updates them
    # FusedAdam keeps the step in the group.
    may_use_group = expected or algorithms.with_moments(fields) == algorithms.ADAM
    step = fields.pop("step", group.get("step") if may_use_group else None)
    if flashoptim.is_group(group) or flashoptim.is_group(live_group):
        fields = flashoptim.with_portable_names(fields, group)
    if flashoptim.is_group(group) and "eps" not in group and fields and step is None:
        step = 1  # its Lion and SGD count no steps
    if not native.is_bnb_state(fields):
        return ParsedEntry(step, fields, None)
    return ParsedEntry(step, fields, native.guess_bnb_algorithm(fields, group, expected))


def split_flat_key(key: str, known: Container[str] = ()) -> tuple[str, ...]:
    """Split a flattened key into its section, a parameter's name, and the path within its entry.

    The name is the longest one that is ``known``. If none is, the path is a single field.
    """
    section, *parts = key.split(".")
    ends = (end for end in range(len(parts) - 1, 0, -1) if ".".join(parts[:end]) in known)
    end = next(ends, max(len(parts) - 1 - (native.BNB_NESTED_KEY in parts), 1))
    return section, ".".join(parts[:end]), *parts[end:]


def unflatten(flat: Mapping[str, Any], known: Container[str] | None = None) -> dict[str, Any]:
    """Undo ``flatten_optimizer_state_dict``, for the ``known`` parameters or else for all."""
    sections: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        section, name, *path = split_flat_key(key, known or ())
        if section in sections and path and (known is None or name in known):
            node = sections[section].setdefault(name, {})
            for part in path[:-1]:
                node = node.setdefault(part, {})
            node[path[-1]] = value

    # Unless the groups were recorded, every parameter counts as a group of its own.
    groups: dict[str, dict[str, Any]] = defaultdict(lambda: {"params": []})
    for name, settings in sections["param_groups"].items():
        group = groups[settings.pop(param_groups.GROUP_KEY, name)]
        group |= settings | {"params": group["params"]}
        group["params"].append(name)
    return {"state": sections["state"], "param_groups": list(groups.values())}
