"""Runs a function on real process groups, in ranks forked from a server that has imported torch.

Note [The pool of ranks]
Starting ranks and warming them up takes longer than most tests do. So under pytest, the ranks of
each world size and backend wait for the next call, with their process group and with the reference
runs that they have trained. They are replaced after any failure, and after a call that has left a
lasting change: see `support.isolation`.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support import rank_process, sim_gpu

_context = multiprocessing.get_context("forkserver")
_pool = None  # the waiting ranks of each world size and backend, within `pooling`


class RankDied(Exception):
    pass


def run_ranks(world_size, function, *args, backend=None, fresh=False, timeout=120, **kwargs):
    """Return what ``function`` returned on each rank. Fail as soon as any rank fails.

    Args:
        backend: By default, the backend of the device that the arguments name, directly or as the
            ``device`` of a setup or job. With ``"simccl"``, each rank has a simulated GPU.
        fresh: Use new processes, and end them afterwards. This is for a function that must find
            nothing patched, connected or allocated yet, or that changes its process for good.
        timeout: The seconds without an answer after which the ranks count as hanging.
    """
    backend = backend or _backend_for(tree_leaves((args, kwargs)), world_size)
    if sim_gpu.BACKEND in backend:
        require_sim_gpu()
    pool = None if fresh else _pool
    ranks = (pool or {}).pop((world_size, backend), None) or _Ranks(world_size, backend)
    try:
        return ranks.call(function, args, kwargs, timeout)
    finally:
        if pool is not None and ranks.are_reusable:
            ranks.pause()
            pool[world_size, backend] = ranks
        else:
            ranks.stop()


@contextlib.contextmanager
def pooling():
    """Within this block, `run_ranks` reuses ranks. See Note [The pool of ranks]."""
    global _pool
    outer, _pool = _pool, {}
    try:
        yield
    finally:
        for ranks in _pool.values():
            ranks.stop()
        _pool = outer


def require_sim_gpu():
    """Build the simulated GPU. Without a compiler, skip the test, or in CI fail it."""
    try:
        sim_gpu.build.library()
    except sim_gpu.build.CannotBuild as error:
        (pytest.fail if os.environ.get("REQUIRE_SIM_GPU") else pytest.skip)(str(error))


def _backend_for(arguments, world_size):
    named = [getattr(argument, "device", argument) for argument in arguments]
    devices = {name for name in named if isinstance(name, str)}
    if sim_gpu.DEVICE in devices:
        return sim_gpu.BACKEND
    # Over gloo, ranks can share a GPU.
    return "nccl" if "cuda" in devices and torch.cuda.device_count() >= world_size else "gloo"


def _ensure_fork_server():
    _context.set_forkserver_preload(["support.preload"])
    # Before Python 3.12.8, the server does not inherit `sys.path`.
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        forkserver.ensure_running()


class _Ranks:
    """The processes of one process group, each at the other end of a pipe."""

    def __init__(self, world_size, backend):
        _ensure_fork_server()
        self.are_reusable = True
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(world_size):
            pipe, far_end = _context.Pipe()
            group = (backend, f"file://{self._folder.name}/store", rank, world_size)
            process = _context.Process(target=rank_process.serve, args=(far_end, *group))
            process.start()
            far_end.close()
            self._pipes.append(pipe)
            self._processes.append(process)

    def call(self, function, args, kwargs, timeout):
        self.are_reusable = False
        self._signal(signal.SIGCONT)
        for pipe in self._pipes:
            rank_process.send(pipe, (function, args, kwargs))
        answers = self._collect(timeout)
        self.are_reusable = not any(answer.lasting_changes for answer in answers)
        return [answer.result for answer in answers]

    def pause(self):
        """Until the next call. Each gloo group has a thread that polls even while it is idle."""
        self._signal(signal.SIGSTOP)

    def stop(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._folder.cleanup()

    def _signal(self, number):
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def _collect(self, timeout):
        answers, failure = {}, None
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            # After a failure the others may be stuck, or one of them may be about to show as dead.
            ready = wait(waiting, 1 if failure else timeout)
            if failure and not ready:
                break
            assert ready, f"the ranks hang: no answer in {timeout} s"
            for pipe in ready:
                try:
                    answer = answers[pipe] = rank_process.receive(pipe)
                except (EOFError, ConnectionResetError):  # the others are then left to notice
                    answers[pipe] = None
                    continue
                if answer.error is not None and failure is None:
                    failure = f"rank {self._pipes.index(pipe)} failed:\n{answer.error}"
        if None in answers.values():
            raise RankDied(failure)
        assert failure is None, failure
        return [answers[pipe] for pipe in self._pipes]
