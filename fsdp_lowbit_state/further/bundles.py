"""Bundles, their keys in a state dict, and the choice among them. See Note [Bundles]."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

# What a bundle describes.
FIELDS = "fields"  # one parameter's state
DIFFERING = "differing"  # the fields on which FSDP1's ranks turned out to differ
COMMON = "common"  # the optimizer's state that belongs to no parameter
ADDITIONS = "additions"  # what its own `state_dict` or its hooks add to a state dict
OF_OPTIMIZER = (COMMON, ADDITIONS)

WHOLE = "whole"  # the shard of a parameter that is not sharded
ANY = "any"  # stands for every shard, in a bundle that has no values of its own
TREE = "tree"
OTHER_KEYS = "state:"  # names the keys of `optimizer.state` that are not parameters
_KEY = re.compile(rf"({FIELDS}|{DIFFERING}|{COMMON}|{ADDITIONS})@(.+)#({TREE}|\d+)")


class Bundle(NamedTuple):
    """Values of any structure that belong to one shard.

    Attributes:
        shard: As `shard_of` names it.
        shape: Of the parameter's shard. None if the bundle belongs to no parameter.
        nodes: For each name, the tree that `encoding` has made of its value.
        tensors: Live tensors in a save, and `SavedTensor` in a load.
    """

    shard: str
    shape: list[int] | None
    nodes: dict[str, Any]
    tensors: Sequence[Any]

    def arrays(self) -> dict[str, Tensor]:
        """The bundle as named tensors, of which the first has the rest of the bundle as JSON."""
        document = self._asdict() | {"tensors": [list(x.shape) for x in self.tensors]}
        text = json.dumps(document, separators=(",", ":"), allow_nan=False)
        tree = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        return {TREE: tree} | {str(number): x for number, x in enumerate(self.tensors)}


def parse(tree: Tensor, get: Any) -> Bundle:
    """Undo `Bundle.arrays`. ``get`` returns a `SavedTensor`, given a number and a shape."""
    try:
        document = json.loads(bytes(tree.to("cpu", torch.uint8).tolist()))
        tensors = [get(str(n), tuple(shape)) for n, shape in enumerate(document["tensors"])]
        return Bundle(str(document["shard"]), document["shape"], {**document["nodes"]}, tensors)
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"the description of its state is damaged: {error!r:.100}") from None


def shard_of(param: Tensor) -> str:
    """Name this rank's part of ``param``, as ``"<layout>/<part>"``. Replicas have equal names."""
    if isinstance(param, DTensor):
        mesh, coordinate = param.device_mesh, param.device_mesh.get_coordinate() or ()
        cuts = [
            (f"{mesh.size(dim)}x{cut.dim}", str(at))
            for dim, (cut, at) in enumerate(zip(param.placements, coordinate, strict=False))
            if hasattr(cut, "dim")
        ]
        return f"dtensor-{','.join(x for x, _ in cuts)}/{','.join(at for _, at in cuts)}"
    if is_flat_shard(param):
        kind = "flat" if hasattr(param, "_fqns") else "fsdp1"
        return f"{kind}-{dist.get_world_size()}/{dist.get_rank()}"
    return WHOLE


def shard_of_all(params: Iterable[Tensor]) -> str:
    """Name this rank's part of a whole optimizer."""
    layouts = {shard_of(param).partition("-")[0] for param in params} - {WHOLE}
    return f"{min(layouts)}-{dist.get_world_size()}/{dist.get_rank()}" if layouts else WHOLE


def is_flat_shard(param: Tensor) -> bool:
    """Whether FSDP1 has cut ``param`` down to a range of its elements."""
    return hasattr(param, "_fsdp_flattened") and param.dim() == 1


def same_layout(shard: str, other: str) -> bool:
    return shard.partition("/")[0] == other.partition("/")[0]


def to_keys(kind: str, bundle: Bundle | None) -> dict[str, Tensor]:
    """The keys by which a bundle travels in a parameter's entry of a state dict."""
    return {f"{kind}@{bundle.shard}#{n}": x for n, x in bundle.arrays().items()} if bundle else {}


def parse_key(key: Any) -> tuple[str, ...] | None:
    """The kind, the shard and the array's name, if ``key`` is one of `to_keys`."""
    found = _KEY.fullmatch(key) if isinstance(key, str) and "@" in key else None
    return found.groups() if found else None


def split(entry: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[str, list[Bundle]]]:
    """Split an entry into its fields, and its bundles of each kind."""
    fields, arrays = {}, defaultdict[tuple[str, str], dict[str, Any]](dict)
    for key, value in entry.items():
        if found := parse_key(key):
            arrays[found[0], found[1]][found[2]] = value
        else:
            fields[key] = value
    by_kind = defaultdict(list)
    for (kind, _), own in arrays.items():
        saved = {n: SavedTensor.of(x) if isinstance(x, Tensor) else x for n, x in own.items()}
        if not isinstance(tree := saved.get(TREE), SavedTensor):
            raise ValueError("the description of its state is missing")
        by_kind[kind].append(parse(tree.load(), lambda number, shape, x=saved: x[number]))
    return fields, by_kind


def choose(
    saved: Sequence[Bundle], shard: str, shape: Sequence[int] | None, can_merge: bool = True
) -> Bundle | None:
    """The bundle for a live shard. Raises ``ValueError`` if the saved ones cannot give it one."""
    shape = None if shape is None else list(shape)
    notes = next((bundle for bundle in saved if bundle.shard == ANY), None)
    own = next((bundle for bundle in saved if bundle.shard == shard), None)
    if own and own.shape == shape:
        return own
    versions = [x for x in saved if x.shard != ANY and (x.shape is None or all(x.shape))]
    if not versions or (own is None and same_layout(shard, versions[0].shard)):
        return notes
    if not can_merge:
        raise unshardable_error(next((name for x in versions for name in x.nodes), "its state"))
    merger = _Merger(versions, shard)
    names = dict.fromkeys(name for version in versions for name in version.nodes)
    nodes = {name: merger.merge(name, [x.nodes.get(name, ()) for x in versions]) for name in names}
    return Bundle(shard, shape, nodes, merger.tensors)


def is_needed(key: Any, of_param: str, of_optimizer: str) -> bool:
    """Whether a rank with these shards needs a key. On the same layout, it needs only its own."""
    if not (found := parse_key(key)):
        return True
    own = of_optimizer if found[0] in OF_OPTIMIZER else of_param
    return found[1] == own or not same_layout(found[1], own)


class _Merger:
    """Makes one tree out of those of all the shards of another layout."""

    def __init__(self, versions: Sequence[Bundle], shard: str) -> None:
        self._versions, self._shard = versions, shard
        self.tensors: list[SavedTensor] = []

    def merge(self, name: str, nodes: Sequence[Any]) -> Any:
        first = nodes[0]
        is_container = isinstance(first, dict | list)
        if any(
            type(x) is not type(first) or (is_container and len(x) != len(first)) for x in nodes
        ):
            raise unshardable_error(name)
        if isinstance(first, list):
            return [self.merge(name, column) for column in zip(*nodes, strict=True)]
        if not isinstance(first, dict):
            if any(node != first for node in nodes):
                raise unshardable_error(name)
            return first
        if any(node.keys() != first.keys() for node in nodes):
            raise unshardable_error(name)
        if "dtensor" in first:
            return self._dtensor(name, nodes)
        if "tensor" in first:
            return self._tensor(name, nodes)
        if "field" in first:  # refers to the entry, in which only moments fit every shard
            if first.get("is_whole") and self._shard != WHOLE:
                raise unshardable_error(name)
            return first
        if name == OTHER_KEYS and "dict" in first:
            return first | {"dict": self._other_keys([node["dict"] for node in nodes])}
        return {key: self.merge(name, [node[key] for node in nodes]) for key in first}

    def _other_keys(self, versions: Sequence[Any]) -> list[Any]:
        """Merge each item under a name of its own, so that a refusal names its key."""
        by_key = [{repr(item[0]): item for item in items} for items in versions]
        keys = {text: item[0] for own in by_key for text, item in own.items()}
        return [
            self.merge(f"{OTHER_KEYS}{key}", [own.get(text, ()) for own in by_key])
            for text, key in keys.items()
        ]

    def _tensor(self, name: str, nodes: Sequence[Any]) -> Any:
        """A single shard cannot show whether a tensor with dimensions depends on the shard."""
        first, *others = self._saved(nodes)
        is_number = not first.shape or (first.numel == 1 and self._versions[0].shape is None)
        if not (is_number or others) or not all(map(first.equals, others)):
            raise unshardable_error(name)
        return nodes[0] | {"tensor": self._add(first)}

    def _dtensor(self, name: str, nodes: Sequence[Any]) -> Any:
        first, shards = nodes[0], [node["dtensor"] for node in nodes]
        if "field" in shards[0]:  # the entry has it, and so DCP has resharded it
            return first
        if "tensor" not in shards[0] or any(node["shape"] != first["shape"] for node in nodes):
            raise unshardable_error(name)
        boxes = [tuple(range(*side) for side in node["box"]) for node in nodes]
        saved = self._saved(shards)
        whole = dataclasses.replace(saved[0], shape=tuple(first["shape"]))
        if reductions := [x for _, x in first["placements"] if isinstance(x, list)]:
            if any(x != ["sum"] for x in reductions) or len(set(boxes)) > 1:
                raise unshardable_error(name)
            whole = SavedTensor.of(torch.stack([x.load() for x in saved]).sum(0))
        else:
            by_box = dict(zip(boxes, saved, strict=True))
            pieces = [piece for box, x in by_box.items() for piece in x.placed_at(box) if x.numel]
            if sum(layout.numel(piece.box) for piece in pieces) != whole.numel:
                raise unshardable_error(name)
            whole = dataclasses.replace(whole, pieces=pieces)
        shard = {key: value for key, value in shards[0].items() if key != "stride"}
        return first | {"dtensor": shard | {"tensor": self._add(whole)}, "box": None}

    def _saved(self, nodes: Sequence[Any]) -> list[SavedTensor]:
        return [x.tensors[node["tensor"]] for x, node in zip(self._versions, nodes, strict=True)]

    def _add(self, tensor: SavedTensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def unshardable_error(name: str) -> ValueError:
    return ValueError(
        f"{name!r} belongs to the shard that it was saved with. It has neither one value for each "
        "element nor the same value on all ranks, so it cannot be resharded. Resume with the "
        "layout and the shapes of the save, or load only the weights."
    )
