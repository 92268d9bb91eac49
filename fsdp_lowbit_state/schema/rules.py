"""The rules that saved optimizer state must obey.

Each rule yields the problems that it finds. A load raises the first, and ``verify`` lists them all.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.schema.algorithms import AMSGRAD_MOMENT, MASTER, Algorithm, Kind
from fsdp_lowbit_state.tensors.moments import ValueRange

Name = str | int  # of a parameter, or its number if the checkpoint has no names

EARLIER = "Resume from an earlier checkpoint."
DAMAGED = "The checkpoint is damaged. " + EARLIER
DIVERGED = "The run had diverged, or the checkpoint is damaged. " + EARLIER


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a checkpoint or, unless ``is_error``, that may be.

    Attributes:
        where: The parameters that it concerns, if not the whole checkpoint.
    """

    what: str
    remedy: str
    where: tuple[Name, ...] = ()
    is_error: bool = True

    def about(self, *where: Name) -> "Problem":
        return dataclasses.replace(self, where=where)

    def __str__(self) -> str:
        more = f" and {len(self.where) - 3} more" if len(self.where) > 3 else ""
        where = f" ({', '.join(map(repr, self.where[:3]))}{more})" if self.where else ""
        return f"{self.what}{where}. {self.remedy}"


def check_fields(
    algorithm: Algorithm, group: Mapping[str, Any], found: Collection[str]
) -> Iterator[Problem]:
    """A parameter with state has all the moments of its algorithm, and no others."""
    if not algorithm.accepted.issuperset(found):
        yield Problem(
            f"{algorithm.name} has the moments {list(algorithm.moment_names(group))}, but found "
            f"{sorted(map(str, found))}, which is the state of another algorithm",
            f"Load a checkpoint of {algorithm.name}, or build the optimizer that saved this one.",
        )
    for name in (name for name in algorithm.required(group) if name not in found):
        remedy = "If it was saved with amsgrad=False, build the optimizer with amsgrad=False."
        yield Problem(f"{name!r} is missing", remedy if name == AMSGRAD_MOMENT else DAMAGED)


def check_step(step: Any) -> Iterator[Problem]:
    step = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not isinstance(step, int | float) or not 0 <= step < math.inf or step % 1:
        yield Problem(f"'step' is not a count, but {step!r:.40}", DAMAGED)


def check_values(name: str, kind: Kind, found: ValueRange) -> Iterator[Problem]:
    # A second moment that has overflowed only stops the updates of its element.
    is_second = kind is Kind.SECOND_MOMENT
    if not (found.low > -math.inf and (found.high < math.inf or is_second)):
        yield Problem(f"{name!r} holds NaN or infinity", DIVERGED)
    elif is_second and found.low < 0:
        yield Problem(f"{name!r} cannot be negative, but is", DIVERGED)


def check_not_quantized(fields: Mapping[Any, Any]) -> Iterator[Problem]:
    """State with one byte for each element is quantized. Only an adapter can tell its values.

    A field may be a tensor, a dtype, or a container of those.
    """
    for name, value in fields.items():
        for dtype in (getattr(leaf, "dtype", leaf) for leaf in upstream.tree_leaves(value)):
            if isinstance(dtype, torch.dtype) and dtype.itemsize == 1 and dtype != torch.bool:
                yield Problem(
                    f"{name!r} holds {dtype} codes, which no adapter can read",
                    "To get such state out of a checkpoint as it is, use `fsdp-lowbit-state "
                    "convert --to torch`, and see docs/adapters.md.",
                )


def check_joined_parts(algorithm: Algorithm, parts: Iterable[Container[str]]) -> Iterator[Problem]:
    """The parts of one flat parameter all have master weights, or none has."""
    if algorithm.has_masters and len({MASTER in part for part in parts}) > 1:
        yield Problem(
            "only some of the parameters in its flat parameter were saved with master weights",
            "Load it with FSDP(use_orig_params=True).",
        )


def enforce(*problems: Iterable[Problem]) -> None:
    """Raise the first problem as a ``ValueError``, to which `naming_parameter` adds the context."""
    for problem in itertools.chain(*problems):
        raise ValueError(str(problem))


@contextlib.contextmanager
def naming_parameter(name: Name, shape: Sequence[int]) -> Iterator[None]:
    """Turn a ``ValueError`` into an `InvalidStateError` that says which parameter it is about."""
    try:
        yield
    except ValueError as error:
        raise InvalidStateError(
            f"Cannot load the state of parameter {name!r} (shape {list(shape)}): {error}"
        ) from None
