"""Signals, slow disks and missing ranks never leave the ranks out of step."""

import datetime
import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lowbit_state import CheckpointError, async_save, latest, load, save
from fsdp_lowbit_state.packed import group
from fsdp_lowbit_state.packed.format import datafile
from support.ranks import run_ranks


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(4, 4)


class Acting:
    """Does something in the middle of a save or a load."""

    def __init__(self, action):
        self._action = action

    def state_dict(self):
        self._action()
        return 0

    def load_state_dict(self, state):
        self._action()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def signal_one_rank(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    for number, kind in ((signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)):
        extra = {"x": Acting(lambda n=number: dist.get_rank() and signal.raise_signal(n))}
        path = folder / number.name
        for call, seed in ((save, 0), (async_save, 1), (load, 2)):
            if dist.get_rank() == 0:
                call(path, own := model(seed), extra=extra)
            else:
                with pytest.raises(kind):
                    call(path, own := model(seed), extra=extra)
        assert torch.equal(own.weight, model(1).weight), "each call was finished first"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_one_rank_s_signal_takes_effect_after_the_call(tmp_path):
    run_ranks(2, signal_one_rank, tmp_path, fresh=True)


def interrupt_one_rank(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    save(folder, model(), extra={"x": 0})
    for action, kind in (
        (lambda: (ctrl_c(), ctrl_c()), KeyboardInterrupt),
        (lambda: sys.exit(7), SystemExit),
    ):
        extra = {"x": Acting(action if dist.get_rank() else lambda: None)}
        for call in (save, load):
            with pytest.raises(kind) as caught:
                call(folder, model(1), extra=extra)
            assert kind is KeyboardInterrupt or caught.value.code == 7
        with pytest.raises(kind if dist.get_rank() else CheckpointError):
            async_save(folder, model(1), extra=extra).result()
        save(folder / "next", model())
    load(folder, loaded := model(2))
    assert torch.equal(loaded.weight, model().weight)


def test_a_second_ctrl_c_and_sys_exit_stay_what_they_are(tmp_path):
    run_ranks(2, interrupt_one_rank, tmp_path, fresh=True)


def slow_disk(seconds):
    write, delay = datafile.write, seconds * dist.get_rank()
    return mock.patch.object(datafile, "write", lambda *args: time.sleep(delay) or write(*args))


def impatient_group():
    dist.barrier()
    return {"process_group": dist.new_group(timeout=datetime.timedelta(seconds=3))}


def write_slowly(folder):
    options = impatient_group() | {"per_rank": {"x": 0}}
    with slow_disk(4):
        async_save(folder / "1", model(), **options).result()
    assert latest(folder) == folder / "1"


def test_a_write_may_take_longer_than_training_s_timeout(tmp_path):
    run_ranks(2, write_slowly, tmp_path, fresh=True)


def recover_from_a_timeout(folder):
    with (
        mock.patch.object(group, "IO_TIMEOUT", datetime.timedelta(seconds=1)),
        slow_disk(3),
        pytest.raises(CheckpointError, match="stopped answering"),
    ):
        async_save(folder, model(), per_rank={"x": 0}).result()
    save(folder, model())
    assert load(folder, loaded := model(1)).exact
    assert torch.equal(loaded.weight, model().weight)


def test_a_later_save_works_after_one_has_timed_out(tmp_path):
    run_ranks(2, recover_from_a_timeout, tmp_path, fresh=True)


def come_late(folder):
    options = impatient_group()
    save(folder, model(), **options)
    time.sleep(4 * dist.get_rank())
    with pytest.raises(CheckpointError, match="Every rank must make this call"):
        save(folder, model(), **options)
    dist.barrier()
    save(folder, model(), **options)


def test_a_rank_that_does_not_come_is_noticed_within_training_s_timeout(tmp_path):
    run_ranks(2, come_late, tmp_path, fresh=True)


def connect_over_a_missing_interface(folder):
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="no-such-one"),
        pytest.raises(CheckpointError, match="Set GLOO_SOCKET_IFNAME"),
    ):
        save(folder, model())
    save(folder, model())


def test_a_group_that_cannot_connect_names_the_remedy(tmp_path):
    run_ranks(2, connect_over_a_missing_interface, tmp_path, fresh=True)
