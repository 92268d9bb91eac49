"""Postpones signal handlers and garbage collection during a save or a load."""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = tuple(signal.valid_signals())


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Delay Python's signal handlers, so that no rank leaves the others halfway through a block.

    A second Ctrl-C interrupts the block at once.
    """
    if threading.current_thread() is not threading.main_thread():  # no other thread runs handlers
        yield
        return
    handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    pending: dict[int, Any] = {}

    def defer(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in pending:
            handlers[signal.SIGINT](number, pending.pop(number))
        else:
            pending[number] = frame

    for number in handlers:
        signal.signal(number, defer)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)
        for number in handlers.keys() & pending:
            handlers[number](number, pending[number])


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Disable garbage collection. Our many small objects would trigger a full pass of 0.2 s."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
