"""Reads one file of ``torch.save`` as a checkpoint."""

from pathlib import Path

from fsdp_lowbit_state.formats import archive, state_dicts
from fsdp_lowbit_state.formats.source import Source


def read(path: Path) -> Source:
    source = Source(path, "torch", [path])
    state_dicts.add(source, archive.load(path))
    return state_dicts.require_optimizer(source)
