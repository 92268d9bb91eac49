"""Megatron-Core's own save and resume, with and without `enable()`."""

import sys
from unittest import mock

import pytest
import torch

import fsdp_lowbit_state
from fsdp_lowbit_state import InvalidStateError, LowBitStateError, tools
from support.megatron import Job
from support.ranks import run_ranks


def precision_aware(moments, remainders):
    return {
        "use_precision_aware_optimizer": True,
        "exp_avg_dtype": moments,
        "exp_avg_sq_dtype": moments,
        "store_param_remainders": remainders,
    }


BF16 = precision_aware(torch.bfloat16, remainders=False)
FP16 = precision_aware(torch.float16, remainders=False)
REMAINDERS = precision_aware(torch.bfloat16, remainders=True)
NO_DTYPE = (AttributeError, "'bool' object has no attribute 'dtype'")
# The layout, the job's options, and how Megatron fails by itself.
RESUMES = [
    ("dp_reshardable", BF16, NO_DTYPE),
    ("dp_reshardable", FP16, NO_DTYPE),
    ("dp_reshardable", REMAINDERS, NO_DTYPE),
    ("dp_reshardable", {}, None),
    ("fully_reshardable", FP16, None),
    ("fully_reshardable", REMAINDERS, (AssertionError, None)),
]


def state_of(job):
    adam = job.distributed.optimizer
    shards = [shard for group in adam.param_groups for shard in group["params"]]
    return {
        "weights": list(job.model.parameters()),
        "shards": shards,
        "state": [adam.state[shard] for shard in shards],
        "scales": [adam._scales.get(shard, {}) for shard in shards],
        "steps": [group["step"] for group in adam.param_groups],
    }


def assert_identical(job, other):
    torch.testing.assert_close(state_of(job), state_of(other), rtol=0, atol=0)


def saved(folder, layout, options):
    job = Job(**options)
    job.train(range(3))
    job.save(folder, layout)
    return job


def resumed(folder, layout, options):
    job = Job(seed=1, **options)
    job.resume(folder, layout)
    return job


def check_resume(folder, layout, options, failure):
    fsdp_lowbit_state.disable()
    job = saved(folder, layout, options)
    if failure:
        with pytest.raises(failure[0], match=failure[1]):
            resumed(folder, layout, options)

    with mock.patch.dict(sys.modules, accelerate=None):
        fsdp_lowbit_state.enable()
    assert_identical(other := resumed(folder, layout, options), job)
    job.train(range(3, 6))
    other.train(range(3, 6))
    assert_identical(other, job)


def check_masters_of_the_other_kind_are_refused(folder):
    for name, layout, written, read, found in [
        ("a", "fully_reshardable", BF16, REMAINDERS, "whole master weights"),
        ("b", "fully_reshardable", REMAINDERS, {}, "remainders"),
        ("c", "dp_reshardable", REMAINDERS, BF16, "remainders"),
        ("d", "dp_reshardable", BF16, REMAINDERS, "whole master weights"),
    ]:
        saved(folder / name, layout, written)
        with pytest.raises(InvalidStateError, match=f"The checkpoint holds {found}"):
            resumed(folder / name, layout, read)


def check_padded_buckets(folder):
    case = ("fully_reshardable", {"bucket_size": 400})
    fsdp_lowbit_state.disable()
    job = saved(folder / "stock", *case)
    with pytest.raises(AssertionError, match="not equal"):
        assert_identical(resumed(folder / "stock", *case), job)
    assert "do not match the model's" in tools.verify(folder / "stock").problems[0].what

    fsdp_lowbit_state.enable()
    with pytest.raises(InvalidStateError, match="elements out of place"):
        resumed(folder / "stock", *case)
    job.save(folder / "mended", case[0])
    assert_identical(resumed(folder / "mended", *case), job)
    fsdp_lowbit_state.disable()  # the files are Megatron's own
    assert_identical(resumed(folder / "mended", *case), job)
    assert tools.verify(folder / "mended").problems == []


def check_all(folder):
    for index, case in enumerate(RESUMES):
        check_resume(folder / str(index), *case)
    check_masters_of_the_other_kind_are_refused(folder)
    check_padded_buckets(folder)


def test_megatron_resumes_exactly_once_enabled(tmp_path):
    run_ranks(2, check_all, tmp_path, fresh=True)  # in one spawn: importing Megatron is slow


def test_enable_says_when_there_is_nothing_to_switch_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(LowBitStateError, match="nothing to switch on"):
        fsdp_lowbit_state.enable()
