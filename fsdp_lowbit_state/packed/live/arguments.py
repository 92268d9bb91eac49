"""Checks the arguments of a save or a load, and picks the weights that they ask for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.optimizer import history
from fsdp_lowbit_state.packed.live import inventory, shards
from fsdp_lowbit_state.tensors.layout import Shape


class Arguments:
    """The checked arguments of a save or a load. ``ranks`` are the global ranks that take part.

    Attributes:
        rank: This process's index among ``ranks``.
        trained: The shards of the parameters that are trainable, or have been trained.
        weights: The shards that the ``weights`` argument asks for.
        objects: The objects of each kind: ``"module"``, ``"extra"`` and ``"per_rank"``.
        continues_a_run: Whether the checkpoint is for resuming, rather than a base model.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        extra: Any,
        per_rank: Any,
        weights: str,
        ranks: Sequence[int],
    ) -> None:
        self.models = models = _as_list(model)
        if wrong := [type(part).__name__ for part in models if not isinstance(part, nn.Module)]:
            raise CheckpointError(f"Expected a torch.nn.Module as the model, but got a {wrong[0]}.")
        if weights not in ("all", "trainable", "none"):
            raise CheckpointError(f"weights must be 'all', 'trainable' or 'none', not {weights!r}.")
        self.optimizers = [given for given in _as_list(optimizer) if given is not None]
        for given in self.optimizers:
            history.note_state(given)
        self.trainable_only = weights == "trainable"
        self.continues_a_run = self.trainable_only or bool(self.optimizers)
        rank_map = shards.RankMap(ranks)
        self.rank, self.world_size = rank_map.own, len(ranks)
        self.inventory = inventory.Inventory(models, rank_map)

        live, owners = self.inventory.live, self.inventory.owners
        # A part of a quantized weight is trained, or is a buffer, if that weight is.
        listed = [(owners.get(tensor, tensor), x) for tensor, x in self.inventory.shards.items()]
        self.trained = {shard for tensor, shard in listed if _is_trained(tensor)}
        # If a hook hides a trained parameter, any tensor that a hook has made may stand for it.
        if any(map(_is_trained, self.inventory.unlisted.keys() - owners.values())):
            self.trained |= {shard for tensor, shard in listed if tensor not in live}
        self.weights = []
        for tensor, shard in listed:
            is_buffer = tensor in live and not isinstance(tensor, nn.Parameter)
            if weights == "all" or (self.trainable_only and (is_buffer or shard in self.trained)):
                _require_plain(shard.name, shard.tensor)
                self.weights.append(shard)

        self.objects = {"module": {} if weights == "none" else self.inventory.objects}
        self.objects |= {"extra": dict(extra or {}), "per_rank": dict(per_rank or {})}
        for key in (*self.objects["extra"], *self.objects["per_rank"]):
            if not isinstance(key, str):
                raise CheckpointError(f"Keys of extra and per_rank must be strings, not {key!r}.")

    def resize(self, shapes: Mapping[shards.Shard, Shape]) -> None:
        """Replace the shards of unsharded tensors with ones that have room for saved values."""
        new = {
            old: dataclasses.replace(
                old,
                tensor=old.tensor.new_empty(shape),
                segments=(old.segments[0]._replace(shape=shape),),
            )
            for old, shape in shapes.items()
            if old.tensor.shape != shape
        }
        listed = self.inventory.shards
        listed |= {tensor: new[shard] for tensor, shard in listed.items() if shard in new}
        self.weights = [new.get(shard, shard) for shard in self.weights]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_trained(tensor: Tensor) -> bool:
    is_parameter = isinstance(tensor, nn.Parameter)
    return is_parameter and (tensor.requires_grad or history.was_trained(tensor))


def _require_plain(name: str, tensor: Tensor) -> None:
    if shards.is_opaque(tensor) or tensor.is_meta:
        raise CheckpointError(
            f"{name!r} is a {type(tensor).__name__} with layout {tensor.layout} on "
            f"{tensor.device}. A packed checkpoint holds only dense, materialized tensors."
        )
