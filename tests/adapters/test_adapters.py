"""The public way to add a library, as docs/adapters.md shows it."""

import re
from pathlib import Path

import pytest
import torch

from fsdp_lowbit_state import Adapter, make_fsdp_checkpointable, register_adapter
from fsdp_lowbit_state.adapters import registry
from support.optimizers import OPTIMIZERS

PAGE = Path(__file__).parents[2] / "docs" / "adapters.md"


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_the_documented_adapter():
    torch.manual_seed(0)
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], names)
    momentum = names["optimizer"].state_dict()["state"][0]["lion_exp_avg"]
    torch.testing.assert_close(momentum, 0.01 * names["weight"].grad, rtol=0, atol=2e-4)


def test_a_registered_adapter_comes_before_a_built_in_one():
    class Counted(OPTIMIZERS["ao.AdamW8bit"]):
        pass

    class Other(Adapter):
        flags = frozenset({"eps"})

        def allocate(self, slot):
            raise NotImplementedError

    register_adapter(Counted, Other)
    optimizer = make_fsdp_checkpointable(Counted([torch.zeros(1)]))
    saved = optimizer.state_dict()
    saved["param_groups"][0] |= {"eps": 0.5, "weight_decay": 0.5}
    optimizer.load_state_dict(saved)
    assert [optimizer.param_groups[0][key] for key in ("eps", "weight_decay")] == [1e-8, 0.5]


def test_instances_are_not_classes():
    with pytest.raises(TypeError, match="subclass of Optimizer"):
        register_adapter(torch.optim.SGD([torch.zeros(1)]), Adapter)
