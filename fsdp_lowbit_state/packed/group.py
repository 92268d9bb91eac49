"""The ranks that save or load a checkpoint together, and how they agree on each step."""

import atexit
import contextlib
import datetime
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from fsdp_lowbit_state.compat.patching import replaced
from fsdp_lowbit_state.errors import CheckpointError, LowBitStateError
from fsdp_lowbit_state.runtime.collective import ErrorBarrier, timeout_of

Result = TypeVar("Result")
Decision = TypeVar("Decision")

# How long the other ranks wait for a slow disk. Training's timeout would be too short.
IO_TIMEOUT = datetime.timedelta(hours=6)


class RankFailed(Exception):
    """Raised on every rank with the error of the first rank that failed."""

    def __init__(self, rank: int, error: BaseException) -> None:
        self.rank, self.error = rank, error


class CheckpointGroup:
    """Communicates over its own gloo group, so that its collectives never mix with training's.

    Attributes:
        ranks: The global rank of each member.
        rank: This process's index among them.
    """

    def __init__(self, given: dist.ProcessGroup | None = None) -> None:
        self.ranks, self.rank = [0], 0
        self._gloo: Any = None
        self._barrier: ErrorBarrier | None = None  # None for a single rank
        if given is not None:
            self.ranks = sorted(dist.get_process_group_ranks(given))
            self.rank = self.ranks.index(dist.get_rank())
        if given is not None and given.size() > 1:
            self._barrier, self._timeout = ErrorBarrier(given, "packed"), timeout_of(given)
            self._names = (f"{given.group_name}-packed-{n}" for n in itertools.count())

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        """Like `collective.failing_together`, with the timeout of the training group."""
        return self._barrier.after() if self._barrier else contextlib.nullcontext()

    def join(self) -> None:
        """Wait for all the ranks, so that a missing rank is noticed before `IO_TIMEOUT`."""
        with self.failing_together():
            pass

    def connect(self) -> None:
        """Create the gloo group, which is collective, unless a working group exists."""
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
                    f"interface on which the hosts reach each other, such as eth0. Cause: {error}"
                ) from error
        gloo.set_timeout(IO_TIMEOUT)
        self._gloo = gloo

    def disconnect(self) -> None:
        """Destroy the gloo group and its threads, unless the program has destroyed it already."""
        gloo, self._gloo = self._gloo, None
        if gloo is not None and dist.is_initialized():
            with contextlib.suppress(ValueError):
                dist.destroy_process_group(gloo)

    def agree(
        self, work: Callable[[], Result], decide: Callable[[list[Result]], Decision] | None = None
    ) -> Decision:
        """Run ``work`` on every rank. Return on every rank what ``decide`` returns on the first.

        Raises:
            RankFailed: On every rank, if either function has raised on any rank.
        """
        own_error = None

        def attempt(function: Callable[..., Any], *args: Any) -> Any:
            nonlocal own_error
            try:
                return function(*args)
            except BaseException as error:
                own_error = error
                return RankFailed(self.rank, _picklable(error))

        own_result, first_rank = attempt(work), self.ranks[0]
        results = [own_result] * len(self.ranks)
        self.communicate(dist.gather_object, own_result, None if self.rank else results, first_rank)
        outcome = [next((result for result in results if isinstance(result, RankFailed)), None)]
        if self.rank == 0 and decide and not outcome[0]:
            outcome[0] = attempt(decide, results)
        self.communicate(dist.broadcast_object_list, outcome, first_rank)
        if isinstance(outcome[0], RankFailed):
            if own_error is not None and not isinstance(own_error, Exception):
                raise own_error  # Ctrl-C or an exit keeps its traceback
            raise outcome[0] from own_error
        return cast(Decision, outcome[0])

    def communicate(self, collective: Callable[..., Any], *args: Any) -> None:
        """Call a collective of ``torch.distributed`` on the gloo group. One rank needs no call."""
        try:
            if self._barrier:
                collective(*args, group=self._gloo)
        except RuntimeError as error:
            self._gloo = None  # gloo stays broken after any error, so the next save reconnects
            raise CheckpointError(f"Probably a rank died or stopped answering: {error}.") from error


def _picklable(error: BaseException) -> BaseException:
    """Copy an error into a type that every rank can unpickle."""
    if isinstance(error, LowBitStateError):
        return type(error)(str(error))
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt()
    if isinstance(error, SystemExit):
        return SystemExit(error.code if isinstance(error.code, int | None) else str(error.code))
    return CheckpointError(f"{type(error).__name__}: {error}.")


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, CheckpointGroup] = weakref.WeakKeyDictionary()


@atexit.register
def _disconnect_all() -> None:
    """A gloo thread that frees a tensor while the interpreter shuts down aborts the process."""
    for group in _groups.values():
        group.disconnect()


def group_of(process_group: dist.ProcessGroup | None) -> CheckpointGroup:
    if not dist.is_initialized():
        return CheckpointGroup()
    given: Any = dist.group.WORLD if process_group is None else process_group
    if dist.get_rank(given) < 0:
        raise CheckpointError("This rank is not in the process_group, and must not make the call.")
    if given not in _groups:
        _groups[given] = CheckpointGroup(given)
    return _groups[given]
