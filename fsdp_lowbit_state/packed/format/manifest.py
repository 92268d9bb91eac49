"""The file that says what a checkpoint holds. Replacing it commits a save."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import torch
from xxhash import xxh3_64_hexdigest

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format import values
from fsdp_lowbit_state.packed.format.datafile import FileInfo
from fsdp_lowbit_state.schema import algorithms
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.storage.protocol import Storage, read_bytes
from fsdp_lowbit_state.tensors.layout import Flat, Grid, Layout, Shape

NAME = "manifest.json"
VERSION = 2  # a checkpoint whose replicas are all alike is written as version 1
MAX_BYTES = 1 << 28
MAX_RANKS = 1 << 20
MODEL = "model"  # the section of the weights. Those of optimizers are "optimizer", "optimizer.1"...
NO_SHAPE = (0,)  # of a parameter without state, if it was converted from a file that did not say
CONVERTED = "converted from "  # how the topology of a converted checkpoint starts

# Only these names are ever opened or deleted, so no manifest can lead out of its folder.
OWN_FILE = re.compile(r"packed-[0-9a-f]{16}(-\d+-\d+\.safetensors|\.manifest\.tmp)", re.ASCII)
_START = b'{"format":"fsdp-lowbit-state","checksum":"'
_DIGITS = 16
_COMMIT_TIME = re.compile(
    re.escape(_START) + rb'.{16}","version":\d+,"committed_ns":([0-8]?\d{1,18}),'
)

Runs = tuple[range, ...]  # a list of ranks, which is mostly regular
# How the ranks differ: in a parameter, in anything else, or only in that some have no state.
Difference = Literal["weights", "state", "idle"]


class TensorInfo(NamedTuple):
    """A named tensor, or a parameter's optimizer state."""

    shape: Shape
    layout: Layout
    owners: int  # the index of the list of the ranks that wrote its pieces
    group: int | None = None  # the index of its parameter group
    is_trained: bool | None = None  # of a weight: whether it is trainable, or has been


class Group(NamedTuple):
    algorithm: str
    moments: tuple[str, ...]  # none are listed for an optimizer without an adapter
    optimizer: int  # among those of the rank
    position: int  # among the groups of that optimizer
    settings: dict[str, Any]
    signature: tuple[str, ...] = ()  # if a conversion could only guess the algorithm

    def plain_settings(self) -> dict[str, Any]:
        """The settings, with numbers in place of the tensors that hold the rates."""
        items = self.settings.items()
        return {k: x.item() if torch.is_tensor(x) and x.numel() == 1 else x for k, x in items}

    def is_of(self, algorithm: algorithms.Algorithm, live: dict[str, Any]) -> bool:
        """Whether an optimizer with ``algorithm`` and the group ``live`` may have saved this."""
        return (
            self.algorithm == algorithm.name or self.signature == algorithms.signature(live) != ()
        )


@dataclass
class Manifest:
    world_size: int
    sections: dict[str, dict[str, TensorInfo]] = field(default_factory=dict)
    owners: list[Runs] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    objects: dict[str, int] = field(default_factory=dict)  # the rank that wrote each
    files: list[list[FileInfo]] = field(default_factory=list)  # by rank
    versions: dict[str, str] = field(default_factory=dict)
    topology: list[str] = field(default_factory=list)
    committed_ns: int = 0
    diverged: str | None = None  # a tensor that holds NaN
    differing: dict[str, Difference] = field(default_factory=dict)  # Note [Replicas that differ]
    group_ranks: list[Runs] = field(default_factory=list)  # who had each group, if any differ

    def file_names(self) -> list[str]:
        return [info.name for files in self.files for info in files]

    def with_several_versions(self) -> set[str]:
        """The values of which a reader that takes the first replica's leaves something out."""
        return {key for key, difference in self.differing.items() if difference != "idle"}

    def owner(self, entry: TensorInfo, piece: int) -> int:
        for run in self.owners[entry.owners]:
            if piece < len(run):
                return run[piece]
            piece -= len(run)
        raise IndexError(piece)


def full_name(section: str, name: str) -> str:
    return f"{section}/{name}"


def to_runs(ranks: tuple[int, ...]) -> Runs:
    runs: list[range] = []
    for rank in ranks:
        last = runs[-1] if runs else range(0)
        step = rank - last[0] if len(last) == 1 else last.step
        if last and rank == last[-1] + step:
            runs[-1] = range(last.start, rank + step, step)
        else:
            runs.append(range(rank, rank + 1))
    return tuple(runs)


def optimizer_section(earlier_uses: int) -> str:
    """State goes by its parameter's name. Only a parameter's second optimizer needs a section."""
    return f"optimizer.{earlier_uses}" if earlier_uses else "optimizer"


def numbered(optimizer: int, parameter: int) -> str:
    """The name of a parameter that was converted from a checkpoint without names."""
    return f"#{optimizer}.{parameter}"


def unnumbered(name: str) -> str | int:
    """The parameter's number if the name is one of `numbered`, and else the name."""
    return int(found[1]) if (found := re.fullmatch(r"#\d+\.(\d+)", name)) else name


def is_in(storage: Storage) -> bool:
    """Whether a folder has our manifest, intact or not, rather than none or someone else's."""
    if storage.stat(NAME) is None:
        return False
    is_marked = read_bytes(storage, NAME, 0, len(_START)) == _START
    return is_marked or any(map(OWN_FILE.fullmatch, storage.list()))


def stated_commit_time(storage: Storage) -> int:
    """The time at the start of the manifest, unverified, or 0. Quick whatever the file's size."""
    found = storage.stat(NAME) and _COMMIT_TIME.match(read_bytes(storage, NAME, 0, 256))
    return int(found[1]) if found else 0


def read(storage: Storage) -> Manifest:
    with reading(path := storage.path / NAME):
        if (status := storage.stat(NAME)) is None:
            raise CheckpointError(
                f"{str(storage.path)!r} is not a finished packed checkpoint: {NAME} is missing."
            )
        if status.size > MAX_BYTES:
            raise ValueError(f"a manifest has at most {MAX_BYTES} bytes")
        # A save may replace the manifest with a longer one at any moment.
        data = read_bytes(storage, NAME, 0, 2 * status.size + (1 << 16))
        if not data.startswith(_START) or signed(data[len(_START) + _DIGITS :]) != data:
            raise CheckpointError(
                f"{str(path)!r} is damaged, or not ours: its checksum does not match."
            )
        document = json.loads(data)
        if not 1 <= _count(document["version"]) <= VERSION:
            raise CheckpointError(
                f"{str(path)!r} has format version {document['version']}, but this release reads "
                f"only versions 1 to {VERSION}. Upgrade fsdp-lowbit-state."
            )
        return _parse(document)


def dumps(manifest: Manifest) -> bytes:
    document = {
        "version": VERSION if manifest.differing else 1,
        "committed_ns": manifest.committed_ns,
        "versions": manifest.versions,
        "world_size": manifest.world_size,
        "topology": manifest.topology,
        "owners": list(map(_runs_to_json, manifest.owners)),
        "groups": [g._asdict() | {"settings": values.to_json(g.settings)} for g in manifest.groups],
        "sections": {
            section: {name: _entry_to_json(entry) for name, entry in entries.items()}
            for section, entries in manifest.sections.items()
        },
        "aliases": manifest.aliases,
        "objects": manifest.objects,
        "files": [[info._asdict() for info in files] for files in manifest.files],
    }
    if manifest.diverged:
        document["diverged"] = manifest.diverged
    if manifest.differing:
        document["differing"] = manifest.differing
        document["group_ranks"] = list(map(_runs_to_json, manifest.group_ranks))
    return signed(b'",' + json.dumps(document, allow_nan=False, separators=(",", ":")).encode()[1:])


def signed(rest: bytes) -> bytes:
    """Put the fixed start and the checksum before the ``rest`` of a manifest."""
    return _START + xxh3_64_hexdigest(rest).encode() + rest


def _runs_to_json(runs: Runs) -> list[list[int]]:
    return [[run.start, run.stop, run.step] for run in runs]


def _entry_to_json(entry: TensorInfo) -> dict[str, Any]:
    layout = entry.layout
    cut = {"cuts": layout.cuts} if isinstance(layout, Grid) else {"flat": vars(layout)}
    group = {} if entry.group is None else {"group": entry.group}
    trained = {} if entry.is_trained is None else {"trained": entry.is_trained}
    return {"shape": entry.shape, **cut, "owners": entry.owners, **group, **trained}


def _parse(document: dict[str, Any]) -> Manifest:
    """Check everything that later arithmetic relies on. Any exception means damage."""
    ranks = _count(document["world_size"], MAX_RANKS + 1)
    manifest = Manifest(ranks, committed_ns=_count(document["committed_ns"]))
    manifest.versions = {name: _text(text) for name, text in document["versions"].items()}
    manifest.topology = list(map(_text, document["topology"]))
    manifest.aliases = {alias: _text(name) for alias, name in document["aliases"].items()}
    manifest.objects = {key: _count(rank, ranks) for key, rank in document["objects"].items()}
    manifest.files = [[_parse_file(**info) for info in files] for files in document["files"]]
    if len(manifest.files) != ranks:
        raise ValueError(f"it lists the files of {len(manifest.files)} ranks out of {ranks}")
    manifest.owners = [_parse_runs(runs, ranks) for runs in document["owners"]]
    for group in document["groups"]:
        moments, settings = tuple(map(_text, group["moments"])), values.from_json(group["settings"])
        place = (_count(group["optimizer"]), _count(group["position"]))
        algorithm, signature = _text(group["algorithm"]), map(_text, group.get("signature", ()))
        manifest.groups.append(Group(algorithm, moments, *place, {**settings}, tuple(signature)))
    if "diverged" in document:
        manifest.diverged = _text(document["diverged"])
    if document["version"] > 1:
        manifest.differing = {**document["differing"]}
        manifest.group_ranks = [_parse_runs(runs, ranks) for runs in document["group_ranks"]]
        if not {*manifest.differing.values()} <= {*get_args(Difference)}:
            raise ValueError("it has an unknown kind of difference between replicas")
        if len(manifest.group_ranks) != len(manifest.groups):
            raise ValueError("it does not list the ranks of each group")

    total_bytes = sum(info.size for files in manifest.files for info in files)
    for section, entries in document["sections"].items():
        manifest.sections[section] = {}
        for name, entry in entries.items():
            try:
                parsed = _parse_entry(entry, manifest, has_group=section != MODEL)
                if section == MODEL and math.prod(parsed.shape) > total_bytes:
                    raise ValueError(f"the shape {parsed.shape} is larger than all the files")
            except ValueError as error:
                raise ValueError(f"for {name!r}, {error}") from None
            if section == MODEL and parsed.is_trained is None:
                is_optimized = name in document["sections"].get(optimizer_section(0), ())
                parsed = parsed._replace(is_trained=is_optimized)
            manifest.sections[section][name] = parsed
    return manifest


def _parse_runs(listed: list[list[int]], ranks: int) -> Runs:
    runs = tuple(range(*run) for run in listed)
    for run in runs:
        _count(run[0], ranks), _count(run[-1], ranks)
    return runs


def _parse_file(name: str, size: int, header: str, checksums: str) -> FileInfo:
    if not OWN_FILE.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a data file in this folder")
    return FileInfo(name, _count(size), _text(header), _text(checksums))


def _parse_entry(entry: dict[str, Any], manifest: Manifest, *, has_group: bool) -> TensorInfo:
    shape = tuple(map(_count, entry["shape"]))
    _count(len(shape), 65), _count(math.prod(shape))
    layout: Layout
    if "flat" in entry:
        layout = Flat(**{key: _count(value) for key, value in entry["flat"].items()})
        if layout.offset + math.prod(shape) > layout.size * layout.count:
            raise ValueError("the pieces leave a gap")
    else:
        layout = Grid(tuple((_count(dim, len(shape)), _count(n)) for dim, n in entry["cuts"]))
    owners = _count(entry["owners"], len(manifest.owners))
    if not 0 < layout.count == sum(map(len, manifest.owners[owners])) <= manifest.world_size:
        raise ValueError("the pieces leave a gap: they do not have one owner each")
    group = _count(entry["group"], len(manifest.groups)) if has_group else None
    is_trained = bool(entry["trained"]) if "trained" in entry else None
    return TensorInfo(shape, layout, owners, group, is_trained)


def _count(value: Any, limit: int = 1 << 63) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"expected a whole number below {limit}, but found {value!r:.40}")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a string, but found {value!r:.40}")
    return value
