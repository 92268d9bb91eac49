"""A small file that declares huge tensors is refused, and ordinary expanded tensors are read."""

import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchao.optim.subclass_8bit import OptimState8bit

from fsdp_lowbit_state import CheckpointError, tools
from fsdp_lowbit_state.formats.newest import open_checkpoint
from fsdp_lowbit_state.formats.writers import dcp_writer
from support.ranks import run_ranks

HUGE = torch.ones(()).expand(1 << 20, 1 << 20)
TOO_LARGE = "far more than its files hold"


def checkpoint(entry=(), group=(), **others):
    state = {"step": 1, "exp_avg": -torch.ones(4, 4), "exp_avg_sq": torch.ones(4, 4), **dict(entry)}
    groups = [{"params": ["w"], "lr": 0.1, **dict(group)}]
    return {"optimizer": {"state": {"w": state}, "param_groups": groups}, **others}


def write_quantized(folder):
    moment = OptimState8bit.zeros((256,))
    codes, scale = moment.codes[:1].expand(1 << 40), moment.scale.expand(1 << 32)
    huge = OptimState8bit(codes, scale, moment.qmap, signed=True)
    torch.save(checkpoint({"exp_avg": huge, "exp_avg_sq": huge}), folder / "optimizer.pt")


def write_dcp(folder):
    dcp.save(checkpoint(mask=torch.ones(2, 2)), checkpoint_id=folder, no_dist=True)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    described = metadata.state_dict_metadata["mask"]
    described.size = described.chunks[0].sizes = torch.Size([1 << 31, 1 << 31])
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def write_safetensors(folder):
    torch.save(checkpoint()["optimizer"], folder / "optimizer.pt")
    entry = {"dtype": "U8", "shape": [1 << 62], "data_offsets": [0, 1 << 62]}
    header = json.dumps({"mask": entry}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)


def write_many(folder):
    """No one of them is too large."""
    masks = [torch.ones(()).expand(1 << 27)] * 4096
    torch.save(checkpoint(masks=masks), folder / "optimizer.pt")


IN_A_FILE = [
    checkpoint({"exp_avg": HUGE, "exp_avg_sq": HUGE}),
    checkpoint({"step": HUGE}),
    checkpoint({"factors": [HUGE]}),
    checkpoint(group={"lr": HUGE}),
    checkpoint(model={"mask": HUGE}),
]


def refuse_all(folder):
    """In a rank, which is stopped if a command runs without end."""
    paths = []
    for index, contents in enumerate(IN_A_FILE):
        torch.save(contents, path := folder / f"{index}.pt")
        paths.append(path)
    for write in (write_quantized, write_dcp, write_safetensors, write_many):
        (path := folder / write.__name__).mkdir()
        write(path)
        paths.append(path)

    for path in paths:
        verdict = tools.verify(path)
        assert not verdict.ok
        assert TOO_LARGE in verdict.problems[0].what, path
        with pytest.raises(CheckpointError, match=TOO_LARGE):
            tools.inspect(path)
        with pytest.raises(CheckpointError, match=TOO_LARGE):
            tools.diff(path, path)
        with pytest.raises(CheckpointError, match=TOO_LARGE):
            tools.convert(path, folder / "out", to="torch")


def test_every_command_refuses_a_huge_tensor_in_any_format(tmp_path):
    run_ranks(1, refuse_all, tmp_path)


def convert_with_a_frozen_parameter(folder, size):
    """A packed checkpoint has only the shape of a parameter without state. DCP gets zeros."""
    saved = checkpoint(model={"w": torch.ones(4, 4), "frozen": torch.ones(1)})
    saved["optimizer"]["param_groups"][0]["params"].append("frozen")
    torch.save(saved, folder / "source.pt")
    tools.convert(folder / "source.pt", packed := folder / "packed", to="packed")
    source = open_checkpoint(packed)
    source.optimizers[0].parameters["frozen"].shape = (size,)
    with pytest.raises(CheckpointError, match=TOO_LARGE):
        dcp_writer.write(folder / "dcp", source, lambda count: None)


def test_zeros_of_a_huge_shape_are_not_written(tmp_path):
    run_ranks(1, convert_with_a_frozen_parameter, tmp_path, 1 << 50)


@pytest.mark.parametrize("to", ["dcp", "packed"])
def test_ordinary_expanded_tensors(to, tmp_path):
    weights = {"w": torch.ones(4, 4), "positions": torch.arange(512).expand(1024, 512)}
    saved = checkpoint({"exp_avg_sq": torch.ones(4, 1).expand(4, 4)}, model=weights)
    torch.save(saved, source := tmp_path / "source.pt")
    assert tools.convert(source, tmp_path / to, to=to).problems == []
    assert tools.diff(source, tmp_path / to).identical
    tools.convert(tmp_path / to, tmp_path / "again", to="dcp")
    found = {"positions": torch.zeros(1024, 512, dtype=torch.int64)}
    dcp.load({"model": found}, checkpoint_id=tmp_path / "again")
    assert torch.equal(found["positions"], weights["positions"])
