"""What the tools share."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.source import SavedOptimizer, Source
from fsdp_lowbit_state.schema.rules import Problem
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

NO_NAMES = (
    "The parameters have numbers and no names, so they keep their order: the optimizer that loads "
    "them must list its parameters in the order of the one that saved them."
)


def progress_bar(doing: str, tensors: Iterable[SavedTensor], is_wanted: bool) -> Any:
    """Counts elements, and shows only on a terminal."""
    total = sum(tensor.numel for tensor in tensors)
    hidden = None if is_wanted else True
    return tqdm(desc=doing, total=total, unit="", unit_scale=True, leave=False, disable=hidden)


def notes(source: Source) -> list[str]:
    is_named = source.has_buckets or all(optimizer.has_names for optimizer in source.optimizers)
    return [*dict.fromkeys(source.notes), *([] if is_named else [NO_NAMES])]


def refuse(source: Source, problems: Iterable[Problem]) -> None:
    """Raise if the state cannot be had, or is not to be trusted."""
    errors = [problem for problem in problems if problem.is_error]
    if found := [source.conversion_blocker] if source.conversion_blocker else errors:
        raise CheckpointError(f"Cannot use {str(source.path)!r}. " + " ".join(map(str, found)))


def only(source: Source, label: str | None) -> SavedOptimizer:
    found = [optimizer for optimizer in source.optimizers if label in (None, optimizer.label)]
    if len(found) != 1:
        labels = [optimizer.label for optimizer in source.optimizers]
        has = f"the optimizers {labels}. Choose one with --optimizer" if labels else "no optimizer"
        raise CheckpointError(f"{str(source.path)!r} has {has}.")
    return found[0]
