"""Finds the optimizers and the weights among the nested dicts of a checkpoint."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fsdp_lowbit_state import algorithms, names, native, param_groups
from fsdp_lowbit_state.algorithms import Algorithm
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.archive import LoneShard
from fsdp_lowbit_state.formats.source import (
    EARLIER,
    Key,
    Name,
    Parameter,
    Problem,
    SavedOptimizer,
    Source,
    dotted,
)
from fsdp_lowbit_state.formats.tensors import Piece, SavedTensor
from fsdp_lowbit_state.moments import Moment
from fsdp_lowbit_state.packed import layout

_MODEL_KEY = re.compile(r"model(_state(_dict)?)?|state_dict|module|weights|net|network")

ONE_RANK = Problem(
    "It holds only one rank's shard of the state",
    "The other ranks' shards are not in it, so it cannot be repaired. Resume from the weights "
    "alone, or from the files that each rank saved on the same layout, and pass the optimizer to "
    "make_fsdp_checkpointable before the next save.",
)
_OBJECTS = Problem(
    "A parameter group holds objects that only code could rebuild",
    "Load it in the program that saved it, make them numbers or strings, and save again.",
    is_error=False,
)


def add(source: Source, tree: Any, key: Key = ()) -> None:
    """Sort what ``tree`` holds into the optimizers, the weights and the others of ``source``."""
    found = dict(_optimizers(source, tree, key))
    source.optimizers += [_Reader(source).optimizer(*item) for item in found.items()]
    taken, models = set(found), dict(_tensor_dicts(tree, key, set(found)))
    source.models |= models
    trained = {names.canonical(str(name)) for one in source.optimizers for name in one.parameters}

    def likeness(key: Key) -> tuple[bool, int, bool]:
        last = dotted(key[-1:])
        known = len(trained.intersection(map(names.canonical, models[key])))
        return bool(_MODEL_KEY.fullmatch(last)), known, "model" in last

    if models and not source.weights and any(likeness(best := max(models, key=likeness))):
        source.weights, source.weights_key = models[best], best
        taken |= {(*best, name) for name in models[best]} if best == key else {best}
        if sum(any(likeness(other)) for other in models) > 1:
            source.notes.append(f"Of its several models, {dotted(best)!r} counts as the weights.")
    source.others |= _rest(tree, key, taken)


def require_optimizer(source: Source) -> Source:
    if not source.optimizers:
        raise CheckpointError(
            f"{str(source.path)!r} holds no optimizer: nothing in it has 'state' or "
            "'param_groups'. Give the optimizer's file, or the folder of the whole checkpoint."
        )
    return source


def _optimizers(source: Source, node: Any, key: Key) -> Iterator[tuple[Key, Mapping[str, Any]]]:
    if isinstance(node, dict):
        state = node.get("state")
        entries = state.values() if isinstance(state, dict) else ()
        if isinstance(node.get("param_groups"), list | tuple) or any(map(_is_entry, entries)):
            yield key, node
            return
        if any(isinstance(name, str) and name.startswith("param_groups.") for name in node):
            source.notes.append("It is flattened, so groups that had equal settings are now one.")
            yield key, _regrouped(node)
            return
    for name, child in trees.children(node):
        yield from _optimizers(source, child, (*key, name))


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and ("exp_avg" in entry or native.is_bnb_state(entry))


def _regrouped(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A flattened state dict has settings for each parameter. Equal ones make a group."""
    state, settings = param_groups.unflatten(flat)
    groups: dict[str, dict[str, Any]] = {}
    for name, own in settings.items():
        own = trees.with_numbers(own)
        groups.setdefault(repr(own), own | {"params": []})["params"].append(name)
    return {"state": state, "param_groups": list(groups.values())}


def _tensor_dicts(node: Any, key: Key, taken: set[Key]) -> Iterator[tuple[Key, dict[str, Any]]]:
    if key in taken:
        return
    tensors = {
        name: value
        for name, value in trees.children(node)
        if isinstance(name, str) and isinstance(value, SavedTensor)
    }
    has_optimizer = any(other[: len(key)] == key for other in taken)
    if tensors:  # torchtitan has the weights beside the optimizer, with no key of their own
        yield key, tensors if has_optimizer else {str(name): x for name, x in node.items()}
    if has_optimizer or not tensors:
        for name, child in trees.children(node):
            yield from _tensor_dicts(child, (*key, name), taken)


def _rest(node: Any, key: Key, taken: set[Key]) -> dict[Key, Any]:
    if key in taken:
        return {}
    if not any(other[: len(key)] == key for other in taken):
        return {key: node}
    children = trees.children(node)
    return {k: v for name, child in children for k, v in _rest(child, (*key, name), taken).items()}


class _Reader:
    """Reads one optimizer's state dict, and notes what is wrong with it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._library = ""
        self._algorithm: Algorithm | None = None

    def optimizer(self, key: Key, state_dict: Mapping[str, Any]) -> SavedOptimizer:
        # DCP makes strings of integer keys.
        state = {str(name): entry for name, entry in state_dict.get("state", {}).items()}
        groups = [trees.with_numbers(dict(group)) for group in state_dict.get("param_groups", ())]
        parameters: dict[Name, Parameter] = {}
        for group in groups:
            keys, given = group["params"], group.pop("param_names", None)
            is_numbered = not all(isinstance(key, str) for key in keys)
            group["params"] = list(given if given and is_numbered else keys)
            for name, saved_as in zip(group["params"], keys, strict=True):
                if name not in parameters:
                    parameters[name] = self._parameter(name, state.pop(str(saved_as), {}), group)

        for name, entry in state.items():
            if isinstance(entry, dict) and (_is_entry(entry) or "step" in entry):
                self._report("There is state for parameters that no group lists", name)
            else:
                self._source.others[(*key, "state", name)] = entry
        for name in state_dict.keys() - {"state", "param_groups"}:
            self._source.others[(*key, name)] = state_dict[name]

        if not trees.is_plain(groups):
            self._source.obstacle = _OBJECTS
        algorithm = self._algorithm or _algorithm_of(parameters, groups)
        for group in groups:
            if any(parameter.step is not None for parameter in parameters.values()):
                group.pop("step", None)
            if self._library and algorithm != algorithms.ADEMAMIX:
                for setting in param_groups.ADEMAMIX_SETTINGS:
                    group.pop(setting, None)
        return SavedOptimizer(key, self._library, algorithm, groups, parameters)

    def _parameter(self, name: Name, entry: Any, group: Mapping[str, Any]) -> Parameter:
        parameter = Parameter()
        if not isinstance(entry, dict):
            self._report("A parameter's state is not a dict", name)
            return parameter
        if any(isinstance(leaf, LoneShard) for leaf in trees.leaves(entry)):
            self._source.problems.append(ONE_RANK.about(name))
            return parameter

        entry = native.flat_bnb_state(entry)
        step = trees.with_numbers(entry.pop("step", group.get("step") if entry else None))
        if isinstance(step, int | float) and step >= 0 and step % 1 == 0:
            parameter.step = int(step)
        elif step is not None:
            self._report("A step is not a count", name)

        if native.is_bnb_state(entry):
            self._library = "bitsandbytes"
            self._algorithm = native.guess_bnb_algorithm(entry, group, algorithms.LION)
            try:
                entry = _bnb_moments(entry, self._algorithm)
            except ValueError as error:
                self._report(f"bitsandbytes' state is incomplete: {error}", name)
                return parameter
        for field, value in entry.items():
            if isinstance(value, SavedTensor) and (value.shape or field in algorithms.MOMENTS):
                parameter.moments[field] = value
            elif value is not None and trees.is_plain(value):
                parameter.scalars[field] = trees.with_tensors(value)
            elif value is not None:
                self._report(f"{field!r} is a {value!r:.80}, which cannot be read", name)
        return parameter

    def _report(self, what: str, name: Name) -> None:
        self._source.problems.append(Problem(what, EARLIER, (name,)))


def _algorithm_of(
    parameters: Mapping[Name, Parameter], groups: list[dict[str, Any]]
) -> Algorithm | None:
    fields = {name for p in parameters.values() for name in (*p.moments, *p.scalars)}
    # Of torch's own optimizers we know only Adam, whose moments RAdam has too.
    is_other = any("foreach" in group and "amsgrad" not in group for group in groups)
    # Others' Lion calls its one moment exp_avg.
    is_other |= fields == {"exp_avg"} and not any("eps" in group for group in groups)
    return None if is_other else algorithms.with_moments(fields)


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
