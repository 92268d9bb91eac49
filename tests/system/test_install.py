"""A wheel and a git URL each install in an empty venv, and work with either library or neither."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARIES = {"torchao", "bitsandbytes"}

pytestmark = pytest.mark.system


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job(source, tmp_path):
    """The git URL installs what has been committed."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}", "TORCHDYNAMO_DISABLE": "1"}

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-5000:]
        return done.stdout

    run(sys.executable, "-m", "venv", "venv")
    shutil.copy(Path(__file__).with_name("job.py"), tmp_path)
    url = f"git+file://localhost{ROOT}"  # older pip wants a host
    if source == "wheel":
        run("pip", "wheel", "--no-deps", ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()

    for library in ("neither", *sorted(LIBRARIES)):
        run("pip", "uninstall", "--yes", *LIBRARIES)
        name = "fsdp-lowbit-state" + (f"[{library}]" if library in LIBRARIES else "")
        run("pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", f"{name} @ {url}")
        installed = {package["name"] for package in json.loads(run("pip", "list", "--format=json"))}
        assert installed & LIBRARIES == {library} & LIBRARIES

        for stage in ("start", "resume"):
            launcher = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
            run(*launcher, "job.py", library, library, stage)
        for route in ("dcp", "packed"):
            paths = (f"{library}/unbroken", f"{library}/{route}-resumed")
            assert json.loads(run("fsdp-lowbit-state", "diff", *paths, "--json"))["identical"]
        assert ("8-bit" in run("fsdp-lowbit-state", "inspect", paths[1])) == (library in LIBRARIES)
        run("fsdp-lowbit-state", "convert", paths[1], f"{library}.pt", "--to=torch")
    shutil.rmtree(tmp_path / "venv")
