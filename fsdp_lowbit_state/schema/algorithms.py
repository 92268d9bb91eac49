"""The portable names of each algorithm's moments.

DCP fills a template by key alone. Moments that mean different things therefore have different
names, so that one algorithm's checkpoint cannot pass for another's.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


class Kind(enum.Enum):
    """What a field with one value for each element is. That decides how it is checked."""

    MOMENT = enum.auto()
    SECOND_MOMENT = enum.auto()  # never negative, never rounded to zero, and may overflow
    MASTER = enum.auto()  # may be missing from a checkpoint, and is then taken from the weights


@dataclass(frozen=True)
class Algorithm:
    """What an optimizer computes, whatever library or bit width it uses to do so.

    Args:
        name: For messages.
        first_moments: Portable names of the moments that may have either sign.
        second_moments: Portable names of the moments that are never negative, and that must not
            be rounded to zero because the update divides by them.
        counts_steps: Whether the optimizer's own state dicts have a ``step``.
        has_masters: Whether the optimizer keeps master weights, which are carried like a moment.
            They do not make it another algorithm: a checkpoint loads with or without them.
    """

    name: str
    first_moments: tuple[str, ...] = ()
    second_moments: tuple[str, ...] = ()
    counts_steps: bool = True
    has_masters: bool = field(default=False, compare=False)

    @property
    def is_known(self) -> bool:
        """False for an optimizer with the default adapter, of which we know only the name."""
        return bool(self.first_moments or self.second_moments)

    def moment_names(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """The moments of each parameter in ``group``."""
        names = self.first_moments + self.second_moments + ((MASTER,) if self.has_masters else ())
        if not group.get("amsgrad", False):
            return tuple(name for name in names if name != AMSGRAD_MOMENT)
        return names

    def kind(self, name: str) -> Kind:
        """The kind of a field that has one value for each element."""
        if name == MASTER:
            return Kind.MASTER
        return Kind.SECOND_MOMENT if name in self.second_moments else Kind.MOMENT

    def required(self, group: Mapping[str, Any]) -> list[str]:
        """The moments that a checkpoint must have for each parameter with state."""
        return [name for name in self.moment_names(group) if self.kind(name) is not Kind.MASTER]

    @property
    def accepted(self) -> set[str]:
        """The moments that a checkpoint may have. A load skips those that a group does not use."""
        return {*self.first_moments, *self.second_moments, MASTER}


AMSGRAD_MOMENT = "max_exp_avg_sq"
MASTER = "master_param"

ADAM = Algorithm("Adam", ("exp_avg",), ("exp_avg_sq", AMSGRAD_MOMENT))
ADAM_WITH_MASTERS = replace(ADAM, has_masters=True)
ADAGRAD = Algorithm("Adagrad", (), ("sum",))
ADEMAMIX = Algorithm(
    "AdEMAMix", ("ademamix_exp_avg", "ademamix_exp_avg_slow"), ("ademamix_exp_avg_sq",)
)
LAMB = Algorithm("LAMB", ("lamb_exp_avg",), ("lamb_exp_avg_sq",))
LARS = Algorithm("LARS", ("lars_momentum_buffer",))
LION = Algorithm("Lion", ("lion_exp_avg",))
PYTORCH_LARS = Algorithm("PytorchLARS", ("momentum_buffer",), counts_steps=False)
RMSPROP = Algorithm("RMSprop", (), ("square_avg",))
SGD = Algorithm("SGD", ("momentum_buffer",))
UNKNOWN = Algorithm("unknown")

_KNOWN = (ADAM, ADAGRAD, ADEMAMIX, LAMB, LARS, LION, RMSPROP, SGD)
MOMENTS = {name for known in _KNOWN for name in known.accepted}

# Keys that a group gains while it trains, or that differ between releases of one optimizer.
_INCIDENTAL = {"params", "param_names", "step", "capturable", "differentiable", "fused", "maximize"}
_FROM_SCHEDULERS = {"max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


def with_moments(names: Iterable[str]) -> Algorithm | None:
    """The algorithm that has any of these moments and no others, if there is one."""
    found = set(names) - {MASTER}
    fits = (known for known in _KNOWN if found <= known.accepted)
    return next(fits, None) if found else None


def of_state(fields: set[str], groups: Sequence[Mapping[str, Any]]) -> Algorithm | None:
    """The algorithm that a state dict seems to be of. Many optimizers share names of moments."""
    found, settings = with_moments(fields), {key for group in groups for key in group}
    if found == ADAM:
        is_radam = "foreach" in settings and "amsgrad" not in settings
        is_lion = fields == {"exp_avg"} and "eps" not in settings
        return None if is_radam or is_lion else ADAM
    if found == SGD and "max_unorm" in settings:
        return PYTORCH_LARS
    # The others are from bitsandbytes, whose groups all have betas, or from FlashOptim. Muon and
    # torch's SGD have neither setting.
    return found if settings & {"betas", "master_bytewidth"} else None


def signature(group: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of a group's settings: all that a state dict says of its optimizer's class."""
    keys = map(str, group.keys() - _INCIDENTAL - _FROM_SCHEDULERS)
    return tuple(sorted(key for key in keys if not key.startswith("initial_")))
