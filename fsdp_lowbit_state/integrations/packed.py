"""What the frameworks share about packed checkpoints."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fsdp_lowbit_state.attach import unwrap
from fsdp_lowbit_state.collective import failing_together
from fsdp_lowbit_state.formats import unfinished
from fsdp_lowbit_state.packed import api, manifest


def is_wanted(optimizers: Iterable[Any]) -> bool:
    return any(getattr(unwrap(optimizer), "saves_packed", False) for optimizer in optimizers)


def save(path: Path, *args: Any, **kwargs: Any) -> None:
    """Save to a folder, where Lightning may have left a full checkpoint as a file."""
    if not path.is_file():
        api.save(path, *args, **kwargs)
        return unfinished.clear(path)  # a load now leaves any stock files alone
    beside = path.with_name(f"{path.name}.packed")
    api.save(beside, *args, **kwargs)
    with failing_together():
        if _is_first_rank():
            path.unlink()
            beside.rename(path)


@contextlib.contextmanager
def saving_stock_files(path: Path) -> Iterator[None]:
    """For Lightning's strategies, whose folders have the shards and a file of other state."""
    marked = unfinished.marked(path) if path.is_dir() else contextlib.nullcontext()
    with marked, failing_together():
        yield
        retire(path)


def _is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def retire(folder: Path) -> None:
    """After a stock save, remove the older packed one in its place, which a load would prefer."""
    if _is_first_rank() and manifest.is_in(folder):
        (folder / manifest.NAME).unlink()
        manifest.remove_unlisted(folder, manifest.Manifest(0))
        with contextlib.suppress(OSError):  # unless the stock files are in it
            folder.rmdir()
