"""Threads for reading, writing and hashing, all of which release the GIL."""

import collections
import concurrent.futures
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from fsdp_lowbit_state.runtime import devices

T = TypeVar("T")

MAX_THREADS = 8
CORES = min(os.cpu_count() or 1, MAX_THREADS)
_MIN_FILE_BYTES = 1 << 26


def start(work: Callable[[], None]) -> threading.Thread:
    """Start a thread on the caller's GPU. The interpreter waits for the thread before exiting."""
    device = torch.accelerator.current_device_index() if devices.is_in_use() else None

    def run() -> None:
        if device is not None:
            torch.accelerator.set_device_index(device)
        work()

    thread = threading.Thread(target=run, daemon=False)
    thread.start()
    return thread


def run_all(tasks: Sequence[Callable[[], T]], threads: int = MAX_THREADS) -> list[T]:
    """Return what each task returns, or raise the first error once all threads have stopped.

    ``ThreadPoolExecutor`` would refuse the tasks of a background save that outlasts the program.
    """
    results: list[Any] = [None] * len(tasks)
    errors: list[BaseException] = []
    pending = enumerate(tasks)  # shared by the threads, so that each task is taken once

    def work() -> None:
        for index, task in pending:
            if errors:
                return
            try:
                results[index] = task()
            except BaseException as error:
                errors.append(error)

    helpers = [start(work) for _ in range(min(threads, MAX_THREADS, len(tasks)) - 1)]
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results


def ahead(work: Callable[[Any], T], jobs: Iterable[Any]) -> Iterator[T]:
    """Like ``map``, but compute the next few results while the caller uses the current result."""
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        pending: collections.deque[concurrent.futures.Future[T]] = collections.deque()
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > CORES:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def balance_by_size(sizes: Mapping[T, int]) -> list[list[T]]:
    """Divide items among files of about equal size. Several files are written faster than one."""
    count = min(max(sum(sizes.values()) // _MIN_FILE_BYTES, 1), MAX_THREADS)
    parts: list[list[T]] = [[] for _ in range(count)]
    loads = [0] * count
    for item in sorted(sizes, key=lambda item: -sizes[item]):
        lightest = loads.index(min(loads))
        parts[lightest].append(item)
        loads[lightest] += sizes[item]
    return parts
