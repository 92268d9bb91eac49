"""How FlashOptim lays out the state dicts that it writes itself. The library is not imported.

Every function raises ``ValueError`` on what it does not recognise, and callers add the context.
"""

from collections.abc import Collection, Container, Mapping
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
    "Load it and the model into FlashOptim on the layout that saved them, call "
    "make_fsdp_checkpointable, and save again."
)

# For whole codes and scales that DCP has read, the number of shards that it read them from.
saved_shard_counts = WeakTensorKeyDictionary()


def is_group(group: Container[str]) -> bool:
    return MASTER_BYTES in group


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


def saved_moments(
    fields: Mapping[str, Any], group: Mapping[str, Any], likely_shards: int = 1
) -> dict[str, Any]:
    """Replace the codes, scales and error bits, which are `SavedTensor`, with views of values."""
    result = {name: value for name, value in fields.items() if not is_native_field(name)}
    for name in filter(is_native_field, fields):
        if not isinstance(fields[name], SavedTensor):
            raise ValueError(f"FlashOptim's {name!r} is not a tensor")
    for name in sorted({name.rpartition("::")[0] for name in fields.keys() - result.keys()} - {""}):
        if name + CODES not in fields or name + SCALES not in fields:
            raise ValueError(f"FlashOptim's {name + CODES!r} or {name + SCALES!r} is missing")
        result[name] = _moment(fields[name + CODES], fields[name + SCALES], likely_shards)
    if ERROR_BITS in fields:
        result[ERROR_FRACTIONS] = _SavedErrors(fields[ERROR_BITS], group.get(MASTER_BYTES))
    return result


def fields_to_load(
    fields: Mapping[str, Any],
    saved_group: Mapping[str, Any],
    live_group: Container[str],
    algorithm: Algorithm,
    param: Tensor,
) -> dict[str, Any]:
    """Like `saved_moments`, for the tensors of a state dict that is about to be loaded."""
    if ERROR_BITS in fields and algorithm.has_masters and not is_group(live_group):
        raise ValueError("FlashOptim's error bits give master weights only with the model")
    native = {k: x for k, x in fields.items() if is_native_field(k) and isinstance(x, Tensor)}
    strided = {k: x for k, x in native.items() if k.endswith(CODES) and not x.is_contiguous()}
    shards = {name: sharding.local(value) for name, value in native.items()}
    shards |= {name: companded.memory_of(shards[name]) for name in strided}
    is_whole = not any(isinstance(value, DTensor) for value in native.values())
    known = (saved_shard_counts[x] for x in native.values() if x in saved_shard_counts)
    likely_shards = next(known, shard_count(param) if is_whole else 1)
    saved = {name: SavedTensor.of(shard) for name, shard in shards.items()}

    result = saved_moments({**fields, **saved}, saved_group, likely_shards)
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


def _moment(codes: SavedTensor, scales: SavedTensor, likely_shards: int) -> Moment:
    """FSDP2's scales are those of one shard after another, and only DCP says of how many shards."""
    if scales.dtype.itemsize != 2:
        raise ValueError(f"FlashOptim's scales have 16 bits, but these are {scales.dtype}")
    rows, block = max(codes.shape[:1] or (1,)), companded.BLOCK_SIZE
    possible = {
        shards if codes.numel // shards % block else 1
        for shards in range(1, max(min(rows, scales.numel), 1) + 1)
        if rows % shards == 0 and shards * -(-codes.numel // shards // block) == scales.numel
    }
    likeliest_first = sorted(possible, key=lambda shards: (shards != likely_shards, shards))
    if not likeliest_first:
        raise ValueError(f"{scales.numel} scales do not describe FlashOptim's {codes.numel} codes")
    *doubtful, last = (companded.SavedCodes(codes, scales, shards) for shards in likeliest_first)
    return next(filter(_is_readable, doubtful), last)


def _is_readable(moment: Moment) -> bool:
    try:
        return all(len(values) for _, values in moment.chunks(moment.device))
    except ValueError:
        return False
