import contextlib
import gc
import os
import tempfile

# Set before torch is imported, here and in the ranks that inherit them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the seeded tests at full size")
    parser.addoption("--fresh-ranks", action="store_true", help="never reuse a rank's process")


def pytest_configure(config):
    """Hypothesis draws the same examples in every run, and leaves no files behind."""
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    hypothesis.configuration.set_hypothesis_home_dir(cache.name)
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=1000 if config.getoption("--thorough") else 100,
        suppress_health_check=[
            hypothesis.HealthCheck.function_scoped_fixture,  # ours are settings, and hold no state
            hypothesis.HealthCheck.too_slow,
        ],
    )
    hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    from support.optimizers import CANNOT_STEP
    from support.sampling import mark_slow_cases

    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = {value for value in values if isinstance(value, str)}
        for name in names & CANNOT_STEP.keys():
            item.add_marker(pytest.mark.skip(reason=f"{name}: {CANNOT_STEP[name]}"))
        if "cpu" in names and names & {"fsdp1-offload", "fsdp1-flat-offload"}:
            reason = "FSDP1 pins the parameters that it offloads, which takes a GPU"
            item.add_marker(pytest.mark.skip(reason=reason))
    mark_slow_cases(items)


def pytest_collection_finish(session):
    gc.freeze()  # or each full collection would walk through all that the tests have imported
    session.config.add_cleanup(gc.unfreeze)  # or Triton would report them as leaks at exit


@pytest.fixture(scope="session", autouse=True)
def _pool_of_ranks(pytestconfig):
    from support.ranks import pooling

    # On a real GPU, each waiting rank would hold the memory of a CUDA context.
    is_off = pytestconfig.getoption("--fresh-ranks") or torch.cuda.is_available()
    with contextlib.nullcontext() if is_off else pooling():
        yield


@pytest.fixture(autouse=True)
def _eager():
    """torchao would compile its step for each shape. Tests of compiled steps switch this back."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(autouse=True)
def _no_bitsandbytes_overrides():
    """They are global, and go by a parameter's position in any optimizer."""
    from bitsandbytes.optim import GlobalOptimManager

    GlobalOptimManager.get_instance().initialize()


@pytest.fixture(autouse=True)
def _no_managed_memory(monkeypatch):
    """Some GPU hosts cannot provide it, and bitsandbytes then ends the process."""
    from support.paging import use_stand_in_allocator

    use_stand_in_allocator(monkeypatch.setattr, on_cpu=False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    """For `run_ranks`, since the simulated GPU exists only in ranks."""
    return request.param


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda", marks=pytest.mark.cuda)])
def rank_device(request):
    """Every device that `run_ranks` offers."""
    return request.param
