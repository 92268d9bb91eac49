"""Reads a folder of ``torch.distributed.checkpoint`` (DCP), without running its pickles."""

import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import size_limits, trees
from fsdp_lowbit_state.formats.parsing import checkpoint_dict, torch_archive, unpickling
from fsdp_lowbit_state.formats.parsing.byte_ranges import ByteRange, file_in, truncation_error
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.tensors import layout, moments
from fsdp_lowbit_state.tensors.saved_tensor import Piece, SavedTensor

METADATA = ".metadata"
_Items = dict[tuple[str, Any], ByteRange]  # by flattened key, and by offsets for a tensor's chunk


def read(folder: Path) -> Source:
    tree = read_tree(source := Source(folder, "dcp", []), folder)
    if (lightning_entries := folder / "meta.pt").is_file():
        source.files.append(lightning_entries)
        tree = torch_archive.load(lightning_entries) | tree
    checkpoint_dict.add(source, tree)
    return source


def read_tree(source: Source, folder: Path) -> Any:
    """Return the saved state dict. Add the files, the ranks and the sharding to ``source``."""
    if not (path := folder / METADATA).is_file():
        raise CheckpointError(
            f"{str(folder)!r} is an unfinished DCP checkpoint: {METADATA}, which is written last, "
            "is missing. If the folder is a copy, check that hidden files were copied too."
        )
    with reading(path):
        metadata = unpickling.loads(path.read_bytes()).state
        items = _locate_items(folder, metadata["storage_data"])
        tree = trees.unflatten(_values(folder, metadata, items))

    files, tensors = dict.fromkeys(item.path for item in items.values()), trees.tensors(tree)
    source.files += [path, *files]
    size_limits.check(source.path, tensors, source.stored_bytes())
    ranks = [int(found[1]) for file in files if (found := re.match(r"__(\d+)_", file.name))]
    source.world_size = max(source.world_size or 0, max(ranks, default=0) + 1)
    cuts = {", ".join(f"dimension {d} in {n} shards" for d, n in x.cuts()) for x in tensors} - {""}
    source.topology = sorted({*source.topology, *sorted(cuts, key=lambda c: (len(c), c))[-3:]})
    return tree


def file_names(folder: Path) -> set[str]:
    """The files of the checkpoint in ``folder``. If its metadata is damaged, guess by name."""
    try:
        with reading(path := folder / METADATA):
            storage_data = unpickling.loads(path.read_bytes()).state["storage_data"]
            return {METADATA, *(info.state["relative_path"] for info in storage_data.values())}
    except CheckpointError:
        return {METADATA, *(path.name for path in folder.glob("__*_*.distcp"))}


def _locate_items(folder: Path, storage_data: Any) -> _Items:
    items: _Items = {}
    file_named = functools.cache(lambda name: ByteRange.of_file(file_in(folder, name)))
    for index, info in ((key.state, value.state) for key, value in storage_data.items()):
        if extensions := info.get("transform_descriptors"):
            raise UnknownFormatError(
                f"{str(folder)!r} was written with the extensions {extensions}. Load it with "
                "torch.distributed.checkpoint, and save it without them."
            )
        file, offsets = file_named(info["relative_path"]), index.get("offset")
        if (end := info["offset"] + info["length"]) > file.size:
            raise truncation_error(file.path, file.size, end)
        items[index["fqn"], offsets and offsets.args[0]] = file.part(info["offset"], info["length"])
    return items


def _values(folder: Path, metadata: Any, items: _Items) -> Iterator[tuple[trees.Key, Any]]:
    keys = metadata.get("planner_data") or {}
    for name, described in metadata["state_dict_metadata"].items():
        if described.name.endswith(".BytesStorageMetadata"):
            yield keys.get(name, (name,)), torch_archive.load(items[name, None])
            continue
        shape, pieces = described.state["size"].args[0], {}
        for chunk in described.state["chunks"]:
            offsets, sizes = (chunk.state[key].args[0] for key in ("offsets", "sizes"))
            box = tuple(range(start, start + n) for start, n in zip(offsets, sizes, strict=True))
            if layout.numel(box) and layout.intersection(box, layout.whole(shape)) == box:
                item = items[name, offsets]
                pieces[offsets] = Piece(box, _Chunk(item, sizes).open, kind=(item.size, sizes))
        if (held := sum(layout.numel(piece.box) for piece in pieces.values())) != math.prod(shape):
            raise CheckpointError(
                f"{str(folder)!r} is incomplete: it has {held} of the {math.prod(shape)} elements "
                f"of {name!r}."
            )
        dtype = torch_archive.DTYPES[described.state["properties"].state[0].name]
        yield keys.get(name, (name,)), SavedTensor(shape, dtype, list(pieces.values()))


class _Chunk:
    """One shard of a tensor. Its archive is parsed when the shard is first opened."""

    def __init__(self, item: ByteRange, shape: layout.Shape) -> None:
        self._item, self._shape = item, shape

    @functools.cached_property
    def _piece(self) -> Piece:
        tensor = torch_archive.load(self._item.fetched_at_once())
        if not isinstance(tensor, SavedTensor) or tensor.numel != math.prod(self._shape):
            raise CheckpointError(
                f"{str(self._item.path)!r} should have a tensor of shape {list(self._shape)} at "
                f"offset {self._item.offset}, but has {getattr(tensor, 'shape', tensor)!r:.100}. "
                "The file and the metadata may be from different saves."
            )
        return tensor.pieces[0]

    def open(self, verified: bool) -> moments.Moment:
        with reading(self._item.path):
            return self._piece.open(verified)
