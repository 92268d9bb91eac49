"""Joins the parts of a framework's folder, such as packed optimizers and stock weights."""

from collections.abc import Sequence
from typing import Any

from fsdp_lowbit_state.packed.format import manifest, reader
from fsdp_lowbit_state.packed.format.manifest import MODEL, full_name
from fsdp_lowbit_state.packed.format.records import StoredRecord
from fsdp_lowbit_state.packed.format.stored_bundles import StoredFurther
from fsdp_lowbit_state.tensors.layout import Box


class JoinedCheckpoint(reader.Checkpoint):
    """Several checkpoints of one job as one. Each is still read by its own reader.

    Args:
        parts: At most one has weights. The first describes the job. Their optimizers are numbered
            in this order.
    """

    def __init__(self, parts: Sequence[reader.Checkpoint]) -> None:
        first = parts[0].manifest
        self.manifest = manifest.Manifest(
            first.world_size, versions=first.versions, topology=first.topology
        )
        self.manifest.committed_ns = max(part.manifest.committed_ns for part in parts)
        # For each section and name, the part that has the tensor, and its section in that part.
        self._origins: dict[tuple[str, str], tuple[reader.Checkpoint, str]] = {}
        self._object_parts: dict[str, reader.Checkpoint] = {}
        self._optimizer_parts: list[tuple[reader.Checkpoint, int]] = []  # with the index there
        for part in parts:
            self._add(part)

    def _add(self, part: reader.Checkpoint) -> None:
        joined, own = self.manifest, part.manifest
        earlier_groups = len(joined.groups)
        earlier_optimizers = max((group.optimizer + 1 for group in joined.groups), default=0)
        joined.groups += [
            x._replace(optimizer=x.optimizer + earlier_optimizers) for x in own.groups
        ]
        count = max((group.optimizer + 1 for group in own.groups), default=0)
        self._optimizer_parts += [(part, index) for index in range(count)]
        joined.group_ranks += own.group_ranks or [()] * len(own.groups)
        joined.aliases |= own.aliases
        for own_section, infos in own.sections.items():
            for name, info in infos.items():
                section = own_section
                if section != MODEL:
                    uses = sum(name in x for key, x in joined.sections.items() if key != MODEL)
                    section = manifest.optimizer_section(uses)
                    info = info._replace(group=(info.group or 0) + earlier_groups)
                joined.sections.setdefault(section, {})[name] = info
                self._origins[section, name] = part, own_section
                if difference := own.differing.get(full_name(own_section, name)):
                    joined.differing[full_name(section, name)] = difference
        for key in (key for key in own.objects if key not in joined.objects):
            joined.objects[key], self._object_parts[key] = own.objects[key], part
            if key in own.differing:
                joined.differing[key] = own.differing[key]

    def select(self, section: str, name: str, box: Box | None = None) -> reader.Selection:
        part, own_section = self._origins[section, name]
        return part.select(own_section, name, box)._replace(section=section)

    def select_version(self, rank: int, section: str, name: str) -> list[reader.Selection]:
        part, own_section = self._origins[section, name]
        return [x._replace(section=section) for x in part.select_version(rank, own_section, name)]

    def records(self, rank: int, purpose: str) -> dict[tuple[str, str], StoredRecord]:
        """A rank's records, in the parts whose ranks held different values."""
        return {
            (section, name): record
            for (section, name), (part, own_section) in self._origins.items()
            if part.manifest.differing
            and (record := part.records(rank, purpose).get((own_section, name)))
        }

    def further(self, name: str, rank: int = 0, shard: str | None = None) -> StoredFurther:
        section, _, rest = name.partition("/")
        if (section, rest) in self._origins:
            part, own_section = self._origins[section, rest]
            return part.further(full_name(own_section, rest), rank, shard)
        optimizer, dot, member = rest.partition(".")
        for part, index in self._optimizer_parts[int(optimizer) :][:1]:
            return part.further(f"{section}/{index}{dot}{member}", rank, shard)
        return StoredFurther({}, {})

    def has_object(self, key: str, rank: int) -> bool:
        return self._object_parts[key].has_object(key, rank)

    def is_skipped(self, key: str, is_requested: bool) -> bool:
        return self._object_parts[key].is_skipped(key, is_requested)

    def object(self, key: str, rank: int | None = None) -> Any:
        return self._object_parts[key].object(key, rank)
