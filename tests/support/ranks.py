"""Runs a function on real process groups, in ranks forked from a server that has imported torch."""

import datetime
import gc
import io
import multiprocessing
import os
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from support import sim_gpu
from support.paging import use_stand_in_allocator

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "bitsandbytes",
        "datasets",
        "fsdp_lowbit_state.checkpointable",
        "fsdp_lowbit_state.packed.api",
        "fsdp_lowbit_state.tools",
        "lightning",
        "peft",
        "pytest",
        "torch._dynamo",
        "torch._inductor.compile_fx",
        "torch.distributed.tensor.parallel",
        "torchao.optim",
        "transformers.models.llama.modeling_llama",
        "transformers.trainer",
        "trl.trainer.dpo_trainer",
        "trl.trainer.sft_trainer",
    ]
)


class RankDied(Exception):
    pass


def run_ranks(world_size, function, *args, backend=None, timeout=30, **kwargs):
    """Return what ``function`` returned on each rank. Fail as soon as any rank fails.

    Args:
        backend: By default, the backend of the device that the arguments name, directly or as the
            ``device`` of a setup or job. With ``"simccl"``, each rank has a simulated GPU.
    """
    backend = backend or _backend_for(tree_leaves((args, kwargs)), world_size)
    if sim_gpu.BACKEND in backend:
        require_sim_gpu()
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        for rank in range(world_size):
            receiver, sender = _context.Pipe(duplex=False)
            group = (backend, f"file://{folder}/store", rank, world_size, timeout)
            process = _context.Process(target=_main, args=(sender, group, function, args, kwargs))
            process.start()
            sender.close()
            pipes.append(receiver)
            processes.append(process)
        try:
            return _collect(pipes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _backend_for(arguments, world_size):
    named = [getattr(argument, "device", argument) for argument in arguments]
    devices = {name for name in named if isinstance(name, str)}
    if sim_gpu.DEVICE in devices:
        return sim_gpu.BACKEND
    # Over gloo, ranks can share a GPU.
    return "nccl" if "cuda" in devices and torch.cuda.device_count() >= world_size else "gloo"


def require_sim_gpu():
    """Build the simulated GPU. Without a compiler, skip the test, or in CI fail it."""
    try:
        sim_gpu.build.library()
    except sim_gpu.build.CannotBuild as error:
        (pytest.fail if os.environ.get("REQUIRE_SIM_GPU") else pytest.skip)(str(error))


def _collect(pipes, timeout):
    results, failure = {}, None
    while len(results) < len(pipes):
        # After a failure the others may be stuck, or one of them may be about to show as dead.
        ready = wait([pipe for pipe in pipes if pipe not in results], 1 if failure else timeout)
        if failure and not ready:
            break
        assert ready, f"the ranks hang: no answer in {timeout} s"
        for pipe in ready:
            try:
                error, result = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
            except EOFError:  # the others are then left to notice
                results[pipe] = None
                continue
            results[pipe] = [result]
            if error is not None and failure is None:
                failure = f"rank {pipes.index(pipe)} failed:\n{error}"
    if None in results.values():
        raise RankDied(failure)
    assert failure is None, failure
    return [results[pipe][0] for pipe in pipes]


def _readable(tensor):
    """The process that runs the test has no simulated GPU."""
    return tensor.cpu() if tensor.device.type == sim_gpu.DEVICE else tensor


def _main(sender, group, function, args, kwargs):
    backend, store, rank, world_size, timeout = group
    gc.freeze()  # or each collection would walk through, and so copy, all that the server imported
    warnings.simplefilter("ignore", FutureWarning)  # FSDP1 and its API are deprecated
    torch.compiler.set_stance("force_eager")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    answer = io.BytesIO()
    try:
        if sim_gpu.BACKEND in backend:
            sim_gpu.install()
        if torch.accelerator.is_available():
            torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
        use_stand_in_allocator(setattr, on_cpu=False)
        dist.init_process_group(
            backend, store, datetime.timedelta(seconds=timeout), world_size, rank
        )
        result = function(*args, **kwargs)
        dist.barrier()
        torch.save((None, tree_map_only(torch.Tensor, _readable, result)), answer)
    except BaseException:  # DCP's CheckpointException and pytest's failures are no Exceptions
        torch.save((traceback.format_exc(), None), answer)
    sender.send_bytes(answer.getvalue())
    # Leaving would break the others' connections, and hide the first error behind theirs.
    multiprocessing.parent_process().join()
