"""Raises one rank's error on the other ranks, which would otherwise hang in a collective.

Note [Errors travel through the store]
When a block fails on one rank, the other ranks may be waiting in a collective inside that block. If
the failed rank reported its error with another collective, the two collectives would be paired up,
and the job would abort or hang. So errors are exchanged through the group's key-value store.
"""

import contextlib
import datetime
import itertools
import json
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import InvalidStateError, LowBitStateError

_logger = logging.getLogger(__name__)

_GRACE_SECONDS = 10.0  # how long a failed rank waits for the other ranks to read its error
_OUTCOME, _SUCCEEDED, _INFORMED = _KEYS = ("outcome", "succeeded", "informed")


class ErrorBarrier:
    """A barrier that raises on every rank of a group if any rank has failed.

    Args:
        name: Distinguishes this barrier from those that other threads use on the same group.
    """

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self._store = group.get_group_store()
        self._rank, self._size, self._timeout = dist.get_rank(), group.size(), timeout_of(group)
        self._is_first = dist.get_rank(group) == 0
        self._prefixes = (f"fsdp_lowbit_state/{name}/{number}" for number in itertools.count())
        self._failures = 0

    @contextlib.contextmanager
    def after(self) -> Iterator[None]:
        """Run a block, and then wait for the other ranks."""
        failures_before = self._failures
        try:
            yield
        except BaseException as error:
            if self._failures == failures_before:  # otherwise a nested block has reported it
                self._report(error)
            raise
        if first_error := self._exchange(None):
            raise first_error

    def _report(self, error: BaseException) -> None:
        cause = f"{type(error).__name__}: {error}"
        error_type = InvalidStateError if isinstance(error, InvalidStateError) else LowBitStateError
        try:
            first_error = self._exchange(error_type(f"Rank {self._rank} failed with {cause}"))
        except dist.DistError:  # the store's host has exited, which must not hide `error`
            return
        # A collective raises these types when another rank has failed, so show that rank's error.
        may_be_a_symptom = type(error) is RuntimeError or isinstance(error, dist.DistError)
        if may_be_a_symptom and first_error and not str(first_error).endswith(cause):
            raise first_error from error

    def _exchange(self, own_error: LowBitStateError | None) -> LowBitStateError | None:
        """Return the first error of any rank, or None once all the ranks have succeeded."""
        store = dist.PrefixStore(next(self._prefixes), self._store)

        def publish(error: LowBitStateError | None) -> None:
            outcome = error and (str(error), isinstance(error, InvalidStateError))
            store.compare_set(_OUTCOME, "", json.dumps(outcome))  # only the first call has effect

        if own_error or store.add(_SUCCEEDED, 1) == self._size:
            publish(own_error)
        if not _poll(lambda: store.check([_OUTCOME]), self._timeout.total_seconds()):
            waited = f"Rank {self._rank} waited for {self._timeout}, but a rank died or is missing."
            publish(LowBitStateError(f"{waited} Every rank must make this call."))
        outcome = json.loads(store.get(_OUTCOME))
        store.add(_INFORMED, 1)

        # The first rank may be the store's host, and a launcher stops all ranks when one exits.
        if self._is_first or own_error:
            all_know = _poll(lambda: store.add(_INFORMED, 0) == self._size, _GRACE_SECONDS)
            if own_error and not all_know:
                _logger.error("%s. Other ranks may be waiting for it in a collective.", own_error)
            if outcome is None and all_know:
                for key in _KEYS:
                    store.delete_key(key)
        if outcome is None:
            return None
        self._failures += 1
        message, is_invalid_state = outcome
        return InvalidStateError(message) if is_invalid_state else LowBitStateError(message)


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Return False on a timeout. The store's own ``wait`` would block other threads and Ctrl-C."""
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(max(waited / 8, 1e-4), 0.1))
    return True


def timeout_of(group: Any) -> datetime.timedelta:
    upstream.GROUPS.require()
    return group._get_backend(group._device_types[0]).options._timeout


_barriers: weakref.WeakKeyDictionary[dist.ProcessGroup, ErrorBarrier] = weakref.WeakKeyDictionary()


def failing_together(
    group: dist.ProcessGroup | None = None,
) -> contextlib.AbstractContextManager[None]:
    """If a block raises on any rank, raise on every rank. The block may contain collectives."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return contextlib.nullcontext()
    given: Any = dist.group.WORLD if group is None else group
    if given not in _barriers:
        _barriers[given] = ErrorBarrier(given, "blocks")
    return _barriers[given].after()
