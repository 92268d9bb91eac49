"""Reads the optimizer that ColossalAI's Gemini has saved in several files."""

import json
from pathlib import Path

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.readers import archive, nested
from fsdp_lowbit_state.formats.readers.byte_ranges import inside
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.storage.files import reading

INDEX = "*optim*.index.json"


def read(path: Path) -> Source:
    with reading(path):
        index = json.loads(path.read_bytes())
        groups = inside(path.parent, index["metadata"]["param_groups"])
        homes = {key: inside(path.parent, name) for key, name in index["weight_map"].items()}
        shards = list(dict.fromkeys(homes.values()))
        state = {}
        for shard in shards:
            for key, entry in trees.by_text(archive.load(shard)).items():
                if homes.get(key, shard) != shard:
                    raise CheckpointError(
                        f"{str(shard)!r} has parameter {key!r}, which the index puts in another "
                        "file. The files may be from different saves."
                    )
                state[key] = entry
    for key, home in homes.items():
        if key not in state:
            raise CheckpointError(f"{str(home)!r} lacks parameter {key!r}, which the index lists.")
    source = Source(path.parent, "colossalai", [path, groups, *shards])
    source.topology = [f"whole parameters in {len(shards)} files"]
    nested.add(source, {"state": state, "param_groups": archive.load(groups)})
    return nested.require_optimizer(source)
