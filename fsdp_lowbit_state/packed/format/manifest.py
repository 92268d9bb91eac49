"""Reads and writes the manifest, which lists what a checkpoint holds. See docs/format.md."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import torch
from xxhash import xxh3_64_hexdigest

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.packed.format import values
from fsdp_lowbit_state.packed.format.datafile import FileInfo
from fsdp_lowbit_state.schema import algorithms, param_groups
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.storage.protocol import Storage, read_bytes
from fsdp_lowbit_state.tensors.layout import Flat, Grid, Layout, Shape

NAME = "manifest.json"
VERSION = 3  # a checkpoint is written in the lowest version that can hold it
MAX_BYTES = 1 << 28
MAX_RANKS = 1 << 20
MODEL = "model"  # the section of the weights. See `optimizer_section` for the other sections.
NO_SHAPE = (0,)  # marks a converted parameter whose source had neither its state nor its shape
# How the keys of a bundle's arrays start. A shard's bundle is meant to differ between ranks.
BUNDLE, SHARD_BUNDLE = "bundle/", "shard_bundle/"
CONVERTED = "converted from "  # how the topology of a converted checkpoint starts

# Only these names are ever opened or deleted, so a manifest cannot point outside its folder.
OWN_FILE = re.compile(r"packed-[0-9a-f]{16}(-\d+-\d+\.safetensors|\.manifest\.tmp)", re.ASCII)
_START = b'{"format":"fsdp-lowbit-state","checksum":"'
_DIGITS = 16
_COMMIT_TIME = re.compile(
    re.escape(_START) + rb'.{16}","version":\d+,"committed_ns":([0-8]?\d{1,18}),'
)

RankRanges = tuple[range, ...]  # a list of ranks, compressed
# What differs between replicas: a parameter, any other value, or only that some have no state.
Difference = Literal["weights", "state", "idle"]


class TensorInfo(NamedTuple):
    """The manifest's entry for a tensor of the model, or for a parameter's optimizer state."""

    shape: Shape
    layout: Layout
    owners: int  # an index into `Manifest.owners`, which gives the rank that wrote each piece
    group: int | None = None  # an index into `Manifest.groups`
    is_trained: bool | None = None  # whether a weight is trainable, or has been trained


class ParamGroup(NamedTuple):
    algorithm: str
    moments: tuple[str, ...]  # empty under the default adapter
    optimizer: int  # the optimizer's index on its rank
    position: int  # the group's index in that optimizer
    settings: dict[str, Any]
    # The settings' names, if a conversion had to guess the algorithm.
    signature: tuple[str, ...] = ()

    def plain_settings(self) -> dict[str, Any]:
        """The settings, with numbers in place of the tensors that hold the rates."""
        items = self.settings.items()
        return {k: x.item() if torch.is_tensor(x) and x.numel() == 1 else x for k, x in items}

    def matches(
        self,
        algorithm: algorithms.Algorithm,
        live: dict[str, Any],
        gained: frozenset[str] = frozenset(),
    ) -> bool:
        """Whether an optimizer with ``algorithm`` and the group ``live`` can load this group.

        Args:
            gained: The keys that the optimizer may add to a group while it trains.
        """
        if self.algorithm == algorithm.name:
            return True
        # Portable settings have `amsgrad`, and lack those that bitsandbytes has only for AdEMAMix.
        incidental = {"amsgrad", *param_groups.ADEMAMIX_SETTINGS} if algorithm.is_known else set()
        if "foreach" in self.signature and "amsgrad" not in self.signature:
            incidental.discard("amsgrad")  # all that tells torch's RAdam from its Adam
        different = {*self.signature} ^ {*algorithms.signature(live)}
        different -= gained - live.keys()
        return bool(self.signature) and different <= incidental


@dataclass
class Manifest:
    world_size: int
    sections: dict[str, dict[str, TensorInfo]] = field(default_factory=dict)
    owners: list[RankRanges] = field(default_factory=list)
    groups: list[ParamGroup] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    objects: dict[str, int] = field(default_factory=dict)  # the first rank that had each key
    files: list[list[FileInfo]] = field(default_factory=list)  # by rank
    versions: dict[str, str] = field(default_factory=dict)
    topology: list[str] = field(default_factory=list)
    committed_ns: int = 0
    diverged: str | None = None  # a tensor that holds NaN
    differing: dict[str, Difference] = field(default_factory=dict)  # Note [Replicas that differ]
    group_ranks: list[RankRanges] = field(default_factory=list)  # the ranks that had each group

    def file_names(self) -> list[str]:
        return [info.name for files in self.files for info in files]

    def with_several_versions(self) -> set[str]:
        """The keys for which the first replica's value cannot stand in for the other replicas'."""
        keys = (key for key, difference in self.differing.items() if difference != "idle")
        return {key for key in keys if not key.startswith(SHARD_BUNDLE)}

    def owner(self, info: TensorInfo, piece: int) -> int:
        """The rank that wrote a piece of a tensor."""
        for ranks in self.owners[info.owners]:
            if piece < len(ranks):
                return ranks[piece]
            piece -= len(ranks)
        raise IndexError(piece)


def full_name(section: str, name: str) -> str:
    return f"{section}/{name}"


def is_bundle(key: str) -> bool:
    """Whether the key of an object is that of an array in a bundle."""
    return key.startswith((BUNDLE, SHARD_BUNDLE))


def to_ranges(ranks: Iterable[int]) -> RankRanges:
    ranges: list[range] = []
    for rank in ranks:
        last = ranges[-1] if ranges else range(0)
        step = rank - last[0] if len(last) == 1 else last.step
        if last and rank == last[-1] + step:
            ranges[-1] = range(last.start, rank + step, step)
        else:
            ranges.append(range(rank, rank + 1))
    return tuple(ranges)


def optimizer_section(earlier_uses: int) -> str:
    """The section for a parameter's state, given how many earlier optimizers have the parameter."""
    return f"optimizer.{earlier_uses}" if earlier_uses else "optimizer"


def numbered(optimizer: int, parameter: int) -> str:
    """The name of a parameter that was converted from a checkpoint without names."""
    return f"#{optimizer}.{parameter}"


def unnumbered(name: str) -> str | int:
    """Return the parameter's number if `numbered` made the name, and otherwise the name."""
    return int(found[1]) if (found := re.fullmatch(r"#\d+\.(\d+)", name)) else name


def is_in(storage: Storage) -> bool:
    """Whether a folder has a manifest of this format, even a damaged one."""
    if storage.stat(NAME) is None:
        return False
    is_marked = read_bytes(storage, NAME, 0, len(_START)) == _START
    return is_marked or any(map(OWN_FILE.fullmatch, storage.list()))


def stated_commit_time(storage: Storage) -> int:
    """Read only the commit time, without verifying the manifest. Return 0 if there is none."""
    found = storage.stat(NAME) and _COMMIT_TIME.match(read_bytes(storage, NAME, 0, 256))
    return int(found[1]) if found else 0


def read(storage: Storage) -> Manifest:
    with reading(path := storage.path / NAME):
        if (status := storage.stat(NAME)) is None:
            raise CheckpointError(
                f"{str(storage.path)!r} is not a finished packed checkpoint: {NAME} is missing. "
                "For a run's folder, use latest(). Only load() and the commands read other "
                "formats. If the save was cut short, use an earlier checkpoint."
            )
        if status.size > MAX_BYTES:
            raise ValueError(f"a manifest has at most {MAX_BYTES} bytes")
        # A save may replace the manifest with a longer one at any moment.
        data = read_bytes(storage, NAME, 0, 2 * status.size + (1 << 16))
        if not data.startswith(_START) or signed(data[len(_START) + _DIGITS :]) != data:
            raise CheckpointError(
                f"{str(path)!r} is damaged, or is not a packed manifest: its checksum is wrong."
            )
        document = json.loads(data)
        if not 1 <= _count(document["version"]) <= VERSION:
            raise CheckpointError(
                f"{str(path)!r} has format version {document['version']}, but this release reads "
                f"only versions 1 to {VERSION}. Upgrade fsdp-lowbit-state."
            )
        return _parse(document)


def dumps(manifest: Manifest) -> bytes:
    version = 3 if any(map(is_bundle, manifest.objects)) else 2 if manifest.differing else 1
    document = {
        "version": version,
        "committed_ns": manifest.committed_ns,
        "versions": manifest.versions,
        "world_size": manifest.world_size,
        "topology": manifest.topology,
        "owners": manifest.owners,
        "groups": [g._asdict() | {"settings": values.to_json(g.settings)} for g in manifest.groups],
        "sections": {
            section: {name: _info_to_json(info) for name, info in tensors.items()}
            for section, tensors in manifest.sections.items()
        },
        "aliases": manifest.aliases,
        "objects": manifest.objects,
        "files": [[info._asdict() for info in files] for files in manifest.files],
    }
    if manifest.diverged:
        document["diverged"] = manifest.diverged
    if version > 1:
        document |= {"differing": manifest.differing, "group_ranks": manifest.group_ranks}
    text = json.dumps(document, allow_nan=False, separators=(",", ":"), default=_range_to_json)
    return signed(b'",' + text.encode().removeprefix(b"{"))


def signed(rest: bytes) -> bytes:
    """Put the fixed start and the checksum before the ``rest`` of a manifest."""
    return _START + xxh3_64_hexdigest(rest).encode() + rest


def _range_to_json(ranks: range) -> list[int]:
    return [ranks.start, ranks.stop, ranks.step]


def _info_to_json(info: TensorInfo) -> dict[str, Any]:
    layout = info.layout
    cut = {"cuts": layout.cuts} if isinstance(layout, Grid) else {"flat": vars(layout)}
    group = {} if info.group is None else {"group": info.group}
    trained = {} if info.is_trained is None else {"trained": info.is_trained}
    return {"shape": info.shape, **cut, "owners": info.owners, **group, **trained}


def _parse(document: dict[str, Any]) -> Manifest:
    """Check everything that later arithmetic relies on. Any exception means damage."""
    ranks = _count(document["world_size"], MAX_RANKS + 1)
    manifest = Manifest(ranks, committed_ns=_count(document["committed_ns"]))
    manifest.versions = {name: _text(text) for name, text in document["versions"].items()}
    manifest.topology = list(map(_text, document["topology"]))
    manifest.aliases = {alias: _text(name) for alias, name in document["aliases"].items()}
    manifest.objects = {key: _count(rank, ranks) for key, rank in document["objects"].items()}
    manifest.files = [list(map(_parse_file, files)) for files in document["files"]]
    if len(manifest.files) != ranks:
        raise ValueError(f"expected the files of {ranks} ranks, but found {len(manifest.files)}")
    manifest.owners = [_parse_ranges(ranges, ranks) for ranges in document["owners"]]
    for group in document["groups"]:
        moments, settings = tuple(map(_text, group["moments"])), values.from_json(group["settings"])
        place = (_count(group["optimizer"]), _count(group["position"]))
        name, signature = _text(group["algorithm"]), tuple(map(_text, group.get("signature", ())))
        manifest.groups.append(ParamGroup(name, moments, *place, {**settings}, signature))
    if "diverged" in document:
        manifest.diverged = _text(document["diverged"])
    if document["version"] > 1:
        manifest.differing = {**document["differing"]}
        manifest.group_ranks = [_parse_ranges(ranges, ranks) for ranges in document["group_ranks"]]
        if not {*manifest.differing.values()} <= {*get_args(Difference)}:
            raise ValueError("'differing' has an unknown kind of difference")
        if len(manifest.group_ranks) != len(manifest.groups):
            raise ValueError("'group_ranks' does not have one list for each group")

    total_bytes = sum(info.size for files in manifest.files for info in files)
    optimized = document["sections"].get(optimizer_section(0), ())
    for section, entries in document["sections"].items():
        manifest.sections[section] = {}
        for name, entry in entries.items():
            try:
                info = _parse_info(entry, manifest, has_group=section != MODEL)
                if section == MODEL and math.prod(info.shape) > total_bytes:
                    raise ValueError(f"the shape {info.shape} is larger than all the files")
            except ValueError as error:
                raise ValueError(f"for {name!r}, {error}") from None
            if section == MODEL and info.is_trained is None:
                info = info._replace(is_trained=name in optimized)
            manifest.sections[section][name] = info
    return manifest


def _parse_ranges(listed: list[list[int]], world_size: int) -> RankRanges:
    ranges = tuple(range(*bounds) for bounds in listed)
    for ranks in ranges:
        _count(ranks[0], world_size), _count(ranks[-1], world_size)
    return ranges


def _parse_file(file: dict[str, Any]) -> FileInfo:
    if not OWN_FILE.fullmatch(name := file["name"]):
        raise ValueError(f"{name!r} is not the name of a data file in this folder")
    return FileInfo(name, _count(file["size"]), _text(file["header"]), _text(file["checksums"]))


def _parse_info(entry: dict[str, Any], manifest: Manifest, *, has_group: bool) -> TensorInfo:
    shape = tuple(map(_count, entry["shape"]))
    _count(len(shape), 65), _count(math.prod(shape))  # torch's limits
    layout: Layout
    if "flat" in entry:
        layout = Flat(*(_count(entry["flat"][key]) for key in ("offset", "size", "count")))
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
