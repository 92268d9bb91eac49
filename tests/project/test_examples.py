"""The examples and the demo run as the docs say."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import old_bitsandbytes, sim_gpu
from support.ranks import require_sim_gpu

EXAMPLES = Path(__file__).parents[2] / "examples"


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


def torchrun(device, ranks, script, *args):
    # On a busy machine gloo's threads may still be tidying up at exit, which aborts the process.
    run_and_linger = (
        "import runpy, sys, time; del sys.argv[0]; runpy.run_path(sys.argv[0]); time.sleep(0.5)"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher += [f"--nproc-per-node={ranks}", "--no-python", sys.executable, "-c", run_and_linger]
    return output_of(device, *launcher, EXAMPLES / script, *args)


@pytest.mark.parametrize(
    "script", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"demo.py"})
)
def test_an_example_resumes_on_another_device_and_number_of_ranks(script, tmp_path):
    folder = tmp_path / "checkpoint"
    assert "steps 0 to 10" in torchrun("cpu", 1, script, folder)
    if script == "with_trainer.py":  # under FSDP, Trainer reads other files than without
        assert "steps 10 to 20" in torchrun("cpu", 2, script, folder)
        assert "steps 0 to 10" in torchrun("sim", 1, script, folder := tmp_path / "fsdp")
    assert "steps 10 to 20" in torchrun("sim", 2, script, folder)


def test_the_demo(gpu):
    first, *lines = output_of(gpu, EXAMPLES / "demo.py", "--steps", 10).splitlines()
    assert f"on {gpu}," in first
    assert any("on 2 ranks" in line and "bit for bit" in line for line in lines)
