"""The one save that may be in flight."""

import atexit
import concurrent.futures
import contextlib
import logging
import os
import sys
from collections.abc import Callable

import torch.distributed as dist

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed import threads
from fsdp_lowbit_state.packed.group import CheckpointGroup
from fsdp_lowbit_state.patching import Patch

_logger = logging.getLogger(__name__)


class _Save(concurrent.futures.Future[None]):
    """Knows whether anyone has looked at how it ended."""

    was_seen = False

    def __init__(self, group: CheckpointGroup, work: Callable[[], None]) -> None:
        super().__init__()
        self.group = group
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


def start(group: CheckpointGroup, work: Callable[[], None]) -> _Save:
    global _in_flight
    _BEFORE_DESTROYING.apply()
    _in_flight = _Save(group, work)
    return _in_flight


def wait() -> None:
    if _in_flight is not None:
        concurrent.futures.wait([_in_flight])


def finish(group: CheckpointGroup | None = None) -> None:
    """Wait for the save in flight. If it failed and a rank has not seen that, raise on all."""
    global _in_flight
    wait()
    save, _in_flight = _in_flight, None
    if save is None or save.error is None:
        return
    with save.group.failing_together() if save.group is group else contextlib.nullcontext():
        if not save.was_seen:
            raise CheckpointError(f"The previous async_save failed: {save.error}") from save.error


def _wait_and_shut_down(original: Callable[..., None], group: dist.ProcessGroup) -> None:
    wait()  # or `destroy_process_group` would take the group from under a program's last save
    original(group)


_BEFORE_DESTROYING = Patch(dist.ProcessGroup, "shutdown", _wait_and_shut_down)


@atexit.register
def _at_exit() -> None:
    try:
        finish()
    except CheckpointError as error:
        print(f"CheckpointError: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # raising from here would leave the exit status at 0
