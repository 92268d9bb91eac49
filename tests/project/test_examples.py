"""The examples and the demo run as the docs say."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from support import old_bitsandbytes, sim_gpu
from support.ranks import require_sim_gpu
from support.sampling import slow

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = sorted({path.name for path in EXAMPLES.glob("*.py")} - {"demo.py"})
WATCHER = Path(__file__).parents[1] / "watch_script.py"


def output_of(device, *command):
    if device == "sim":
        require_sim_gpu()
    environment = sim_gpu.environment() if device == "sim" else old_bitsandbytes.environment()
    environment |= {"TORCHDYNAMO_DISABLE": "1"}
    if device == "cpu":
        environment |= {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def run_example(script, device, ranks, checkpoint):
    """Return the script's output, and each rank's record of its optimizer."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher += [f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as records:
        output = output_of(device, *launcher, WATCHER, records, EXAMPLES / script, checkpoint)
        return output, [torch.load(f"{records}/{rank}.pt") for rank in range(ranks)]


def check_resume(script, first_device, second_device, checkpoint):
    """One rank trains and saves. Two ranks must then start from just what it ended with."""
    output, (first_run,) = run_example(script, first_device, 1, checkpoint)
    assert "steps 0 to 10" in output
    output, second_run = run_example(script, second_device, 2, checkpoint)
    assert "steps 10 to 20" in output

    starts = [record["start"] for record in second_run]
    for saved, *shards in zip(first_run["end"], *starts, strict=True):
        assert saved["step"] == 10
        assert_restored(saved, [shard for shard in shards if len(shard["weight"])])


def assert_restored(saved, shards):
    """Exactly, since the examples' shards consist of whole blocks."""
    assert all(shard.keys() == saved.keys() for shard in shards), "the optimizer state was lost"
    for name, whole in saved.items():
        parts = [shard[name] for shard in shards]
        is_replicated = len(parts[0]) == len(whole)
        for restored in parts if is_replicated else [torch.cat(parts)]:
            assert torch.equal(restored, whole), f"the {name} is not the saved one"


# Each takes four new processes, which import their libraries.
@pytest.mark.parametrize("script", [x if x == "fsdp2.py" else slow(x) for x in SCRIPTS])
def test_an_example_resumes_on_another_device_and_number_of_ranks(script, tmp_path):
    if script == "with_trainer.py":  # under FSDP, Trainer reads other files than without
        check_resume(script, "cpu", "cpu", tmp_path / "checkpoint")
        check_resume(script, "sim", "sim", tmp_path / "fsdp")
    else:
        check_resume(script, "cpu", "sim", tmp_path / "checkpoint")


@pytest.mark.slow
def test_the_demo(gpu):
    first, *lines = output_of(gpu, EXAMPLES / "demo.py", "--steps", 10).splitlines()
    assert f"on {gpu}," in first
    assert any("on 2 ranks" in line and "bit for bit" in line for line in lines)
