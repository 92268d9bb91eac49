"""Rebuilds the values that `encoding` has described. It calls nothing that a file names."""

import base64
import collections
import contextlib
import enum
import itertools
import random
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fsdp_lowbit_state.further import bundles, classes
from fsdp_lowbit_state.further.encoding import DICTS, FACTORIES, SEQUENCES, Scope
from fsdp_lowbit_state.tensors import layout, sharding
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

ABSENT: Any = object()  # there is no live value, or nothing to put in its place
_DTYPES = {str(x)[6:]: x for x in vars(torch).values() if isinstance(x, torch.dtype)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Decoder:
    """Decodes the values of one bundle.

    Args:
        fields: The saved entry. A meta tensor in it becomes zeros, which the caller fills.
        tensors: The bundle's own tensors.
        is_trial: Only check that the values can be rebuilt. Nothing is allocated, read or changed.
    """

    def __init__(
        self,
        scope: Scope,
        param: Tensor | None,
        fields: Mapping[str, Any],
        tensors: Sequence[SavedTensor],
        is_trial: bool = False,
    ) -> None:
        self._scope, self._param, self._fields, self._tensors = scope, param, fields, tensors
        self._is_trial = is_trial
        self._decoded: dict[int, Tensor] = {}  # so that a tensor in two places stays one tensor
        self._reused: dict[int, Tensor] = {}  # and so that two tensors do not become one
        self._like = param if param is not None else next(iter(scope.params), torch.empty(0))

    def decode(self, node: Any, live: Any = ABSENT) -> Any:
        """``live`` is the value in the same place now. Its tensors and objects are reused."""
        if isinstance(node, list):
            return self._items(node, live)
        if not isinstance(node, dict):
            return node
        tag = next(iter(node))
        if tag in SEQUENCES:
            return SEQUENCES[tag](self._items(node[tag], live))
        match tag:
            case "keep":
                return live
            case "dict":
                return self._dict(node, live)
            case "deque":
                return collections.deque(self._items(node[tag], ABSENT), node["maxlen"])
            case "tensor" | "field":
                return self._with_views(self._tensor(node, live), node.get("views", ()))
            case "entries":
                return self._shared_field(node, live)
            case "if_empty":
                return self.decode(node[tag]) if isinstance(live, list) and not live else live
            case "in_place":
                if not classes.is_local(type(live), self._scope.owners):
                    raise ValueError("is an object of a local class, and this optimizer has none")
                self._set_attributes(live, node[tag], live)
                return live
            case "dtensor":
                return self._dtensor(node, live)
            case "stateful":
                state_dict = self.decode(node[tag])
                if live is not ABSENT and not self._is_trial:
                    live.load_state_dict(state_dict)
                return live
            case "object" | "enum" | "namedtuple" | "subclass":
                return self._instance(tag, node, live)
            case "param":
                return self._param if node[tag] is None else self._scope.params[node[tag]]
            case "group":
                return self._scope.groups[node[tag]]
            case "module":
                return self._scope.modules[node[tag]]
            case "optimizer":
                return self._scope.optimizer
        return self._simple(tag, node)

    def _items(self, nodes: Sequence[Any], live: Any) -> list[Any]:
        is_alike = isinstance(live, list | tuple) and len(live) == len(nodes)
        pairs = zip(nodes, live if is_alike else [ABSENT] * len(nodes), strict=True)
        return [None if (x := self.decode(*pair)) is ABSENT else x for pair in pairs]

    def _dict(self, node: Any, live: Any) -> Any:
        found: Any
        if "type" in node:
            found = DICTS[node["type"]]()
        else:
            factory = FACTORIES.get(node["factory"]) or getattr(live, "default_factory", None)
            found = collections.defaultdict(factory)
        for key, item in ((self.decode(key), item) for key, item in node["dict"]):
            value = self.decode(item, live.get(key, ABSENT) if isinstance(live, dict) else ABSENT)
            if key is not ABSENT and value is not ABSENT:
                found[key] = value
        return found

    def _simple(self, tag: str, node: Any) -> Any:
        value = self.decode(node[tag])
        found: Any
        match tag:
            case "float":
                return float(value)
            case "complex":
                return complex(*value)
            case "bytes":
                return base64.b64decode(value)
            case "bytearray":
                return bytearray(base64.b64decode(value))
            case "count":
                return itertools.count(*value)
            case "id":
                return id(value)
            case "dtype":
                return _DTYPES[value]
            case "device":
                return self._device(value)
            case "generator":
                state = torch.tensor(list(value), dtype=torch.uint8, device="cpu")
                return torch.Generator(self._device(node["device"])).set_state(state)
            case "random":
                (found := random.Random()).setstate(value)
                return found
            case _ if self._is_trial and tag.startswith(("numpy", "sparse")):
                return None
            case "numpy":
                return value.cpu().numpy()[()] if node["is_scalar"] else value.cpu().numpy()
            case "numpy_generator" if value["bit_generator"] in _BIT_GENERATORS:
                (found := getattr(numpy.random, value["bit_generator"])()).state = value
                return numpy.random.Generator(found)
            case "numpy_random":
                (found := numpy.random.RandomState()).set_state(value)
                return found
            case "sparse":
                options = {"is_coalesced": node["is_coalesced"], "check_invariants": True}
                return torch.sparse_coo_tensor(value[0], value[1], node["shape"], **options)
        raise ValueError(f"has the unknown tag {tag!r}")

    def _device(self, kind: str) -> torch.device:
        return torch.device("cpu") if kind == "cpu" else self._like.device

    def _instance(self, tag: str, node: Any, live: Any) -> Any:
        kind: Any = classes.find_class(node["class"], self._scope.owners)
        if kind is None:
            raise ValueError(
                f"holds a {node['class']!r}, which is not a class of this optimizer's own code. "
                "If you trust the checkpoint, pass it to torch.serialization.add_safe_globals"
            )
        if tag == "enum" and issubclass(kind, enum.Enum):
            return kind[node[tag]]
        if tag == "namedtuple":
            return tuple.__new__(kind, self.decode(node[tag]))
        if tag == "subclass" and issubclass(kind, Tensor):
            arguments = self.decode(node[tag])
            return None if self._is_trial else kind.__tensor_unflatten__(*arguments)
        is_reused = type(live) is kind and "state" in node
        new: Any = types.SimpleNamespace if kind is types.SimpleNamespace else object
        found = live if is_reused else new.__new__(kind)
        names = node["state"] if is_reused else node["object"]
        self._set_attributes(found, {name: node["object"][name] for name in names}, live)
        return found

    def _set_attributes(self, target: Any, nodes: Mapping[str, Any], live: Any) -> None:
        for name, node in nodes.items():
            value = self.decode(node, getattr(live, name, ABSENT))
            if value is not ABSENT and not self._is_trial:
                object.__setattr__(target, name, value)

    def _entry(self, index: int) -> dict[str, Any]:
        """A parameter's live entry, which has been loaded before any attribute."""
        return self._scope.optimizer.state.get(self._scope.params[index], {})

    def _shared_field(self, node: Any, live: Any) -> Any:
        if node["of"] != len(self._scope.params):
            raise ValueError(f"refers to the state of {node['of']} parameters, by their order")
        places = [(self._entry(index), name) for index, name in node["entries"]]
        shared = next((entry[name] for entry, name in places if name in entry), live)
        for entry, name in places:
            if name in entry and not self._is_trial:
                entry[name] = shared
        return shared

    def _with_views(self, tensor: Tensor, views: Sequence[Any]) -> Tensor:
        for index, name, shape, stride, start in views:
            view = tensor.as_strided(shape, stride, tensor.storage_offset() + start)
            if name in (entry := self._entry(index)) and not self._is_trial:
                entry[name] = view
        return tensor

    def _source(self, node: Any) -> Any:
        if "tensor" in node:
            return self._tensors[node["tensor"]]
        found: Any = self._fields
        for key in node["field"]:  # DCP turns keys into strings, and flattening turns indices too
            found = found[key if isinstance(found, list | tuple) or key in found else str(key)]
        if not isinstance(found, Tensor):
            raise ValueError(f"is a {type(found).__name__}, not a tensor")
        return found

    def _tensor(self, node: Any, live: Any) -> Tensor:
        source, param = self._source(node), self._like
        if node.get("is_moment"):
            if source.shape != param.shape and source.shape != sharding.local(param).shape:
                raise ValueError(f"has the shape {list(source.shape)}")
            shard = self._shard(node, part_like(source, param), ABSENT, sharding.local(param))
            return shard if node.get("is_local") else sharding.sharded_like(param, shard)
        if isinstance(source, DTensor):  # saved whole, and sharded as the template was
            return sharding.sharded_like(source, self._shard(node, source.to_local(), ABSENT))
        if node.get("tensor") not in self._decoded or "field" in node:
            self._decoded[node.get("tensor")] = self._shard(node, source, live)
        return self._decoded[node.get("tensor")]

    def _dtensor(self, node: Any, live: Any) -> Any:
        like, shard_node = self.decode(node["like"]), node["dtensor"]
        if bundles.is_flat_shard(like):
            raise ValueError("is a DTensor of its own shape, which FSDP1 cannot shard")
        placements = list(_placements(node["placements"], like))
        outline = sharding.outline(like, torch.Size(node["shape"]), placements)
        source: Any
        if "field" in shard_node:
            source = part_like(self._source(shard_node), outline)
        elif node["box"] is None:  # put together from the shards of another layout
            source = self._source(shard_node).cut(sharding.box(outline))
            coordinate = like.device_mesh.get_coordinate() if placements else ()
            if any(x.is_partial() and at for x, at in zip(placements, coordinate, strict=True)):
                source = SavedTensor(source.shape, source.dtype)  # only one rank gets the sum
        else:
            shard = self.decode(shard_node, sharding.local(live))
            return None if self._is_trial else _wrapped(shard, outline, live)
        return _wrapped(self._shard(shard_node, source, sharding.local(live)), outline, live)

    def _shard(self, node: Any, source: Any, live: Any, like: Tensor | None = None) -> Tensor:
        """The values of ``source``, with the dtype, the device and the strides that they had."""
        dtype = _DTYPES[node["dtype"]] if "dtype" in node else self._like.dtype
        device = torch.device("cpu") if node.get("on_host") else self._like.device
        shape = tuple(source.shape)
        if "stride" in node and 0 not in node["stride"]:
            outline = torch.empty_strided(shape, node["stride"], dtype=dtype, device="meta")
        elif len(node.get("order", ())) == len(shape) > 0:
            outline = torch.empty_permuted(shape, node["order"], dtype=dtype, device="meta")
        elif like is not None:
            outline = torch.empty_like(like, dtype=dtype, device="meta")
        else:
            outline = torch.empty(shape, dtype=dtype, device="meta")
        if self._is_trial:
            return outline
        if _fits(source, outline, device) and not is_mapped(source):
            return source
        if _fits(live, outline, device) and id(live) not in self._reused:
            self._reused[id(live)] = live
        else:
            live = torch.empty_strided(shape, outline.stride(), dtype=dtype, device=device)
        if isinstance(source, SavedTensor):
            return source.read_box(layout.whole(shape), live) if live.numel() else live
        return live.zero_() if source.is_meta else live.copy_(source)


def _wrapped(shard: Tensor, outline: Tensor, live: Any) -> Tensor:
    """A live DTensor whose shard was filled in place stays the same object."""
    return live if shard is sharding.local(live) else sharding.sharded_like(outline, shard)


def _fits(tensor: Any, outline: Tensor, device: torch.device) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and (tensor.shape, tensor.dtype, tensor.device) == (outline.shape, outline.dtype, device)
        and tensor.stride() == outline.stride()
    )


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Turn any error in decoding a value into a ``ValueError`` that has the value's name."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name!r} {error}.") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{name!r} is damaged, or was saved by an optimizer with other parameters or groups "
            f"({error!r:.100})."
        ) from None


def is_mapped(tensor: Tensor) -> bool:
    """Whether a tensor is still in a file, which the next save may overwrite."""
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and not tensor.untyped_storage().resizable()


def part_like(source: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a saved tensor, which may be whole, a DTensor, or just that part."""
    shard, shape = sharding.local(source), sharding.local(like).shape
    if shard.shape == source.shape == like.shape:
        return shard if shard.shape == shape else sharding.cut_shard(shard, like)
    if isinstance(source, DTensor) and not sharding.same_shard(source, like):
        raise ValueError(
            f"is the shard {sharding.describe(source)}, but this rank holds "
            f"{sharding.describe(like)}"
        )
    if shard.shape != shape:
        raise ValueError(f"has the shape {list(source.shape)}")
    return shard


def _placements(saved: Sequence[Any], like: Tensor) -> Iterator[Any]:
    """Place a tensor on each dimension of the mesh as it was where its parameter was cut alike."""
    own = getattr(like, "placements", ())
    dims = [getattr(placement, "dim", None) for placement in own]
    is_same_mesh = dims == [dim for dim, _ in saved]
    for index, (placement, dim) in enumerate(zip(own, dims, strict=True)):
        found = next((code for other, code in saved if other == dim is not None), None)
        match saved[index][1] if is_same_mesh else found:
            case None:
                yield Replicate()
            case int(own_dim):
                yield placement if own_dim == dim else Shard(own_dim)
            case [operation]:
                yield Partial(operation)
            case [_, norm]:
                kind: Any = next(x for x in Partial.__subclasses__() if "Norm" in x.__name__)
                yield kind(norm_type=int(norm) if norm.isdigit() else float(norm))
