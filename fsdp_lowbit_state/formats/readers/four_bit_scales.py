"""Reads the scales of 4-bit layers, which lie beside the stock files of accelerate under FSDP."""

import re
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.formats.parsing import torch_archive
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.schema.names import NameIndex
from fsdp_lowbit_state.storage.files import reading

_MODEL = re.compile(r"pytorch_model_fsdp(?:_(?P<index>\d+))?(\.bin)?")


def file_in(folder: Any, model_index: int) -> Path:
    return Path(folder, f"four_bit_scales_{model_index}.bin")


def add(source: Source, weights: dict[str, Any], model_path: Path) -> None:
    """Complete the weights from ``model_path``, under the keys of the layers' own state dicts."""
    found = _MODEL.fullmatch(model_path.name)
    if not found or not (path := file_in(model_path.parent, int(found["index"] or 0))).exists():
        return
    source.files.append(path)
    with reading(path):
        for name, saved in NameIndex(weights).rekey(torch_archive.load(path)).items():
            weights |= {f"{name}.{key}": tensor for key, tensor in saved["parts"].items()}
