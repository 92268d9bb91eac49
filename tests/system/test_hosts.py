"""Ranks on different hosts: network namespaces on one bridge, which share only the file system."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fsdp_lowbit_state import tools

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2"),
]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    switch, *names = (f"lowbit-{os.getpid()}-{index}" for index in range(4))
    with contextlib.ExitStack() as stack:
        for name in (switch, *names):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add bridge0 up type bridge")
        for index, name in enumerate(names):
            ip(f"-n {switch} link add port{index} type veth peer name eth0 netns {name}")
            ip(f"-n {switch} link set port{index} master bridge0 up")
            ip(f"-n {name} address add 192.0.2.{index + 1}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield names


def launch(hosts, folder, stage):
    job = [sys.executable, Path(__file__).with_name("job.py"), "torchao", folder, stage]
    shared = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "WORLD_SIZE": str(len(hosts))}
    shared |= {"GLOO_SOCKET_IFNAME": "eth0", "TORCHDYNAMO_DISABLE": "1"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts):
            environment = os.environ | shared | {"RANK": str(rank)}
            ranks.append(subprocess.Popen(["ip", "netns", "exec", host, *job], env=environment))
            stack.callback(ranks[-1].kill)
        assert [process.wait(240) for process in ranks] == [0] * len(hosts)


def test_a_save_on_three_hosts_loads_on_two(hosts, tmp_path):
    launch(hosts, tmp_path, "start")
    launch(hosts[:2], tmp_path, "resume")
    assert tools.inspect(tmp_path / "packed").world_size == 3
    for route in ("dcp", "packed"):
        assert tools.inspect(tmp_path / f"{route}-loaded").world_size == 2
        found = tools.diff(tmp_path / "packed", tmp_path / f"{route}-loaded")
        assert (found.steps, found.unmatched, len(found.moments)) == ([], [], 8)
        assert max(moment.relative for moment in found.moments) < 0.02
