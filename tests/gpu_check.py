"""Runs the most telling GPU tests and the GPU benchmark against the clock, and writes a table.

It uses every visible GPU, and needs no network. `make gpu-check` runs it.
"""

import argparse
import collections
import contextlib
import fnmatch
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import conftest  # noqa: F401  It sets the environment before torch is imported.
import pytest
import torch

from support import sim_gpu

TESTS = Path(__file__).parent
BENCHMARK_SHARE = 1 / 3  # of the time

# In order of priority. Each test is a file and a pattern for its id.
CHECKS = {
    "Codecs against the libraries' kernels": ["tensors/test_codecs.py::test_decoding_matches*"],
    "Every optimizer in one process": [
        "optimizer/test_resume.py::test_every_optimizer_in_one_process*"
    ],
    "Stock routes": [
        "optimizer/test_resume.py::test_every_route[*-fsdp2]",
        "optimizer/test_resume.py::test_every_route[*-fsdp1]",
    ],
    "Packed checkpoints": [
        "packed/test_packed.py::test_every_layout[*-fsdp2-packed*]",
        "packed/test_packed.py::test_every_layout[*-fsdp1-flat-packed]",
    ],
    "Sparse moments with the compiled 4-bit step": [
        "optimizer/test_resume.py::test_sparse_moments*"
    ],
    "Pinned memory, threads and forks": [
        "packed/test_devices.py::test_a_snapshot_is_complete*",
        "packed/test_devices.py::test_forked_workers*",
        "packed/test_devices.py::test_threads_work*",
    ],
    "CPU offload": [
        "packed/test_packed.py::test_every_layout[*-fsdp1-offload-packed]",
        "packed/test_packed.py::test_every_layout[*-fsdp2-offload-packed]",
    ],
    "Frameworks": [
        "integrations/test_frameworks.py::test_an_exact_resume[*-accelerate-fsdp1-full]",
        "integrations/test_frameworks.py::test_an_exact_resume[*-Trainer-fsdp2-sharded]",
        "integrations/test_frameworks.py::test_an_exact_resume[*-Lightning-fsdp2-full]",
        "integrations/test_frameworks.py::test_an_exact_resume[*-Fabric-fsdp1-sharded]",
    ],
    "bitsandbytes: paging, and moving state": [
        "adapters/test_bitsandbytes.py::test_the_frameworks_leave_paged*[*-Lightning-ddp]",
        "adapters/test_bitsandbytes.py::test_state_keeps_its_meaning*AdEMAMix8bit]",
    ],
    "Device memory": ["tensors/test_memory.py::test_device_and_host_memory*bnb.AdamW8bit*"],
}


@dataclass
class Row:
    tests: int = 0
    outcomes: dict[str, str] = field(default_factory=dict)
    seconds: float = 0

    @property
    def has_passed(self):
        return self.tests > 0 and list(self.outcomes.values()) == ["passed"] * self.tests

    def cells(self):
        counts = collections.Counter(self.outcomes.values())
        counts["out of time"] = self.tests - len(self.outcomes)
        result = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
        return result or "not run", f"{self.seconds:.0f}"


class Checks:
    """A pytest plugin that selects the tests of some checks, and fills in a row for each check."""

    def __init__(self, titles, device):
        self.rows, self._row_of, self._device = {title: Row() for title in titles}, {}, device

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        chosen = []
        for title, patterns in CHECKS.items():
            found = [item for pattern in patterns for item in self._matching(pattern, items)]
            if row := self.rows.get(title):
                row.tests = len(found)
                self._row_of |= {item.nodeid: row for item in found}
                chosen += found
        items[:] = chosen

    def _matching(self, pattern, items):
        literal = f"tests/{pattern}".replace("[", "[[]")
        named = [item for item in items if fnmatch.fnmatchcase(item.nodeid, literal)]
        # Compiled steps, and tests that start no ranks, cannot use the simulated GPU.
        for device in ("sim", "cpu") if self._device == "sim" else ("cuda",):
            if found := [item for item in named if device in item.callspec.params.values()]:
                return found
        raise pytest.UsageError(f"No test on {self._device} matches {pattern!r}.")

    def pytest_runtest_logreport(self, report):
        row = self._row_of[report.nodeid]
        row.seconds += report.duration
        if report.when == "call" or not report.passed:
            row.outcomes[report.nodeid] = report.outcome


def run_tests(titles, device, seconds):
    """Return a row for each check. A test that is running when the time is up is interrupted."""
    checks = Checks(titles, device)
    files = {pattern.split("::")[0] for patterns in CHECKS.values() for pattern in patterns}
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    with contextlib.suppress(KeyboardInterrupt):
        options = ["-q", "--tb=short", "--disable-warnings"]
        pytest.main([*options, *(str(TESTS / file) for file in sorted(files))], [checks])
    signal.setitimer(signal.ITIMER_REAL, 0)
    return checks.rows


def run_benchmark(ranks, environment, args, seconds):
    """Return the benchmark's row and its tables, which are cut short if the time runs out."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command += [TESTS.parent / "benchmarks/run.py", "--only", "packed", "stall", "stock", "memory"]
    command += ["--shapes=transformer", "--match=^FSDP2(, sharded)?$", "--repeats=1"]
    row, start = Row(tests=1), time.monotonic()
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        command += [f"--millions={args.millions}", f"--folder={folder}"]
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        try:
            output, _ = process.communicate(timeout=seconds)
            row.outcomes["benchmark"] = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            process.terminate()  # which torchrun passes on to the ranks
            output, _ = process.communicate()
    row.seconds = time.monotonic() - start
    return row, [line for line in output.splitlines() if line.startswith(("|", "#")) or not line]


def report(hardware, rows, tables):
    libraries = ("torch", "torchao", "bitsandbytes", "accelerate", "transformers", "lightning")
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    lines = ["# GPU check", "", f"On {hardware}, with {versions}.", ""]
    cells = [("check", "result", "s"), ["---"] * 3]
    cells += [(title, *row.cells()) for title, row in rows.items()]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in cells), *tables, ""])


def main():
    start, titles = time.monotonic(), [*CHECKS, "Benchmark"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="use two simulated GPUs")
    parser.add_argument("--only", default="", help="only the checks with this in their title")
    parser.add_argument("--seconds", type=float, default=500, help="when to stop")
    parser.add_argument("--millions", type=int, default=300, help="the benchmark's parameters")
    parser.add_argument("--folder", type=Path, default=Path("checkpoints"), help="for its files")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    args = parser.parse_args()
    if not (titles := [title for title in titles if args.only in title]):
        parser.error(f"no check has {args.only!r} in its title")

    if args.simulate:
        device, gpus, hardware, environment = "sim", 2, "two simulated GPUs", sim_gpu.environment()
    elif gpus := torch.cuda.device_count():
        device, hardware = "cuda", f"{gpus} x {torch.cuda.get_device_name()}"
        paths = filter(None, (str(TESTS), os.environ.get("PYTHONPATH")))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    else:
        parser.error("torch finds no CUDA GPU. To try the check itself, pass --simulate.")

    def seconds_left(reserved=0):
        return max(start + args.seconds * (1 - reserved) - time.monotonic(), 0.01)

    rows, tables = {}, []
    if tested := [title for title in titles if title in CHECKS]:
        rows = run_tests(tested, device, seconds_left(BENCHMARK_SHARE * ("Benchmark" in titles)))
    if "Benchmark" in titles:
        rows["Benchmark"], tables = run_benchmark(gpus, environment, args, seconds_left())
    args.output.write_text(text := report(hardware, rows, tables))
    print(f"\n{text}\nWrote {args.output} after {time.monotonic() - start:.0f} s.")
    return 0 if all(row.has_passed for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
