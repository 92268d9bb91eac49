"""The ranks that save or load a checkpoint together, and how they agree on each step."""

import atexit
import contextlib
import datetime
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.errors import CheckpointError, LowBitStateError
from fsdp_lowbit_state.runtime.collective import ErrorBarrier, timeout_of

Result = TypeVar("Result")
Decision = TypeVar("Decision")

# How long one rank's disk may keep the others waiting. Training's timeout is meant for a step.
IO_TIMEOUT = datetime.timedelta(hours=6)


class RankFailed(Exception):
    """Raised on every rank with the error of the first rank that failed."""

    def __init__(self, rank: int, error: BaseException) -> None:
        self.rank, self.error = rank, error


class _Failure(NamedTuple):
    rank: int
    error: BaseException  # of a type that any rank can unpickle


class CheckpointGroup:
    """Talks over a gloo group of its own, which runs on the CPU and never crosses training's.

    Attributes:
        ranks: The global rank of each member.
        rank: This process's place among them.
    """

    def __init__(self, given: dist.ProcessGroup | None = None) -> None:
        self.ranks, self.rank = [0], 0
        self._gloo: Any = None
        self._barrier: ErrorBarrier | None = None
        if given is not None:
            self.ranks = sorted(dist.get_process_group_ranks(given))
            self.rank = self.ranks.index(dist.get_rank())
        if given is not None and given.size() > 1:
            self._barrier, self._timeout = ErrorBarrier(given, "packed"), timeout_of(given)
            self._names = (f"{given.group_name}-packed-{n}" for n in itertools.count())

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        """As in `collective`. It waits only as long as the training group would."""
        return self._barrier.after() if self._barrier else contextlib.nullcontext()

    def join(self) -> None:
        """Wait for all the ranks, so that one which does not make the call is noticed early."""
        if self._barrier:
            self._barrier.wait()

    def connect(self) -> None:
        """Make the gloo group, unless there is a working one. Collective in that case."""
        if self._barrier is None or self._gloo is not None:
            return
        self.join()
        # torch names a group by counting the groups so far, which differs between ranks.
        name = next(self._names)
        with (
            self.failing_together(),
            replaced(dist.distributed_c10d, "_process_group_name", lambda *_, **__: name),
        ):
            try:
                gloo: Any = dist.new_group(
                    self.ranks, self._timeout, "gloo", use_local_synchronization=True
                )
            except RuntimeError as error:
                raise CheckpointError(
                    "The ranks cannot connect over gloo. Set GLOO_SOCKET_IFNAME to a network "
                    f"interface on which the hosts reach each other, such as eth0. It said: {error}"
                ) from error
        gloo.set_timeout(IO_TIMEOUT)
        self._gloo = gloo

    def disconnect(self) -> None:
        """End the gloo group and its threads, unless the program has destroyed it already."""
        gloo, self._gloo = self._gloo, None
        if gloo is not None and dist.is_initialized():
            with contextlib.suppress(ValueError):
                dist.destroy_process_group(gloo)

    def agree(
        self, work: Callable[[], Result], decide: Callable[[list[Result]], Decision]
    ) -> Decision:
        """Run ``work`` on every rank, ``decide`` on the first, and return its decision on all.

        Raises:
            RankFailed: On every rank, if either function has raised on any.
        """
        own_error = None

        def attempt(function: Callable[..., Any], *args: Any) -> Any:
            nonlocal own_error
            try:
                return function(*args)
            except BaseException as error:
                own_error = error
                return _Failure(self.rank, _portable(error))

        results = self._gather(attempt(work))
        decision = None
        if self.rank == 0:
            failure = next((result for result in results if isinstance(result, _Failure)), None)
            decision = failure or attempt(decide, results)
        decision = self._broadcast(decision)
        if isinstance(decision, _Failure):
            if own_error is not None and not isinstance(own_error, Exception):
                raise own_error
            raise RankFailed(*decision) from own_error
        return cast(Decision, decision)

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        if self._barrier:
            with self._connection() as gloo:
                dist.all_reduce(tensor, op, gloo)

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * len(self.ranks)
        if self._barrier:
            with self._connection() as gloo:
                dist.gather_object(value, None if self.rank else values, self.ranks[0], gloo)
        return values

    def _broadcast(self, value: Any) -> Any:
        values = [value]
        if self._barrier:
            with self._connection() as gloo:
                dist.broadcast_object_list(values, self.ranks[0], gloo)
        return values[0]

    @contextlib.contextmanager
    def _connection(self) -> Iterator[dist.ProcessGroup]:
        try:
            yield self._gloo
        except RuntimeError as error:
            self._gloo = None  # gloo stays broken after any error, so the next call connects anew
            raise CheckpointError(
                f"Apparently a rank died or stopped answering: {error}."
            ) from error


def _portable(error: BaseException) -> BaseException:
    if isinstance(error, LowBitStateError):
        return type(error)(str(error))
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt()
    if isinstance(error, SystemExit):
        return SystemExit(error.code if isinstance(error.code, int | None) else str(error.code))
    return CheckpointError(f"{type(error).__name__}: {error}.")


_ALONE = CheckpointGroup()
_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, CheckpointGroup] = weakref.WeakKeyDictionary()


@atexit.register
def _disconnect_all() -> None:
    """A gloo thread that frees a tensor while the interpreter shuts down aborts the process."""
    for group in _groups.values():
        group.disconnect()


def group_of(process_group: dist.ProcessGroup | None) -> CheckpointGroup:
    if not dist.is_initialized():
        return _ALONE
    given: Any = dist.group.WORLD if process_group is None else process_group
    if dist.get_rank(given) < 0:
        raise CheckpointError("This rank is not in the process_group, and must not make the call.")
    if given not in _groups:
        _groups[given] = CheckpointGroup(given)
    return _groups[given]
