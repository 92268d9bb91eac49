"""The one check that defines an exact resume."""

import copy
import functools

import torch
import torch.distributed as dist

from support.optimizers import allocation, holds_codes, is_low_bit
from support.routes import ROUTES
from support.training import Model, Run

STEPS = 6


def check_resume(setup, route, folder, *, at=3, compiled=False):
    """A run that saves, and a new one that loads, both end bit for bit as one that did neither."""
    if compiled:
        torch.compiler.set_stance("default")
    expected = _unbroken(setup, compiled)

    saving = Run(setup).train(at)
    allocated, schedule = allocation(saving.optimizer), copy.deepcopy(saving.scheduler.state_dict())
    future = ROUTES[route].save(saving, folder)
    saving.train(STEPS - at)
    if future is not None:
        future.result()
    assert torch.equal(saving.weights(), expected), "saving changed the run"

    resumed = Run(setup, seed=1)
    ROUTES[route].load(resumed, folder)
    resumed.scheduler.load_state_dict(schedule)
    assert allocation(resumed.optimizer) == allocated
    resumed.train(STEPS - at)
    assert torch.equal(resumed.weights(), expected), "the resume is not exact"
    if setup.device != "cpu":
        assert_other_gpus_are_untouched()


def assert_other_gpus_are_untouched():
    """Any allocation there would cost another rank the memory of a CUDA context."""
    others = {*range(torch.accelerator.device_count())} - {torch.accelerator.current_device_index()}
    assert not any(map(torch.accelerator.max_memory_allocated, others)), "it used another GPU"


@functools.cache
def _unbroken(setup, compiled):
    """The weights of a run that never saves, which is really sharded and really quantized."""
    run = Run(setup).train(STEPS)
    assert run.weights().isfinite().all()
    if run.setup.layout.startswith("fsdp") and dist.get_world_size() > 1:
        assert len(run.weights()) < 0.6 * sum(p.numel() for p in Model().parameters())
    has_codes = [holds_codes(run.optimizer)]
    if dist.is_initialized():
        has_codes *= dist.get_world_size()
        dist.all_gather_object(has_codes, has_codes[0])
    assert any(has_codes) == is_low_bit(run.setup.optimizer)
    return run.weights()


def check_each(setups, route, folder, **options):
    for index, setup in enumerate(setups):
        (folder / str(index)).mkdir(parents=True, exist_ok=True)
        try:
            check_resume(setup, route, folder / str(index), **options)
        except AssertionError as error:
            raise AssertionError(setup, route) from error
