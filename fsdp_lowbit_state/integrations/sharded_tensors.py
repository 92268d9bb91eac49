"""Lets ``weights_only`` read FSDP1's sharded state dicts, which are made of plain records.

Without this, accelerate cannot read back what it saves with ``use_dcp=False``.
"""

from typing import Any

from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed._shard.sharded_tensor.metadata import MEM_FORMAT_ENCODING
from torch.distributed.remote_device import _remote_device
from torch.serialization import safe_globals

_NESTED_CLASS = sharded_tensor.ShardedTensor.ProcessGroupState


def _nested_class(owner: Any, name: Any) -> type:
    """pickle reaches a nested class through ``getattr``, which must not reach anything else."""
    if owner is not sharded_tensor.ShardedTensor or name != _NESTED_CLASS.__name__:
        raise ValueError(f"the file asks for the attribute {name!r}")
    return _NESTED_CLASS


def allowing_sharded_tensors() -> safe_globals:
    return safe_globals(
        [
            sharded_tensor.Shard,
            sharded_tensor.ShardedTensor,
            sharded_tensor.ShardedTensorMetadata,
            sharded_tensor.TensorProperties,
            sharding_spec.ChunkShardingSpec,
            sharding_spec.EnumerableShardingSpec,
            sharding_spec.ShardMetadata,
            MEM_FORMAT_ENCODING,
            _remote_device,
            _NESTED_CLASS,
            (_nested_class, "builtins.getattr"),
        ]
    )
