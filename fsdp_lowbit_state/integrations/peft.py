"""Fixes the loading of peft's adapters into an FSDP model, which can silently load none of them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.optimizer.parameters import ParameterIndex, parameter_names

_PREFIX = "base_model.model."


def require_adapters(model: Any, weights: Mapping[str, Any]) -> None:
    """Refuse a full state dict that lacks a trainable weight, which the load would pass over."""
    index = ParameterIndex.of(model)
    saved = set(index.match(weights).values())
    for param, own in index.keys.items():
        if param.requires_grad and saved.isdisjoint(own):
            raise InvalidStateError(
                f"The checkpoint lacks the adapter weight {own[0]!r}. Use the peft configuration "
                "that saved it. If an older accelerate saved it without this package, it holds "
                "only rank 0's shards and cannot be resumed."
            )


@contextlib.contextmanager
def restoring_adapters(model: Any) -> Iterator[None]:
    """Replace the two methods of an FSDP1 model that ``set_peft_model_state_dict`` misuses."""
    get, load = model.state_dict, model.load_state_dict

    def state_dict() -> Any:
        # peft wants only the keys of a full state dict, but all ranks other than 0 would get none.
        if FSDP.get_state_dict_type(model).state_dict_type != StateDictType.FULL_STATE_DICT:
            return get()
        return dict.fromkeys(name for own in parameter_names(model).values() for name in own)

    def load_state_dict(weights: Any, **kwargs: Any) -> Any:
        # peft does not see its own prefix through FSDP1's, and so has stripped it off.
        result = load({_PREFIX + k.removeprefix(_PREFIX): v for k, v in weights.items()}, **kwargs)
        if lost := result.unexpected_keys:
            raise InvalidStateError(
                f"The model has no place for {len(lost)} saved adapter weights, such as "
                f"{lost[0]!r}. Use the peft configuration that saved them."
            )
        return result

    model.state_dict, model.load_state_dict = state_dict, load_state_dict
    try:
        yield
    finally:
        del model.state_dict, model.load_state_dict
