"""Carries one rank's error to the others, which would otherwise wait for it in a collective.

Note [Errors travel through the store]
A block that fails on one rank may have collectives in it, in which the other ranks are waiting. If
the failed rank started a collective of its own to tell them, the two would be paired up, and the
job would abort or hang without the real error. So the ranks meet in the group's key-value store.
"""

import contextlib
import datetime
import itertools
import json
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.errors import InvalidStateError, LowBitStateError

_logger = logging.getLogger(__name__)

_GRACE_SECONDS = 10.0  # for which a failed rank waits until the others have read its error
_VERDICT, _SUCCEEDED, _INFORMED = _KEYS = ("verdict", "succeeded", "informed")


class _Failure(NamedTuple):
    rank: int
    text: str
    is_invalid_state: bool = False

    def as_error(self) -> LowBitStateError:
        return (InvalidStateError if self.is_invalid_state else LowBitStateError)(self.text)


class ErrorBarrier:
    """A barrier among the ranks of a group, which raises on all of them if one has failed.

    Args:
        name: Tells it from the group's other barriers, which other threads may be using.
    """

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self._store = group.get_group_store()
        self._rank, self._size, self._timeout = dist.get_rank(), group.size(), timeout_of(group)
        self._is_first = dist.get_rank(group) == 0
        self._prefixes = (f"fsdp_lowbit_state/{name}/{number}" for number in itertools.count())
        self._failures = 0

    @contextlib.contextmanager
    def after(self) -> Iterator[None]:
        """Run a block, and then meet the other ranks."""
        failures_before = self._failures
        try:
            yield
        except BaseException as error:
            if self._failures == failures_before:  # or else an inner block has told the others
                self._report(error)
            raise
        if (failure := self._meet(None)) is not None:
            raise failure.as_error()

    def wait(self) -> None:
        with self.after():
            pass

    def _report(self, error: BaseException) -> None:
        cause = f"{type(error).__name__}: {error}"
        text = f"Rank {self._rank} failed with {cause}"
        own = _Failure(self._rank, text, isinstance(error, InvalidStateError))
        try:
            first = self._meet(own) or own
        except dist.DistError:  # the store's host has gone, which must not hide this error
            return
        # These are what a collective raises when another rank has left it.
        may_be_a_symptom = type(error) is RuntimeError or isinstance(error, dist.DistError)
        if may_be_a_symptom and not first.text.endswith(cause):
            raise first.as_error() from error

    def _meet(self, own: _Failure | None) -> _Failure | None:
        """Return the first failure of any rank, or None once all the ranks have succeeded."""
        store = dist.PrefixStore(next(self._prefixes), self._store)

        def decide(verdict: _Failure | None) -> None:
            store.compare_set(_VERDICT, "", json.dumps(verdict))  # the first one stands

        if own is not None or store.add(_SUCCEEDED, 1) == self._size:
            decide(own)
        if not _poll(lambda: store.check([_VERDICT]), self._timeout.total_seconds()):
            waited = f"Rank {self._rank} waited for {self._timeout}, but a rank died or is missing."
            decide(_Failure(self._rank, f"{waited} Every rank must make this call."))
        verdict = json.loads(store.get(_VERDICT))
        self._failures += verdict is not None
        store.add(_INFORMED, 1)

        # The first rank may be the store's host, and a launcher stops all ranks when one exits.
        if self._is_first or own is not None:
            all_know = _poll(lambda: store.add(_INFORMED, 0) == self._size, _GRACE_SECONDS)
            if own is not None and not all_know:
                _logger.error("%s. Other ranks may be waiting for it in a collective.", own.text)
            if verdict is None and all_know:
                for key in _KEYS:
                    store.delete_key(key)
        return None if verdict is None else _Failure(*verdict)


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """The store's own ``wait`` would lock out other threads and Ctrl-C."""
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
    """If a block raises on any rank, raise on all. The block may have collectives in it."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return contextlib.nullcontext()
    given: Any = dist.group.WORLD if group is None else group
    if given not in _barriers:
        _barriers[given] = ErrorBarrier(given, "blocks")
    return _barriers[given].after()
