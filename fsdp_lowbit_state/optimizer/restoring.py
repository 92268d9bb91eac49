"""Checks a state dict, portable or native, and loads it into an optimizer. Never communicates."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.further import bundles, fields, places
from fsdp_lowbit_state.optimizer import by_name
from fsdp_lowbit_state.schema import flashoptim, native, param_groups, rules, state_dicts
from fsdp_lowbit_state.schema.algorithms import MASTER, Algorithm, Kind
from fsdp_lowbit_state.tensors import sharding
from fsdp_lowbit_state.tensors.moments import Moment, PlainMoment, ValueRange
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

# The key beside "state" under which a state dict says which of FSDP1's shards it holds.
SHARD_MARKS = "flat_offsets"
USUAL_KEYS = ("state", "param_groups", SHARD_MARKS)

_RESHARD = (
    "Check that the model is the same, and give each rank the state that it saved itself. To "
    "reshard, use torch.distributed.checkpoint with set_state_dict, or under FSDP1 "
    "FSDP.optim_state_dict_to_load."
)
_REMAINDERS = (
    f"{MASTER!r} holds integers: the remainders that FusedAdam saves by itself, which mean nothing "
    "without their weights. Load them and the model with store_param_remainders=True before "
    "calling make_fsdp_checkpointable, and save again."
)


class ParameterState(NamedTuple):
    """The saved state of one parameter, under portable names. The master may be missing."""

    step: int
    moments: dict[str, Moment]


@torch.no_grad()
def load_state_dict(adapter: Adapter, state_dict: Mapping[str, Any]) -> None:
    """Check all of ``state_dict``, and only then replace the optimizer's state with it."""
    optimizer = adapter.optimizer
    state_dicts.check_outline(state_dict)
    flashoptim.note_shard_counts(state_dict["state"])
    state_dict = by_name.in_live_order(state_dict, optimizer)
    groups = matching_groups(adapter, state_dict)
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if (saved_sizes := [len(group["params"]) for group in groups]) != sizes:
        raise InvalidStateError(
            f"The optimizer's groups hold {sizes} parameters, but the saved ones {saved_sizes}. "
            f"Build it with the groups that it was saved with. {_RESHARD}"
        )

    # DCP hands integer keys back as strings.
    state = {str(key): value for key, value in state_dict["state"].items()}
    entries, commons = [], list[bundles.Bundle]()
    for slot in slots(optimizer):
        group = groups[slot.group_index]
        key = group["params"][slot.index_in_group]
        with rules.naming_parameter(key if isinstance(key, str) else slot.name, slot.param.shape):
            own, rest = split_entry(adapter, state.get(str(key), {}))
            entry = read_entry(own, group, slot.group, slot.param, adapter.algorithm)
            if entry and MASTER in entry.moments:
                entry = _with_checked_master(entry, slot.param.dtype)
            rest, by_kind = bundles.split(rest)
            further = fields.choose(slot.param, rest, by_kind)
            adapter.further.check(slot.param, slot.group, further)
        entries.append((slot, entry, further))
        commons += by_kind.get(bundles.COMMON, ())
    check_shard_marks(optimizer, state_dict)
    common = adapter.further.check_common(commons)

    # Users may keep values in `optimizer.state` under keys of their own.
    claimed = set(map(str, state_dicts.listed(groups)))
    extras = {key: value for key, value in state_dict["state"].items() if str(key) not in claimed}
    for key, value in extras.items():
        is_entry = isinstance(value, Mapping) and any(
            adapter.can_load(str(x)) for x in value if x != "step"
        )
        if is_entry and "step" in value:
            raise InvalidStateError(
                f"The state of parameter {key!r} would be lost, since it is in none of the saved "
                f"groups. {_RESHARD}"
            )
    native_masters = [has_native_masters(group, state) for group in groups]

    param_groups.update(optimizer.param_groups, read_settings(adapter, groups))
    for slot, entry, further in entries:
        restore(adapter, slot, entry)
        adapter.further.restore(slot.param, slot.group, further)
        if entry and MASTER in entry.moments and native_masters[slot.group_index]:
            adapter.doubt_master(slot)
    adapter.further.live.set_other_keys(extras)
    adapter.further.restore_common(common)
    if not adapter.is_portable and "_optimizer_state_dict_pre_hooks" in vars(optimizer):
        # As torch's own load does, so that the optimizer can bring an older state dict up to date.
        # A wrapper that has skipped `Optimizer.__init__` would be left half initialized.
        optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})


def split_entry(adapter: Adapter, saved: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a saved entry into the adapter's fields and the further state."""
    if isinstance(saved, Mapping) and all(isinstance(key, str) for key in saved):
        return adapter.split_saved(saved)
    if saved is not None and adapter.is_portable:
        raise ValueError(f"expected a dict, but found a {type(saved).__name__}. {rules.DAMAGED}")
    return {}, {} if saved is None else {places.WHOLE_ENTRY: saved}


def restore(adapter: Adapter, slot: Slot, entry: ParameterState | None) -> None:
    """Replace one parameter's state, in buffers that the optimizer allocates."""
    if entry is None:
        return adapter.reset_state(slot)
    dtypes = dict.fromkeys(entry.moments, torch.float32)
    for name, moment in adapter.prepare_load(slot, {"step": entry.step}, dtypes).items():
        is_second = adapter.algorithm.kind(name) is Kind.SECOND_MOMENT
        moment.fill(entry.moments[name], keep_positive=is_second)


def has_native_masters(group: Mapping[str, Any], state: Mapping[str, Any]) -> bool:
    """Whether FusedAdam saved a group's masters without us. Its entries then have no ``step``."""
    found = (state.get(key, state.get(str(key))) for key in group["params"])
    entries = [entry for entry in found if isinstance(entry, Mapping)]
    is_native = any(MASTER in entry and "step" not in entry for entry in entries)
    return is_native or param_groups.NATIVE_MASTERS_KEY in group


def shard_marks(optimizer: Optimizer) -> dict[str, list[int]]:
    """Record where FSDP1's shards start, since two ranks' shards often have the same shape."""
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


def matching_groups(adapter: Adapter, state_dict: Any) -> Sequence[Mapping[str, Any]]:
    state_dicts.check_outline(state_dict)
    groups = state_dict["param_groups"]
    if len(groups) != (expected := len(adapter.optimizer.param_groups)):
        raise InvalidStateError(
            f"The optimizer has {expected} parameter groups, but the state dict has "
            f"{len(groups)}. Build it with the groups that it was saved with."
        )
    return groups


def read_settings(adapter: Adapter, groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if not adapter.is_portable:  # torch takes over all the saved settings as they are
        ignored = {"params", "param_names", param_groups.GROUP_KEY}
        return [
            copy.deepcopy({key: value for key, value in saved.items() if key not in ignored})
            | param_groups.uncounted(saved, live)
            for saved, live in zip(groups, adapter.optimizer.param_groups, strict=True)
        ]
    return [read_group(adapter, index, saved) for index, saved in enumerate(groups)]


def read_group(adapter: Adapter, index: int, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The updates that bring one of the optimizer's groups to its saved settings."""
    live = adapter.optimizer.param_groups[index]
    try:
        return param_groups.from_portable(saved, live, adapter.algorithm, adapter.flags)
    except ValueError as error:
        raise InvalidStateError(f"Cannot load parameter group {index}: {error}") from None


def read_entry(
    saved: Mapping[str, Any],
    saved_group: Mapping[str, Any],
    live_group: Mapping[str, Any],
    param: Tensor,
    algorithm: Algorithm,
) -> ParameterState | None:
    """Read one parameter's saved state, or raise ``ValueError``. None stands for no state yet."""
    if not saved:
        return None
    step, found, saved_by = state_dicts.parse_entry(saved, saved_group, algorithm, live_group)
    step = 1 if step is None and not algorithm.counts_steps else sharding.local(step)
    if saved_by:
        with _remedy(rules.DAMAGED):
            found = native.bnb_moments(found, saved_by, param.device)
    if any(map(flashoptim.is_native_field, found)):
        with _remedy(flashoptim.SAVE_AGAIN):
            found = flashoptim.fields_to_load(found, saved_group, live_group, algorithm)
    errors = found.pop(flashoptim.ERROR_FRACTIONS, None)
    rules.enforce(rules.check_fields(algorithm, live_group, found), rules.check_step(step))

    used = [name for name in algorithm.moment_names(live_group) if name in found]
    moments = {name: _own_shard(name, found[name], param) for name in used}
    if errors is not None and algorithm.has_masters:
        moments[flashoptim.ERROR_FRACTIONS] = _own_shard(flashoptim.ERROR_BITS, errors, param)
    is_nonzero = [
        _check_values(name, algorithm.kind(name), moment) for name, moment in moments.items()
    ]
    return ParameterState(int(step), moments) if step or any(is_nonzero) else None


def _with_checked_master(entry: ParameterState, dtype: torch.dtype) -> ParameterState | None:
    """Leave out a master that weights of ``dtype`` hold exactly, so that it is taken from them.

    After a partial load, such a master may be the template's: the weights from before the load.
    """
    moments = dict(entry.moments)
    master = moments.pop(MASTER)
    if all(torch.equal(x.to(dtype).to(x.dtype), x) for _, x in master.chunks(master.device)):
        has_state = entry.step or any(
            _check_values(name, Kind.MOMENT, x) for name, x in moments.items()
        )
        return ParameterState(entry.step, moments) if has_state else None
    if not any(x.frac().any() for _, x in master.chunks(master.device)):  # as DCP would cast them
        raise ValueError(_REMAINDERS)
    return entry


@contextlib.contextmanager
def _remedy(text: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error}. {text}") from None


def _own_shard(name: str, value: Any, param: Tensor) -> Moment:
    """View the part of a saved moment that belongs to this rank. It may be saved whole."""
    if not isinstance(value, Tensor | Moment) or hasattr(value, "local_shards"):
        raise ValueError(f"{name!r} is a {type(value).__name__}, not a tensor. {_RESHARD}")
    if name == MASTER and getattr(value, "dtype", None) == torch.int16:
        raise ValueError(_REMAINDERS)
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

    if moment.shape == (shape := sharding.local(param).shape):
        return moment
    if not is_whole:
        raise ValueError(
            f"{name!r} has a shard of shape {list(moment.shape)}, but this rank's has "
            f"{list(shape)}. {_RESHARD}"
        )
    if isinstance(moment, PlainMoment):
        return PlainMoment(sharding.cut_shard(moment.values, param))
    return PlainMoment(SavedTensor.of_moment(moment, torch.float32).read_box(sharding.box(param)))


def _check_values(name: str, kind: Kind, moment: Moment) -> bool:
    """Raise ``ValueError`` on impossible values, and return whether any value is not zero."""
    found = ValueRange.of(values for _, values in moment.chunks(moment.device))
    rules.enforce(rules.check_values(name, kind, found))
    return found.has_nonzero
