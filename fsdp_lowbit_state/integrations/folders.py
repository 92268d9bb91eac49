"""Saves into a framework's folder, where packed and stock files may replace each other."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fsdp_lowbit_state.formats import unfinished
from fsdp_lowbit_state.optimizer import attach
from fsdp_lowbit_state.packed import api, catalog
from fsdp_lowbit_state.packed.format import writer
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.storage import staging
from fsdp_lowbit_state.storage.local import open_storage


def wants_packed(optimizers: Iterable[Any]) -> bool:
    return any(map(attach.saves_packed, optimizers))


def save_packed(path: Path, *args: Any, **kwargs: Any) -> None:
    """Save to a folder, where Lightning may have left a full checkpoint as a file."""
    if not path.is_file():
        api.save(path, *args, **kwargs)
        return unfinished.clear(path)  # a load now leaves any stock files alone
    beside = path.with_name(f"{path.name}.packed")
    api.save(beside, *args, **kwargs)
    with failing_together():
        if _is_first_rank():
            staging.replace_file_with_folder(path, beside)


@contextlib.contextmanager
def saving_stock_files(path: Path) -> Iterator[None]:
    """For Lightning's strategies, whose folders have the shards and a file of other state."""
    marked = unfinished.marked(path) if path.is_dir() else contextlib.nullcontext()
    with marked, failing_together():
        yield
        remove_packed(path)


def _is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def remove_packed(folder: Path) -> None:
    """After a stock save, remove the older packed one in its place, which a load would prefer."""
    if _is_first_rank() and catalog.is_packed(folder):
        writer.delete(open_storage(folder))
        staging.remove_if_empty(folder)  # the stock files may be in it
