"""The state of an optimizer without an adapter converts and resumes exactly, or is refused."""

from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from torch import nn

import fsdp_lowbit_state
from fsdp_lowbit_state import CheckpointError, InvalidStateError, tools


class Lamb(torch.optim.Optimizer):
    """Has just Adam's state, like those of many libraries. It counts steps in a Python int."""

    def __init__(self, params, lr=0.01, **settings):
        defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0}
        super().__init__(params, defaults | settings)

    def count(self, group, param):
        self.state[param]["step"] = self.state[param].get("step", 0) + 1
        return self.state[param]["step"]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                step, state = self.count(group, param), self.state[param]
                moments = {"exp_avg": param.grad, "exp_avg_sq": param.grad**2}
                for (name, new), beta in zip(moments.items(), group["betas"], strict=True):
                    moment = state.setdefault(name, torch.zeros_like(param)).lerp_(new, 1 - beta)
                    moments[name] = moment / (1 - beta**step)
                update = moments["exp_avg"] / (moments["exp_avg_sq"].sqrt() + group["eps"])
                param -= group["lr"] * param.norm() / update.norm() * update


class FusedLamb(Lamb):
    """Counts steps in the group, as apex does."""

    def count(self, group, param):
        group["step"] = group.get("step", 0) + (param is group["params"][0])
        return group["step"]


OPTIMIZERS = {
    "Muon": torch.optim.Muon,
    "SGD": partial(torch.optim.SGD, momentum=0.9),
    "RMSprop": torch.optim.RMSprop,
    "Adagrad": torch.optim.Adagrad,
    "RAdam": torch.optim.RAdam,
    "Adamax": torch.optim.Adamax,
    "NAdam": torch.optim.NAdam,
    "SparseAdam": torch.optim.SparseAdam,
    "Lamb": Lamb,
    "FusedLamb": partial(FusedLamb, bias_correction=True),
    "PytorchLARS": partial(bnb.optim.PytorchLARS, momentum=0.9),
}


def build(kind, seed=0):
    torch.manual_seed(seed)
    model = nn.ParameterList([torch.randn(4, 3), torch.randn(5, 4)])
    return model, kind(model.parameters(), lr=0.01 * (1 + seed))


def train(model, optimizer, steps):
    for step in steps:
        for param in model:
            grad = (param.detach() + step).sin()
            param.grad = grad.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else grad
        optimizer.step()
    return model.state_dict()


def save(kind, path):
    model, optimizer = build(kind)
    weights = train(model, optimizer, range(3))
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, path)
    return train(model, optimizer, range(3, 6))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_exact_resume_from_packed(name, tmp_path):
    expected = save(OPTIMIZERS[name], source := tmp_path / "source.pt")
    tools.convert(source, tmp_path / "packed", to="packed")
    assert tools.verify(tmp_path / "packed").problems == []
    assert tools.diff(source, tmp_path / "packed").identical
    fsdp_lowbit_state.load(tmp_path / "packed", *(resumed := build(OPTIMIZERS[name], seed=1)))
    torch.testing.assert_close(train(*resumed, range(3, 6)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (torch.optim.Muon, OPTIMIZERS["SGD"]),
        (torch.optim.Muon, partial(bnb.optim.SGD8bit, momentum=0.9)),
        (torch.optim.RAdam, torch.optim.Adamax),
        (torch.optim.RAdam, torch.optim.AdamW),
        (torch.optim.AdamW, torch.optim.RAdam),
        (bnb.optim.AdamW8bit, Lamb),
    ],
)
def test_it_does_not_load_into_another_algorithm(saver, loader, tmp_path):
    save(saver, tmp_path / "source.pt")
    tools.convert(tmp_path / "source.pt", tmp_path / "packed", to="packed")
    with pytest.raises(InvalidStateError, match="another algorithm"):
        fsdp_lowbit_state.load(tmp_path / "packed", *build(loader))


def test_muon_is_not_called_sgd(tmp_path):
    save(torch.optim.Muon, tmp_path / "source.pt")
    assert tools.inspect(tmp_path / "source.pt").optimizers[0].algorithm is None


@pytest.mark.parametrize("name", ["Muon", "NAdam", "FusedLamb"])
def test_an_exact_resume_from_a_torch_file(name, tmp_path):
    expected = save(OPTIMIZERS[name], source := tmp_path / "source.pt")
    tools.convert(source, tmp_path / "state.pt", to="torch")
    model, optimizer = build(OPTIMIZERS[name], seed=1)
    model.load_state_dict(torch.load(source)["model"])
    optimizer.load_state_dict(torch.load(tmp_path / "state.pt"))
    torch.testing.assert_close(train(model, optimizer, range(3, 6)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "change", "text"),
    [
        (torch.optim.Adafactor, lambda s: None, "'(row|col)_var' of 0 is not shaped like"),
        (torch.optim.SGD, lambda s: None, "has no state"),
        (torch.optim.Muon, lambda s: s["state"][0].update(Q=[torch.eye(4)]), "'Q' of 0"),
        (torch.optim.Muon, lambda s: s["state"].update(k=3), "'optimizer.state.k'"),
        (torch.optim.Muon, lambda s: s.update(slow=3), "'optimizer.slow'"),
        (torch.optim.AdamW, lambda s: s["state"][0].update(seen=3), r"Adam's state and \['seen'\]"),
        (torch.optim.AdamW, lambda s: s["param_groups"][0].update(tags={1}), "not a set"),
    ],
)
def test_state_that_no_load_could_restore_is_refused(kind, change, text, tmp_path):
    save(kind, source := tmp_path / "source.pt")
    change((saved := torch.load(source))["optimizer"])
    torch.save(saved, source)
    with pytest.raises(CheckpointError, match=f"{text}.* Convert it to torch or dcp"):
        tools.convert(source, tmp_path / "packed", to="packed")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "values", [(torch.tensor(0.5), torch.tensor(0.25)), (1, 2), ([torch.eye(2)], [-torch.eye(2)])]
)
def test_diff_compares_state_that_is_no_moment(values, tmp_path):
    save(torch.optim.NAdam, tmp_path / "source.pt")
    saved = torch.load(tmp_path / "source.pt")
    for name, value in zip("ab", values, strict=True):
        saved["optimizer"]["state"][1]["mu_product"] = value
        torch.save(saved, tmp_path / name)
    found = tools.diff(tmp_path / "a", tmp_path / "b")
    assert (found.identical, found.others) == (False, [(1, "mu_product")])
    assert tools.diff(tmp_path / "a", tmp_path / "a").identical
