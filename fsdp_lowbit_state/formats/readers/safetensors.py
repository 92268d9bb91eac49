"""Reads a safetensors file of weights, leaving the tensors in the file."""

import json
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.formats import size_limits
from fsdp_lowbit_state.formats.parsing import byte_ranges, torch_archive
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed.format import datafile
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.tensors import layout


def read_tensors(source: Source, path: Path) -> dict[str, Any]:
    file, tensors, end = byte_ranges.ByteRange.of_file(path), {}, 0
    with reading(path):
        length = int.from_bytes(file.read(0, 8), "little")
        entries = json.loads(bytes(file.read(8, min(length, datafile.MAX_HEADER_BYTES))))
        source.safetensors_metadata |= entries.pop("__metadata__", None) or {}
        for name, entry in entries.items():
            (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
            end = max(end, 8 + length + stop)
            storage = file.part(8 + length + start, stop - start)
            dtype, strides = datafile.DTYPES[entry["dtype"]], layout.strides(layout.whole(shape))
            tensors[name] = torch_archive.strided_tensor(storage, dtype, shape, strides, 0, "cpu")
    if end > file.size:  # a load would notice only after it had overwritten the other weights
        size_limits.check(path, list(tensors.values()), file.size)
        raise byte_ranges.truncation_error(path, file.size, end)
    return tensors
