"""Holds signals back while the ranks work together, so that none leaves the others halfway."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = tuple(signal.valid_signals())


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Run Python's signal handlers after the block. A second Ctrl-C interrupts it at once."""
    if threading.current_thread() is not threading.main_thread():  # the only one that runs them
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
