"""Checkpoints that FlashOptim wrote without this package."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from fsdp_lowbit_state import CheckpointError, InvalidStateError, make_fsdp_checkpointable, tools
from fsdp_lowbit_state.tensors import moments
from support import flashoptim
from support.optimizers import FLASHOPTIM, OPTIMIZERS
from support.ranks import run_ranks
from support.routes import ROUTES
from support.sampling import slow
from support.training import Setup, current_device, local_weights, mesh_1d

MASTER, MOMENTS = "master_param", ["exp_avg", "exp_avg_sq"]


class EvenRun:
    """FlashOptim itself saves only equal shards. Those of the first weight end within a block."""

    def __init__(self, name, layout, device, *, wrap=True, seed=0, tiny=False):
        self.setup = Setup(name, layout, device=device)
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(31, 16, bias=False), nn.Linear(16, 64, bias=False))
        if tiny:  # their codes often fit the scales both as one shard and as two
            model.extend([nn.Linear(64, 48), *(nn.LayerNorm(48) for _ in range(3))])
        self.model = model.to(device, torch.bfloat16)
        if layout == "fsdp2":
            fully_shard(model, mesh=mesh_1d(device))
        elif layout == "fsdp1":
            self.model = FullyShardedDataParallel(model, device_id=current_device(device))
        self.optimizer = (FLASHOPTIM | OPTIMIZERS)[name](self.model.parameters(), lr=0.01)
        if wrap:
            make_fsdp_checkpointable(self.optimizer)

    def train(self, *steps):
        for step in steps:
            inputs = torch.randn(8, 31, generator=torch.Generator().manual_seed(step))
            self.model(inputs.to(self.setup.device, torch.bfloat16)).square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def whole(self):
        make_fsdp_checkpointable(self.optimizer)
        options = StateDictOptions(full_state_dict=True)
        return get_optimizer_state_dict(self.model, self.optimizer, options=options)["state"]


def _saved(run, route, folder):
    folder.mkdir(parents=True, exist_ok=True)
    ROUTES[route].save(run, folder)
    return folder


RESUMES = {
    "usual": [("flash.AdamW", "fsdp2", ["dcp", "full", "broadcast"])],
    "others": [
        ("flash.AdamW-32", "fsdp2", ["dcp", "dcp-flatten", "broadcast", "per-rank", "stateful"]),
        ("flash.AdamW-uncompressed", "fsdp2", ["dcp"]),
        ("flash.AdamW-uncompressed", "fsdp1", ["dcp", "fsdp1-full"]),
        ("flash.AdamW", "single", ["per-rank", "dcp"]),
        ("flash.Adam-unquantized", "single", ["per-rank"]),
        ("flash.Lion", "fsdp2", ["dcp", "dcp-flatten", "full"]),
        ("flash.SGD", "fsdp2", ["dcp", "per-rank"]),
        ("flash.SGDW-unfused", "fsdp2", ["dcp"]),
    ],
}


def _check_resumes(cases, folder, device):
    for index, (name, layout, routes) in enumerate(cases):
        run = EvenRun(name, layout, device, wrap=False).train(0, 1)
        folders = {route: _saved(run, route, folder / f"{index}-{route}") for route in routes}
        run.train(2)
        for route in routes:
            resumed = EvenRun(name, layout, device, seed=1)
            ROUTES[route].load(resumed, folders[route])
            resumed.train(2)
            assert torch.equal(local_weights(resumed.model), local_weights(run.model)), (
                name,
                route,
            )
            flashoptim.assert_same(*(flashoptim.live_state(x.optimizer) for x in (resumed, run)))


@pytest.mark.parametrize("cases", ["usual", slow("others")])
def test_they_resume_exactly(cases, gpu, tmp_path):
    run_ranks(2, _check_resumes, RESUMES[cases], tmp_path, gpu, fresh=True)


def _assert_close(found, expected, fields, tolerance):
    for name, entry in expected.items():
        for field in fields:
            error = (found[name][field].cpu() - entry[field].cpu()).norm()
            assert error <= tolerance * entry[field].cpu().norm(), (name, field)


def _save_sharded(folder, device):
    moments.CPU_CHUNK = moments.ACCELERATOR_CHUNK = 100  # so that reads start within blocks
    run = EvenRun("flash.AdamW", "fsdp2", device, wrap=False).train(0, 1)
    for route in ("dcp", "full"):
        _saved(run, route, folder / route)
    expected = run.whole()

    for route in ("dcp", "full"):
        other = EvenRun("bnb.AdamW32bit", "fsdp2", device, seed=1)
        ROUTES[route].load(other, folder / route)
        _assert_close(other.whole(), expected, ["step", *MOMENTS], 0)
    flat = EvenRun("flash.AdamW", "fsdp1", device, seed=1)
    with pytest.raises(InvalidStateError, match=r"FlashOptim's own codes.*convert"):
        ROUTES["dcp"].load(flat, folder / "dcp")
    ROUTES["full"].load(flat, folder / "full")
    _assert_close(flat.whole(), expected, ["step", MASTER], 0)
    _assert_close(flat.whole(), expected, MOMENTS, 0.02)
    return expected


def _load_unsharded(folder, device):
    found = []
    for layout, route in [("single", "dcp"), ("fsdp2", "dcp"), ("single", "packed")]:
        run = EvenRun("flash.AdamW", layout, device, seed=1)
        ROUTES[route].load(run, folder / route)
        found.append(run.whole())
    return found


@pytest.mark.slow
def test_they_load_on_other_layouts_and_convert(gpu, tmp_path):
    expected = run_ranks(2, _save_sharded, tmp_path, gpu, fresh=True)[0]
    for source in (tmp_path / "dcp", tmp_path / "full" / "full.pt"):
        assert tools.verify(source).ok
        assert tools.inspect(source).optimizers[0].library == "FlashOptim"
        tools.convert(
            source, converted := source.with_name(f"{source.stem}-portable.pt"), to="torch"
        )
        _assert_close(torch.load(converted)["state"], expected, [MASTER, *MOMENTS], 0)

    tools.convert(tmp_path / "dcp", tmp_path / "packed", to="packed")
    for found in run_ranks(1, _load_unsharded, tmp_path, gpu, fresh=True)[0]:
        _assert_close(found, expected, ["step", MASTER], 0)
        _assert_close(found, expected, MOMENTS, 0.02)


def _save_or_load_tiny(route, folder, device):
    if dist.get_world_size() == 1:
        ROUTES[route].load(run := EvenRun("flash.AdamW", "single", device, tiny=True), folder)
    else:
        run = EvenRun("flash.AdamW", "fsdp2", device, wrap=False, tiny=True).train(0)
        ROUTES[route].save(run, folder)
    return run.whole()


@pytest.mark.slow
@pytest.mark.parametrize("route", ["dcp", "full"])
def test_the_file_tells_where_its_blocks_start(route, gpu, tmp_path):
    expected, found = (
        run_ranks(ranks, _save_or_load_tiny, route, tmp_path, gpu, fresh=True)[0]
        for ranks in (2, 1)
    )
    _assert_close(found, expected, MOMENTS, 0.02)


def _gathered(shapes, shards, *, level=False):
    """A full state dict whose blocks peak at fixed places, and the first moments that it holds."""
    state, expected = {}, {}
    for name, shape in shapes.items():
        numel = torch.Size(shape).numel()
        blocks = [x for shard in torch.arange(numel).chunk(shards) for x in shard.split(32)]
        scales = torch.tensor([1.0 if level else 2.0**-i for i in range(len(blocks))])
        codes = torch.zeros(numel).index_fill_(0, torch.arange(0, numel, 4), 1).view(shape)
        by_element = scales.repeat_interleave(torch.tensor([len(x) for x in blocks]))
        expected[name] = codes * by_element.view(shape)
        state[name] = {
            "step": torch.tensor(1),
            "exp_avg::quantized": (127 * codes).to(torch.int8),
            "exp_avg_sq::quantized": (255 * codes).to(torch.uint8),
            "exp_avg::scales": scales.half(),
            "exp_avg_sq::scales": 2 * scales.half(),
        }
    group = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
    group |= {"master_bytewidth": 0, "params": list(shapes)}
    return {"state": state, "param_groups": [group]}, expected


def _loaded(saved, shapes, folder):
    optimizer = torch.optim.AdamW([nn.Parameter(torch.zeros(x)) for x in shapes.values()])
    make_fsdp_checkpointable(optimizer).load_state_dict(saved)
    return {name: x["exp_avg"] for name, x in zip(shapes, optimizer.state.values(), strict=True)}


def _converted(saved, shapes, folder):
    torch.save(saved, folder / "full.pt")
    tools.convert(folder / "full.pt", folder / "out.pt", to="torch", overwrite=True)
    return {name: x["exp_avg"] for name, x in torch.load(folder / "out.pt")["state"].items()}


@pytest.mark.parametrize("read", [_loaded, _converted])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_small_parameter_s_shards_are_known_or_refused(read, shards, tmp_path):
    # The bias has two scales in one shard or two. This weight has three or four.
    shapes = {"bias": (48,), "weight": (2, 40)}
    saved, expected = _gathered(shapes, shards)
    torch.testing.assert_close(read(saved, shapes, tmp_path), expected, rtol=0, atol=0)

    shapes["weight"] = (2, 64)
    with pytest.raises((CheckpointError, InvalidStateError), match="how many shards") as error:
        read(_gathered(shapes, shards)[0], shapes, tmp_path)
    assert "'bias'" in str(error.value)
    saved, expected = _gathered(shapes, shards, level=True)  # the same values either way
    torch.testing.assert_close(read(saved, shapes, tmp_path), expected, rtol=0, atol=0)


def test_a_numbered_state_dict_was_not_gathered(tmp_path):
    saved, expected = _gathered(shapes := {0: (48,), 1: (2, 64)}, 1)
    torch.testing.assert_close(_loaded(saved, shapes, tmp_path), expected, rtol=0, atol=0)


def _check_faults(folder, device):
    run = EvenRun("flash.AdamW", "single", device, wrap=False).train(0)
    state = run.optimizer.state_dict()
    torch.save(state, folder / "optimizer.pt")
    target = EvenRun("flash.AdamW", "single", device, seed=1).train(0)
    before, entry = flashoptim.live_state(target.optimizer), state["state"][1]
    codes, scales = entry["exp_avg::quantized"], entry["exp_avg::scales"]
    for changes, cause in [
        ({"exp_avg::scales": None}, "'exp_avg::scales' is missing"),
        ({"exp_avg::scales": scales[1:]}, "31 scales do not describe"),
        ({"exp_avg::scales": scales.float()}, "scales have 16 bits"),
        ({"exp_avg::quantized": codes.roll(16)}, "scales do not belong to its codes"),
        ({"exp_avg::quantized": codes.float()}, "codes are int8 or uint8"),
        ({"error_bits": 3}, "'error_bits' is not a tensor"),
        ({"error_bits": entry["error_bits"][1:]}, "'error_bits' has the shape"),
    ]:
        damaged = {key: value for key, value in (entry | changes).items() if value is not None}
        with pytest.raises(InvalidStateError, match=cause):
            target.optimizer.load_state_dict(state | {"state": state["state"] | {1: damaged}})
        flashoptim.assert_same(flashoptim.live_state(target.optimizer), before)

    # An unsharded file keeps its codes when it is packed.
    tools.convert(_saved(run, "full", folder) / "full.pt", folder / "packed", to="packed")
    assert "8-bit, blocks of 32" in str(tools.inspect(folder / "packed"))
    assert not ROUTES["packed"].load(target, folder / "packed").requantized
    flashoptim.assert_same(*(flashoptim.live_state(x.optimizer) for x in (target, run)))


def test_faults_are_named(gpu, tmp_path):
    run_ranks(1, _check_faults, tmp_path, gpu, fresh=True)
    with pytest.raises(CheckpointError, match=r"error bits.*no 16-bit weights"):
        tools.convert(tmp_path / "optimizer.pt", tmp_path / "portable.pt", to="torch")
