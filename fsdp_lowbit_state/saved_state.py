"""Reads a state dict, portable or native, and checks it against an optimizer. Changes neither."""

import contextlib
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_lowbit_state import by_name, native, param_groups, sharding
from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.algorithms import AMSGRAD_MOMENT, MASTER, Algorithm
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.moments import Moment, PlainMoment, to_host

# The key beside "state" under which a state dict says which of FSDP1's shards it holds.
SHARD_MARKS = "flat_offsets"

_RESHARD = (
    "Check that the model is the same, and give each rank the state that it saved itself; or "
    "reshard with torch.distributed.checkpoint and set_state_dict (under FSDP1, "
    "FSDP.optim_state_dict_to_load also does)."
)
_DAMAGED = "The checkpoint is damaged, or its run had diverged: load an earlier one."
_REMAINDERS = (
    f"{MASTER!r} holds integers: the remainders that FusedAdam saves by itself, which mean nothing "
    "without their weights. Load them and the model with store_param_remainders=True before "
    "calling make_fsdp_checkpointable, and save again."
)


class Entry(NamedTuple):
    """The saved state of one parameter, under portable names. The master may be missing."""

    step: int
    moments: dict[str, Moment]


class SavedState(NamedTuple):
    """A state dict that is known to fit."""

    settings: list[dict[str, Any]]  # the updates for each group
    entries: list[tuple[Slot, Entry | None]]  # None for a parameter that has no state yet
    extras: dict[Any, Any]  # what the user keeps in `optimizer.state` under keys of their own
    native_masters: list[bool]  # for each group: see `has_native_masters`


def read(adapter: Adapter, state_dict: Mapping[str, Any]) -> SavedState:
    """Match ``state_dict`` to this rank's shards, or raise `InvalidStateError`."""
    saved_groups(state_dict)
    state_dict = by_name.in_live_order(state_dict, adapter.optimizer)
    groups = matching_groups(adapter, state_dict)
    sizes = [len(group["params"]) for group in adapter.optimizer.param_groups]
    if (saved_sizes := [len(group["params"]) for group in groups]) != sizes:
        raise InvalidStateError(
            f"The optimizer's groups hold {sizes} parameters, but the saved ones {saved_sizes}. "
            f"Build it with the groups that it was saved with. {_RESHARD}"
        )

    # DCP hands integer keys back as strings.
    state = {str(key): value for key, value in state_dict["state"].items()}
    entries = []
    for slot in slots(adapter.optimizer):
        group = groups[slot.group_index]
        key = group["params"][slot.index_in_group]
        with naming(key if isinstance(key, str) else slot.name, slot.param.shape):
            entry = read_entry(
                state.get(str(key)), group, slot.group, slot.param, adapter.algorithm
            )
            if entry and MASTER in entry.moments:
                entry = _with_checked_master(entry, slot.param.dtype)
        entries.append((slot, entry))
    check_shard_marks(adapter.optimizer, state_dict)

    claimed = {str(key) for group in groups for key in group["params"]}
    extras = {key: value for key, value in state_dict["state"].items() if str(key) not in claimed}
    for key, value in extras.items():
        if isinstance(value, Mapping) and "step" in value:
            raise InvalidStateError(
                f"The state of parameter {key!r} would be lost, since it is in none of the saved "
                f"groups. {_RESHARD}"
            )
    native_masters = [has_native_masters(group, state) for group in groups]
    return SavedState(read_settings(adapter, groups), entries, extras, native_masters)


def has_native_masters(group: Mapping[str, Any], state: Mapping[str, Any]) -> bool:
    """Whether FusedAdam saved a group's masters by itself, when its entries have no ``step``."""
    entries = [x for key in group["params"] if isinstance(x := state.get(str(key)), Mapping)]
    is_native = any(MASTER in entry and "step" not in entry for entry in entries)
    return is_native or param_groups.NATIVE_MASTERS_KEY in group


def shard_marks(optimizer: Optimizer) -> dict[str, list[int]]:
    """What to add to a state dict. FSDP1's shards are plain tensors, often alike in shape."""
    offsets = sharding.flat_offsets([slot.param for slot in slots(optimizer)])
    return {SHARD_MARKS: offsets} if offsets else {}


def check_shard_marks(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
    if SHARD_MARKS not in state_dict or not (marks := shard_marks(optimizer)):
        return
    saved, live = (sorted(filter(None, x[SHARD_MARKS])) for x in (state_dict, marks))
    if saved != live:
        raise InvalidStateError(
            "The state dict holds another rank's shards: they start at the elements "
            f"{state_dict[SHARD_MARKS][:8]} of the parameters, but this rank's at "
            f"{marks[SHARD_MARKS][:8]}. {_RESHARD}"
        )


def is_state_dict(value: Mapping[str, Any]) -> bool:
    """Whether ``value`` has the outline of an optimizer's state dict."""
    groups = value.get("param_groups")
    return (
        isinstance(value.get("state"), Mapping)
        and isinstance(groups, list | tuple)
        and all(isinstance(g, Mapping) and isinstance(g.get("params"), Sequence) for g in groups)
    )


def saved_groups(state_dict: Any) -> Sequence[Mapping[str, Any]]:
    """Return the groups of ``state_dict``, having checked its outline."""
    if not isinstance(state_dict, Mapping):
        raise InvalidStateError(f"Expected a state dict, but found a {type(state_dict).__name__}.")
    if not is_state_dict(state_dict):
        raise InvalidStateError(
            "Expected an optimizer's state dict, with 'state' and a list of 'param_groups', but "
            f"found the keys {list(state_dict)[:8]}. Pass the optimizer's part of the checkpoint."
        )
    return state_dict["param_groups"]


def matching_groups(adapter: Adapter, state_dict: Any) -> Sequence[Mapping[str, Any]]:
    groups = saved_groups(state_dict)
    if len(groups) != (expected := len(adapter.optimizer.param_groups)):
        raise InvalidStateError(
            f"The optimizer has {expected} parameter groups, but the state dict has "
            f"{len(groups)}. Build it with the groups that it was saved with."
        )
    return groups


def read_settings(adapter: Adapter, groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [read_group(adapter, index, saved) for index, saved in enumerate(groups)]


def read_group(owner: Any, index: int, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The updates for a group of ``owner``, which has an optimizer, an algorithm and flags."""
    live = owner.optimizer.param_groups[index]
    try:
        return param_groups.from_portable(saved, live, owner.algorithm, owner.flags)
    except ValueError as error:
        raise InvalidStateError(f"Cannot load parameter group {index}: {error}") from None


@contextlib.contextmanager
def naming(name: str | int, shape: torch.Size) -> Iterator[None]:
    """Say which parameter a ``ValueError`` is about."""
    try:
        yield
    except ValueError as error:
        raise InvalidStateError(
            f"Cannot load the state of parameter {name!r} (shape {list(shape)}): {error}"
        ) from None


def read_entry(
    saved: Any,
    saved_group: Mapping[str, Any],
    live_group: Mapping[str, Any],
    param: Tensor,
    algorithm: Algorithm,
) -> Entry | None:
    """Read one parameter's saved state, or raise ``ValueError``. None stands for no state yet."""
    if saved is not None and not isinstance(saved, Mapping):
        raise ValueError(f"expected a dict, but found a {type(saved).__name__}. {_DAMAGED}")
    if not saved:
        return None
    values = {name: value for name, value in saved.items() if name != "step"}
    if native.is_bnb_state(saved):
        flat = native.flat_bnb_state(saved)
        saved_by = native.guess_bnb_algorithm(flat, saved_group, algorithm)
        with _remedy(_DAMAGED):
            values = native.bnb_moments(flat, saved_by, param.device)

    if "foreach" in saved_group and "foreach" not in live_group:
        # torch's own Adam carries masters along, but never updates them.
        values.pop(MASTER, None)

    names = algorithm.moment_names(live_group)
    check_names(set(values), names, algorithm)
    step = read_step(saved.get("step", saved_group.get("step") if algorithm.counts_steps else 1))
    if MASTER in names and getattr(values.get(MASTER), "dtype", None) == torch.int16:
        raise ValueError(_REMAINDERS)
    moments = {name: _own_shard(name, values[name], param) for name in names if name in values}
    peaks = [_peak(k, m, k in algorithm.second_moments) for k, m in moments.items() if k != MASTER]
    return Entry(step, moments) if step or any(peaks) or MASTER in moments else None


def _with_checked_master(entry: Entry, dtype: torch.dtype) -> Entry | None:
    """Leave out a master that weights of ``dtype`` hold exactly, so that it is taken from them.

    It may be what a partial load has left of a template: the weights from before the load.
    """
    moments = dict(entry.moments)
    master = moments.pop(MASTER)
    if all(torch.equal(x.to(dtype).to(x.dtype), x) for _, x in master.chunks(master.device)):
        has_state = entry.step or any(_peak(name, m, False) for name, m in moments.items())
        return Entry(entry.step, moments) if has_state else None
    _peak(MASTER, master, False)
    if not any(x.frac().any() for _, x in master.chunks(master.device)):  # as DCP would cast them
        raise ValueError(_REMAINDERS)
    return entry


@contextlib.contextmanager
def _remedy(text: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error}. {text}") from None


def check_names(found: set[str], names: Sequence[str], algorithm: Algorithm) -> None:
    missing = set(names) - found - {MASTER}
    unknown = found - {*algorithm.first_moments, *algorithm.second_moments, MASTER}
    if unknown:
        raise ValueError(
            f"{algorithm.name} has the moments {list(names)}, but found {sorted(map(str, found))}, "
            f"which is the state of another algorithm. Load a checkpoint of {algorithm.name}, or "
            "build the optimizer that saved this one."
        )
    if missing == {AMSGRAD_MOMENT}:
        raise ValueError(
            f"{AMSGRAD_MOMENT!r} is missing. Build the optimizer with amsgrad=False, as it was."
        )
    if missing:
        raise ValueError(f"the moments {sorted(missing)} are missing. {_DAMAGED}")


def check_joined_masters(parts: Iterable[Container[str]]) -> None:
    """Refuse to make one flat parameter of parts that would leave zeros in its master."""
    if len({MASTER in part for part in parts}) > 1:
        raise ValueError(
            "only some of the parameters in its flat parameter were saved with master weights. "
            "Load it with FSDP(use_orig_params=True)."
        )


def read_step(step: Any) -> int:
    if isinstance(step, Tensor) and step.numel() == 1:
        step = sharding.local(step).item()
    if not isinstance(step, int | float) or not math.isfinite(step) or step < 0 or step % 1:
        raise ValueError(f"expected 'step' to be a count, but found {step!r}. {_DAMAGED}")
    return int(step)


def _own_shard(name: str, value: Any, param: Tensor) -> Moment:
    """View the part of a saved moment that belongs to this rank. It may be saved whole."""
    if not isinstance(value, Tensor | Moment) or hasattr(value, "local_shards"):
        raise ValueError(f"{name!r} is a {type(value).__name__}, not a tensor. {_RESHARD}")
    if value.shape != param.shape:
        raise ValueError(f"{name!r} has the shape {list(value.shape)}. {_RESHARD}")

    is_whole = not isinstance(value, DTensor) or value.to_local().shape == value.shape
    if isinstance(value, DTensor) and not is_whole and not sharding.same_shard(value, param):
        raise ValueError(
            f"{name!r} is the shard {sharding.describe(value)}, but this rank holds "
            f"{sharding.describe(param)}. {_RESHARD}"
        )
    with _remedy("Save it again from an optimizer passed to make_fsdp_checkpointable."):
        moment = value if isinstance(value, Moment) else native.tensor_moment(sharding.local(value))

    shape = sharding.local(param).shape
    if is_whole and moment.shape != shape:
        if isinstance(moment, PlainMoment):
            return PlainMoment(moment.values[sharding.box(param)])
        return PlainMoment(to_host(moment, torch.float32)[sharding.box(param)].clone())
    if moment.shape != shape:
        raise ValueError(
            f"{name!r} has a shard of shape {list(moment.shape)}, but this rank's has "
            f"{list(shape)}. {_RESHARD}"
        )
    return moment


def _peak(name: str, moment: Moment, is_second: bool) -> float:
    """Return the largest magnitude, having checked that the values make sense."""
    peak = 0.0
    for _, values in moment.chunks(moment.device):
        real = torch.view_as_real(values) if values.is_complex() else values
        low, high = (float(extreme) for extreme in real.aminmax())
        # A second moment that has overflowed only stops its element's updates.
        if not (low > -math.inf and (high < math.inf or is_second)):
            raise ValueError(f"{name!r} holds NaN or infinity. {_DAMAGED}")
        if is_second and low < 0:
            raise ValueError(f"{name!r} cannot be negative, but holds {low}. {_DAMAGED}")
        peak = max(peak, -low, high)
    return peak
