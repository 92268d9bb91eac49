"""Checks the arguments of a save or a load, and picks the weights that they ask for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.optimizer import history
from fsdp_lowbit_state.packed.live.inventory import Inventory, take_inventory
from fsdp_lowbit_state.packed.live.shards import Shard, is_opaque


class Arguments(NamedTuple):
    """The arguments of a save or a load, taken apart."""

    inventory: Inventory
    which_weights: str
    weights: list[Shard]
    trained: set[Shard]  # the parameters that are trainable, or have been trained
    optimizers: list[Any]
    objects: dict[str, dict[str, Any]]  # by kind: the modules' own, extra, and per_rank

    @property
    def continues_a_run(self) -> bool:
        """Whether this is for a resume, as opposed to a base model to start from."""
        return self.which_weights == "trainable" or bool(self.optimizers)

    @classmethod
    def of(
        cls,
        model: Any,
        optimizer: Any,
        extra: Any,
        per_rank: Any,
        weights: str,
        ranks: Sequence[int],
    ) -> "Arguments":
        models = list(model) if isinstance(model, list | tuple) else [model]
        if wrong := [type(part).__name__ for part in models if not isinstance(part, nn.Module)]:
            raise CheckpointError(f"Expected a torch.nn.Module as the model, but got a {wrong[0]}.")
        if weights not in ("all", "trainable", "none"):
            raise CheckpointError(f"weights must be 'all', 'trainable' or 'none', not {weights!r}.")
        several = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = [one for one in several if one is not None]
        for one in optimizers:
            history.note_state(one)
        inventory = take_inventory(models, ranks)
        trained = {shard for tensor, shard in inventory.shards.items() if _is_trained(tensor)}
        if any(map(_is_trained, inventory.unlisted)):  # so they are among what hooks have made
            trained |= {shard for x, shard in inventory.shards.items() if x not in inventory.live}
        shards = [
            shard
            for tensor, shard in inventory.shards.items()
            if weights == "all"
            or (weights == "trainable" and (shard in trained or _is_buffer(tensor, inventory)))
        ]
        for shard in shards:
            _require_plain(shard.segments[0].name, shard.tensor)
        objects = {"module": {} if weights == "none" else inventory.objects}
        objects |= {"extra": dict(extra or {}), "per_rank": dict(per_rank or {})}
        if wrong := [
            key for given in objects.values() for key in given if not isinstance(key, str)
        ]:
            raise CheckpointError(
                f"The keys of extra and per_rank are strings, unlike {wrong[0]!r}."
            )
        return cls(inventory, weights, shards, trained, optimizers, objects)


def _is_trained(tensor: Tensor) -> bool:
    is_parameter = isinstance(tensor, nn.Parameter)
    return is_parameter and (tensor.requires_grad or history.was_trained(tensor))


def _is_buffer(tensor: Tensor, inventory: Inventory) -> bool:
    return tensor in inventory.live and not isinstance(tensor, nn.Parameter)


def _require_plain(name: str, tensor: Tensor) -> None:
    if is_opaque(tensor) or tensor.is_meta:
        raise CheckpointError(
            f"{name!r} is a {type(tensor).__name__} with layout {tensor.layout} on "
            f"{tensor.device}. A packed checkpoint holds only dense, materialized, plain tensors."
        )
