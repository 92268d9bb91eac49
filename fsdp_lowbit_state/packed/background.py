"""Runs one save at a time in the background, and makes sure that its error is not missed."""

import atexit
import concurrent.futures
import contextlib
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.group import CheckpointGroup
from fsdp_lowbit_state.packed.snapshot import Snapshot
from fsdp_lowbit_state.runtime import threads

_logger = logging.getLogger(__name__)


class _Save(concurrent.futures.Future[None]):
    """A save in a background thread. ``was_seen`` tells whether the user has read its outcome."""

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


class BackgroundSaver:
    """Owns the save in flight, and the host memory that holds its copy of the state."""

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self._in_flight: _Save | None = None

    def start(self, group: CheckpointGroup, work: Callable[[], None]) -> _Save:
        upstream.BACKGROUND.install()
        self._in_flight = _Save(group, work)
        return self._in_flight

    def wait(self) -> None:
        concurrent.futures.wait([self._in_flight] if self._in_flight else [])

    def finish(self, group: CheckpointGroup | None = None) -> None:
        """Wait for the save in flight. Raise its error on every rank if any rank has missed it."""
        self.wait()
        save, self._in_flight = self._in_flight, None
        if save is None or save.error is None:
            return
        with save.group.failing_together() if save.group is group else contextlib.nullcontext():
            if not save.was_seen:
                message = f"The previous async_save failed: {save.error}"
                raise CheckpointError(message) from save.error


default_saver = BackgroundSaver()
wait_for_saves = default_saver.wait


@upstream.shut_down_group.patch
def _wait_and_shut_down(original: Callable[..., None], *args: Any) -> None:
    wait_for_saves()  # a program's last save may still need the group
    original(*args)


@atexit.register
def _at_exit() -> None:
    try:
        default_saver.finish()
    except CheckpointError as error:
        print(f"CheckpointError: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # raising from here would leave the exit status at 0
