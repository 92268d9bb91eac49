"""Stops Lightning's strategies from moving bitsandbytes' paged buffers onto the GPU.

To torch a paged buffer is a CPU tensor. After a load, Lightning would replace it with a copy on the
GPU that is never paged out, while bitsandbytes holds on to the original.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import wrapt

from fsdp_lowbit_state.attach import is_protected
from fsdp_lowbit_state.patching import Patch


def _move_all_but_paged(original: Callable[..., None], optimizer: Any, device: Any) -> None:
    if not (getattr(optimizer, "is_paged", False) and is_protected(optimizer)):
        return original(optimizer, device)
    for param, state in optimizer.state.items():
        movable = {key: x for key, x in state.items() if not getattr(x, "is_paged", False)}
        original(SimpleNamespace(state={param: movable}), device)
        state.update(movable)


@functools.cache
def _patch(module: Any) -> None:
    Patch(module, "_optimizer_to_device", _move_all_but_paged).apply()


class _PatchOnImport:
    """Lightning is published under two names, and a program may import either, or neither."""

    def __init__(self, module: str) -> None:
        self._module = module

    def apply(self) -> None:
        wrapt.register_post_import_hook(_patch, self._module)


PATCHES = [
    _PatchOnImport("lightning.fabric.utilities.optimizer"),
    _PatchOnImport("lightning.pytorch.strategies.strategy"),
    _PatchOnImport("lightning_fabric.utilities.optimizer"),
    _PatchOnImport("pytorch_lightning.strategies.strategy"),
]
