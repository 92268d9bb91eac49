"""What each rank of `run_ranks` does: it joins the process group, and answers calls."""

import contextlib
import datetime
import io
import multiprocessing
import os
import signal
import traceback
import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from support import isolation, sim_gpu
from support.paging import use_stand_in_allocator

# The test's own process ends a hang, after the timeout of the call.
_GROUP_TIMEOUT = datetime.timedelta(hours=1)


class Answer(NamedTuple):
    result: Any = None
    error: str | None = None
    lasting_changes: tuple[str, ...] = ()


def send(pipe, message):
    torch.save(message, file := io.BytesIO())
    pipe.send_bytes(file.getvalue())


def receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


def serve(pipe, backend, store, rank, world_size):
    # A paused rank gets SIGHUP when the shell that started the tests in the background exits.
    signal.signal(signal.SIGHUP, lambda *args: None)
    try:
        _join(backend, store, rank, world_size)
        while pipe.poll(None):
            send(pipe, _answer(*receive(pipe)))
    except BaseException:  # DCP's CheckpointException and pytest's failures are no Exceptions
        with contextlib.suppress(BrokenPipeError):  # the test's process has gone
            send(pipe, Answer(error=traceback.format_exc()))
    # Leaving would break the others' connections, and hide the first error behind theirs.
    multiprocessing.parent_process().join()


def _join(backend, store, rank, world_size):
    warnings.simplefilter("ignore", FutureWarning)  # FSDP1 and its API are deprecated
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    if sim_gpu.BACKEND in backend:
        sim_gpu.install()
    if torch.accelerator.is_available():
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    dist.init_process_group(backend, store, _GROUP_TIMEOUT, world_size, rank)


def _answer(function, args, kwargs):
    use_stand_in_allocator(setattr, on_cpu=False)
    with isolation.undoing_changes():
        before = isolation.ProcessState()
        result = function(*args, **kwargs)
        dist.barrier()
        result = tree_map_only(torch.Tensor, _readable, result)
    return Answer(result, lasting_changes=before.changes())


def _readable(tensor):
    """The process that runs the test has no simulated GPU."""
    return tensor.cpu() if tensor.device.type == sim_gpu.DEVICE else tensor
