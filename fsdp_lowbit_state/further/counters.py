"""Tells the settings in a parameter group from the state that some optimizers keep there too."""

import inspect
import string
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from fsdp_lowbit_state.schema import algorithms


def only_counters(
    optimizer: Optimizer, live: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """The entries of a saved group that are state, such as schedule-free's ``k``, Prodigy's ``d``.

    An entry is a setting if the constructor takes it, or if the user or a scheduler has added it.
    """
    arguments = {
        name
        for kind in type(optimizer).__mro__
        if inspect.isfunction(constructor := vars(kind).get("__init__"))
        for name in inspect.signature(constructor).parameters
    }
    not_from_schedulers = algorithms.signature(saved)

    def is_counter(key: str) -> bool:
        if key in ("step", "counter"):
            return True
        is_argument = not arguments.isdisjoint((key, key.rstrip(string.digits) + "s"))  # "beta1"
        is_added_by_user = key in live and key not in getattr(optimizer, "defaults", live)
        return key in not_from_schedulers and not (is_argument or is_added_by_user)

    return {key: value for key, value in saved.items() if is_counter(key)}
