"""A checkpoint loads on any other layout, and into any other Adam."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from fsdp_lowbit_state import InvalidStateError
from support.optimizers import CANNOT_STEP, KINDS, allocation
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import Run, Setup

# The widest gap between two codes, as a share of the block's extreme.
STEP = {"8bit": 0.0141, "4bit": 0.225, "Fp8": 32 / 448}


def train_and_save(setups, route, folder):
    for index, setup in enumerate(setups):
        (folder / f"{index}-saved").mkdir(exist_ok=True)
        run = Run(setup).train(3)
        ROUTES[route].save(run, folder / f"{index}-saved")
        ROUTES["dcp"].save(run, folder / f"{index}-before")


def load_and_save(setups, route, folder):
    for index, setup in enumerate(setups):
        run = Run(setup, seed=1)
        ROUTES[route].load(run, folder / f"{index}-saved")
        # Not the first parameter, which is unused: only FSDP1 gives it state all the same.
        assert allocation(run.optimizer)[1:] == allocation(Run(setup).train(3).optimizer)[1:]
        ROUTES["dcp"].save(run, folder / f"{index}-after")
        assert run.train(2).weights().isfinite().all()


def read(folder):
    dcp_to_torch_save(folder, folder / "whole.pt")
    return torch.load(folder / "whole.pt", weights_only=True)["optim"]


def assert_restored(folder, index, target):
    before, after = read(folder / f"{index}-before"), read(folder / f"{index}-after")
    step = next((size for bits, size in STEP.items() if bits in target), 0)
    assert before["state"].keys() == after["state"].keys()
    for name, saved in before["state"].items():
        restored = after["state"][name]
        assert restored["step"] == saved["step"] or name == "unused"
        for moment in restored.keys() - {"step"}:
            # A block may span several parameters of a flat one, so take the extreme of them all.
            extreme = max(state[moment].abs().max() for state in before["state"].values())
            assert (restored[moment] - saved[moment]).abs().max() <= step * extreme
            assert (restored[moment] - saved[moment]).norm() <= 3 * step * saved[moment].norm() or (
                saved[moment].numel() < 4096 or name == "unused"
            )
            if moment.endswith("_sq"):
                assert (restored[moment][saved[moment] > 0] > 0).all()
    own = Run(Setup(target)).optimizer.param_groups[0]
    for saved, restored in zip(before["param_groups"], after["param_groups"], strict=True):
        for key in ("lr", "initial_lr", "betas", "eps", "weight_decay", "amsgrad", "params"):
            assert type(saved.get(key)) is type(restored.get(key))
        assert restored.keys() - {"amsgrad"} == own.keys() - {"amsgrad"}
        assert float(restored["lr"]) == pytest.approx(float(saved["lr"]), rel=1e-7)


@pytest.mark.sample("route")
@pytest.mark.parametrize(
    ("source", "target", "route"),
    [
        (("fsdp2", 2), ("fsdp2", 3), "dcp"),
        (("fsdp2", 3), ("fsdp1", 2), "dcp"),
        (("fsdp2", 2), ("fsdp1-flat", 3), "dcp"),
        (("fsdp1-flat", 2), ("fsdp2", 3), "dcp"),
        (("fsdp1", 3), ("fsdp1-flat", 2), "fsdp1-rank0"),
        (("fsdp1", 2), ("fsdp2-tp", 4), "full"),
        (("fsdp2-tp", 4), ("ddp", 2), "dcp"),
        (("single", 1), ("fsdp2-hsdp", 4), "broadcast"),
        (("fsdp2-hsdp", 4), ("single", 1), "dcp-flatten"),
        (("fsdp2", 2), ("fsdp2", 3), "packed"),
        (("fsdp2", 3), ("fsdp1-flat", 2), "packed"),
        (("fsdp1-flat", 2), ("fsdp1", 3), "packed"),
        (("fsdp1", 3), ("fsdp2-tp", 4), "packed"),
        (("fsdp2-tp", 4), ("fsdp1-flat", 3), "packed"),
        (("fsdp1-hsdp", 4), ("single", 1), "packed"),
        (("ddp", 2), ("fsdp2-hsdp", 4), "packed"),
    ],
    ids=str,
)
def test_another_layout(source, target, route, tmp_path):
    names = [*KINDS, "bnb.AdEMAMix8bit"]
    for (layout, world_size), stage in ((source, train_and_save), (target, load_and_save)):
        setups = [Setup(name, layout) for name in names]
        run_ranks(world_size, stage, setups, route, tmp_path, fresh=stage is load_and_save)
    for index, name in enumerate(names):
        assert_restored(tmp_path, index, name)


def load_different_steps(folder):
    saved = Run(Setup("torch.AdamW", "fsdp2")).train(5)
    state = saved.optimizer.state
    for param in saved.model.odd.parameters():
        if param is not saved.model.odd.up.weight:
            del state[param]
    ROUTES["dcp"].save(saved, folder)
    run = Run(Setup("torch.AdamW", "fsdp1-flat"))
    with pytest.warns(UserWarning, match=r"\['unused'\] move on to step 5"):
        ROUTES["dcp"].load(run, folder)
    assert [state["step"] for state in run.optimizer.state.values()] == [5, 5, 5]


def test_a_flat_parameter_takes_the_highest_step_of_its_parts(tmp_path):
    run_ranks(2, load_different_steps, tmp_path)


FAMILY = [*KINDS, "torch.Adam", "torch.AdamW-fused", "bnb.PagedAdam32bit"]


@pytest.mark.sample("route")
@pytest.mark.parametrize("route", ["dcp", "per-rank", "packed"])
@pytest.mark.parametrize("source", [*FAMILY, "ao.AdamW8bit-amsgrad"])
def test_any_adam_loads_any_adam(source, route, device, tmp_path):
    train_and_save([Setup(source, device=device)] * len(FAMILY), route, tmp_path)
    load_and_save([Setup(name, device=device) for name in FAMILY], route, tmp_path)
    for index, name in enumerate(FAMILY):
        assert_restored(tmp_path, index, name)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["dcp", "dcp-flatten", "broadcast", "packed"])
def test_another_library_on_another_layout(route, tmp_path):
    targets = [*KINDS[1:], KINDS[0]]
    run_ranks(2, train_and_save, [Setup(name, "fsdp1") for name in KINDS], route, tmp_path)
    run_ranks(3, load_and_save, [Setup(name, "fsdp2") for name in targets], route, tmp_path)
    for index, name in enumerate(targets):
        assert_restored(tmp_path, index, name)


def test_the_target_keeps_its_flags_and_types():
    target = Run(Setup("torch.Adam"))
    target.optimizer.param_groups[0]["foreach"] = False
    before = dict(target.optimizer.param_groups[0])
    for source in ("torch.AdamW-fused", "ao.AdamW8bit-amsgrad", "bnb.AdamW8bit"):
        saved = Run(Setup(source, wrap=False))
        saved.optimizer.param_groups[0]["eps"] = 1e-5
        target.optimizer.load_state_dict(saved.optimizer.state_dict())
        group = target.optimizer.param_groups[0]
        assert group == before | {"eps": 1e-5, "initial_lr": pytest.approx(1e-2)}
        assert type(group["lr"]) is type(group["initial_lr"]) is float


def test_an_amsgrad_target_needs_an_amsgrad_source():
    saved = Run(Setup("torch.AdamW")).train(1).optimizer.state_dict()
    with pytest.raises(InvalidStateError, match=r"'max_exp_avg_sq' is missing.*amsgrad=False"):
        Run(Setup("ao.AdamW8bit-amsgrad")).optimizer.load_state_dict(saved)


ALGORITHMS = [
    f"bnb.{name}8bit" for name in ("AdamW", "AdEMAMix", "Lion", "SGD", "RMSprop", "Adagrad")
] + ["bnb.LAMB8bit", "bnb.LARS8bit"]


@pytest.mark.parametrize("source", ALGORITHMS)
def test_another_algorithm_is_refused(source, tmp_path):
    run = Run(Setup(source)).train(2)
    ROUTES["dcp"].save(run, tmp_path)
    ROUTES["full"].save(run, tmp_path)
    ROUTES["packed"].save(run, tmp_path)
    native = Run(Setup(source, wrap=False)).train(2).optimizer.state_dict()
    for target in (Run(Setup(name)) for name in ALGORITHMS if name not in (source, *CANNOT_STEP)):
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            ROUTES["dcp"].load(target, tmp_path)
        for route in ("full", "packed"):
            with pytest.raises(InvalidStateError, match="another algorithm"):
                ROUTES[route].load(target, tmp_path)
        with pytest.raises(InvalidStateError):
            target.optimizer.load_state_dict(native)


@pytest.mark.parametrize("other", [torch.optim.RAdam, torch.optim.NAdam, torch.optim.SGD])
def test_torchs_other_optimizers_are_not_adam(other):
    target = Run(Setup("ao.AdamW8bit"))
    optimizer = other([{"params": group["params"]} for group in target.optimizer.param_groups])
    target.model(torch.zeros(1, 1, dtype=torch.long)).sum().backward()
    optimizer.step()
    with pytest.raises(InvalidStateError, match="Load a checkpoint of Adam"):
        target.optimizer.load_state_dict(optimizer.state_dict())
