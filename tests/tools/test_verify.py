"""`verify` finds each known disaster, `convert` refuses it, and no file gets to run code."""

import os
import pickle
import random
import shutil
import zipfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_lowbit_state import CheckpointError, tools
from support.optimizers import NESTS, bnb_buffers, needs_nesting
from support.ranks import run_ranks
from support.routes import ROUTES
from support.training import Run, Setup


def errors(path):
    verdict = tools.verify(path)
    found = [str(problem) for problem in verdict.problems if problem.is_error]
    assert verdict.ok == (not found)
    return " ".join(found)


def assert_refused(path, tmp_path, text):
    assert text in errors(path)
    before = set(tmp_path.iterdir())
    with pytest.raises(CheckpointError):
        tools.convert(path, tmp_path / "converted", to="torch")
    assert set(tmp_path.iterdir()) == before


def save_disasters(folder):
    """All without us, and each in the way that users come by it."""

    def save(name, state):
        if dist.get_rank() == 0:
            torch.save(state, folder / name)

    if NESTS:
        flat = Run(Setup("bnb.AdamW8bit", "fsdp1-flat", wrap=False)).train(3)
        save("flat.pt", full := FSDP.optim_state_dict(flat.model, flat.optimizer))
        save("flat-with-weights.pt", {"model": flat.model.state_dict(), "optimizer": full})
        ROUTES["fsdp1-sharded"].save(flat, folder / "flat-dcp")

    for layout in ("fsdp1", "fsdp2"):
        run = Run(Setup("ao.AdamW8bit", layout, wrap=False)).train(3)
        state = {"optimizer": run.optimizer.state_dict()}
        save(f"{layout}-ungathered.pt", state | {"model": run.model.state_dict()})

    run = Run(Setup("torch.AdamW", "fsdp1", wrap=False)).train(5)
    save("offloaded.pt", FSDP.optim_state_dict(run.model, run.optimizer))


@pytest.fixture(scope="module")
def disasters(tmp_path_factory):
    run_ranks(2, save_disasters, folder := tmp_path_factory.mktemp("disasters"), fresh=True)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        *(
            pytest.param(name, marks=needs_nesting)
            for name in ("flat.pt", "flat-with-weights.pt", "flat-dcp")
        ),
        "fsdp1-ungathered.pt",
        "fsdp2-ungathered.pt",
    ],
)
def test_one_rank_s_shard_alone(name, disasters, tmp_path):
    assert_refused(disasters / name, tmp_path, "only one rank's shard")
    assert "only one rank's shard" in tools.inspect(disasters / name).problems[0].what


def test_both_moments_identical(disasters, tmp_path):
    assert_refused(disasters / "offloaded.pt", tmp_path, "Both moments are identical")


def state_dict(name="torch.AdamW"):
    return Run(Setup(name, wrap=False)).train(3).optimizer.state_dict()


@pytest.mark.parametrize(
    ("name", "damage", "text"),
    [
        ("torch.AdamW", lambda s: s["exp_avg"][0, 0].fill_(torch.nan), "'exp_avg' holds NaN"),
        ("torch.AdamW", lambda s: s["exp_avg_sq"][3, 0].fill_(torch.nan), "'exp_avg_sq' holds"),
        ("torch.AdamW", lambda s: s["exp_avg_sq"][0, 0].fill_(-1e-9), "cannot be negative"),
        ("torch.AdamW", lambda s: s.pop("exp_avg_sq"), "'exp_avg_sq' is missing"),
        ("torch.AdamW", lambda s: s.pop("step"), "step is missing"),
        ("torch.AdamW", lambda s: s.update(step=-1), "not a count"),
        ("torch.AdamW", lambda s: s.update(exp_avg=s["exp_avg"][1:]), "differ in shape"),
        ("torch.AdamW", lambda s: s.update(exp_avg=s["exp_avg"].byte()), "without their scales"),
        ("ao.AdamW8bit", lambda s: s["exp_avg"].scale[0].fill_(torch.nan), "holds NaN"),
        ("ao.AdamWFp8", lambda s: s["exp_avg_sq"].codes.view(torch.uint8).fill_(200), "negative"),
        ("ao.AdamWFp8", lambda s: s["exp_avg"].codes.view(torch.uint8)[0].fill_(127), "holds NaN"),
        ("bnb.AdamW8bit", lambda s: bnb_buffers(s)["absmax2"].neg_(), "cannot be negative"),
        ("bnb.AdamW8bit", lambda s: bnb_buffers(s).pop("absmax1"), "absmax1 is missing"),
        ("bnb.AdamW8bit", lambda s: bnb_buffers(s).update(absmax1=torch.ones(3)), "3 scales"),
    ],
)
def test_bad_values(name, damage, text, tmp_path):
    saved = state_dict(name)
    damage(max(saved["state"].values(), key=lambda entry: len(pickle.dumps(entry))))
    torch.save(saved, tmp_path / "state.pt")
    assert_refused(tmp_path / "state.pt", tmp_path, text)


def test_doubts_are_warnings(tmp_path):
    weight = torch.nn.Parameter(torch.zeros(5))
    optimizer = torch.optim.AdamW([weight])
    torch.save(optimizer.state_dict(), tmp_path / "new.pt")
    weight.grad = torch.zeros(5)
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "zeros.pt")
    for name, texts in {"new.pt": ["no state"], "zeros.pt": ["one-dim", "is zero"]}.items():
        verdict = tools.verify(tmp_path / name)
        assert verdict.ok
        assert all(text in p.what for p, text in zip(verdict.problems, texts, strict=True))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("sound"), Run(Setup("bnb.AdamW8bit", wrap=False))
    for route in ("per-rank", "stateful", "packed"):
        (folder / route).mkdir()
        ROUTES[route].save(run.train(1), folder / route)
    return folder


@pytest.mark.parametrize("route", ["per-rank", "stateful", "packed"])
def test_damaged_files_never_pass_for_other_values(route, sound, tmp_path):
    generator, refused = random.Random(0), 0
    for _ in range(25):
        shutil.copytree(sound / route, copy := tmp_path / "copy", dirs_exist_ok=True)
        path = generator.choice(sorted(copy.iterdir()))
        data = bytearray(path.read_bytes())
        how = generator.choice(["flip", "flip", "flip", "cut", "remove"])
        if how == "flip":
            data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        path.write_bytes(data[: generator.randrange(len(data))] if how == "cut" else data)
        if how == "remove":
            path.unlink()
        try:
            is_ok = tools.verify(copy).ok
        except CheckpointError:  # there is no checkpoint left
            is_ok = False
        refused += not is_ok
        if is_ok:
            assert how == "flip"
            assert not any(x.largest for x in tools.diff(sound / route, copy).moments)
    assert refused >= 15


def test_inspect_reads_no_moments(sound, tmp_path):
    shutil.copytree(sound / "per-rank", copy := tmp_path / "copy")
    data = bytearray((copy / "rank0.pt").read_bytes())
    entries = zipfile.ZipFile(copy / "rank0.pt").infolist()
    for entry in (
        entry for entry in entries if entry.file_size > 4096 and "/data/" in entry.filename
    ):
        data[entry.header_offset + 2000] ^= 1
    (copy / "rank0.pt").write_bytes(data)
    assert tools.inspect(copy).optimizers == tools.inspect(sound / "per-rank").optimizers
    assert "checksum" in errors(copy)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_runs_code(sound, tmp_path):
    trap = Trap(tmp_path / "sprung")
    torch.save({"optimizer": state_dict(), "args": trap}, tmp_path / "file.pt")
    dcp.save({"optimizer": state_dict(), "args": trap}, checkpoint_id=tmp_path / "folder")
    for name in ("file.pt", "folder"):
        assert tools.convert(tmp_path / name, tmp_path / f"{name}.dcp", to="dcp").left_out == [
            "args"
        ]

    shutil.copytree(sound / "stateful", copy := tmp_path / "copy")
    (copy / ".metadata").write_bytes(pickle.dumps(trap))
    assert "damaged" in errors(copy)
    assert not (tmp_path / "sprung").exists()
    pickle.loads((copy / ".metadata").read_bytes())
    assert (tmp_path / "sprung").exists()


def test_metadata_cannot_lead_out_of_its_folder(sound, tmp_path):
    shutil.copytree(sound / "stateful", copy := tmp_path / "copy")
    metadata = dcp.FileSystemReader(copy).read_metadata()
    (copy / "__0_0.distcp").rename(tmp_path / "outside")
    for info in metadata.storage_data.values():
        info.relative_path = "../outside"
    (copy / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "not a file in it" in errors(copy)


def test_a_missing_chunk(sound, tmp_path):
    shutil.copytree(sound / "stateful", copy := tmp_path / "copy")
    metadata = dcp.FileSystemReader(copy).read_metadata()
    metadata.state_dict_metadata["model.unused"].chunks.clear()
    (copy / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "0 of the 8192 elements of 'model.unused'" in errors(copy)


def test_a_small_file_cannot_unfold_without_end(tmp_path):
    nest = [0]
    for _ in range(60):
        nest = [nest, nest]
    torch.save(nest, tmp_path / "nest.pt")
    assert "more values than it has bytes" in errors(tmp_path / "nest.pt")


def test_files_of_other_kinds(tmp_path):
    torch.save(state_dict(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(CheckpointError, match=r"before torch 1\.6"):
        tools.verify(tmp_path / "old.pt")
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    assert "holds no optimizer" in errors(tmp_path / "weights.pt")
    (tmp_path / "pointer.pt").write_text("version https://git-lfs.github.com/spec/v1")
    assert "not written by torch.save" in errors(tmp_path / "pointer.pt")
