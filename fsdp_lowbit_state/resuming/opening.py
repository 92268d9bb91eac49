"""Opens any checkpoint that the commands read, for a load."""

import json
import re
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import detection, newest, trees, unfinished
from fsdp_lowbit_state.formats.parsing import torch_archive
from fsdp_lowbit_state.formats.readers import frameworks
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed import catalog
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.packed.format.reader import Checkpoint
from fsdp_lowbit_state.resuming import guessing
from fsdp_lowbit_state.resuming.joining import JoinedCheckpoint
from fsdp_lowbit_state.resuming.presenting import SourceCheckpoint
from fsdp_lowbit_state.schema import algorithms, rules, state_dicts
from fsdp_lowbit_state.storage.files import PathLike, local_path, reading
from fsdp_lowbit_state.storage.local import open_storage
from fsdp_lowbit_state.tensors.moments import ValueRange
from fsdp_lowbit_state.tools import metadata_checks

# The files of a framework's folder that come back in ``extra``, each under its stem.
_EXTRA_FILE = re.compile(
    r"scheduler(_\d+)?\.(pt|bin)|scaler\.pt|custom_checkpoint_\d+\.pkl|trainer_state\.json"
)


def open_any(path: PathLike, needs_state: bool) -> Checkpoint:
    """Open the checkpoint at ``path``, or the newest checkpoint under it.

    Packed parts are read as packed checkpoints. As a `Source` they would lose each rank's own
    values, and their codes would be decoded instead of copied.
    """
    found = _find(local_path(path), needs_state)
    if found.name == manifest.NAME:
        found = found.parent
    if catalog.is_packed(found):
        return Checkpoint(open_storage(found))

    if models := _packed_parts(found, "pytorch_model_fsdp"):
        if len(models) > 1:
            raise detection.ambiguity_error(found, models)
        unfinished.require_finished(found)
        source = Source(found, "packed", [])
    else:
        source = newest.open_checkpoint(found, needs_optimizer=needs_state)
    frameworks.use_adapter_file(source)
    guessing.revise_shapes(source)
    _choose_weights(source)
    packed = models or _packed_parts(found, "optimizer")
    if packed or not needs_state:
        source.optimizers = []
    else:
        _require_usable_state(source)
    if models or source.ignored_files:
        source.others |= _read_extra_files(found)

    rest = SourceCheckpoint(source)
    parts = [Checkpoint(open_storage(folder)) for folder in packed]
    return JoinedCheckpoint([*parts, rest]) if parts else rest


def _find(given: Path, needs_state: bool) -> Path:
    if not given.exists():
        raise UnknownFormatError(f"{str(given)!r} does not exist.")
    with reading(given):
        is_checkpoint = detection.reader_for(given, needs_state)
        return given if is_checkpoint else newest.newest_under(given, needs_state)


def _packed_parts(folder: Path, stem: str) -> list[Path]:
    """The packed checkpoints in a framework's folder, in the order of their numbers."""
    paths = (x for x in folder.glob(f"{stem}_*") if re.fullmatch(rf"{stem}_\d+", x.name))
    return sorted(filter(catalog.is_packed, paths), key=lambda x: (len(x.name), x.name))


def _choose_weights(source: Source) -> None:
    """If no key suggests a model, take the only dict of tensors that has the trained shapes.

    That may be a bare state dict, or a model under a key of the user's own.
    """
    trained = {x.shape for own in source.optimizers for x in own.parameters.values() if x.moments}
    trained.discard(None)
    found = [
        key
        for key, model in source.models.items()
        if key in source.others and trained <= {x.shape for x in trees.tensors(model)}
    ]
    if not source.weights and len(found) == 1:
        source.weights, source.weights_key = source.models[found[0]], found[0]
        del source.others[source.weights_key]


def _read_extra_files(folder: Path) -> dict[trees.Key, Any]:
    found: dict[trees.Key, Any] = {}
    for path in sorted(x for x in folder.iterdir() if _EXTRA_FILE.fullmatch(x.name)):
        with reading(path):
            is_json = path.suffix == ".json"
            found[path.stem,] = (
                json.loads(path.read_bytes()) if is_json else torch_archive.load(path)
            )
    return found


def _require_usable_state(source: Source) -> None:
    """Refuse the optimizer state that a conversion refuses, without reading all of it."""
    metadata_checks.require_usable(source, metadata_checks.problems(source))
    if source.unknown_settings:
        raise CheckpointError(f"Cannot use {str(source.path)!r}. {source.unknown_settings}")
    for optimizer in source.optimizers:
        if any(state_dicts.HELD in key for key in (optimizer.key, *source.others)):
            raise CheckpointError(
                f"{optimizer.label!r} was saved together with a wrapper, or with other optimizers "
                "inside it. Load it in the way that it was saved, or pass no optimizer."
            )
        # A sample is enough to notice a diverged run, or first moments in place of second moments.
        algorithm = optimizer.algorithm or algorithms.UNKNOWN
        for name, parameter in [x for x in optimizer.parameters.items() if x[1].moments][:1]:
            for field in parameter.moments.keys() & algorithm.second_moments:
                moment = parameter.moments[field]
                sample = ValueRange.of(moment.read(*part) for part in moment.ranges()[:1])
                with rules.naming_parameter(name, moment.shape):
                    rules.enforce(rules.check_values(field, algorithm.kind(field), sample))
