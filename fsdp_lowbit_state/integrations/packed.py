"""What the frameworks share about packed checkpoints."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fsdp_lowbit_state.attach import unwrap
from fsdp_lowbit_state.packed import manifest


def is_wanted(optimizers: Iterable[Any]) -> bool:
    return any(getattr(unwrap(optimizer), "saves_packed", False) for optimizer in optimizers)


def is_found(folder: Path) -> bool:
    return manifest.is_ours(folder)


def retire(folder: Path) -> None:
    """After a stock save, remove the older packed one in its place, which a load would prefer."""
    if (not dist.is_initialized() or dist.get_rank() == 0) and is_found(folder):
        (folder / manifest.NAME).unlink()
        manifest.remove_unlisted(folder, manifest.Manifest(0))
