"""Kills, full disks and damage never lose the previous checkpoint, or pass unnoticed.

``--thorough`` runs the seeded tests at their full size.
"""

import copy
import errno
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import stat
import sys
import threading
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from fsdp_lowbit_state import (
    CheckpointError,
    LowBitStateError,
    async_save,
    latest,
    load,
    make_fsdp_checkpointable,
    save,
    tools,
)
from fsdp_lowbit_state.packed.format import datafile, manifest, records
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.storage.local import open_storage
from support.decoding import decoded_by_library
from support.optimizers import OPTIMIZERS
from support.ranks import RankDied, run_ranks
from support.training import mesh_1d


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


def build(version, sharded=False):
    torch.manual_seed(version)
    model = nn.Sequential(nn.Linear(256, 320), nn.Linear(320, 32))
    if sharded:
        fully_shard(model, mesh=mesh_1d("cpu"))
    return model, OPTIMIZERS["bnb.AdamW8bit"](model.parameters())


def stepped(version, sharded=False):
    model, optimizer = build(version, sharded)
    for param in model.parameters():
        param.grad = param.detach().sin()
    make_fsdp_checkpointable(optimizer).step()
    return model, optimizer


def save_version(folder, version, how=save):
    threads._MIN_FILE_BYTES = 1 << 16  # several files for each rank
    extras = {"extra": {"version": version}, "per_rank": {"rank": dist.get_rank()}}
    return how(folder, *stepped(version, sharded=True), **extras)


def loaded_version(folder):
    """Which save the folder holds, having checked that all of the state is that save's."""
    model, optimizer = build(99)
    version = load(latest(folder), model, optimizer).extra["version"]
    expected_model, expected = stepped(version)
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)
    found, wanted = (
        [decoded_by_library(s) for s in o.state.values()] for o in (optimizer, expected)
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    return version


def save_and_die(folder, version, victim, at_event, how, from_commit=False):
    """Die at the n-th line of the code that writes and commits, or count those lines."""
    events, path = 0, folder / manifest.NAME
    previous = path.read_bytes() if from_commit else None

    def trace(frame, event, arg):
        nonlocal events
        if not frame.f_code.co_filename.endswith(
            ("saving.py", "datafile.py", "manifest.py", "/writer.py", "/local.py", "/files.py")
        ):
            return None
        if from_commit and path.read_bytes() == previous:
            return trace
        is_commit = frame.f_code.co_name in ("commit", "_remove_data", "sync", "write")
        events += 20 if is_commit else 1  # these few lines matter most
        if at_event is not None and events > at_event:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    if dist.get_rank() == victim:
        threading.settrace(trace)
        sys.settrace(trace)
    if (future := save_version(folder, version, how)) is not None:
        future.result()
    sys.settrace(None)
    return events


def test_kill_9_at_any_moment(thorough, tmp_path):
    tmp_path /= "far/from/others"  # a save looks at nearby folders, which would change the counts
    counts = [
        run_ranks(2, save_and_die, tmp_path, 0, rank, None, save, fresh=True)[rank]
        for rank in (0, 0, 1)
    ][1:]
    current, outcomes, kills, seeds = 0, set(), 0, itertools.count(1)
    (tmp_path / "notes.txt").write_text("mine")
    while kills < (200 if thorough else 24):
        rng = random.Random(version := next(seeds))
        victim = int(rng.random() < 0.3)
        moment, how = rng.randrange(counts[victim]), rng.choice([save, async_save])
        if from_commit := version % 4 == 0:  # what follows the commit is a small part of the whole
            victim, moment = 0, moment // 20
        try:
            args = (tmp_path, version, victim, moment, how, from_commit)
            run_ranks(2, save_and_die, *args, fresh=True)
        except RankDied:
            kills += 1
            outcomes.add(loaded_version(tmp_path) == version)
        found = loaded_version(tmp_path)
        assert found in (current, version)
        current = found
    assert outcomes == {True, False}, "the kills fell on only one side of the commit"

    run_ranks(2, save_version, tmp_path, 1, fresh=True)
    listed = {info.name for files in manifest.read(open_storage(tmp_path)).files for info in files}
    assert set(os.listdir(tmp_path)) == listed | {"manifest.json", "notes.txt"}


def lose_a_rank(folder):
    save_version(folder, 0)
    if dist.get_rank() == 1:
        with mock.patch.object(datafile, "write", side_effect=lambda *args: os._exit(0)):
            save_version(folder, 1)
    with pytest.raises(CheckpointError, match="a rank died"):
        save_version(folder, 1)
    (folder / "survivor").touch()


def test_a_dead_rank_is_an_error_on_the_others(tmp_path):
    with pytest.raises(RankDied):
        run_ranks(2, lose_a_rank, tmp_path, fresh=True)
    assert (tmp_path / "survivor").exists()
    assert loaded_version(tmp_path) == 0


def fail_on(rank, function, folder):
    save_version(folder, 0)
    before = set(os.listdir(folder))
    fault = OSError(errno.ENOSPC, "No space left on device") if dist.get_rank() == rank else None
    with (
        mock.patch.object(os, function, side_effect=fault, wraps=getattr(os, function)),
        pytest.raises(CheckpointError, match=rf"\(rank {rank}\).*No space left"),
    ):
        save_version(folder, 1)
    dist.barrier()
    assert set(os.listdir(folder)) == before, "the failed save's files take up the disk"


@pytest.mark.parametrize(("rank", "function"), [(1, "fsync"), (0, "fsync"), (0, "replace")])
def test_one_rank_s_error_reaches_all_and_loses_nothing(rank, function, tmp_path):
    run_ranks(2, fail_on, rank, function, tmp_path, fresh=True)
    assert loaded_version(tmp_path) == 0


def run_out_of_space(folder):
    save_version(folder, 0)
    if dist.get_rank() == 1:  # the kernel itself then cuts the write short
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(CheckpointError, match=r"\(rank 1\).*File too large"):
        save_version(folder, 1)


def test_a_write_that_is_cut_short(tmp_path):
    run_ranks(2, run_out_of_space, tmp_path, fresh=True)
    assert loaded_version(tmp_path) == 0


def save_to_separate_folders(folder):
    """As on NFS, a rank does not see the folder unless it creates that too."""
    with pytest.raises(CheckpointError, match="cannot see"):
        save_version(folder / str(dist.get_rank()) / "last", 0)
    with pytest.raises(CheckpointError, match=r"different folders, \['0', '1'\]"):
        save_version(folder / str(dist.get_rank()), 0)


def test_ranks_that_do_not_share_the_folder_commit_nothing(tmp_path):
    run_ranks(2, save_to_separate_folders, tmp_path, fresh=True)
    assert latest(tmp_path) is None


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EACCES])
def test_a_file_system_that_does_not_sync_folders(code, tmp_path):
    def fsync(descriptor, sync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        sync(descriptor)

    with mock.patch.object(os, "fsync", fsync):
        save(tmp_path / "saved", *stepped(4), extra={"version": 4})
        tools.convert(tmp_path / "saved", tmp_path / "converted", to="dcp")
    assert loaded_version(tmp_path / "saved") == 4
    with (
        mock.patch.object(os, "fsync", side_effect=OSError(code, "a file was not synced")),
        pytest.raises(CheckpointError, match="a file was not synced"),
    ):
        save(tmp_path / "saved", *stepped(5))


def test_files_that_are_not_ours_stay(tmp_path):
    theirs = {"model.safetensors", "packed-notes.safetensors", "manifest.json.tmp"}
    for name in theirs:
        (tmp_path / name).write_text("theirs")
    for _ in range(2):
        save(tmp_path, nn.Linear(2, 2))
    assert theirs < set(os.listdir(tmp_path))

    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "manifest.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"someone else's manifest\.json"):
        save(tmp_path / "other", nn.Linear(2, 2))
    assert (tmp_path / "other" / "manifest.json").read_text() == "{}"


def save_without_per_rank(folder):
    threads._MIN_FILE_BYTES = 1 << 17
    save(folder, *stepped(0, sharded=True), extra={"version": 0})


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    run_ranks(2, save_without_per_rank, folder := tmp_path_factory.mktemp("intact"), fresh=True)
    return folder


@pytest.fixture
def folder(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "copy")


def test_any_damage_is_found_and_blamed_on_its_file(thorough, folder):
    paths, verdicts = sorted(folder.iterdir()), set()
    for seed in range(1000 if thorough else 150):
        rng = random.Random(seed)
        data = bytearray(original := (path := rng.choice(paths)).read_bytes())
        # The header at the start and the checksums at the end would rarely be hit by chance.
        at = rng.choice([rng.randrange(len(data)), rng.randrange(600), -1 - rng.randrange(40)])
        kind = rng.choice(["flip"] * 5 + ["truncate", "extend", "remove"])
        data[at] ^= (1 << rng.randrange(8)) * (kind == "flip")
        path.write_bytes({"truncate": data[:at], "extend": data + b"\0"}.get(kind, data))
        if kind == "remove":
            path.unlink()

        model, optimizer = build(1)
        with pytest.raises(CheckpointError, match=path.name) as caught:
            load(folder, model, optimizer)
        error = caught.value
        assert path.suffix == ".json" or re.search(r"[01]\.(weight|bias)|extra/version", str(error))
        assert ("were partly overwritten" if error.touched else "were not touched") in str(error)
        if not error.touched:
            torch.testing.assert_close(model.state_dict(), build(1)[0].state_dict(), rtol=0, atol=0)
            assert not optimizer.state
        verdicts.add(error.touched)
        path.write_bytes(original)
    assert verdicts == {True, False}
    assert loaded_version(folder) == 0


def load_damaged(folder):
    with pytest.raises(CheckpointError, match=r"\(rank 1\).*checksum of .*partly overwritten"):
        load(folder, *build(1, sharded=True))


def test_damage_that_one_rank_finds_stops_all(folder):
    path = max(folder.glob("*-1-*.safetensors"), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    run_ranks(2, load_damaged, folder, fresh=True)


def rewrite(folder, document):
    """Write a manifest whose checksum is right, as a faulty or hostile writer would."""
    rest = {key: value for key, value in document.items() if key not in ("format", "checksum")}
    (folder / manifest.NAME).write_bytes(manifest.signed(b'",' + json.dumps(rest).encode()[1:]))


def _weight(document):
    return document["sections"]["model"]["0.weight"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=4), r"manifest\.json' has format version 4.*Upgrade"),
        (lambda d: d["files"][0][0].update(name="../x.safetensors"), r"'\.\./x.*not the name"),
        (lambda d: d["files"][0][0].update(name="/etc/passwd"), "not the name of a data file"),
        (lambda d: d["files"][0][0].update(name=r"..\x.safetensors"), "not the name"),
        (lambda d: d["files"][0][0].update(size=1 << 60), r"safetensors' is damaged: it has"),
        (lambda d: _weight(d).update(shape=[1 << 30] * 2), r"0\.weight.*larger than all the files"),
        (lambda d: _weight(d).update(cuts=[[0, 3]]), r"0\.weight.*leave a gap"),
        (lambda d: d["files"][1].clear(), r"has a gap: rank 1.*'0\.weight'"),
        (lambda d: d.update(world_size=1 << 40), "expected a whole number"),
    ],
)
def test_a_manifest_that_is_intact_but_wrong(change, message, folder):
    change(document := json.loads((folder / manifest.NAME).read_text()))
    rewrite(folder, document)
    with pytest.raises(CheckpointError, match=f"{message}.*were not touched"):
        load(folder, *build(1))


def test_keys_of_a_later_release_are_ignored(tmp_path):
    model, optimizer = stepped(0)
    with mock.patch.object(
        records, "_codec_to_json", lambda x, known=records._codec_to_json: known(x) | {"later": 1}
    ):
        save(tmp_path, model, optimizer, extra={"version": 0})
    document = json.loads((tmp_path / manifest.NAME).read_text())
    document["files"][0][0]["later"] = 1
    size = model[0].weight.numel()
    _weight(document)["flat"] = {"offset": 0, "size": size, "count": 1, "later": 1}
    del _weight(document)["cuts"]
    rewrite(tmp_path, document)
    assert loaded_version(tmp_path) == 0


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


JUNK = [
    None,
    True,
    -1,
    0,
    1,
    3,
    1 << 40,
    1 << 70,
    0.5,
    float("nan"),
    "",
    "\x1b[2J",
    [],
    [[]],
    {},
    {"a": 1},
]


def contents(model, optimizer):
    """The values of a run, under the names that the manifest has for them."""
    values = {}
    for name, param in model.named_parameters():
        state = optimizer.state.get(param)
        values["model", name] = param.detach()
        values["optimizer", name] = [state["step"], *decoded_by_library(state)] if state else []
    return values


def describes_another_tensor(entry):
    """Two edits give a sound manifest of something else: see docs/format.md."""
    is_cut_by_columns = entry.get("cuts") == [[1, 2]]
    has_no_state = entry["shape"] == [0]
    return is_cut_by_columns or has_no_state


def assert_loaded_as_described(document, saved, model, optimizer, extra):
    """The tensors are the saved ones, and the settings are those in the manifest."""
    for (section, name), found in contents(model, optimizer).items():
        if not describes_another_tensor(document["sections"][section][name]):
            torch.testing.assert_close({name: found}, {name: saved[section, name]}, rtol=0, atol=0)
    assert extra == ({"version": 0} if "extra/version" in document["objects"] else {})

    (group,), settings = optimizer.param_groups, document["groups"][0]["settings"]["dict"]
    for key in settings.keys() & {"lr", "betas", "eps", "weight_decay"}:
        value = settings[key]
        untagged = value.get("tensor", value.get("tuple")) if isinstance(value, dict) else value
        assert numpy.array_equal(numpy.float64(group[key]), numpy.float64(untagged)), key


def test_a_fuzzed_manifest_is_refused_or_loads_the_saved_values(thorough, folder):
    text, refusals = (folder / manifest.NAME).read_text(), {}
    saved = contents(*stepped(0))
    for seed in range(cases := 5000 if thorough else 500):
        rng, document = random.Random(seed), json.loads(text)
        for _ in range(rng.choice([1, 1, 2])):
            node, key = rng.choice(list(_places(document)))
            if rng.random() < 0.2:
                del node[key]
            else:
                node[key] = copy.deepcopy(rng.choice(JUNK))
        rewrite(folder, document)
        model, optimizer = build(1)
        optimizer.param_groups[0].update(lr=0.7, betas=(0.7, 0.7), eps=0.7, weight_decay=0.7)
        try:
            report = load(folder, model, optimizer)
        except LowBitStateError as error:
            is_clean = isinstance(error.__cause__, LowBitStateError) and "\x1b" not in str(error)
            refusals[f"seed {seed}: {error}"] = is_clean and not error.touched
        else:
            assert_loaded_as_described(document, saved, model, optimizer, report.extra)
    assert [text for text, is_good in refusals.items() if not is_good] == []
    assert cases / 2 < len(refusals) < cases * 0.95
