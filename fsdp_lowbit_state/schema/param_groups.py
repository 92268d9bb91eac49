"""Live parameter groups to portable ones and back.

Portable settings have the same keys and types for every Adam: those that torch and torchao have in
common. A state dict shows the group's other keys too, as it would without us.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.schema import flashoptim
from fsdp_lowbit_state.schema.algorithms import ADAM, LION, Algorithm

TORCH_FLAGS = frozenset(
    {"capturable", "decoupled_weight_decay", "differentiable", "foreach", "fused"}
)
# These keys describe the optimizer object, rather than the run.
MEMBERS = frozenset({"params", "param_names"})
# bitsandbytes gives these to its Adam and LAMB too, which ignore them.
ADEMAMIX_SETTINGS = frozenset({"alpha", "t_alpha", "t_beta3"})

# A checkpoint that lacks one of these, where the optimizer has it, is of another algorithm.
REQUIRED_SETTINGS = frozenset({"lr", "betas", "momentum", "eps", "weight_decay", "amsgrad"})
# The value to assume if one of these is missing. Portable settings leave out these defaults.
IMPLIED_SETTINGS = {"maximize": False, "bias_correction": True}
# In a flattened state dict, the name of the first parameter in each parameter's group.
GROUP_KEY = "group_of"
# Added during a load to a group whose masters were saved by FusedAdam without this package.
NATIVE_MASTERS_KEY = "has_native_masters"

# Rates are floats in some libraries and tensors in others. We save float64 tensors, which hold both
# exactly, and which DCP can fill from both. A tensor also makes DCP store each setting under its
# own key. Without that, DCP loses the groups of an FSDP1 model that has an empty shard.
_RATES = ("lr", "initial_lr")
_NUMBERS = ("eps", "weight_decay")
STANDARD_KEYS = MEMBERS | {*_RATES, *_NUMBERS, "betas"}

NOT_COUNTED = object()  # as an update of a group's "step", removes it


def uncounted(saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """Many optimizers add a count to each group in their first step, which a load must undo."""
    return {"step": NOT_COUNTED} if "step" in live and "step" not in saved else {}


def is_table(value: Any) -> bool:
    """Whether a value is state by parameter, which some optimizers keep in a group."""
    return isinstance(value, dict) and bool(value) and all(isinstance(x, Tensor) for x in value)


def to_portable(
    group: Mapping[str, Any], algorithm: Algorithm, flags: frozenset[str]
) -> dict[str, Any]:
    """Copy the settings of a live group: everything but ``params`` and the flags."""
    skipped = flags | MEMBERS | (TORCH_FLAGS if algorithm.is_known else frozenset())
    settings: dict[str, Any] = {}
    for key, value in group.items():
        if key in skipped:
            continue
        if key in _RATES and value is not None:
            settings[key] = torch.tensor(float(value), dtype=torch.float64, device="cpu")
        elif key in _NUMBERS and _is_number(value):
            settings[key] = float(value)
        elif key == "betas" and _are_numbers(value):
            settings[key] = tuple(float(beta) for beta in value)
        elif key != "maximize" or value or not algorithm.is_known:
            settings[key] = copy.deepcopy(value)
    if algorithm == ADAM:
        settings["amsgrad"] = bool(group.get("amsgrad", False))
        if settings.get("bias_correction"):  # the other Adams always correct the bias
            del settings["bias_correction"]
    return settings


def to_state_dict(
    group: Mapping[str, Any], algorithm: Algorithm, flags: frozenset[str]
) -> dict[str, Any]:
    """Copy all of a live group but ``params``, with its portable settings in their own types."""
    settings = to_portable(group, algorithm, flags)
    rest = {key: value for key, value in group.items() if key not in {*settings, "params"}}
    return settings | upstream.tree_map_only(
        Tensor, lambda x: x.to("cpu", copy=True), copy.deepcopy(rest)
    )


def from_portable(
    saved: Mapping[str, Any], live: Mapping[str, Any], algorithm: Algorithm, flags: frozenset[str]
) -> dict[str, Any]:
    """Return the updates that bring a live group to its saved settings, in its own types.

    Raises:
        ValueError: The settings are damaged, or are those of another algorithm.
    """
    _check_same_algorithm(saved, live, algorithm)
    saved = {**saved, **flashoptim.changed_settings(saved, live)}
    kept = {"amsgrad", "maximize", NATIVE_MASTERS_KEY} | flags | MEMBERS | TORCH_FLAGS
    kept |= flashoptim.OWN_SETTINGS
    if not algorithm.is_known:  # these then change the maths, and nothing else tells them
        kept -= {"amsgrad", "decoupled_weight_decay", *flashoptim.OWN_SETTINGS} - flags
    if algorithm == ADAM and "bias_correction" in saved:  # FusedAdam keeps its step in the group
        kept |= {"bias_correction", "step"}
    if ADEMAMIX_SETTINGS.issubset(saved):
        kept |= ADEMAMIX_SETTINGS - live.keys()

    updates = {} if algorithm.is_known or "step" in flags else uncounted(saved, live)
    if "maximize" in live:  # it sets the sign of the moments, so it goes with them
        updates["maximize"] = bool(saved.get("maximize"))
    for key, value in saved.items():
        if key in kept:
            continue
        if value is None and not algorithm.is_known:
            updates[key] = None
        elif key == "betas" and key in live and (algorithm.is_known or _are_numbers(value)):
            pairs = zip(value, live[key], strict=True)
            updates[key] = tuple(_number_like(key, beta, like) for beta, like in pairs)
        elif key in (*_RATES, *_NUMBERS, "alpha") and _is_number(live.get(key)):
            updates[key] = _number_like(key, value, live[key])
        elif key in _RATES:
            # The scheduler does not exist yet. It had either copied `lr`, or put a float here.
            copied = _number_like(key, value, live.get("lr"))
            updates[key] = copied if float(copied) == float(value) else float(value)
        elif isinstance(value, Tensor) and isinstance(live.get(key), Tensor):
            updates[key] = value.to(live[key].device, copy=True)
        else:
            updates[key] = copy.deepcopy(value)
    return updates


def regroup(
    live: Sequence[Mapping[str, Any]],
    sources: Sequence[Sequence[Mapping[str, Any]]],
    strict: bool = True,
) -> list[dict[str, Any]]:
    """Choose saved settings for each live group, where the groups need not be the saved ones.

    If a saved group is now split, its parts keep the settings in which they were built to differ.

    Args:
        sources: For each live group, the saved groups that its parameters were in. One saved
            group must be the same object throughout. A group without any keeps its own settings.
        strict: If False, a group keeps its own value wherever no saved value is right.

    Raises:
        InvalidStateError: No settings are right for some group.
    """
    live = [{key: x for key, x in group.items() if not is_table(x)} for group in live]
    distinct = [{id(group): group for group in groups} for groups in sources]
    chosen = []
    for index, (group, own) in enumerate(zip(live, distinct, strict=True)):
        saved = list(own.values()) or [group]
        if (keys := _differing(saved)) and strict:
            raise InvalidStateError(
                f"Cannot load parameter group {index}: its parameters were saved with different "
                f"settings for {keys}. Build the optimizer with the groups that it was saved with."
            )
        parts = [x for x, other in zip(live, distinct, strict=True) if own.keys() & other.keys()]
        kept = _differing(parts) + keys
        if (rates := [key for key in kept if key in _RATES]) and strict:
            raise InvalidStateError(
                f"Cannot load parameter group {index}: it was saved as part of a larger group, "
                f"whose parts now differ in {rates}, so the saved rate cannot fit them all. Give "
                "them the same rate for the load, and change it afterwards."
            )
        kept += _RATES if rates else ()  # a rate and its initial value belong together
        settings = {key: value for key, value in saved[0].items() if key not in kept}
        settings |= {key: group[key] for key in kept if key in group}
        chosen.append({key: value for key, value in settings.items() if key not in MEMBERS})
    return chosen


def update(groups: Sequence[dict[str, Any]], updates: Sequence[Mapping[str, Any]]) -> None:
    """Apply what `from_portable` returned. Groups that shared a tensor go on sharing one."""
    tensors: dict[tuple[Any, float], Tensor] = {}
    for group, settings in zip(groups, updates, strict=True):
        for key, value in settings.items():
            if value is NOT_COUNTED:
                del group[key]
                continue
            if value is None and not _is_data(group.get(key)):
                continue  # it stands for a function or an object, of which we have our own
            if key in _RATES and isinstance(group.get(key), Tensor) and value is not None:
                value = tensors.setdefault((group[key], float(value)), value)
            group[key] = value


def _check_same_algorithm(
    saved: Mapping[str, Any], live: Mapping[str, Any], algorithm: Algorithm
) -> None:
    remedy = f"Load a checkpoint of {algorithm.name}, or build the optimizer that saved this one."
    required = live.keys() & (REQUIRED_SETTINGS - {"amsgrad"})
    if algorithm == ADAM and "foreach" in saved:
        required.add("amsgrad")  # all that tells torch's Adam from its RAdam
    if algorithm.name == LION.name:
        required.discard("eps")  # bitsandbytes' Lion has this setting, but ignores it
    if missing := sorted(required - saved.keys()):
        raise ValueError(f"the saved settings lack {missing}. {remedy}")
    if isinstance(live.get("betas"), Sized) and (
        not isinstance(saved["betas"], list | tuple) or len(saved["betas"]) != len(live["betas"])
    ):
        raise ValueError(f"expected {len(live['betas'])} betas, not {saved['betas']!r}. {remedy}")
    if saved.get("maximize") and "maximize" not in live:
        raise ValueError(
            "it was saved with maximize=True, which sets the sign of the moments, and this "
            "optimizer has no such setting. Build the optimizer that saved it."
        )
    corrects = bool(saved.get("bias_correction", True))
    if algorithm == ADAM and corrects != bool(live.get("bias_correction", True)):
        raise ValueError(f"it was saved with bias_correction={corrects}. Use the same setting.")


def _differing(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """The settings on which the groups disagree. FusedAdam's ``step`` is a count, not a setting."""
    keys = {key for group in groups for key in group} - MEMBERS - {"step"}
    values = [
        upstream.tree_map_only(Tensor, Tensor.tolist, [x.get(key) for key in keys]) for x in groups
    ]
    columns = zip(keys, zip(*values, strict=True), strict=True)
    return sorted(key for key, (first, *rest) in columns if any(x != first for x in rest))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _are_numbers(values: Any) -> bool:
    return isinstance(values, Iterable) and all(map(_is_number, values))


def _is_data(value: Any) -> bool:
    return all(isinstance(x, int | float | str | None) for x in upstream.tree_leaves(value))


def _number_like(key: str, value: Any, like: Any) -> float | Tensor:
    if not _is_number(value) or not math.isfinite(value):
        raise ValueError(f"expected a finite {key}, but found {value!r}. Load another checkpoint.")
    return torch.full_like(like, float(value)) if isinstance(like, Tensor) else float(value)
