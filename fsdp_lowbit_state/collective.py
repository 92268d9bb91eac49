"""Carries one rank's error to the others, which would otherwise wait for it in a collective."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from fsdp_lowbit_state.errors import InvalidStateError, LowBitStateError


@contextlib.contextmanager
def failing_together(group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """If a block raises on any rank, raise on all, once each has come out of that block."""
    try:
        yield
    except Exception as error:
        _exchange((isinstance(error, InvalidStateError), f"{type(error).__name__}: {error}"), group)
        raise
    for rank, failure in enumerate(_exchange(None, group)):
        if failure is not None:
            is_invalid_state, text = failure
            kind = InvalidStateError if is_invalid_state else LowBitStateError
            raise kind(f"Rank {rank} failed with {text}")


def _exchange(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
