"""Saves and restores the further fields of a parameter's state. See Note [Bundles]."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import bundles, decoding, encoding
from fsdp_lowbit_state.further.bundles import Bundle
from fsdp_lowbit_state.further.encoding import Scope
from fsdp_lowbit_state.schema import native, rules
from fsdp_lowbit_state.tensors import sharding

# Takes the place of a field that only the bundle has. An optimizer that is given the state dict
# without us then fails, instead of silently starting that field afresh.
PLACEHOLDER = "(only an optimizer passed to make_fsdp_checkpointable can load this field)"
_AS_IT_IS = {"as_it_is": None}


class Saved(NamedTuple):
    """A parameter's saved further state, with the bundles that were chosen for this shard."""

    fields: Mapping[str, Any]
    bundles: Sequence[Bundle] = ()
    is_packed: bool = False


def is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and not value.dim() and not encoding.is_codes(value)
    return value is None or type(value) in (bool, int, float, str)


def spelling(scalar: Any) -> str:
    """Text that is equal for two scalars exactly if they are equal, NaN included."""
    return repr(scalar.item() if isinstance(scalar, Tensor) else scalar)


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value == PLACEHOLDER


def is_moment(name: str, value: Any, param: Tensor) -> bool:
    return name != "step" and encoding.is_moment(value, param)


def is_plain_data(value: Any) -> bool:
    """Whether ``weights_only`` reads ``value``, and DCP can take it apart."""
    if type(value) is dict:
        return all(type(key) in (str, int) and is_plain_data(x) for key, x in value.items())
    if type(value) in (list, tuple):
        return all(map(is_plain_data, value))
    is_dense = (
        isinstance(value, Tensor) and native.is_plain(value) and value.layout == torch.strided
    )
    return is_scalar(value) or (is_dense and not encoding.is_codes(value))


def export(
    scope: Scope, param: Tensor, fields: Mapping[str, Any], *, is_packed: bool, lists_all: bool
) -> tuple[dict[str, Any], Bundle | None]:
    """Return the fields that are saved as they are, and a bundle if they do not tell everything.

    Args:
        is_packed: Whether only moments and scalars can be saved as they are.
        lists_all: Name every field in the bundle, to tell them from the adapter's own.
    """
    shard, encoder = bundles.shard_of(param), encoding.Encoder(scope, param)
    entry, nodes, fits_any_shard = {}, {}, True
    # FSDP1 and the packed format both pass over a rank that has no element of the parameter.
    is_passed_over = bool(scope.owners) and bundles.is_flat_shard(param) and not param.numel()
    for name, value in fields.items():
        is_simple = is_scalar(value) or is_moment(name, value, param)
        is_kept = not is_passed_over and (is_simple or (not is_packed and _travels(value, shard)))
        # DCP would keep one rank's version of a number that differs between DTensor shards.
        may_differ = is_scalar(value) and name != "step" and bool(scope.owners)
        may_differ &= isinstance(param, DTensor) and not is_packed
        if is_kept or not is_packed:
            entry[name] = value if is_kept else PLACEHOLDER
        try:
            if may_differ or not is_kept:
                nodes[name], fits_any_shard = encoder.encode(value), False
            elif note := _note(encoder, name, value, bool(scope.owners), is_packed):
                nodes[name] = note
                fits_any_shard &= is_simple or isinstance(value, DTensor)
            elif lists_all:
                nodes[name] = encoder.encode(value, [name]) if torch.is_tensor(value) else _AS_IT_IS
        except ValueError as error:
            raise ValueError(f"its {name!r} {error}") from None
        if is_kept and isinstance(param, DTensor) and is_simple and not is_scalar(value):
            entry[name] = (
                value if isinstance(value, DTensor) else sharding.sharded_like(param, value)
            )
    if not nodes:
        return entry, None
    if fits_any_shard:
        return entry, Bundle(bundles.ANY, None, nodes, ())
    return entry, Bundle(shard, list(sharding.local(param).shape), nodes, encoder.tensors)


def _travels(value: Any, shard: str) -> bool:
    """Whether torch's routes carry a value that is neither a moment nor a scalar."""
    if isinstance(value, DTensor):
        is_partial = any(placement.is_partial() for placement in value.placements)
        return not is_partial and is_plain_data(value.to_local())
    return shard == bundles.WHOLE and is_plain_data(value)


def _note(
    encoder: encoding.Encoder, name: str, value: Any, is_foreign: bool, is_packed: bool
) -> Any:
    """What a load must know of a field that is saved as it is, beyond what `_restored` assumes."""
    if not isinstance(value, Tensor):
        return None if is_scalar(value) else encoder.encode(value, [name])
    node = encoder.encode(value, [name])
    assumes_host = not value.dim() and (is_packed or name == "step")
    is_needed = (
        "dtensor" in node
        or "is_local" in node
        or ("dtype" in node and not is_packed and name != "step")
        or (is_foreign and "order" in node)
        or (is_foreign and (not value.is_cpu if assumes_host else "on_host" in node))
    )
    return node if is_needed else None


def choose(
    param: Tensor, fields: Mapping[str, Any], by_kind: Mapping[str, Sequence[Bundle]]
) -> Saved:
    """Choose this shard's bundles among those of an entry in a state dict."""
    if not by_kind:
        return Saved(fields)
    shard, shape = bundles.shard_of(param), sharding.local(param).shape
    chosen = []
    for kind in (kind for kind in (bundles.FIELDS, bundles.DIFFERING) if kind in by_kind):
        # The bundle of a flat parameter is about all its parts together.
        shards = [shard, *(x.shard for x in by_kind[kind] if x.shard != bundles.ANY)]
        can_merge = kind == bundles.FIELDS and len({x.startswith("flat") for x in shards}) == 1
        chosen.append(bundles.choose(by_kind[kind], shard, shape, can_merge))
    if bundles.is_flat_shard(param) and not param.numel():  # it takes only what it saved itself
        own = [x for saved in by_kind.values() for x in saved if x.shard == shard]
        chosen = [bundle for bundle in chosen if any(bundle is x for x in own)]
    return Saved(fields, [bundle for bundle in chosen if bundle])


def restore(
    scope: Scope, param: Tensor, group: Mapping[str, Any], saved: Saved, is_trial: bool = False
) -> dict[str, Any]:
    """Rebuild the fields. Raises ``ValueError`` on what does not fit, already in a trial."""
    described: dict[str, tuple[decoding.Decoder, Any]] = {}
    for bundle in saved.bundles:
        decoder = decoding.Decoder(scope, param, saved.fields, bundle.tensors, is_trial)
        described |= {
            name: (decoder, x) for name, x in bundle.nodes.items() if _applies(x, name, saved)
        }
    values = {}
    for name in dict.fromkeys([*saved.fields, *described]):
        if name in described:
            decoder, node = described[name]
            with decoding.naming(name):
                values[name] = decoder.decode(node)
        elif is_placeholder(saved.fields[name]):  # the field may be one that only other shards have
            if all(bundle.shard == bundles.ANY for bundle in saved.bundles):
                raise ValueError(f"{name!r} was saved for other shards, but not for this rank's.")
        elif is_trial:
            _check(scope, name, saved.fields[name], param)
        else:
            values[name] = _restored(name, saved.fields[name], param, group, saved.is_packed)
    return values


def _applies(node: Any, name: str, saved: Saved) -> bool:
    """A note for any shard may come from a rank on which the field was of another kind."""
    if not isinstance(node, dict) or "field" not in node:
        return node != _AS_IT_IS
    value = saved.fields.get(name)
    has_dimensions = bool(node.get("is_moment") or node.get("is_whole"))
    return isinstance(value, Tensor) and has_dimensions == bool(value.dim())


def _check(scope: Scope, name: str, value: Any, param: Tensor) -> None:
    # Without a bundle, codes may have been cut up. And torch's own load would make floats of them.
    loads_codes = any("load_state_dict" in vars(owner) for owner in scope.owners)
    if not (loads_codes and bundles.shard_of(param) == bundles.WHOLE):
        rules.enforce(rules.check_not_quantized({name: value}))
    if isinstance(value, DTensor) and value.shape == param.shape and is_moment(name, value, param):
        with decoding.naming(name):
            decoding.part_like(value, param)


def _restored(
    name: str, value: Any, param: Tensor, group: Mapping[str, Any], is_packed: bool
) -> Any:
    """Place a field of which no bundle knows, as torch would. A packed field keeps its dtype."""
    if isinstance(value, Tensor) and value.is_meta:  # a moment, which the caller fills
        is_cast = value.is_floating_point() and param.is_floating_point() and not is_packed
        return torch.zeros_like(param, dtype=param.dtype if is_cast else value.dtype)
    is_on_device = group.get("capturable") or group.get("fused")

    def place(tensor: Tensor) -> Tensor:
        is_count = name == "step" or is_packed
        is_cast = tensor.is_floating_point() and param.is_floating_point() and not is_count
        device = "cpu" if is_count and not (is_on_device or tensor.dim()) else param.device
        must_copy = is_packed or decoding.is_mapped(tensor)
        return tensor.to(device, param.dtype if is_cast else tensor.dtype, copy=must_copy)

    return upstream.tree_map_only(Tensor, place, value)
