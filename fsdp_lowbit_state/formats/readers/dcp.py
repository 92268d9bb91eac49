"""Reads a folder of ``torch.distributed.checkpoint``, without running its pickles."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import sizes, trees, unpickling
from fsdp_lowbit_state.formats.readers import archive, nested
from fsdp_lowbit_state.formats.readers.byte_ranges import ByteRange, inside
from fsdp_lowbit_state.formats.source import Key, Source
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.moments import Moment
from fsdp_lowbit_state.tensors.saved_tensor import Piece, SavedTensor

METADATA = ".metadata"
_LIGHTNING_REST = "meta.pt"


def read(folder: Path) -> Source:
    source = Source(folder, "dcp", [], keeps_keys=True)
    tree = contents(source, folder)
    if (rest := folder / _LIGHTNING_REST).is_file():
        source.files.append(rest)
        tree = archive.load(rest) | tree
    nested.add(source, tree)
    return nested.require_optimizer(source)


def contents(source: Source, folder: Path) -> Any:
    """Return the state dict that was saved, and tell ``source`` of the files and the ranks."""
    if not (path := folder / METADATA).is_file():
        raise CheckpointError(
            f"{str(folder)!r} is an unfinished DCP checkpoint: {METADATA}, which is written last, "
            "is missing. If it is a copy, see that hidden files were copied too."
        )
    with reading(path):
        metadata = unpickling.loads(path.read_bytes()).state
        items = _items(folder, metadata["storage_data"])
        files = _whole_files([item for own in items.values() for item in own.values()])
        tree = trees.nest(_values(folder, metadata, items))

    source.files += [path, *files]
    sizes.check_tensors(source, trees.tensors(tree))
    ranks = [int(found[1]) for file in files if (found := re.match(r"__(\d+)_", file.name))]
    source.world_size = max(source.world_size or 0, max(ranks, default=0) + 1)
    cuts = {_cuts(tensor) for tensor in trees.tensors(tree)} - {""}
    source.topology = sorted({*source.topology, *sorted(cuts, key=lambda c: (len(c), c))[-3:]})
    return tree


def file_names(folder: Path) -> set[str]:
    """The files of the checkpoint in ``folder``. If it is damaged, all that are named like them."""
    try:
        with reading(path := folder / METADATA):
            storage_data = unpickling.loads(path.read_bytes()).state["storage_data"]
            return {METADATA, *(info.state["relative_path"] for info in storage_data.values())}
    except CheckpointError:
        return {METADATA, *(path.name for path in folder.glob("__*_*.distcp"))}


def _items(folder: Path, storage_data: Any) -> dict[str, dict[Any, ByteRange]]:
    items: dict[str, dict[Any, ByteRange]] = defaultdict(dict)
    path_of = functools.cache(functools.partial(inside, folder))
    for index, info in storage_data.items():
        if extensions := info.state.get("transform_descriptors"):
            raise UnknownFormatError(
                f"{str(folder)!r} was written through the extensions {extensions}. Load it with "
                "torch.distributed.checkpoint, and save it without them."
            )
        at = index.state.get("offset")
        item = ByteRange.of_file(
            path_of(info.state["relative_path"]), info.state["offset"], info.state["length"]
        )
        items[index.state["fqn"]][at and at.args[0]] = item
    return items


def _whole_files(items: list[ByteRange]) -> list[Path]:
    ends: dict[Path, int] = defaultdict(int)
    for item in items:
        ends[item.path] = max(ends[item.path], item.offset + item.size)
    for path, end in ends.items():
        with reading(path):
            if (size := path.stat().st_size) < end:
                raise CheckpointError(f"{str(path)!r} is cut short: it has {size} of {end} bytes.")
    return list(ends)


def _values(folder: Path, metadata: Any, items: dict[str, Any]) -> Iterator[tuple[Key, Any]]:
    keys = metadata.get("planner_data") or {}
    for name, described in metadata["state_dict_metadata"].items():
        if described.name.endswith(".BytesStorageMetadata"):
            yield keys.get(name, (name,)), archive.load(items[name][None])
            continue
        shape, pieces = described.state["size"].args[0], {}
        for chunk in described.state["chunks"]:
            at, sides = (chunk.state[key].args[0] for key in ("offsets", "sizes"))
            box = tuple(range(start, start + n) for start, n in zip(at, sides, strict=True))
            if layout.numel(box) and layout.intersection(box, layout.whole(shape)) == box:
                item = items[name][at]
                pieces[at] = Piece(box, _Chunk(item, sides).open, kind=(item.size, sides))
        if (held := sum(layout.numel(piece.box) for piece in pieces.values())) != math.prod(shape):
            raise CheckpointError(
                f"{str(folder)!r} is incomplete: it has {held} of the {math.prod(shape)} elements "
                f"of {name!r}."
            )
        dtype = archive.DTYPES[described.state["properties"].state[0].name]
        yield keys.get(name, (name,)), SavedTensor(shape, dtype, list(pieces.values()))


class _Chunk:
    def __init__(self, item: ByteRange, shape: layout.Shape) -> None:
        self._item, self._shape = item, shape

    @functools.cached_property
    def _piece(self) -> Piece:
        tensor = archive.load(self._item)
        if not isinstance(tensor, SavedTensor) or tensor.numel != math.prod(self._shape):
            raise CheckpointError(
                f"{str(self._item.path)!r} should have a tensor of shape {list(self._shape)} at "
                f"offset {self._item.offset}, but has {getattr(tensor, 'shape', tensor)!r:.100}. "
                "It may be from another save than the metadata."
            )
        return tensor.pieces[0]

    def open(self, verified: bool) -> Moment:
        with reading(self._item.path):
            return self._piece.open(verified)


def _cuts(tensor: SavedTensor) -> str:
    return ", ".join(f"dimension {dim} in {n} shards" for dim, n in tensor.cuts())
