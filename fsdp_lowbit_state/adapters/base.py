"""What the core needs to know about an optimizer library."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state import native, sharding
from fsdp_lowbit_state.algorithms import ADAM, Algorithm
from fsdp_lowbit_state.moments import Moment


@dataclass(frozen=True, eq=False)
class Slot:
    """A parameter and its place in the optimizer."""

    param: Tensor
    group: dict[str, Any]
    group_index: int
    index_in_group: int
    index: int  # counted through all the groups

    @property
    def name(self) -> str | int:
        """For messages: the parameter's name if the optimizer was given one, or else its index."""
        names = self.group.get("param_names")
        return names[self.index_in_group] if names else self.index


def slots(optimizer: Optimizer) -> Iterator[Slot]:
    indices = itertools.count()
    for group_index, group in enumerate(optimizer.param_groups):
        for index_in_group, param in enumerate(group["params"]):
            yield Slot(param, group, group_index, index_in_group, next(indices))


class Adapter(ABC):
    """Tells the core where one library keeps its moments and how it allocates them.

    An adapter is made afresh for each save or load, and is called with gradients off. The
    defaults suit an Adam that keeps torch's names in ``optimizer.state``.

    Attributes:
        algorithm: Gives the moments their portable names.
        flags: Keys of ``param_groups`` that choose an implementation. An optimizer that loads
            keeps its own.
        mixin: A class whose methods override the optimizer's, if it needs help to train.
        counts_by_group: Whether a group has one step count for all its parameters.
    """

    algorithm: Algorithm = ADAM
    flags: frozenset[str] = frozenset()
    mixin: ClassVar[type | None] = None
    counts_by_group: ClassVar[bool] = False

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer: Any = optimizer

    @classmethod
    def handles(cls, optimizer: Optimizer) -> bool:
        """Whether to take on this instance of the registered class, or of a subclass of it."""
        return True

    @abstractmethod
    def allocate(self, slot: Slot) -> None:
        """Give the parameter, which has no state, the state that its first step would."""

    def clear(self, slot: Slot) -> None:
        """Drop the parameter's state. A load begins each parameter with this, if `can_free`."""
        self.optimizer.state.pop(slot.param, None)

    def take_master_from_weights(self, slot: Slot) -> None:
        """Make the new master equal to the weights, which may be loaded until the next step."""
        raise NotImplementedError("an algorithm that has masters needs this")

    def doubt_master(self, slot: Slot) -> None:  # noqa: B027
        """Note that the loaded master may be one that the library saved, but never updated."""

    def moments(self, slot: Slot) -> Mapping[str, Moment]:
        """View the live moments by portable name. Raise ``ValueError`` on unknown state."""
        return {
            name: native.tensor_moment(sharding.local(value))
            for name, value in self.state(slot).items()
            if name != "step"
        }

    def get_step(self, slot: Slot) -> float:
        return float(self.state(slot)["step"])

    def set_step(self, slot: Slot, step: int) -> None:
        state = self.state(slot)
        if isinstance(state["step"], Tensor):
            state["step"].fill_(step)
        else:
            state["step"] = step

    def can_free(self, slot: Slot) -> bool:
        """Whether dropping the state returns its memory. If not, a load overwrites it instead."""
        return True

    def state(self, slot: Slot) -> dict[str, Any]:
        """The parameter's live state, which is empty until it has had a gradient."""
        return self.optimizer.state.get(slot.param, {})
