"""The portable names of each algorithm's moments.

DCP fills a template by key alone. Moments that mean different things therefore have different
names, so that one algorithm's checkpoint cannot pass for another's.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any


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
            They make no other algorithm: a checkpoint loads with or without them.
    """

    name: str
    first_moments: tuple[str, ...] = ()
    second_moments: tuple[str, ...] = ()
    counts_steps: bool = True
    has_masters: bool = field(default=False, compare=False)

    def moment_names(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """The moments of each parameter in ``group``."""
        names = self.first_moments + self.second_moments + ((MASTER,) if self.has_masters else ())
        if not group.get("amsgrad", False):
            return tuple(name for name in names if name != AMSGRAD_MOMENT)
        return names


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

_KNOWN = (ADAM, ADAGRAD, ADEMAMIX, LAMB, LARS, LION, RMSPROP, SGD)
MOMENTS = {MASTER}.union(*(known.first_moments + known.second_moments for known in _KNOWN))


def with_moments(names: Iterable[str]) -> Algorithm | None:
    """The algorithm that has any of these moments and no others, if there is one."""
    found = set(names) - {MASTER}
    fits = (known for known in _KNOWN if found <= {*known.first_moments, *known.second_moments})
    return next(fits, None) if found else None
