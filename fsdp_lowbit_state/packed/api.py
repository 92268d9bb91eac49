"""`save`, `async_save` and `load`."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import CheckpointError, LowBitStateError
from fsdp_lowbit_state.packed import saving
from fsdp_lowbit_state.packed.background import BackgroundSaver, wait_for_saves
from fsdp_lowbit_state.packed.group import CheckpointGroup, RankFailed, group_of
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.loading import Loader, LoadReport
from fsdp_lowbit_state.runtime.interruptions import gc_paused, signals_deferred
from fsdp_lowbit_state.storage.files import PathLike
from fsdp_lowbit_state.storage.local import open_storage

Models = nn.Module | Sequence[nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | None
Weights = Literal["all", "trainable", "none"]

default_saver = BackgroundSaver()


@signals_deferred()
@gc_paused()
def save(
    path: PathLike,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    weights: Weights = "all",
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Write a packed checkpoint to the folder ``path``, atomically replacing one that is there.

    Collective. The optimizers are passed to `make_fsdp_checkpointable`.

    Args:
        model: A module, or the parts of one that this rank holds.
        optimizer: One or several, or None.
        extra: Values that any rank can use. Of an object, its ``state_dict()`` is saved.
        per_rank: Values that only the same rank can use, such as random state.
        weights: Which of the model's tensors to include. Buffers count as trainable, and so do
            parameters that were trained and then frozen.
        process_group: The ranks that make the call. By default, all.

    Raises:
        LowBitStateError: On every rank, if any fails. The previous checkpoint is then intact.
    """
    group = _begin(path, process_group)
    state = functools.partial(Arguments.of, model, optimizer, extra, per_rank, weights, group.ranks)
    _write(path, group, lambda: saving.collect(open_storage(path), state()))


@signals_deferred()
@gc_paused()
def async_save(
    path: PathLike,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    weights: Weights = "all",
    process_group: dist.ProcessGroup | None = None,
) -> concurrent.futures.Future[None]:
    """Like `save`, but return as soon as the state has been copied to the host.

    The next save or load waits for this one, and raises its error unless the future has.
    """
    upstream.BACKGROUND.require()
    group = _begin(path, process_group)
    # An error waits in here for the background thread, which takes it to the other ranks.
    copied: concurrent.futures.Future[saving.Contents] = concurrent.futures.Future()
    write = functools.partial(_write, path, group, copied.result)
    try:
        state = Arguments.of(model, optimizer, extra, per_rank, weights, group.ranks)
        contents = saving.collect(open_storage(path, absolute=True), state)
        default_saver.snapshot.take([record for _, record in contents.records])
        copied.set_result(contents)
    except Exception as error:
        copied.set_exception(error)
    except BaseException as interruption:
        copied.set_exception(CheckpointError(f"It was interrupted by {interruption!r}."))
        default_saver.start(group, write).was_seen = True
        raise
    return default_saver.start(group, write)


@signals_deferred()
@gc_paused()
def load(
    path: PathLike,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    weights: Weights = "all",
    process_group: dist.ProcessGroup | None = None,
) -> LoadReport:
    """Load a packed checkpoint in place, whatever layout saved it, and verify all that is read.

    Collective, with the arguments of `save`. Objects in ``extra`` and ``per_rank`` that have a
    ``load_state_dict`` are loaded in place, and all other saved values are in the report.

    Raises:
        LowBitStateError: On every rank, if any fails. Its text and its ``touched`` attribute say
            whether anything has been overwritten.
    """
    group = _begin(path, process_group)
    state = functools.partial(Arguments.of, model, optimizer, extra, per_rank, weights, group.ranks)
    loader = Loader(path, state, group.rank, len(group.ranks))
    try:
        with _naming("load", path):
            group.join()
            report = loader.run(group)
    except LowBitStateError as error:
        error.touched = loader.has_touched
        verdict = "were partly overwritten" if error.touched else "were not touched"
        error.args = (f"{error} The model and the optimizer {verdict}.",)
        raise
    loader.warn_of_losses(report)
    return report


def _begin(path: PathLike, process_group: dist.ProcessGroup | None) -> CheckpointGroup:
    upstream.PACKED.require()
    wait_for_saves()  # making a group is not safe beside a thread that uses one
    with _naming("open", path):
        group = group_of(process_group)
        default_saver.finish(group)
        group.connect()
    return group


def _write(
    path: PathLike, group: CheckpointGroup, get_contents: Callable[[], saving.Contents]
) -> None:
    with _naming("save", path):
        group.join()
        saving.Saver(get_contents, group.rank, len(group.ranks)).run(group)


@contextlib.contextmanager
def _naming(verb: str, path: Any) -> Iterator[None]:
    """Say in an error what was being done, and on which rank it arose."""
    failed = f"Cannot {verb} {str(path)!r}"
    try:
        yield
    except RankFailed as failure:
        error = failure.error
        if isinstance(error, LowBitStateError):
            error = type(error)(f"{failed} (rank {failure.rank}): {error}")
        raise error from failure.__cause__
    except (LowBitStateError, dist.DistError) as error:
        raise CheckpointError(f"{failed}: {error}") from error
