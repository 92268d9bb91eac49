"""Reads one optimizer's state dict, native or portable, and notes what is wrong with it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.readers.archive import LoneShard
from fsdp_lowbit_state.formats.source import Key, Parameter, SavedOptimizer, Source
from fsdp_lowbit_state.schema import algorithms, native, param_groups, rules, state_dicts
from fsdp_lowbit_state.schema.algorithms import Algorithm
from fsdp_lowbit_state.schema.rules import EARLIER, Name, Problem
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.moments import Moment
from fsdp_lowbit_state.tensors.saved_tensor import Piece, SavedTensor

ONE_RANK = Problem(
    "It holds only one rank's shard of the state",
    "The other ranks' shards are not in it, so it cannot be repaired. Resume from the weights "
    "alone, or from the files that each rank saved on the same layout, and pass the optimizer to "
    "make_fsdp_checkpointable before the next save.",
)
_OBJECTS = Problem(
    "The optimizer holds objects that only code could rebuild",
    "Load it in the program that saved it, make them tensors, numbers or strings, and save again.",
    is_error=False,
)


def read(source: Source, key: Key, state_dict: Mapping[str, Any]) -> SavedOptimizer:
    return _Reader(source).optimizer(key, state_dict)


def is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and ("exp_avg" in entry or native.is_bnb_state(entry))


class _Reader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._library = ""
        self._algorithm: Algorithm | None = None

    def optimizer(self, key: Key, state_dict: Mapping[str, Any]) -> SavedOptimizer:
        state = trees.by_text(state_dict.get("state", {}))  # DCP makes strings of integer keys
        groups = [trees.with_numbers(dict(group)) for group in state_dict.get("param_groups", ())]
        parameters: dict[Name, Parameter] = {}
        # Each group's `param_names` may be those within a part of the model, and so repeat.
        given = state_dicts.listed(groups, "param_names")
        listed = state_dicts.listed(groups)
        is_renamed = len({*given}) == len({*listed}) and not all(type(x) is str for x in listed)
        for group in groups:
            keys, own = group["params"], group.pop("param_names", ())
            group["params"] = list(own if is_renamed else keys)
            for name, saved_as in zip(group["params"], keys, strict=True):
                if name not in parameters:
                    parameters[name] = self._parameter(name, state.pop(str(saved_as), {}), group)

        for name, entry in state.items():
            if isinstance(entry, dict) and (is_entry(entry) or "step" in entry):
                self._report("There is state for parameters that no group lists", name)
            else:
                self._source.others[(*key, "state", name)] = entry
        for name in state_dict.keys() - {"state", "param_groups"}:
            self._source.others[(*key, name)] = state_dict[name]

        if not trees.is_plain(groups):
            self._source.conversion_blocker = _OBJECTS
        algorithm = self._algorithm or algorithms.of_state(_fields(parameters), groups)
        for parameter in parameters.values() if algorithm else ():
            parameter.scalars = {k: v for k, v in parameter.scalars.items() if v is not None}
        for group in groups:
            is_other = algorithm not in (None, algorithms.ADEMAMIX)
            if is_other and param_groups.ADEMAMIX_SETTINGS.issubset(group):  # bitsandbytes' filler
                for setting in param_groups.ADEMAMIX_SETTINGS:
                    group.pop(setting, None)
        return SavedOptimizer(
            key, self._library, algorithm, groups, parameters, has_own_order=is_renamed
        )

    def _parameter(self, name: Name, entry: Any, group: Mapping[str, Any]) -> Parameter:
        parameter = Parameter()
        if not isinstance(entry, dict):
            self._report("A parameter's state is not a dict", name)
            return parameter
        if any(isinstance(leaf, LoneShard) for leaf in trees.leaves(entry)):
            self._source.problems.append(ONE_RANK.about(name))
            return parameter

        has_master = algorithms.MASTER in entry
        saved_step, entry, bnb_algorithm = state_dicts.parse_entry(entry, group)
        if has_master and algorithms.MASTER not in entry:
            self._source.notes.append(
                "Its masters are passed over: torch's Adam never updates them."
            )
        if (step := trees.with_numbers(saved_step)) is not None:
            self._source.problems += (problems := [p.about(name) for p in rules.check_step(step)])
            if not problems:
                parameter.step, parameter.saved_step = int(step), trees.with_tensors(saved_step)

        if bnb_algorithm:
            self._library, self._algorithm = "bitsandbytes", bnb_algorithm
            try:
                entry = _bnb_moments(entry, self._algorithm)
            except ValueError as error:
                self._report(f"bitsandbytes' state is incomplete: {error}", name)
                return parameter
        for field, value in entry.items():
            if isinstance(value, SavedTensor) and (value.shape or field in algorithms.MOMENTS):
                parameter.moments[field] = value
            elif trees.is_plain(value):
                parameter.scalars[field] = trees.with_tensors(value)
            else:
                self._source.conversion_blocker = _OBJECTS.about(name)
        return parameter

    def _report(self, what: str, name: Name) -> None:
        self._source.problems.append(Problem(what, EARLIER, (name,)))


def _fields(parameters: Mapping[Name, Parameter]) -> set[str]:
    entries = (parameter.moments | parameter.scalars for parameter in parameters.values())
    return {field for entry in entries for field, value in entry.items() if value is not None}


def _bnb_moments(entry: Mapping[str, Any], algorithm: Algorithm) -> dict[str, Any]:
    buffers = [entry[key] for key in ("state1", "state2") if key in entry]
    if not all(isinstance(buffer, SavedTensor) for buffer in buffers):
        raise ValueError("state1 or state2 is not a tensor")
    is_plain = all(buffer.dtype.is_floating_point for buffer in buffers)
    if is_plain and algorithm != algorithms.ADEMAMIX:  # which FSDP1 may have saved in pieces
        return dict(zip(algorithm.moment_names({}), buffers, strict=False))

    def open_all(verified: bool) -> dict[str, Moment]:
        views = trees.with_tensors(dict(entry), lambda tensor: tensor.view(verified))
        return native.bnb_moments(views, algorithm, torch.device(buffers[0].device))

    def open_one(name: str, verified: bool) -> Moment:
        return open_all(verified)[name]

    return {
        name: SavedTensor(
            tuple(moment.shape),
            torch.float32,
            [Piece(layout.whole(moment.shape), functools.partial(open_one, name))],
            fingerprint=buffers[-1].fingerprint,
        )
        for name, moment in open_all(False).items()
    }
