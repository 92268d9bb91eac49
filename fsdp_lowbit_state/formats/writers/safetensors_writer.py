"""Writes weights as safetensors files in Hugging Face's layout, one chunk of a tensor at a time."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import bulk_reads
from fsdp_lowbit_state.packed.format import datafile
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.storage.files import sync
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

OWN_FILE = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Weight(NamedTuple):
    """A tensor to write.

    Attributes:
        dtype: The dtype in the file.
        check: Is given each chunk as it was read and as it will be written, and may raise.
    """

    saved: SavedTensor
    dtype: torch.dtype
    check: Callable[[Tensor, Tensor], None] | None = None

    @property
    def nbytes(self) -> int:
        return self.saved.numel * self.dtype.itemsize


def write(
    folder: Path,
    stem: str,
    weights: Mapping[str, Weight],
    max_shard_bytes: float,
    metadata: Mapping[str, str],
    advance: bulk_reads.Advance,
) -> None:
    """Write ``<stem>.safetensors`` or, if the weights do not fit, its shards and their index."""
    shards, weight_map = list(_shards(weights, max_shard_bytes)), dict[str, str]()
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        _write_file(path := folder / f"{stem}{suffix}.safetensors", shard, metadata, advance)
        weight_map |= dict.fromkeys(shard, path.name)
    if len(shards) > 1:
        total = sum(weight.nbytes for weight in weights.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def write_json(path: Path, contents: Any) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")
    sync(path)


def _shards(weights: Mapping[str, Weight], max_bytes: float) -> Iterator[dict[str, Weight]]:
    """Fill one file after another. A weight that is larger than the limit gets its own file."""
    shard, size = dict[str, Weight](), 0
    for name, weight in weights.items():
        if shard and size + weight.nbytes > max_bytes:
            yield shard
            shard, size = {}, 0
        shard[name], size = weight, size + weight.nbytes
    yield shard


def _write_file(
    path: Path,
    weights: Mapping[str, Weight],
    metadata: Mapping[str, str],
    advance: bulk_reads.Advance,
) -> None:
    entries: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
    starts, end = {}, 0
    # Wide elements go first, so that every tensor is aligned.
    for name, weight in sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize):
        if (dtype := datafile.DTYPE_NAMES.get(weight.dtype)) is None:
            raise CheckpointError(f"{name!r} is {weight.dtype}, which safetensors cannot hold.")
        starts[name], end = end, end + weight.nbytes
        offsets = [starts[name], end]
        entries[name] = {"dtype": dtype, "shape": weight.saved.shape, "data_offsets": offsets}
    header = datafile.encode_header(entries)

    with open(path, "xb") as file:
        file.write(header)
    tasks = [
        functools.partial(_write_weight, path, len(header) + start, weights[name], advance)
        for name, start in starts.items()
    ]
    threads.run_all(tasks, bulk_reads.thread_count(weight.saved for weight in weights.values()))
    sync(path)


def _write_weight(path: Path, start: int, weight: Weight, advance: bulk_reads.Advance) -> None:
    with open(path, "r+b") as file:
        file.seek(start)
        for chunk in bulk_reads.chunks(weight.saved, advance):
            cast = chunk.to(weight.dtype)
            if weight.check:
                weight.check(chunk, cast)
            file.write(datafile.memory(data := datafile.as_bytes(cast)))
            _start_writeback(file.fileno(), start, len(data))
            start += len(data)


def _start_writeback(descriptor: int, start: int, size: int) -> None:
    """Have the disk work while the next chunks are read, so that little is left for ``sync``."""
    if hasattr(os, "posix_fadvise") and size >= 1 << 18:
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)
