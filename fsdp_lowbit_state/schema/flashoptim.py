"""How FlashOptim lays out the state dicts that it writes itself. The library is not imported.

Every function raises ``ValueError`` on what it does not recognise, and callers add the context.

Note [Where FlashOptim's blocks start]
Each shard starts a new block, and a full state dict does not say how many shards it was gathered
from. A number of shards fits a moment if it gives the right number of scales, and if every block
then has the largest code, as a block's extreme always does. Several numbers may fit a small moment.
The file's other moments then decide, since they were gathered from the same shards. A moment whose
values are still in doubt is refused.
"""

import contextlib
from collections.abc import Collection, Container, Iterable, Mapping, Set
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

from fsdp_lowbit_state.schema.algorithms import LION, Algorithm
from fsdp_lowbit_state.tensors import companded, error_bits, sharding
from fsdp_lowbit_state.tensors.moments import Moment, ReadOnlyMoment, to_host
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

# Keys of a group. The adapter adds the last, which the library keeps to itself.
MASTER_BYTES, QUANTIZE, DECOUPLE_LR = "master_bytewidth", "quantize", "decouple_lr"
OWN_SETTINGS = frozenset({MASTER_BYTES, QUANTIZE, DECOUPLE_LR})

# Keys of a parameter's state. During a load, the error bits go by the name `ERROR_FRACTIONS`.
ERROR_BITS, ERROR_FRACTIONS = "error_bits", "error_fractions"
CODES, SCALES = "::quantized", "::scales"
(LION_MOMENT,) = LION.first_moments

SAVE_AGAIN = (
    "Load it and the model into FlashOptim on the layout that saved them, then call "
    "make_fsdp_checkpointable, and save again."
)

# For whole codes that are about to be loaded, the numbers of shards that they may have come from.
saved_shard_counts = WeakTensorKeyDictionary()


class UnknownShardsError(ValueError):
    """See Note [Where FlashOptim's blocks start]."""


def is_group(group: Container[str]) -> bool:
    return MASTER_BYTES in group


def is_imitation(group: Container[str]) -> bool:
    """pytorch_optimizer's FlashAdamW has FlashOptim's fields, but its own spelling of a key."""
    return "master_byte_width" in group


def is_native_field(name: Any) -> bool:
    """Whether a field holds FlashOptim's integers or scales, whatever its dtype claims."""
    return name == ERROR_BITS or str(name).endswith((CODES, SCALES))


def with_portable_names(fields: dict[str, Any], group: Container[str]) -> dict[str, Any]:
    """Rename Lion's moment. FlashLion and the Lions whose files it loads use Adam's name for it."""
    if "eps" in group or any(str(name).startswith("exp_avg_sq") for name in fields):
        return fields
    names = {f"exp_avg{suffix}": LION_MOMENT + suffix for suffix in ("", CODES, SCALES)}
    return {names.get(name, name): value for name, value in fields.items()}


def superseded_fields(saved: Collection[str], live_group: Container[str]) -> set[str]:
    """The portable fields that a saved entry with these fields has in another form, or omits."""
    names = {name.removesuffix(CODES) for name in saved if is_native_field(name)}
    if names or (
        is_group(live_group) and "eps" not in live_group
    ):  # its Lion and SGD count no steps
        names |= {"step", LION_MOMENT} if "exp_avg" in {*names, *saved} else {"step"}
    return names - {*saved}


def common_shard_counts(entries: Iterable[Any], *, seems_unsharded: bool) -> set[int]:
    """The numbers of shards that fit all the whole moments. Faults are left to `saved_moments`."""
    found = []
    for entry in (x for x in entries if isinstance(x, Mapping)):
        for key in (key for key in entry if str(key).endswith(CODES)):
            codes, scales = map(_as_saved, (entry[key], entry.get(key.replace(CODES, SCALES))))
            with contextlib.suppress(ValueError):
                found += [_shard_counts(codes, scales)] if codes and scales else []
    common = set.intersection(*found) if found else set()
    return {1} if seems_unsharded and 1 in common else common


def note_shard_counts(state: Mapping[Any, Any]) -> None:
    """Look at all of a state dict's entries, before `fields_to_load` gets them one at a time."""
    # `state_dict()` numbers the parameters and gives shards as DTensors. Gathering names them.
    is_numbered = all(str(key).isdecimal() for key, x in state.items() if isinstance(x, Mapping))
    counts = common_shard_counts(state.values(), seems_unsharded=is_numbered)
    for entry in (x for x in state.values() if isinstance(x, Mapping)):
        for key, value in entry.items():
            if str(key).endswith(CODES) and _as_saved(value):
                saved_shard_counts.setdefault(value, counts)


def saved_moments(
    fields: Mapping[str, Any], group: Mapping[str, Any], shard_counts: Set[int]
) -> dict[str, Any]:
    """Replace the codes, scales and error bits, which are `SavedTensor`, with views of values.

    Args:
        shard_counts: The numbers of shards that the rest of the checkpoint allows.
    """
    result = {name: value for name, value in fields.items() if not is_native_field(name)}
    for name in filter(is_native_field, fields):
        if not isinstance(fields[name], SavedTensor):
            raise ValueError(f"FlashOptim's {name!r} is not a tensor")
    for name in sorted({name.rpartition("::")[0] for name in fields.keys() - result.keys()} - {""}):
        if name + CODES not in fields or name + SCALES not in fields:
            raise ValueError(f"FlashOptim's {name + CODES!r} or {name + SCALES!r} is missing")
        result[name] = _moment(fields[name + CODES], fields[name + SCALES], shard_counts)
    if ERROR_BITS in fields:
        result[ERROR_FRACTIONS] = _SavedErrors(fields[ERROR_BITS], group.get(MASTER_BYTES))
    return result


def fields_to_load(
    fields: Mapping[str, Any],
    saved_group: Mapping[str, Any],
    live_group: Container[str],
    algorithm: Algorithm,
) -> dict[str, Any]:
    """Like `saved_moments`, for the tensors of a state dict that is about to be loaded."""
    if ERROR_BITS in fields and algorithm.has_masters and not is_group(live_group):
        raise ValueError("FlashOptim's error bits give master weights only with the model")
    native = {k: x for k, x in fields.items() if is_native_field(k) and isinstance(x, Tensor)}
    strided = {k: x for k, x in native.items() if k.endswith(CODES) and not x.is_contiguous()}
    shards = {name: sharding.local(value) for name, value in native.items()}
    shards |= {name: companded.memory_of(shards[name]) for name in strided}
    known = (saved_shard_counts[x] for x in native.values() if x in saved_shard_counts)
    shard_counts = next(known, {1})  # of a DTensor, only this rank's shard is read
    saved = {name: SavedTensor.of(shard) for name, shard in shards.items()}

    result = saved_moments({**fields, **saved}, saved_group, shard_counts)
    for key, value in native.items():
        name = ERROR_FRACTIONS if key == ERROR_BITS else key.removesuffix(CODES)
        if key in strided:
            result[name] = companded.InMemoryOrder(result[name], sharding.local(value))
        if isinstance(value, DTensor) and name in result:
            result[name] = sharding.sharded_like(value, to_host(result[name], torch.float32))
    return result


def shard_count(param: Tensor) -> int:
    """The number of parts of ``param`` if they are equal, as FlashOptim's own saves require."""
    if not isinstance(param, DTensor):
        return 1
    sizes = zip(param.device_mesh.shape, param.placements, strict=True)
    return torch.Size([size for size, placement in sizes if hasattr(placement, "dim")]).numel()


def is_cut_by_rows(param: DTensor) -> bool:
    return all(getattr(placement, "dim", 0) == 0 for placement in param.placements)


def changed_settings(saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """The settings to change when they move between FlashOptim and other optimizers.

    With ``decouple_lr``, FlashOptim divides the weight decay by the initial rate. Its own files do
    not say whether it did, so their weight decay is taken as it is.
    """
    changes = {}
    if is_group(live) and "initial_lr" not in saved:
        changes["initial_lr"] = saved["lr"]  # as its own load does
    is_decoupled = bool(live.get(DECOUPLE_LR))
    was_decoupled = bool(saved.get(DECOUPLE_LR, is_decoupled and is_group(saved)))
    if was_decoupled != is_decoupled and saved.get("weight_decay"):
        rate = float(saved.get("initial_lr", saved["lr"]))
        changes["weight_decay"] = saved["weight_decay"] * (rate if is_decoupled else 1 / rate)
    return changes


class _SavedErrors(ReadOnlyMoment):
    """They have the weights' dtype: one-byte errors are cast to it, two-byte ones pose as it."""

    def __init__(self, saved: SavedTensor, master_bytes: Any) -> None:
        if master_bytes not in (3, 4) or (master_bytes == 4 and saved.dtype.itemsize != 2):
            raise ValueError(f"{saved.dtype} error bits do not fit {MASTER_BYTES}={master_bytes!r}")
        self._saved, self._is_wide = saved, master_bytes == 4
        self.shape, self.dtype = torch.Size(saved.shape), torch.float32

    def read(self, start: int, stop: int) -> Tensor:
        saved = self._saved.read(start, stop)
        errors = saved.view(torch.int16) if self._is_wide else saved.to(torch.int8)
        return error_bits.to_fractions(errors).float()


def _as_saved(value: Any) -> SavedTensor | None:
    """Whole codes or scales, in the order of their blocks. None for anything else."""
    if isinstance(value, Tensor) and not (
        isinstance(value, DTensor) or hasattr(value, "local_shards")
    ):
        return SavedTensor.of(value if value.is_contiguous() else companded.memory_of(value))
    return value if isinstance(value, SavedTensor) else None


def _moment(codes: SavedTensor, scales: SavedTensor, allowed: Set[int]) -> Moment:
    """See Note [Where FlashOptim's blocks start]."""
    counts = _shard_counts(codes, scales)
    counts = counts & allowed or counts  # a parameter may have been sharded unlike the others
    first, *others = _arrangements(codes, scales, counts)
    values = SavedTensor.of_moment(first, torch.float32)
    if not all(values.equals(SavedTensor.of_moment(x, torch.float32)) for x in others):
        raise UnknownShardsError(
            "FlashOptim did not record how many shards it gathered the state from. Any of "
            f"{sorted(counts)} fits the codes and scales, and they give different moments"
        )
    return first


def _shard_counts(codes: SavedTensor, scales: SavedTensor) -> set[int]:
    """The numbers of shards that fit one moment. The codes are read only if sizes do not tell."""
    if scales.dtype.itemsize != 2:
        raise ValueError(f"FlashOptim's scales have 16 bits, but these are {scales.dtype}")
    rows, block = max(codes.shape[:1] or (1,)), companded.BLOCK_SIZE
    counts = {
        shards
        for shards in range(1, max(min(rows, scales.numel), 1) + 1)
        if rows % shards == 0 and shards * -(-codes.numel // shards // block) == scales.numel
    }
    if not counts:
        raise ValueError(f"{scales.numel} scales do not describe FlashOptim's {codes.numel} codes")
    if len(arrangements := _arrangements(codes, scales, counts)) > 1:
        readable = {moment.shards for moment in arrangements if _is_readable(moment)}
        counts = {shards for shards in counts if _restarts(codes, shards) in readable}
    if not counts:
        raise ValueError(companded.FOREIGN_SCALES)
    return counts


def _arrangements(
    codes: SavedTensor, scales: SavedTensor, counts: Set[int]
) -> list[companded.SavedCodes]:
    distinct = sorted({_restarts(codes, shards) for shards in counts})
    return [companded.SavedCodes(codes, scales, shards) for shards in distinct]


def _restarts(codes: SavedTensor, shards: int) -> int:
    """How often the blocks start afresh. Shards of whole blocks lie as one shard does."""
    return shards if codes.numel // shards % companded.BLOCK_SIZE else 1


def _is_readable(moment: Moment) -> bool:
    try:
        return all(len(values) for _, values in moment.chunks(moment.device))
    except ValueError:
        return False
