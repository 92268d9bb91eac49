"""What the core needs to know about an optimizer library."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fsdp_lowbit_state.errors import UnsupportedOptimizerError
from fsdp_lowbit_state.further import bundles, classes, holders
from fsdp_lowbit_state.further.state import FurtherState
from fsdp_lowbit_state.schema import algorithms, flashoptim, native, rules
from fsdp_lowbit_state.tensors import sharding
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment, host_zeros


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

    algorithm: algorithms.Algorithm = algorithms.ADAM
    flags: frozenset[str] = frozenset()
    mixin: ClassVar[type | None] = None
    counts_by_group: ClassVar[bool] = False
    is_portable: ClassVar[bool] = True  # False only for the default adapter
    library_class: type = Optimizer  # the class that the adapter was registered for

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer: Any = optimizer

    @classmethod
    def handles(cls, optimizer: Optimizer) -> bool:
        """Whether to take on this instance of the registered class, or of a subclass of it."""
        return True

    def describes(self, key: str) -> bool:
        """Whether `moments` and `get_step` cover a key of the state. Others are further state."""
        # An adapter that reads the state in its own way may know any key.
        reads_any = type(self).moments is not Adapter.moments
        return reads_any or key == "step" or key in self._moment_names

    @functools.cached_property
    def _moment_names(self) -> set[str]:
        names = self.algorithm.accepted
        return names if self.algorithm.has_masters else names - {algorithms.MASTER}

    @abstractmethod
    def allocate(self, slot: Slot) -> None:
        """Give the parameter, which has no state, the state that its first step would."""

    def clear(self, slot: Slot) -> None:
        """Drop the parameter's state. A load calls this first, unless `can_free` is False."""
        self.optimizer.state.pop(slot.param, None)

    def take_master_from_weights(self, slot: Slot) -> None:
        """Set the master to the weights. The weights may still be loaded before the next step."""
        raise NotImplementedError("an adapter with master weights must implement this method")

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
        state = self.optimizer.state[slot.param]
        if isinstance(state["step"], Tensor):
            state["step"].fill_(step)
        else:
            state["step"] = step

    def can_free(self, slot: Slot) -> bool:
        """Whether dropping the state returns its memory. If not, a load overwrites it instead."""
        return True

    def state(self, slot: Slot) -> dict[str, Any]:
        """The parameter's live state, which is empty until it has had a gradient."""
        entry = self.optimizer.state.get(slot.param, {})
        if all(map(self.describes, entry)):
            return entry
        return {key: value for key, value in entry.items() if self.describes(key)}

    # The core saves and loads through the methods below, which are built from those above.

    @functools.cached_property
    def further(self) -> FurtherState:
        """The state that this adapter does not describe."""
        kind: type = type(self.optimizer)
        owners = classes.own_classes(kind, self.library_class)
        state = holders.own_state(self.optimizer)
        return FurtherState(
            self.optimizer, owners, state, lambda key: not self.describes(key), self.is_portable
        )

    def can_load(self, key: str) -> bool:
        """Whether a saved field is one of the algorithm's, under a portable or a native name."""
        is_native = key in native.BNB_FIELDS or flashoptim.is_native_field(key)
        is_known = is_native or key == "step" or key in self.algorithm.accepted
        return self.is_portable and (is_known or self.describes(key))

    def split_saved(self, entry: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split a saved entry into this adapter's fields, and the further state.

        Unknown fields are a sign of another algorithm, unless they come with a bundle or the
        optimizer is a subclass that may have added them.
        """
        if not self.is_portable:
            return {}, dict(entry)
        further = {key: value for key, value in entry.items() if bundles.parse_key(key)}
        is_described = any(not key.startswith(bundles.OF_OPTIMIZER) for key in further)
        if is_described or self.further.scope.owners:
            unknown = {key for key in entry if not self.can_load(key)}
            further |= {
                k: entry[k]
                for k in entry
                if k in unknown and (is_described or k not in algorithms.MOMENTS)
            }
        return {key: value for key, value in entry.items() if key not in further}, further

    def check_live_state(self, slot: Slot) -> None:
        """Raise `UnsupportedOptimizerError` unless the parameter's state can be saved."""
        self._checked_moments(slot)

    def export_state(self, slot: Slot) -> tuple[dict[str, Any], Mapping[str, Moment]]:
        """Return the shared fields, and views of the moments, of a parameter that has state."""
        moments = self._checked_moments(slot)
        return {"step": int(self.get_step(slot))}, moments

    def check_saved_state(
        self, slot: Slot, shared: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Iterator[rules.Problem]:
        """Yield the reasons why state with these shared fields and moments cannot be loaded."""
        # The same optimizer may have been saved without this adapter, with its codes as they are.
        integers = {name: dtype for name, dtype in dtypes.items() if not dtype.is_floating_point}
        yield from rules.check_not_quantized(integers)
        yield from rules.check_fields(self.algorithm, slot.group, {*dtypes, *shared} - {"step"})
        yield from rules.check_step(shared.get("step"))

    def prepare_load(
        self, slot: Slot, shared: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Mapping[str, Moment]:
        """Give the parameter new state with the shared fields, and return the moments to fill."""
        if self.can_free(slot):
            # Dropped rather than reused, since a load without us may have left any type here.
            self.clear(slot)
            self.allocate(slot)
        moments = dict(self.moments(slot))
        for name in moments.keys() - dtypes.keys():  # only a master may be missing
            del moments[name]
            self.take_master_from_weights(slot)
        self.set_step(slot, int(shared["step"]))
        return moments

    def reset_state(self, slot: Slot) -> None:
        """Leave the parameter as it was before its first gradient."""
        if self.can_free(slot):
            return self.clear(slot)
        dtypes = dict.fromkeys(self.algorithm.required(slot.group), torch.float32)
        for moment in self.prepare_load(slot, {"step": 0}, dtypes).values():
            moment.fill(PlainMoment(host_zeros(moment.shape, torch.float32)))

    def _checked_moments(self, slot: Slot) -> Mapping[str, Moment]:
        expected = self.algorithm.moment_names(slot.group)
        try:
            moments = self.moments(slot)
        except ValueError as error:
            raise self._unsupported(slot, str(error)) from None
        if set(moments) != set(expected):
            why = f"expected the moments {list(expected)}, but found {list(moments)}"
            raise self._unsupported(slot, why)
        for name, moment in moments.items():
            if moment.shape.numel() != sharding.local(slot.param).numel():
                raise self._unsupported(slot, f"{name!r} has the shape {list(moment.shape)}")
        return moments

    def _unsupported(self, slot: Slot, why: str) -> UnsupportedOptimizerError:
        return UnsupportedOptimizerError(
            f"Cannot checkpoint {type(self.optimizer).__name__} because of parameter "
            f"{slot.name!r} (shape {list(slot.param.shape)}): {why}. "
            "Use a supported optimizer and release of its library, or describe this optimizer "
            "with register_adapter."
        )
