"""The declared bounds are the tested ones, and what only older releases have is handled."""

import re
from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
from packaging.version import Version

from fsdp_lowbit_state import UnsupportedOptimizerError, make_fsdp_checkpointable


def test_the_lower_bounds_are_the_oldest_set():
    root = Path(__file__).parents[2]
    pins = re.findall(r"^(\S+)==(\S+)$", (root / "tests/versions/oldest.txt").read_text(), re.M)
    bounds = re.findall(r'"([\w-]+)>=([\d.]+)"', (root / "pyproject.toml").read_text())
    assert bounds
    assert {(name, Version(x)) for name, x in bounds} <= {(name, Version(x)) for name, x in pins}


@pytest.mark.skipif(
    not hasattr(bnb.functional, "percentile_clipping"), reason="bitsandbytes has removed both"
)
@pytest.mark.parametrize(("option", "value"), [("percentile_clipping", 5), ("block_wise", False)])
def test_options_whose_state_would_be_lost_are_refused(option, value):
    param = torch.nn.Parameter(torch.ones(4096))
    with pytest.raises(UnsupportedOptimizerError, match=option):
        make_fsdp_checkpointable(bnb.optim.AdamW8bit([param], **{option: value}))

    optimizer = make_fsdp_checkpointable(bnb.optim.AdamW8bit([param]))
    optimizer.mng.index2config[0, 0] = {option: value}
    optimizer.init_state(optimizer.param_groups[0], param, 0, 0)
    with pytest.raises(UnsupportedOptimizerError, match=option):
        optimizer.state_dict()
