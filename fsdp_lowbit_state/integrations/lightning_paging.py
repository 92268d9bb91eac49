"""Stops Lightning's strategies from moving bitsandbytes' paged buffers onto the GPU.

To torch a paged buffer is a CPU tensor. After a load, Lightning would replace it with a copy on the
GPU that is never paged out, while bitsandbytes holds on to the original.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.optimizer.attach import is_protected


def _move_all_but_paged(original: Callable[..., None], optimizer: Any, device: Any) -> None:
    if not (getattr(optimizer, "is_paged", False) and is_protected(optimizer)):
        return original(optimizer, device)
    for param, state in optimizer.state.items():
        movable = {key: x for key, x in state.items() if not getattr(x, "is_paged", False)}
        original(SimpleNamespace(state={param: movable}), device)
        state.update(movable)


for _entry in upstream.move_optimizer:
    _entry.patch(_move_all_but_paged)
