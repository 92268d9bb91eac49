"""State with one byte for each element never passes for ordinary state, and is never lost."""

from unittest import mock

import pytest
import torch

import fsdp_lowbit_state
from fsdp_lowbit_state import (
    Adapter,
    InvalidStateError,
    load,
    make_fsdp_checkpointable,
    save,
    tools,
)
from fsdp_lowbit_state.adapters import Algorithm, PlainMoment, registry
from fsdp_lowbit_state.further import encoding

DTYPES = [torch.uint8, torch.int8, torch.float8_e4m3fn]


class Quantizing(torch.optim.Optimizer):
    """Keeps codes and scales in plain tensors, as an optimizer that we do not know might."""

    def __init__(self, params, dtype):
        super().__init__(params, {"lr": 0.1})
        self.dtype = dtype

    def step(self):
        for param in self.param_groups[0]["params"]:
            codes = torch.ones(param.shape).to(self.dtype)
            self.state[param] = {"step": 1, "codes": codes, "scale": torch.ones(())}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_codes_that_no_adapter_knows_never_pass_for_ordinary_state(dtype, tmp_path):
    model = torch.nn.Linear(4, 4)
    (late := Quantizing(model.parameters(), dtype)).step()
    protected = make_fsdp_checkpointable(Quantizing(model.parameters(), dtype))
    protected.step()
    save(tmp_path / "packed", model, protected)
    for restore in (
        lambda new: new.load_state_dict(protected.state_dict()),
        lambda new: load(tmp_path / "packed", model, new),
    ):
        restore(new := make_fsdp_checkpointable(Quantizing(model.parameters(), dtype)))
        for param, entry in protected.state.items():
            torch.testing.assert_close(new.state[param], entry, rtol=0, atol=0)

    new = make_fsdp_checkpointable(Quantizing(model.parameters(), dtype))
    with pytest.raises(InvalidStateError, match=f"'codes' holds {dtype} codes"):
        new.load_state_dict(late.state_dict())
    assert not new.state

    torch.save(late.state_dict(), file := tmp_path / "optimizer.pt")
    assert "no adapter can read" in str(tools.verify(file).problems[0])
    with pytest.raises(fsdp_lowbit_state.CheckpointError, match="no adapter can read"):
        tools.convert(file, tmp_path / "converted", to="packed")


def test_a_mask_is_ordinary_state():
    optimizer = make_fsdp_checkpointable(Quantizing(torch.nn.Linear(4, 4).parameters(), torch.bool))
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["codes"].all()


def test_nested_codes_are_refused_too(tmp_path):
    model = torch.nn.Linear(4, 4)
    (old := Quantizing(model.parameters(), torch.uint8)).step()
    for state in old.state.values():
        state["moment"] = {"parts": [state.pop("codes")]}
    new = make_fsdp_checkpointable(Quantizing(model.parameters(), torch.uint8))
    with pytest.raises(InvalidStateError, match=r"'moment' holds torch\.uint8 codes"):
        new.load_state_dict(old.state_dict())
    torch.save(old.state_dict(), file := tmp_path / "optimizer.pt")
    assert "no adapter can read" in str(tools.verify(file).problems[0])


def test_bytes_that_belong_to_no_parameter_load_as_they_are():
    optimizer = make_fsdp_checkpointable(Quantizing(torch.nn.Linear(4, 4).parameters(), torch.half))
    optimizer.state["generator"] = {"state": torch.get_rng_state()}
    optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(optimizer.state["generator"]["state"], torch.get_rng_state())


class SameNames(Adapter):
    """An adapter that was written later, and that keeps the optimizer's own names."""

    algorithm = Algorithm("Quantizing", first_moments=("codes",))

    def allocate(self, slot):
        self.optimizer.state[slot.param] = {"step": 0, "codes": torch.zeros_like(slot.param)}

    def moments(self, slot):
        return {"codes": PlainMoment(self.state(slot)["codes"])}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_codes_that_an_earlier_release_saved_are_refused_but_can_be_got_out(
    dtype, tmp_path, monkeypatch
):
    model = torch.nn.Linear(4, 4)
    (old := Quantizing(model.parameters(), dtype)).step()
    with mock.patch.object(encoding, "is_codes", return_value=False):  # as in release 0.2.0
        save(tmp_path / "old", model, old)
    with pytest.raises(InvalidStateError, match=r"convert --to torch.*not touched"):
        load(tmp_path / "old", model, Quantizing(model.parameters(), dtype))
    monkeypatch.setattr(registry, "_registered", {Quantizing: SameNames})
    with pytest.raises(InvalidStateError, match=r"codes.*not touched"):
        load(tmp_path / "old", model, Quantizing(model.parameters(), dtype))

    tools.convert(tmp_path / "old", tmp_path / "optimizer.pt", to="torch")
    saved = torch.load(tmp_path / "optimizer.pt")["state"]
    for name, param in model.named_parameters():
        for field in ("codes", "scale"):
            torch.testing.assert_close(saved[name][field], old.state[param][field], rtol=0, atol=0)


def test_four_bit_floats_can_be_verified(tmp_path):
    codes = torch.arange(16, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    saved = {"state": {0: {"codes": codes}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    torch.save(saved, file := tmp_path / "optimizer.pt")
    assert "no adapter can read" in str(tools.verify(file).problems[0])
