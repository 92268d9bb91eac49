"""Presents a `Source` as the packed checkpoint that a conversion would write, without writing."""

from collections.abc import Mapping
from typing import Any

import torch

from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.source import Parameter, Source, require_unused_key
from fsdp_lowbit_state.formats.writers import packed_writer
from fsdp_lowbit_state.further import bundles
from fsdp_lowbit_state.further.fields import is_scalar
from fsdp_lowbit_state.optimizer import restoring
from fsdp_lowbit_state.packed.format import manifest, reader, records
from fsdp_lowbit_state.packed.format.stored_bundles import (
    StoredFurther,
    additions_name,
    common_name,
)
from fsdp_lowbit_state.schema import names, rules
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor


class _Record(records.StoredRecord):
    """A whole weight, or all of a parameter's state. Its fields are the source's tensors."""

    def __init__(
        self, section: str, name: str, numel: int, fields: Mapping[str, Any], scalars: Any
    ) -> None:
        self.section, self.starts, self.numel, self.boxes = section, {name: 0}, numel, {}
        self.scalars, self.fields = scalars, dict(fields)
        # A weight is read as it is. A moment may be stored as codes, or narrower than it claims.
        self.dtypes = {
            field: tensor.dtype if section == manifest.MODEL else packed_writer.stored_dtype(tensor)
            for field, tensor in fields.items()
        }


class _Selection(reader.Selection):
    def tensor(self, field: str, dtype: torch.dtype | None = None) -> SavedTensor:
        record: Any = self.stored[0].record
        zeros = SavedTensor(self.shape, torch.float32)
        return record.fields.get(field, zeros).to(dtype or record.dtypes[field])


class _Outline(packed_writer.Plan):
    """Describes the source as a conversion does, but keeps the tensors and objects as they are."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, lambda elements: None)
        self.records: dict[tuple[str, str], _Record] = {}
        self.objects: dict[str, Any] = {}
        self.further: dict[str, StoredFurther] = {}
        self.shapeless: dict[tuple[str, str], dict[str, SavedTensor]] = {}  # with their tensors

    def add_state(
        self, section: str, name: str, shape: Any, parameter: Parameter, scalars: Any
    ) -> None:
        """Only moments and scalars go into the record. The rest is read when it is loaded."""
        moments = {k: x for k, x in parameter.moments.items() if x.shape == shape}
        rest = {key: x for key, x in parameter.moments.items() if key not in moments}
        rest |= {key: x for key, x in scalars.items() if not is_scalar(x)}
        self.add(section, name, shape, moments, {k: x for k, x in scalars.items() if k not in rest})
        with rules.naming_parameter(name, shape):
            by_kind = bundles.split(parameter.bundles)[1]
        optimizer = self.manifest.groups[-1].optimizer
        own_names = {
            bundles.COMMON: common_name(optimizer, 0),
            bundles.ADDITIONS: additions_name(optimizer),
        }
        for kind in own_names.keys() & by_kind.keys():
            earlier = self.further.get(own_names[kind], StoredFurther({kind: []}, {})).bundles[kind]
            self.further[own_names[kind]] = StoredFurther(
                {kind: [*earlier, *by_kind.pop(kind)]}, {}
            )
        self.further[manifest.full_name(section, name)] = StoredFurther(
            by_kind, rest, is_packed=False
        )
        if parameter.shape is None and (parameter.moments or scalars or by_kind):
            self.shapeless[section, name] = parameter.moments

    def add(self, section: str, name: str, shape: Any, fields: Any, scalars: Any) -> None:
        group = None if section == manifest.MODEL else len(self.manifest.groups) - 1
        info = manifest.TensorInfo(tuple(shape), layout.Grid(), 0, group)
        self.manifest.sections.setdefault(section, {})[name] = info
        numel = layout.numel(layout.whole(shape))
        self.records[section, name] = _Record(section, name, numel, fields, scalars)

    def add_object(self, key: str, value: Any) -> None:
        require_unused_key(key, self.objects)
        self.objects[key], self.manifest.objects[key] = value, 0


class SourceCheckpoint(reader.Checkpoint):
    """No values of a source differ between ranks, so a load needs only these methods."""

    def __init__(self, source: Source) -> None:
        outline = _Outline(source)
        for name, value in source.weights.items():
            if isinstance(value, SavedTensor) and not name.endswith(names.EXTRA_STATE):
                outline.add(manifest.MODEL, name, value.shape, {records.VALUES: value}, {})
            elif trees.is_writable(value):
                outline.add_object(f"module/{name}", value)
        # The first optimizer to list a name gets the section in which a load looks first.
        optimizers = sorted(
            source.optimizers, key=lambda x: x.model_key not in (None, source.weights_key)
        )
        for index, optimizer in enumerate(optimizers):
            outline.add_optimizer(index, optimizer)
        self._additions: dict[str, list[Any]] = {}
        self._beside: dict[str, dict[trees.Key, str]] = {}
        for key, value in source.others.items():
            outline.add_object("extra/" + trees.dotted(key), value)
            for index, own in enumerate(optimizers):
                path = key[len(own.key) :]
                if key[: len(own.key)] == own.key and path[:1] != (restoring.SHARD_MARKS,):
                    self._additions.setdefault(additions_name(index), []).append((path, value))
                if own.key and key and key[:-1] == own.key[:-1] and trees.is_writable(value):
                    beside = self._beside.setdefault(additions_name(index), {})
                    beside[key[-1:]] = "extra/" + trees.dotted(key)

        self.manifest = saved = outline.manifest
        self._tensors, self._objects = outline.records, outline.objects
        self._further, self._shapeless = outline.further, outline.shapeless
        saved.world_size = source.world_size or 1
        saved.topology, saved.versions = source.topology, source.versions
        saved.committed_ns = max((x.modified_ns for x in source.file_statuses()), default=0)
        outline.mark_trained(source)

    def select(self, section: str, name: str, box: layout.Box | None = None) -> reader.Selection:
        shape = self.manifest.sections[section][name].shape
        box = layout.whole(shape) if box is None else box
        stored = reader.StoredBox(layout.whole(shape), self._tensors[section, name], 0)
        return _Selection(section, name, shape, box, [stored] if layout.numel(box) else [])

    def has_state(self, section: str, name: str) -> bool:
        record, rest = self._tensors[section, name], self.further(manifest.full_name(section, name))
        return bool(record.fields or record.scalars or rest.fields or rest.bundles)

    def lacks_shape(self, section: str, name: str) -> bool:
        return (section, name) in self._shapeless

    def assume_shape(self, section: str, name: str, shape: layout.Shape) -> None:
        """The tensors of this shape become moments, which can be resharded."""
        tensors, key = self._shapeless.pop((section, name)), manifest.full_name(section, name)
        moments = {field: x for field, x in tensors.items() if x.shape == shape}
        rest = {k: x for k, x in (tensors | self._further[key].fields).items() if k not in moments}
        self._further[key] = self._further[key]._replace(fields=rest)
        infos, scalars = self.manifest.sections[section], self._tensors[section, name].scalars
        infos[name] = infos[name]._replace(shape=shape)
        numel = layout.numel(layout.whole(shape))
        self._tensors[section, name] = _Record(section, name, numel, moments, scalars)

    def further(self, name: str, rank: int = 0, shard: str | None = None) -> StoredFurther:
        return self._further.get(name, StoredFurther({}, {}))

    def additions(self, name: str) -> list[tuple[tuple[Any, ...], Any]]:
        found = self._additions.get(name, ())
        return [(path, trees.load_tensors(x)) for path, x in found if trees.is_writable(x)]

    def keys_beside(self, name: str) -> dict[tuple[Any, ...], str]:
        return self._beside.get(name, {})

    def has_object(self, key: str, rank: int) -> bool:
        return key in self._objects

    def is_skipped(self, key: str, is_requested: bool) -> bool:
        """Skip what only code could rebuild, and such things as a second model unless asked for."""
        value = self._objects[key]
        is_large = sum(x.nbytes for x in trees.tensors(value)) > packed_writer.MAX_OBJECT_BYTES
        return not trees.is_writable(value) or (is_large and not is_requested)

    def object(self, key: str, rank: int | None = None) -> Any:
        return trees.load_tensors(self._objects[key])
