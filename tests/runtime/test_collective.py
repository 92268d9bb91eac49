"""One rank's error reaches the others, also from a block that has collectives in it."""

import datetime
import logging
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fsdp_lowbit_state import InvalidStateError, LowBitStateError
from fsdp_lowbit_state.runtime import collective
from fsdp_lowbit_state.runtime.collective import failing_together
from support.ranks import RankDied, run_ranks


def fail_before_a_collective(folder):
    collective._GRACE_SECONDS = 0.2
    if dist.get_rank() == 1:
        logging.getLogger(collective.__name__).addHandler(logging.FileHandler(folder / "log"))
        with pytest.raises(torch.OutOfMemoryError, match="the real error"), failing_together():
            raise torch.OutOfMemoryError("the real error")
        os._exit(1)
    with (
        pytest.raises(LowBitStateError, match="Rank 1 failed with OutOfMemoryError: the real"),
        failing_together(),
    ):
        dist.all_reduce(torch.ones(1000))
    (folder / "told").touch()


def test_an_error_before_a_collective_is_the_one_that_all_ranks_raise(tmp_path):
    with pytest.raises(RankDied):
        run_ranks(2, fail_before_a_collective, tmp_path, fresh=True)
    assert (tmp_path / "told").exists()
    assert "the real error" in (tmp_path / "log").read_text()


def fail_at_each_place():
    def maybe_fail(here):
        if here == place and dist.get_rank() == culprit:
            raise InvalidStateError(f"at {place}")

    for culprit in range(dist.get_world_size()):
        for place in range(3):
            with pytest.raises(InvalidStateError, match=f"at {place}"), failing_together():  # noqa: PT012
                maybe_fail(0)
                with failing_together():
                    maybe_fail(1)
                maybe_fail(2)
            with failing_together():
                dist.all_reduce(total := torch.ones(1))
            assert total == dist.get_world_size(), (culprit, place)


def test_nested_blocks_stay_in_step():
    run_ranks(3, fail_at_each_place)


def leave_nothing_behind():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.broadcast_object_list(port := [store.port])
    client = dist.TCPStore("127.0.0.1", port[0], timeout=datetime.timedelta(seconds=30))
    with mock.patch.object(dist.ProcessGroup, "get_group_store", return_value=client):
        before = client.num_keys()
        dist.barrier()
        for _ in range(5):
            with failing_together():
                pass
    dist.barrier()
    assert client.num_keys() == before
    dist.barrier()


def test_the_store_does_not_fill_up():
    run_ranks(2, leave_nothing_behind, fresh=True)
