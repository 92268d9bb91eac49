"""The group on which checkpoints are coordinated, and the one save that may be in flight."""

import atexit
import concurrent.futures
import contextlib
import logging
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from fsdp_lowbit_state.collective import failing_together
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed import threads
from fsdp_lowbit_state.patching import Patch, replaced

_logger = logging.getLogger(__name__)


class Team(NamedTuple):
    """The ranks that save or load together."""

    group: dist.ProcessGroup | None  # our own, over gloo. None if this process is alone.
    ranks: list[int]  # global
    rank: int


_teams: weakref.WeakKeyDictionary[dist.ProcessGroup, Team] = weakref.WeakKeyDictionary()


def team_of(process_group: dist.ProcessGroup | None) -> Team:
    """Collective on first use. Our group runs on the CPU, and never crosses training's messages."""
    if not dist.is_initialized():
        return Team(None, [0], 0)
    given: Any = dist.group.WORLD if process_group is None else process_group
    if dist.get_rank(given) < 0:
        raise CheckpointError("This rank is not in the process_group, and must not make the call.")
    if given not in _teams:
        ranks, own = sorted(dist.get_process_group_ranks(given)), None
        if len(ranks) > 1:
            # There is no public way to ask a group for its timeout.
            timeout = given._get_backend(given._device_types[0]).options._timeout
            # torch names a group by counting the groups so far, which differs between ranks.
            name = f"{given.group_name}-packed"
            with replaced(dist.distributed_c10d, "_process_group_name", lambda *_, **__: name):
                own = dist.new_group(ranks, timeout, "gloo", use_local_synchronization=True)
        _teams[given] = Team(own, ranks, ranks.index(dist.get_rank()))
    return _teams[given]


class _Save(concurrent.futures.Future[None]):
    """Knows whether anyone has looked at how it ended."""

    was_seen = False

    def __init__(self, team: Team, work: Callable[[], None]) -> None:
        super().__init__()
        self.team = team
        self.error: BaseException | None = None
        self.set_running_or_notify_cancel()
        threads.start(lambda: self._run(work))

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            _logger.error("A background save failed: %s", error)
            self.error = error
            self.set_exception(error)
        else:
            self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_seen = True
        return error


_in_flight: _Save | None = None


def start(team: Team, work: Callable[[], None]) -> concurrent.futures.Future[None]:
    global _in_flight
    _BEFORE_DESTROYING.apply()
    _in_flight = _Save(team, work)
    return _in_flight


def wait() -> None:
    if _in_flight is not None:
        concurrent.futures.wait([_in_flight])


def finish(team: Team | None = None) -> None:
    """Wait for the save in flight. If it failed and a rank has not seen that, raise on all."""
    global _in_flight
    wait()
    save, _in_flight = _in_flight, None
    if save is None or save.error is None:
        return
    is_shared = save.team == team and save.team.group is not None
    with failing_together(save.team.group) if is_shared else contextlib.nullcontext():
        if not save.was_seen:
            raise CheckpointError(f"The previous async_save failed: {save.error}") from save.error


def _wait_and_shut_down(original: Callable[..., None], group: dist.ProcessGroup) -> None:
    wait()  # or `destroy_process_group` would take the group from under a program's last save
    original(group)


_BEFORE_DESTROYING = Patch(dist.ProcessGroup, "shutdown", _wait_and_shut_down)


@atexit.register
def _at_exit() -> None:
    _teams.clear()  # a gloo group that outlives the interpreter can abort the process
    try:
        finish()
    except CheckpointError as error:
        print(f"CheckpointError: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # raising from here would leave the exit status at 0
