"""Describes a value of any structure as a JSON tree. `decoding` rebuilds the value from it.

Numbers, strings, None and lists stand for themselves. Any other value is a dict, whose first key is
a tag. docs/format.md lists the tags.
"""

import ast
import base64
import collections
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import random
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.further import classes, copies
from fsdp_lowbit_state.schema import native, state_dicts
from fsdp_lowbit_state.tensors import sharding

DICTS = {x.__name__: x for x in (dict, collections.OrderedDict, collections.Counter)}
FACTORIES = {x.__name__: x for x in (dict, list, int, float, set)}
SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
KEEP = {"keep": None}  # stands for a function or a handle, of which the loading job has its own


@dataclasses.dataclass
class IfEmpty:
    """A list of parameters. It is state if the steps fill it, and then it starts empty."""

    params: list[Tensor]


class Scope:
    """What the values in an optimizer's state may refer to.

    Attributes:
        owners: The optimizer's own classes. Objects of their packages can be rebuilt.
    """

    def __init__(self, optimizer: Any, owners: tuple[type, ...]) -> None:
        self.optimizer, self.owners = optimizer, owners
        self.groups: list[dict[str, Any]] = optimizer.param_groups

    @functools.cached_property
    def params(self) -> list[Tensor]:
        return state_dicts.listed(self.groups)

    @functools.cached_property
    def modules(self) -> list[nn.Module]:
        """The model's modules, if the optimizer knows them. One that it saves itself is state."""
        own = classes.state_attributes(self.optimizer, self.owners)
        values = [x for k, x in vars(self.optimizer).items() if k not in ("state", "param_groups")]
        leaves = upstream.tree_leaves(values) if self.owners else ()
        roots = [
            x for x in leaves if isinstance(x, nn.Module) and not any(x is y for y in own.values())
        ]
        return list(dict.fromkeys(module for root in roots for module in root.modules()))

    @functools.cached_property
    def references(self) -> dict[int, Any]:
        """The node of each object that belongs to the optimizer, by the object's ``id``."""
        nodes: dict[int, Any] = {id(self.optimizer): {"optimizer": None}}
        nodes |= {id(group): {"group": index} for index, group in enumerate(self.groups)}
        nodes |= {id(module): {"module": index} for index, module in enumerate(self.modules)}
        nodes |= {id(copies.in_model(param)): KEEP for param in self.params}
        return nodes | {id(param): {"param": index} for index, param in enumerate(self.params)}

    @functools.cached_property
    def entries(self) -> dict[int, list[tuple[int, str, Tensor]]]:
        """By `memory_of`, each field's parameter index, name and tensor."""
        found = collections.defaultdict(list)
        by_id = {id(key): x for key, x in getattr(self.optimizer, "state", {}).items()}
        for index, param in enumerate(self.params):
            entry = by_id.get(id(param))
            for name, value in entry.items() if isinstance(entry, dict) else ():
                if isinstance(value, Tensor) and isinstance(name, str):
                    found[memory_of(value)].append((index, name, value))
        return found


def memory_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return id(tensor.untyped_storage() if is_dense else tensor)


def is_moment(value: Any, param: Tensor) -> bool:
    """Whether ``value`` has one number for each element of this rank's shard of ``param``."""
    if not isinstance(value, Tensor):
        return False
    shard = sharding.local(value)
    if not native.is_plain(shard) or shard.layout != torch.strided or is_codes(shard):
        return False
    if isinstance(value, DTensor):
        return value.shape == param.shape and value.placements == getattr(param, "placements", None)
    return value.shape == sharding.local(param).shape


def is_codes(tensor: Tensor) -> bool:
    """Codes mean nothing without scales that we do not know of, so they are never resharded."""
    return tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Encoder:
    """Encodes the values of one bundle. Raises ``ValueError`` on what cannot be rebuilt.

    Args:
        param: The parameter whose state the values are, if any.
        keeps_handles: Whether the loading job will have its own functions and unknown objects in
            the same places. That is so for attributes and settings, but not for lazy state.
    """

    def __init__(self, scope: Scope, param: Tensor | None, keeps_handles: bool = False) -> None:
        self._scope, self._param, self.keeps_handles = scope, param, keeps_handles
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        self._enclosing: set[int] = set()

    def encode(self, value: Any, field: list[Any] | None = None) -> Any:
        """With ``field``, tensors are not added to the bundle, but are found at that path."""
        if type(value) is int and "param" in self._scope.references.get(value, ()):
            return {"id": self._scope.references[value]}
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if value is self._param:
            return {"param": None}
        if id(value) in self._scope.references:
            return self._scope.references[id(value)]
        if id(value) in self._enclosing:
            return self._unknown(f"a {type(value).__name__} that contains itself")
        self._enclosing.add(id(value))
        try:
            if isinstance(value, Tensor):
                return self._attribute(value) if self.keeps_handles else self._tensor(value, field)
            found = self._container(value, field)
            return found if found is not None else self._simple(value) or self._object(value)
        finally:
            self._enclosing.remove(id(value))

    def _container(self, value: Any, field: list[Any] | None) -> Any:
        def inner(key: Any, item: Any) -> Any:
            return self.encode(item, None if field is None else [*field, key])

        kind = type(value)
        if kind in DICTS.values() or kind is collections.defaultdict:
            items = [[self.encode(key), inner(key, item)] for key, item in value.items()]
            if kind is not collections.defaultdict:
                return {"dict": items, "type": kind.__name__}
            factory = getattr(value.default_factory, "__name__", None)
            return {"dict": items, "factory": factory if factory in FACTORIES else None}
        if kind not in (list, collections.deque, *SEQUENCES.values()):
            return None
        items = [inner(index, item) for index, item in enumerate(value)]
        if isinstance(value, set | frozenset):
            items.sort(key=repr)
        if kind is collections.deque:
            return {"deque": items, "maxlen": value.maxlen}
        return items if kind is list else {kind.__name__.lower(): items}

    def _simple(self, value: Any) -> Any:
        match value:
            case numpy.ndarray() | numpy.generic() if value.dtype.kind in "biufc":
                array = self.encode(torch.from_numpy(numpy.array(value)))
                return {"numpy": array, "is_scalar": isinstance(value, numpy.generic)}
            case complex():
                return {"complex": self.encode([value.real, value.imag])}
            case bytes() | bytearray():
                tag = "bytes" if isinstance(value, bytes) else "bytearray"
                return {tag: base64.b64encode(value).decode()}
            case itertools.count():  # only its text shows where it stands, as "count(3, 2)"
                return {"count": self.encode(ast.literal_eval(f"[{repr(value)[6:-1]}]"))}
            case IfEmpty():
                return {"if_empty": self.encode(value.params)}
            case torch.dtype():
                return {"dtype": dtype_name(value)}
            case torch.device():
                return {"device": value.type}
            case torch.Generator():
                state = self.encode(bytes(value.get_state().tolist()))
                return {"generator": state, "device": value.device.type}
            case random.Random() if type(value) is random.Random:
                return {"random": self.encode(value.getstate())}
            case numpy.random.Generator():
                return {"numpy_generator": self.encode(value.bit_generator.state)}
            case numpy.random.RandomState():
                return {"numpy_random": self.encode(value.get_state(legacy=False))}
        return None

    def _object(self, value: Any) -> Any:
        kind: Any = type(value)
        is_stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        if isinstance(value, torch.optim.Optimizer | type):
            return self._unknown(f"a {kind.__name__}")
        if self.keeps_handles and is_stateful:
            return {"stateful": self.encode(value.state_dict())}
        if inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED:
            raise ValueError(f"holds the running generator {value.__name__}, which cannot be saved")
        if not classes.can_rebuild(kind, self._scope.owners):
            is_local = classes.is_local(kind, self._scope.owners) and hasattr(value, "__dict__")
            if self.keeps_handles and is_local:
                return {"in_place": {name: self.encode(x) for name, x in vars(value).items()}}
            return self._unknown(f"a {kind.__name__}")
        name = classes.name_of(kind)
        if isinstance(value, enum.Enum):
            return {"enum": value.name, "class": name}
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return {"namedtuple": self.encode(list(value)), "class": name}
        if any(base.__module__ == "builtins" for base in kind.__mro__[:-1]):
            return self._unknown(f"a {kind.__name__}")
        attributes = dict(getattr(value, "__dict__", {}))
        slots = (x for base in kind.__mro__ for x in vars(base).get("__slots__", ()))
        attributes |= {x: getattr(value, x) for x in slots if x[:2] != "__" and hasattr(value, x)}
        node = {"object": {key: self.encode(x) for key, x in attributes.items()}, "class": name}
        if self.keeps_handles and hasattr(value, "__dict__"):  # a live one keeps its options
            node["state"] = list(classes.state_attributes(value, classes.own_classes(kind)))
        return node

    def _unknown(self, what: str) -> Any:
        if self.keeps_handles:
            return KEEP
        raise ValueError(f"holds {what}, which could not be loaded again without running code")

    def _attribute(self, value: Tensor) -> Any:
        """A tensor outside the entries may be one of their fields, or have views among them."""
        fields = self._scope.entries.get(memory_of(value), ())
        if same := [[index, name] for index, name, x in fields if x is value]:
            return {"entries": same, "of": len(self._scope.params)}
        node = self._tensor(value, None)
        views = [
            [index, name, list(x.shape), list(x.stride()), start]
            for index, name, x in fields
            if x.dtype == value.dtype and value.is_contiguous() and x.is_contiguous()
            if 0
            <= (start := x.storage_offset() - value.storage_offset())
            <= value.numel() - x.numel()
        ]
        return node | {"views": views} if views else node

    def _tensor(self, value: Tensor, field: list[Any] | None) -> Any:
        if field and self._param is not None and value.dim() and is_moment(value, self._param):
            return self._moment(value, self._param, field)
        if isinstance(value, DTensor):
            return self._dtensor(value, field)
        if value.layout == torch.sparse_coo:
            parts = [upstream.sparse_indices(value), upstream.sparse_values(value)]
            node = {"sparse": self.encode(parts), "shape": list(value.shape)}
            return node | {"is_coalesced": value.is_coalesced()}
        if hasattr(value, "__tensor_flatten__"):
            return self._subclass(value)
        if not native.is_plain(value) or value.layout != torch.strided or value.is_meta:
            return self._unknown(f"a {type(value).__name__} on {value.device}")
        node = self._storage(value)
        if field is not None:
            return {"field": field, **node, "is_whole": value.dim() > 0}
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        # A matrix product rounds differently if an operand has other strides.
        return {"tensor": self._numbers[id(value)], **node, "stride": list(value.stride())}

    def _storage(self, shard: Tensor) -> dict[str, Any]:
        """The dtype, unless it is the parameter's, and whether the shard is kept off the GPU."""
        param = self._param if self._param is not None else next(iter(self._scope.params), shard)
        follows = self._param is not None and shard.dtype == param.dtype
        node: dict[str, Any] = {} if follows else {"dtype": dtype_name(shard.dtype)}
        if shard.is_cpu and not param.is_cpu:
            node["on_host"] = True
        if not shard.is_contiguous():
            node["order"] = sorted(range(shard.dim()), key=lambda dim: -shard.stride()[dim])
        return node

    def _moment(self, value: Tensor, param: Tensor, field: list[Any]) -> Any:
        node = {"field": field, "is_moment": True, **self._storage(shard := sharding.local(value))}
        if shard.stride() == sharding.local(param).stride():
            node.pop("order", None)
        if isinstance(param, DTensor) and not isinstance(value, DTensor):
            node["is_local"] = True
        return node

    def _dtensor(self, value: DTensor, field: list[Any] | None) -> Any:
        """Placements are described by those of a parameter, so that they fit any other mesh."""
        candidates = self._scope.params if self._param is None else [self._param]
        alike = [x for x in candidates if getattr(x, "device_mesh", None) == value.device_mesh]
        if not alike:
            return self._unknown("a DTensor on another mesh than its parameter's")
        like: Any = next((x for x in alike if x.shape == value.shape), alike[0])
        if field is None:
            shard = self._tensor(value.to_local(), None)
        else:
            shard = {"field": field, **self._storage(value.to_local())}
        placements = zip(like.placements, value.placements, strict=True)
        return {
            "dtensor": shard,
            "shape": list(value.shape),
            "like": self.encode(like),
            "placements": [[getattr(x, "dim", None), _placement(y)] for x, y in placements],
            "box": [[side.start, side.stop] for side in sharding.box(value) if not field],
        }

    def _subclass(self, value: Any) -> Any:
        kind: type = type(value)
        if not classes.can_rebuild(kind, self._scope.owners):
            return self._unknown(f"a {kind.__name__}")
        names, context = value.__tensor_flatten__()
        parts = {part: getattr(value, part) for part in names}
        arguments = [parts, context, value.shape, value.stride()]
        return {"subclass": self.encode(arguments), "class": classes.name_of(kind)}


def _placement(placement: Any) -> Any:
    """The dimension of a shard, None for a replica, and the reduction of a partial value."""
    if placement.is_partial():
        norm = [str(placement.norm_type)] if hasattr(placement, "norm_type") else []
        return [placement.reduce_op, *norm]
    return getattr(placement, "dim", None)
