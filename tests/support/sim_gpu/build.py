"""Compiles the simulated GPU's extension, once for each version of its source, torch and Python."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from filelock import FileLock

NAME = "sim_gpu_extension"
_SOURCE = Path(__file__).parent


class CannotBuild(Exception):
    pass


@functools.cache
def library():
    """Return the path of the extension. The first call on a machine takes about half a minute."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fsdp-lowbit-state"
    sources = sorted([Path(__file__), *_SOURCE.glob("*.h"), *_SOURCE.glob("*.cpp")])
    key = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    path = cache / f"{NAME}-{key}-{torch.__version__}{sysconfig.get_config_var('EXT_SUFFIX')}"
    if not path.exists():
        command = _command()
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "lock"):
            if not path.exists():
                print("Building the simulated GPU...", file=sys.stderr, flush=True)
                subprocess.run([*command, "-o", partial := path.with_suffix(".part")], check=True)
                partial.rename(path)
    return path


def _command():
    compiler = os.environ.get("CXX", "c++")
    root, python = Path(torch.__file__).parent, Path(sysconfig.get_path("include"))
    if sys.platform != "linux":
        raise CannotBuild("the simulated GPU needs Linux")
    if not shutil.which(compiler):
        raise CannotBuild(f"the simulated GPU needs a C++ compiler, and there is no {compiler!r}")
    if not (python / "Python.h").exists():
        raise CannotBuild(f"the simulated GPU needs Python's headers, which are not in {python}")
    includes = (root / "include", root / "include/torch/csrc/api/include", python)
    return [
        *(compiler, "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-DUSE_DISTRIBUTED"),
        *(f"-isystem{folder}" for folder in includes),
        _SOURCE / "extension.cpp",
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
