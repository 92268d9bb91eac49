"""`save` and `async_save`, and the load on which the public `load` is built."""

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
from fsdp_lowbit_state.packed.background import default_saver
from fsdp_lowbit_state.packed.group import CheckpointGroup, RankFailed, group_of
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.live.changes import STRICT, Options
from fsdp_lowbit_state.packed.loading import Loader, LoadReport, Opener, open_packed
from fsdp_lowbit_state.runtime.interruptions import gc_paused, signals_deferred
from fsdp_lowbit_state.storage.files import PathLike
from fsdp_lowbit_state.storage.local import open_storage

Models = nn.Module | Sequence[nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | None
Weights = Literal["all", "trainable", "none"]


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
    """Write a packed checkpoint to the folder ``path``, atomically replacing any old one.

    Collective. The optimizers are passed to `make_fsdp_checkpointable`.

    Args:
        model: A module, or a list of the model's parts that this rank holds.
        optimizer: An optimizer, a list of optimizers, or None.
        extra: Values that any rank can use. An object is saved as its ``state_dict()``.
        per_rank: Values that only the same rank can use, such as random state.
        weights: Which of the model's tensors to include. Buffers count as trainable, and so do
            parameters that were trained and then frozen.
        process_group: The ranks that make the call. By default, all ranks.

    Raises:
        LowBitStateError: On every rank, if any fails. The previous checkpoint is then intact.
    """
    group = _begin(path, process_group)
    args = functools.partial(Arguments, model, optimizer, extra, per_rank, weights, group.ranks)
    _write(path, group, lambda: saving.LocalState(open_storage(path), args()))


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

    The next save or load waits for this save, and raises its error unless the future did.
    """
    upstream.BACKGROUND.require()
    group = _begin(path, process_group)
    # An error is stored too, so that the background thread can report it to the other ranks.
    copied: concurrent.futures.Future[saving.LocalState] = concurrent.futures.Future()
    write = functools.partial(_write, path, group, copied.result)
    try:
        args = Arguments(model, optimizer, extra, per_rank, weights, group.ranks)
        state = saving.LocalState(open_storage(path, absolute=True), args)
        default_saver.snapshot.take(state.live_arrays())
        copied.set_result(state)
    except Exception as error:
        copied.set_exception(error)
    except BaseException as interruption:
        copied.set_exception(CheckpointError(f"The save was interrupted by {interruption!r}."))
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
    options: Options = STRICT,
    open_checkpoint: Opener = open_packed,
) -> LoadReport:
    """`fsdp_lowbit_state.load`, which by default is strict and reads only packed checkpoints."""
    group = _begin(path, process_group)
    args = functools.partial(Arguments, model, optimizer, extra, per_rank, weights, group.ranks)
    loader = Loader(path, args, options, open_checkpoint)
    try:
        with _error_context("load", path):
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
    default_saver.wait()  # creating a group is not safe while another thread is communicating
    with _error_context("open", path):
        group = group_of(process_group)
        default_saver.finish(group)
        group.connect()
    return group


def _write(path: PathLike, group: CheckpointGroup, state: Callable[[], saving.LocalState]) -> None:
    with _error_context("save", path):
        group.join()
        saving.Saver(state).run(group)


@contextlib.contextmanager
def _error_context(verb: str, path: Any) -> Iterator[None]:
    """Add the operation, the path and the failed rank to an error's message."""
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
