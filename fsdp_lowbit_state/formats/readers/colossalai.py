"""Reads the optimizer that ColossalAI's Gemini has saved in several files."""

import json
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.parsing import byte_ranges, checkpoint_dict, torch_archive
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.storage.files import reading

INDEX = "*optim*.index.json"


def read(path: Path) -> Source:
    with reading(path):
        index, state = json.loads(path.read_bytes()), {}
        groups = byte_ranges.file_in(path.parent, index["metadata"]["param_groups"])
        file_of = {k: byte_ranges.file_in(path.parent, x) for k, x in index["weight_map"].items()}
        files = list(dict.fromkeys(file_of.values()))
        for file in files:
            for key, entry in trees.with_string_keys(torch_archive.load(file)).items():
                if file_of.get(key, file) != file:
                    raise CheckpointError(
                        f"{str(file)!r} has parameter {key!r}, which the index puts in another "
                        "file. The files may be from different saves."
                    )
                state[key] = entry
    for key, file in file_of.items():
        if key not in state:
            raise CheckpointError(f"{str(file)!r} lacks parameter {key!r}, which the index lists.")
    source = Source(path.parent, "colossalai", [path, groups, *files])
    source.topology = [f"whole parameters in {len(files)} files"]
    checkpoint_dict.add(source, {"state": state, "param_groups": torch_archive.load(groups)})
    return source
