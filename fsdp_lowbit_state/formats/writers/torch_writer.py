"""Writes an optimizer's state dict as a file of ``torch.save``, a chunk at a time."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.formats import bulk_reads
from fsdp_lowbit_state.formats.parsing.torch_archive import LOCAL_HEADER
from fsdp_lowbit_state.formats.source import SavedOptimizer
from fsdp_lowbit_state.packed.format import datafile
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.storage.files import sync
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_ALIGNMENT = 64  # of a tensor in the file, which `torch.load(mmap=True)` relies on
_ZIP64_EXTRA_BYTES = 20
_PADDING = struct.Struct("<2sH")


def write(path: Path, optimizer: SavedOptimizer, advance: bulk_reads.Advance) -> None:
    """Write what ``torch.save`` would, without holding a whole tensor in memory."""
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.dump(optimizer.state_dict())
    jobs = ((tensor, part) for tensor in pickler.tensors for part in tensor.ranges())
    map_jobs: Any = threads.ahead if bulk_reads.thread_count(pickler.tensors) > 1 else map
    chunks = map_jobs(lambda job: job[0].read(*job[1]), jobs)
    with open(path, "xb") as file, zipfile.ZipFile(file, "w") as archive:
        records = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for index, tensor in enumerate(pickler.tensors):
            entry = _aligned_entry(f"archive/data/{index}", file.tell())
            with archive.open(entry, "w", force_zip64=True) as stream:
                for _, chunk in zip(tensor.ranges(), chunks, strict=False):
                    stream.write(datafile.memory(data_bytes := datafile.as_bytes(chunk)))
                    advance(len(data_bytes) // chunk.itemsize)
    sync(path)


def _aligned_entry(name: str, offset: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    start = offset + LOCAL_HEADER.size + len(name) + _PADDING.size + _ZIP64_EXTRA_BYTES
    entry.extra = _PADDING.pack(b"FB", -start % _ALIGNMENT) + bytes(-start % _ALIGNMENT)
    return entry


class _StorageId(tuple[Any, ...]):
    """The persistent identifier by which a tensor refers to its entry in the file."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.tensors: list[SavedTensor] = []

    def persistent_id(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, _StorageId) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = SavedTensor.of(value)
        if not isinstance(value, SavedTensor):
            return NotImplemented
        key = str(len(self.tensors))
        self.tensors.append(value)
        storage = _StorageId(("storage", torch.UntypedStorage, key, "cpu", value.nbytes))
        strides = layout.strides(layout.whole(value.shape))
        rebuild = upstream.rebuild_tensor.value
        return rebuild, (storage, 0, value.shape, strides, False, OrderedDict(), value.dtype)
