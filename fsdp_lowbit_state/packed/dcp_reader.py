"""Lets stock ``dcp.load`` fill an ordinary fp32 state dict from a packed checkpoint."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from fsdp_lowbit_state.optimizer.routes.placeholders import Unsaved
from fsdp_lowbit_state.packed.format import reader, records, stored_bundles
from fsdp_lowbit_state.packed.format.manifest import MODEL, full_name
from fsdp_lowbit_state.packed.live import filling, replicas
from fsdp_lowbit_state.schema.param_groups import TORCH_FLAGS
from fsdp_lowbit_state.storage import files, local
from fsdp_lowbit_state.tensors.moments import PlainMoment
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_OPTIMIZER = "optimizer"
_UNSAVED = object()  # marks a setting for which the template keeps its own value


class _TensorRef(NamedTuple):
    section: str
    name: str
    field: str
    dtype: torch.dtype


class _ObjectRef(NamedTuple):
    key: str


class PackedReader(dcp.StorageReader):
    """A ``storage_reader`` for ``dcp.load``, which decodes and verifies the requested values.

    The checkpoint looks like ``{"model": ..., "optimizer": ..., "extra": ...}``, with the model and
    the optimizer as ``get_state_dict`` returns them. Any part can be loaded, in any layout.

    Args:
        model_key: The model's key in the state dict.
        optimizer_key: The optimizer's key in the state dict.
    """

    def __init__(
        self, path: files.PathLike, *, model_key: str = MODEL, optimizer_key: str = _OPTIMIZER
    ) -> None:
        self._model_key, self._optimizer_key = model_key, optimizer_key
        self._checkpoint = reader.Checkpoint(local.open_storage(path))

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            self._checkpoint = reader.Checkpoint(local.open_storage(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """DCP knows only one version of each value. See Note [Replicas that differ]."""
        sources = [self._sources[item.storage_index.fqn] for item in plan.items]
        tensors = [source for source in sources if isinstance(source, _TensorRef)]
        saved = self._checkpoint.manifest
        weights = {tensor.name for tensor in tensors if tensor.section == MODEL}
        replicas.require_close_weights(self._checkpoint, weights, range(saved.world_size))
        keys = {full_name(tensor.section, tensor.name) for tensor in tensors}
        keys |= {source.key for source in sources if isinstance(source, _ObjectRef)}
        if replaced := sorted(keys & saved.with_several_versions()):
            replicas.warn_of_first_replica(replaced)
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def read_metadata(self, *args: Any) -> dcp.Metadata:
        """Show each tensor as one chunk, so that DCP's planning does not grow with the pieces."""
        metadata, self._sources = dcp.Metadata({}, planner_data={}), {}
        for path, source in self._state_dict_items():
            key = ".".join(map(str, path))
            self._sources[key], metadata.planner_data[key] = source, path
            described: Any = Unsaved() if source is _UNSAVED else dcp.BytesStorageMetadata()
            if isinstance(source, _TensorRef | SavedTensor):
                size, properties = torch.Size(self._shape(source)), TensorProperties(source.dtype)
                chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
                described = dcp.TensorStorageMetadata(properties, size, [chunk])
            metadata.state_dict_metadata[key] = described
        return metadata

    def _shape(self, source: _TensorRef | SavedTensor) -> tuple[int, ...]:
        if isinstance(source, SavedTensor):
            return source.shape
        return self._checkpoint.manifest.sections[source.section][source.name].shape

    def _state_dict_items(self) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Yield each path in the state dict, with its value or a reference to the stored value."""
        checkpoint, manifest = self._checkpoint, self._checkpoint.manifest
        weights, states = (manifest.sections.get(section, {}) for section in (MODEL, _OPTIMIZER))
        for key, name in ({name: name for name in weights} | manifest.aliases).items():
            if name in weights:
                dtype = checkpoint.select_first_element(MODEL, name).tensor(records.VALUES).dtype
                yield (self._model_key, key), _TensorRef(MODEL, name, records.VALUES, dtype)

        bundled = stored_bundles.by_entry(checkpoint)
        for name, info in states.items():
            path = (self._optimizer_key, "state", name)
            dtypes = dict.fromkeys(manifest.groups[info.group or 0].moments, torch.float32)
            scalars = {"step": 0} if dtypes else {}
            if record := reader.leading_record(checkpoint.select_first_element(_OPTIMIZER, name)):
                dtypes, scalars = record.dtypes, record.scalars
            for field, stored_dtype in dtypes.items():
                dtype = torch.promote_types(stored_dtype, torch.float32)
                yield (*path, field), _TensorRef(_OPTIMIZER, name, field, dtype)
            for key, scalar in scalars.items():
                is_portable = key == "step" and manifest.groups[info.group or 0].moments
                yield (
                    (*path, key),
                    torch.tensor(float(scalar), device="cpu") if is_portable else scalar,
                )
            for key, tensor in bundled.get((_OPTIMIZER, name), {}).items():
                yield (*path, key), tensor

        for index, group in enumerate(manifest.groups):
            settings: dict[str, Any] = dict.fromkeys([*sorted(TORCH_FLAGS), "maximize"], _UNSAVED)
            settings |= group.plain_settings()
            settings["params"] = [name for name, info in states.items() if info.group == index]
            for key, value in settings.items():
                yield (self._optimizer_key, "param_groups", index, key), value

        for key in manifest.objects:
            kind, _, name = key.partition("/")
            if kind in ("extra", "module"):
                yield ("extra" if kind == "extra" else self._model_key, name), _ObjectRef(key)

    @torch.no_grad()
    def read_data(self, plan: dcp.LoadPlan, planner: Any) -> Future[None]:
        for item in plan.items:
            source = self._sources[item.storage_index.fqn]
            if isinstance(source, _TensorRef | SavedTensor):
                self._read_tensor(source, item, planner)
                continue
            if isinstance(source, _ObjectRef):
                source = self._checkpoint.object(source.key)
            elif source is _UNSAVED:
                own = planner.state_dict[item.dest_index.fqn]
                source = None if isinstance(own, dcp.BytesStorageMetadata) else own
            torch.save(source, file := io.BytesIO())
            planner.load_bytes(item, io.BytesIO(file.getvalue()))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_tensor(
        self, source: _TensorRef | SavedTensor, item: dcp.ReadItem, planner: Any
    ) -> None:
        sides = zip(item.storage_offsets, item.lengths, strict=True)
        box = tuple(range(start, start + size) for start, size in sides)
        target = planner.resolve_tensor(item).detach()
        if isinstance(source, SavedTensor):
            source.read_box(box, target)
        else:
            selections = [self._checkpoint.select(source.section, source.name, box)]
            filling.convert(
                filling.Fill(PlainMoment(target), selections, source.field, target.dtype)
            )
        planner.commit_tensor(item, target)
