"""Reads one optimizer's state dict, native or portable, and records its problems."""

from collections.abc import Mapping, Set
from typing import Any

import torch

from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.parsing import flashoptim
from fsdp_lowbit_state.formats.parsing.torch_archive import LoneShard
from fsdp_lowbit_state.formats.source import Parameter, SavedOptimizer, Source
from fsdp_lowbit_state.further import bundles
from fsdp_lowbit_state.packed.format import strides
from fsdp_lowbit_state.schema import algorithms, native, param_groups, rules, state_dicts
from fsdp_lowbit_state.schema.flashoptim import (
    SAVE_AGAIN,
    UnknownShardsError,
    is_imitation,
    is_native_field,
)
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.saved_tensor import Piece, SavedTensor

ONE_RANK = rules.Problem(
    "The checkpoint holds only one rank's shard of the state",
    "The other shards cannot be recovered from it. Resume from the weights alone, or from the "
    "files that each rank saved on the same layout. Pass the optimizer to make_fsdp_checkpointable "
    "before the next save.",
)
_OBJECTS = rules.Problem(
    "The optimizer holds objects that only code could rebuild",
    "In the program that saved them, replace them with tensors, numbers or strings and save again.",
    is_error=False,
)
_UNLISTED = rules.Problem("There is state for parameters that no group lists", rules.EARLIER)
_NOT_A_DICT = rules.Problem("A parameter's state is not a dict", rules.EARLIER)


def is_entry(entry: Any) -> bool:
    """Whether a value looks like the state of one parameter."""
    return isinstance(entry, dict) and ("exp_avg" in entry or native.is_bnb_state(entry))


def load_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """The standard settings become numbers. Other tensors may be state that is updated in place."""
    return {
        key: trees.load_numbers(x) if key in param_groups.STANDARD_KEYS else trees.load_tensors(x)
        for key, x in dict(group).items()
    }


def read(source: Source, key: trees.Key, state_dict: Mapping[str, Any]) -> SavedOptimizer:
    state = trees.with_string_keys(state_dict.get("state", {}))  # DCP turns numbers into strings
    groups = [load_group(group) for group in state_dict.get("param_groups", ())]
    # `param_names` is unusable if names repeat, as when each group names only its own submodule.
    listed, param_names = (state_dicts.listed(groups, k) for k in ("params", "param_names"))
    use_names = len({*param_names}) == len({*listed}) and not all(type(x) is str for x in listed)
    optimizer = SavedOptimizer(key, groups, {}, is_in_optimizer_order=use_names)
    shard_counts = flashoptim.shard_counts(source, state)
    for group in groups:
        keys, names = group["params"], group.pop("param_names", ())
        group["params"] = list(names if use_names else keys)
        for name, saved_as in zip(group["params"], keys, strict=True):
            if name not in optimizer.parameters:
                entry = state.pop(str(saved_as), {})
                _add_parameter(source, optimizer, name, entry, group, shard_counts)

    for name, entry in state.items():
        if isinstance(entry, dict) and (is_entry(entry) or "step" in entry):
            source.problems.append(_UNLISTED.about(name))
        else:
            source.others[(*key, "state", name)] = entry
    for name, entry in state_dict.items():
        if name not in ("state", "param_groups"):
            source.others[(*key, name)] = entry
    if not trees.is_writable(groups):
        source.conversion_blocker = _OBJECTS

    entries = (x.moments | x.scalars for x in optimizer.parameters.values())
    fields = {field for entry in entries for field, value in entry.items() if value is not None}
    optimizer.algorithm = optimizer.algorithm or algorithms.of_state(fields, groups)
    if has_further_fields(optimizer) or _has_nested_tensors(optimizer):
        optimizer.algorithm = None
    for parameter in optimizer.parameters.values() if optimizer.algorithm else ():
        parameter.scalars = {k: v for k, v in parameter.scalars.items() if v is not None}
    # bitsandbytes gives AdEMAMix's settings to its other algorithms too, which ignore them.
    if optimizer.algorithm not in (None, algorithms.ADEMAMIX):
        for group in filter(param_groups.ADEMAMIX_SETTINGS.issubset, groups):
            for setting in param_groups.ADEMAMIX_SETTINGS:
                del group[setting]
    return optimizer


def has_further_fields(optimizer: SavedOptimizer) -> bool:
    """Whether a bundle describes any field. The rules of an algorithm then need not hold."""
    keys = (key for parameter in optimizer.parameters.values() for key in parameter.bundles)
    return not all(key.startswith(bundles.OF_OPTIMIZER) for key in keys)


def _has_nested_tensors(optimizer: SavedOptimizer) -> bool:
    """AggMo has a dict of tensors under the name of SGD's moment. No known algorithm has any."""
    values = (x for parameter in optimizer.parameters.values() for x in parameter.scalars.values())
    return any(torch.is_tensor(x) for value in values for _, x in trees.children(value))


def _add_parameter(
    source: Source,
    optimizer: SavedOptimizer,
    name: rules.Name,
    entry: Any,
    group: dict[str, Any],
    shard_counts: Set[int],
) -> None:
    optimizer.parameters[name] = parameter = Parameter()
    if not isinstance(entry, dict) or any(isinstance(x, LoneShard) for x in trees.leaves(entry)):
        source.problems.append((ONE_RANK if isinstance(entry, dict) else _NOT_A_DICT).about(name))
        return

    parameter.bundles = {key: value for key, value in entry.items() if bundles.parse_key(key)}
    entry = {key: value for key, value in entry.items() if key not in parameter.bundles}
    if parameter.bundles and isinstance(entry.get("step"), str):  # a placeholder
        parameter.scalars["step"] = entry.pop("step")
    saved_step, fields, bnb_algorithm = state_dicts.parse_entry(entry, group)
    if algorithms.MASTER in entry and algorithms.MASTER not in fields:
        source.notes.append("The master weights are ignored: torch's Adam never updates them.")
    if (step := trees.load_numbers(saved_step)) is not None:
        source.problems += (problems := [p.about(name) for p in rules.check_step(step)])
        if not problems:
            parameter.step, parameter.saved_step = int(step), trees.load_tensors(saved_step)

    if bnb_algorithm and not native.has_projections(optimizer.groups):
        optimizer.library, optimizer.algorithm = "bitsandbytes", bnb_algorithm
        try:
            fields = _bnb_moments(fields, bnb_algorithm)
        except ValueError as error:
            what = f"bitsandbytes' state is incomplete: {error}"
            source.problems.append(rules.Problem(what, rules.EARLIER, (name,)))
            return
    if any(map(is_native_field, fields)) and not is_imitation(group):
        optimizer.library = "FlashOptim"
        try:
            fields = flashoptim.moments(fields, group, shard_counts)
        except ValueError as error:
            remedy = SAVE_AGAIN if isinstance(error, UnknownShardsError) else rules.EARLIER
            source.problems.append(rules.Problem(str(error), remedy, (name,)))
            return
    for field, value in fields.items():
        if isinstance(value, SavedTensor) and (value.shape or field in algorithms.MOMENTS):
            parameter.moments[field] = value
        elif trees.is_writable(value):
            parameter.scalars[field] = trees.load_tensors(value, strides.load)
        else:
            source.conversion_blocker = _OBJECTS.about(name)


def _bnb_moments(fields: dict[str, Any], algorithm: algorithms.Algorithm) -> dict[str, Any]:
    """Present bitsandbytes' buffers as moments with portable names."""
    buffers = [fields[key] for key in ("state1", "state2") if key in fields]
    if not all(isinstance(buffer, SavedTensor) for buffer in buffers):
        raise ValueError("state1 or state2 is not a tensor")
    if all(x.dtype.is_floating_point for x in buffers) and algorithm != algorithms.ADEMAMIX:
        # These need no decoding. FSDP1 may have saved them in pieces, which a view would copy.
        return dict(zip(algorithm.moment_names({}), buffers, strict=False))

    def open_all(verified: bool) -> dict[str, Any]:
        views = trees.load_tensors(fields, lambda tensor: tensor.view(verified))
        return native.bnb_moments(views, algorithm, torch.device(buffers[0].device))

    def moment(name: str, shape: layout.Shape) -> SavedTensor:
        piece = Piece(layout.whole(shape), lambda verified: open_all(verified)[name])
        return SavedTensor(shape, torch.float32, [piece], fingerprint=buffers[-1].fingerprint)

    return {name: moment(name, tuple(view.shape)) for name, view in open_all(False).items()}
