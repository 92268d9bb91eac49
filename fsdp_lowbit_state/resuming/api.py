"""`load`."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from fsdp_lowbit_state.packed import api, catalog, loading
from fsdp_lowbit_state.packed.format.reader import Checkpoint
from fsdp_lowbit_state.packed.live.changes import Options, Settings
from fsdp_lowbit_state.storage.files import PathLike


def load(
    path: PathLike,
    model: api.Models,
    optimizer: api.Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    weights: api.Weights = "all",
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
    settings: Settings = "saved",
    process_group: dist.ProcessGroup | None = None,
) -> loading.LoadReport:
    """Load a checkpoint in place, whatever layout saved it, and verify the checksums.

    Collective, with the arguments of `save`. Objects in ``extra`` and ``per_rank`` that have a
    ``load_state_dict`` are loaded in place, and all other saved values are in the report.

    Args:
        path: A packed checkpoint, or any other checkpoint that the commands read.
        strict: If False, load all that still fits a changed model, and report the rest.
        rename: A new prefix for each old prefix of the saved names, in whole dotted components.
        settings: ``"current"`` keeps the optimizers' own learning rates and other group settings.

    Raises:
        LowBitStateError: On every rank, if any fails. Its text and its ``touched`` attribute say
            whether anything has been overwritten.
    """
    return api.load(
        path,
        model,
        optimizer,
        extra=extra,
        per_rank=per_rank,
        weights=weights,
        process_group=process_group,
        options=Options(strict, rename, settings),
        open_checkpoint=_open,
    )


def _open(path: PathLike, needs_state: bool) -> Checkpoint:
    if catalog.is_packed(path):
        return loading.open_packed(path, needs_state)
    from fsdp_lowbit_state.resuming import opening  # a packed load needs none of the other readers

    return opening.open_any(path, needs_state)
