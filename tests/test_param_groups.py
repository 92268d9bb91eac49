"""Groups keep their keys and their settings, also where they are not the saved ones."""

import pytest
import torch

from fsdp_lowbit_state import InvalidStateError
from fsdp_lowbit_state.param_groups import regroup


def test_the_parts_of_a_split_group_keep_what_sets_them_apart():
    saved = {"lr": torch.tensor(0.5), "weight_decay": 0.1, "params": ["a", "b"]}
    live = [{"lr": 1.0, "weight_decay": decay, "params": []} for decay in (0.1, 0, 0.2)]
    assert regroup(live, [[saved], [saved], []]) == [
        {"lr": 0.5, "weight_decay": 0.1},
        {"lr": 0.5, "weight_decay": 0},
        {"lr": 1.0, "weight_decay": 0.2},
    ]
    assert [x["weight_decay"] for x in regroup(live[:2], [[saved], [dict(saved)]])] == [0.1, 0.1]


def test_groups_that_no_settings_fit_are_refused():
    slow, fast = {"lr": torch.tensor(0.5)}, {"lr": torch.tensor(1.0)}
    assert regroup([fast], [[slow, {"lr": 0.5}]]) == [slow]
    with pytest.raises(InvalidStateError, match=r"group 0.*different settings for \['lr'\]"):
        regroup([fast], [[slow, fast]])
    with pytest.raises(InvalidStateError, match=r"group 0.*now differ in \['lr'\]"):
        regroup([slow, fast], [[slow], [slow]])
