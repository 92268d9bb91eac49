"""`load` resumes optimizers without an adapter from stock files, whatever their state is like."""

from functools import partial

import optimi
import pytest
import pytorch_optimizer as po
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from fsdp_lowbit_state import InvalidStateError, load, make_fsdp_checkpointable

NESTED = {"AggMo": po.AggMo, "DASH": po.DASH}
TENSORS_IN_GROUPS = {"optimi.AdamW": partial(optimi.AdamW, lr=1e-2), "ASGD": po.ASGD}
OTHER_SHAPES = {
    "Adafactor": torch.optim.Adafactor,
    "LBFGS": partial(torch.optim.LBFGS, max_iter=2),
    "Shampoo": po.Shampoo,
    "Nero": po.Nero,
}
GAINED_KEYS = {"DAdaptAdam": po.DAdaptAdam, "Prodigy": po.Prodigy}
STRIDED = {"KLSOAP": po.KLSOAP, "SPlus": po.SPlus}
OPTIMIZERS = NESTED | TENSORS_IN_GROUPS | OTHER_SHAPES | GAINED_KEYS | STRIDED


def build(kind, seed=0, width=12):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 12), nn.Linear(12, width))
    return model, kind(model.parameters())


def train(model, optimizer, steps):
    def closure():
        model.zero_grad()
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        return loss

    for step in steps:
        torch.manual_seed(step)
        inputs = torch.randn(6, 8)
        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    model.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def saved(kind, path, *, is_wrapped=False, has_weights=True):
    """Save after three steps, and return the model and the optimizer."""
    model, optimizer = build(kind)
    optimizer = make_fsdp_checkpointable(optimizer) if is_wrapped else optimizer
    train(model, optimizer, range(3))
    weights = {"model": model.state_dict()} if has_weights else {}
    torch.save(weights | {"optimizer": optimizer.state_dict()}, path)
    return model, optimizer


def assert_same_run(new, old):
    assert torch.equal(train(*new, range(3, 6)), train(*old, range(3, 6)))


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_exact_resume(name, is_wrapped, tmp_path):
    old = saved(OPTIMIZERS[name], tmp_path / "last.pt", is_wrapped=is_wrapped)
    report = load(tmp_path / "last.pt", *(new := build(OPTIMIZERS[name], seed=1)))
    assert ("optimizer/0.weight" in report.exact) == any(old[1].state.values())
    assert_same_run(new, old)


@pytest.mark.parametrize("name", ["AggMo", "Adafactor"])
def test_an_exact_resume_without_saved_weights(name, tmp_path):
    old = saved(OPTIMIZERS[name], tmp_path / "last.pt", has_weights=False)
    new = build(OPTIMIZERS[name], seed=1)
    new[0].load_state_dict(old[0].state_dict())
    load(tmp_path / "last.pt", *new, weights="none")
    assert_same_run(new, old)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("name", ["optimi.AdamW", "Adafactor", "DAdaptAdam"])
def test_an_exact_resume_from_dcp(name, has_weights, tmp_path):
    train(*(old := build(OPTIMIZERS[name])), range(3))
    weights, state = get_state_dict(*old)
    dcp.save(
        {"optimizer": state} | ({"model": weights} if has_weights else {}), checkpoint_id=tmp_path
    )
    new = build(OPTIMIZERS[name], seed=1)
    if not has_weights:
        new[0].load_state_dict(weights)
    load(tmp_path, *new, weights="all" if has_weights else "none")
    assert_same_run(new, old)


def test_another_library_s_flash_adam_is_not_flashoptim(tmp_path):
    old = saved(po.FlashAdamW, tmp_path / "last.pt", is_wrapped=True)
    load(tmp_path / "last.pt", *(new := build(po.FlashAdamW, seed=1)))
    assert_same_run(new, old)


def test_a_wrapper_gets_the_state_beside_its_inner_optimizer_s(tmp_path):
    def magma(params):
        return po.Magma(torch.optim.AdamW(params))

    old = saved(magma, tmp_path / "last.pt")
    load(tmp_path / "last.pt", *(new := build(magma, seed=1)))
    assert_same_run(new, old)


@pytest.mark.parametrize("name", ["AggMo", "Adafactor"])
def test_state_that_no_parameter_takes_is_refused(name, tmp_path):
    saved(OPTIMIZERS[name], tmp_path / "last.pt")
    model, optimizer = build(lambda params: OPTIMIZERS[name](list(params)[:-1]))
    with pytest.raises(InvalidStateError, match="Unexpected: 'optimizer/"):
        load(tmp_path / "last.pt", model, optimizer)


@pytest.mark.filterwarnings("ignore:.*(without names|does not match)")
@pytest.mark.parametrize("name", ["AggMo", "Adafactor"])
def test_a_resized_parameter_starts_fresh(name, tmp_path):
    saved(OPTIMIZERS[name], tmp_path / "last.pt")
    model, optimizer = build(OPTIMIZERS[name], width=14)
    report = load(tmp_path / "last.pt", model, optimizer, strict=False)
    assert "optimizer/3.weight" in report.missing
    assert not optimizer.state[model[3].weight]
    assert optimizer.state[model[0].weight]
    assert train(model, optimizer, range(2)).isfinite().all()


def test_reordered_parameters_do_not_get_each_other_s_state(tmp_path):
    saved(partial(torch.optim.SGD, momentum=0.9), tmp_path / "last.pt")
    new = build(lambda params: torch.optim.SGD(list(params)[::-1], momentum=0.9))
    with pytest.raises(InvalidStateError, match="does not match"):
        load(tmp_path / "last.pt", *new)


def test_keys_that_the_optimizer_never_uses_mean_another_algorithm(tmp_path):
    saved(lambda params: po.DAdaptAdam([{"params": params, "unheard_of": 1}]), tmp_path / "last.pt")
    with pytest.raises(InvalidStateError, match="another algorithm"):
        load(tmp_path / "last.pt", *build(po.DAdaptAdam))
