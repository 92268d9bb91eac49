"""The optimizers' side of a packed checkpoint, with or without an adapter."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves_with_path

from fsdp_lowbit_state import ordinary, param_groups, portable, saved_state, sharding
from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.algorithms import MASTER, Algorithm
from fsdp_lowbit_state.attach import (
    Checkpointable,
    adapter_of,
    has_own_state,
    held_optimizers,
    require_stateless_wrappers,
    unwrap,
)
from fsdp_lowbit_state.checkpointable import make_fsdp_checkpointable
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.moments import Moment, PlainMoment
from fsdp_lowbit_state.packed.inventory import Inventory
from fsdp_lowbit_state.packed.manifest import Group, optimizer_section
from fsdp_lowbit_state.packed.shards import Shard


class Access(ABC):
    """Reads and replaces an optimizer's state."""

    optimizer: Any
    algorithm: Algorithm
    flags: frozenset[str] = frozenset()
    counts_by_group = False

    def groups(self, optimizer_index: int) -> list[Group]:
        return [
            Group(
                self.algorithm.name,
                self.algorithm.moment_names(group),
                optimizer_index,
                position,
                param_groups.to_portable(group, self.algorithm, self.flags),
            )
            for position, group in enumerate(self.optimizer.param_groups)
        ]

    @abstractmethod
    def export(self, slot: Slot) -> tuple[dict[str, Any], Mapping[str, Moment]]:
        """The scalars and the moments of a parameter that has state."""

    @abstractmethod
    def check(self, slot: Slot, scalars: Mapping[str, Any], moments: set[str]) -> None:
        """Raise ``ValueError`` if saved state with these does not fit the parameter."""

    @abstractmethod
    def clear(self, slot: Slot) -> None:
        """Leave the parameter as it was before its first gradient."""

    @abstractmethod
    def allocate(
        self, slot: Slot, scalars: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Mapping[str, Moment]:
        """Replace a parameter's state, and return the moments, which are yet to be filled."""


class AdaptedAccess(Access):
    def __init__(self, adapter: Adapter) -> None:
        self.optimizer, self._adapter = adapter.optimizer, adapter
        self.algorithm, self.flags = adapter.algorithm, adapter.flags
        self.counts_by_group = adapter.counts_by_group

    def export(self, slot: Slot) -> tuple[dict[str, Any], Mapping[str, Moment]]:
        step = int(self._adapter.get_step(slot))
        return {"step": step}, portable.live_moments(self._adapter, slot)

    def check(self, slot: Slot, scalars: Mapping[str, Any], moments: set[str]) -> None:
        saved_state.check_names(moments, self.algorithm.moment_names(slot.group), self.algorithm)
        saved_state.read_step(scalars.get("step"))

    def clear(self, slot: Slot) -> None:
        portable.restore(self._adapter, slot, None)

    def allocate(
        self, slot: Slot, scalars: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Mapping[str, Moment]:
        moments = portable.reallocate(self._adapter, slot, MASTER in dtypes)
        self._adapter.set_step(slot, saved_state.read_step(scalars["step"]))
        return moments


class OrdinaryAccess(Access):
    """For an optimizer whose state is scalars, and tensors in the shape of their parameter."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.algorithm = optimizer, Algorithm(type(optimizer).__name__)

    def export(self, slot: Slot) -> tuple[dict[str, Any], Mapping[str, Moment]]:
        scalars, moments = {}, {}
        for key, value in self.optimizer.state[slot.param].items():
            if isinstance(value, Tensor) and key != "step" and _is_like(value, slot.param):
                moments[key] = PlainMoment(sharding.local(value))
            elif isinstance(value, int | float | None) or _is_small(value, slot.param):
                scalars[key] = value
            else:
                why = f"its {key!r} is not shaped like it, so it cannot be packed"
                raise portable.unsupported(self.optimizer, slot, why)
        return scalars, moments

    def check(self, slot: Slot, scalars: Mapping[str, Any], moments: set[str]) -> None:
        pass

    def clear(self, slot: Slot) -> None:
        self.optimizer.state.pop(slot.param, None)

    def allocate(
        self, slot: Slot, scalars: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
    ) -> Mapping[str, Moment]:
        self.clear(slot)
        state = self.optimizer.state[slot.param]
        is_on_device = slot.group.get("capturable") or slot.group.get("fused")
        for key, value in scalars.items():
            if isinstance(value, Tensor):
                value = value.to(
                    slot.param.device if is_on_device or value.dim() else "cpu", copy=True
                )
            state[key] = value
        state |= {key: torch.zeros_like(slot.param, dtype=dtype) for key, dtype in dtypes.items()}
        return {key: PlainMoment(sharding.local(state[key])) for key in dtypes}


def _is_small(value: Any, param: Tensor) -> bool:
    """A scalar, or factors such as Adafactor's, of a parameter that is not sharded."""
    is_factor = not isinstance(param, DTensor) and param.dim() > 1
    return type(value) is Tensor and value.numel() <= (1 << 18 if is_factor else 1)


def _is_like(value: Tensor, param: Tensor) -> bool:
    placements = [getattr(tensor, "placements", None) for tensor in (value, param)]
    return value.shape == param.shape and placements[0] == placements[1]


@dataclass(frozen=True, eq=False)
class Trained:
    """A shard of the model, in one of the optimizers."""

    section: str
    access: Access
    slot: Slot
    shard: Shard


def _access_to(optimizer: Any) -> Access:
    require_stateless_wrappers(optimizer)
    inner = unwrap(optimizer if adapter_of(optimizer) else make_fsdp_checkpointable(optimizer))
    if own_keys := [key for key in inner.state if not isinstance(key, Tensor)]:
        raise CheckpointError(
            f"optimizer.state has the key {own_keys[0]!r}, which is no parameter. Move it to extra."
        )
    definer = next(kind for kind in type(inner).__mro__ if "state_dict" in vars(kind))
    if definer not in (Checkpointable, torch.optim.Optimizer):
        raise CheckpointError(
            f"{definer.__name__} has a state_dict of its own, whose additions would be lost. Move "
            "them to extra, or save it with torch.distributed.checkpoint."
        )
    adapter = adapter_of(inner)
    return AdaptedAccess(adapter) if adapter else OrdinaryAccess(inner)


def run_save_hooks(optimizer: Any) -> None:
    """The later hooks get a state dict without state, to show whether they would add to it."""
    for hook in _the_user_s(optimizer._optimizer_state_dict_pre_hooks):
        hook(optimizer)
    for hook in _the_user_s(optimizer._optimizer_state_dict_post_hooks):
        groups = [{**group, "params": []} for group in optimizer.param_groups]
        given: dict[str, Any] = {"state": {}, "param_groups": groups}
        keys = [path for path, _ in tree_leaves_with_path(given)]
        try:
            result = hook(optimizer, given) or given
            adds = [path for path, _ in tree_leaves_with_path(result)] != keys
        except LookupError:  # it needs the state
            adds = True
        if adds:
            raise CheckpointError(
                f"The optimizer's state-dict hook {_name_of(hook)} changes the state dict, which a "
                "packed checkpoint would lose. Move its additions to extra, or save the optimizer "
                "with torch.distributed.checkpoint."
            )


def require_no_load_pre_hooks(optimizer: Any) -> None:
    for hook in _the_user_s(optimizer._optimizer_load_state_dict_pre_hooks):
        raise CheckpointError(
            f"The optimizer's hook {_name_of(hook)} expects a state dict, which a packed load does "
            "not make. Remove the hook, or load through PackedReader."
        )


def run_load_post_hooks(optimizer: Any) -> None:
    for hook in _the_user_s(optimizer._optimizer_load_state_dict_post_hooks):
        hook(optimizer)


def _the_user_s(hooks: Mapping[int, Any]) -> list[Any]:
    """Those of `ordinary` are for stock state dicts."""
    return [h for h in hooks.values() if getattr(h, "__module__", None) != ordinary.__name__]


def _name_of(hook: Any) -> str:
    return getattr(hook, "__qualname__", type(hook).__name__)


def accesses_to(optimizers: Sequence[Any]) -> list[Access]:
    accesses = [_access_to(optimizer) for optimizer in optimizers]
    given = {id(access.optimizer) for access in accesses}
    for access in accesses:
        held = [
            one for one in held_optimizers(access.optimizer) if has_own_state(one, access.optimizer)
        ]
        if not given.issuperset(id(unwrap(one)) for one in held):
            raise CheckpointError(
                f"{type(access.optimizer).__name__} keeps state in other optimizers, which would "
                "be left out. Pass those in the list of optimizers."
            )
    return accesses


def trained(accesses: Sequence[Access], inventory: Inventory) -> Iterator[Trained]:
    uses: Counter[Tensor] = Counter()
    for access in accesses:
        for param, slot in {slot.param: slot for slot in slots(access.optimizer)}.items():
            if (shard := inventory.shards.get(param) or inventory.unlisted.get(param)) is None:
                if not (param.requires_grad or access.optimizer.state.get(param)):
                    continue
                raise CheckpointError(
                    f"The optimizer's parameter {slot.name!r} (shape {list(param.shape)}) is not "
                    "in the model, so it has no name. Pass the whole model, as it is trained."
                )
            section = optimizer_section(uses[param])
            uses[param] += 1
            yield Trained(section, access, slot, shard)
