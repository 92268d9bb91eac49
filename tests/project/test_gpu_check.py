"""`make gpu-check` finds its tests, and its table and exit status say what happened."""

import subprocess
import sys

import gpu_check
import pytest

from support.ranks import require_sim_gpu


@pytest.mark.slow
def test_a_check_on_the_simulated_gpu(tmp_path):
    """Whichever check is run, the patterns of all the checks must match tests."""
    require_sim_gpu()
    options = ["--simulate", "--only=Pinned", f"--output={tmp_path / 'table.md'}"]
    subprocess.run([sys.executable, gpu_check.__file__, *options], check=True)
    assert "| Pinned memory, threads and forks | 4 passed |" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize(
    ("tests", "outcomes", "result"),
    [
        (2, {"a": "passed"}, "1 passed, 1 out of time"),
        (2, {"a": "passed", "b": "failed"}, "1 passed, 1 failed"),
        (1, {"a": "skipped"}, "1 skipped"),
        (0, {}, "not run"),
    ],
)
def test_a_check_passes_only_if_all_its_tests_have(tests, outcomes, result):
    row = gpu_check.Row(tests, outcomes)
    assert not row.has_passed
    assert row.cells()[0] == result
