"""Reads a checkpoint folder of accelerate or Trainer, whose parts may each have another format."""

import itertools
import re
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.errors import CheckpointError, UnknownFormatError
from fsdp_lowbit_state.formats import trees, unfinished
from fsdp_lowbit_state.formats.huggingface import configs
from fsdp_lowbit_state.formats.parsing import checkpoint_dict, torch_archive
from fsdp_lowbit_state.formats.readers import dcp, four_bit_scales, packed, safetensors
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.packed.catalog import is_packed
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.schema.rules import Problem

TYPICAL_FILE = re.compile(
    r"optimizer(_\d+(_rank\d+)?\.bin|_\d+|\.bin|\.pt)|pytorch_model_fsdp(_\d+|\.bin)"
    r"|random_states_\d+\.pkl|rng_state(_\d+)?\.pth"
)
# What `save_pretrained` writes, and so Trainer with save_only_model=True.
PRETRAINED_FILE = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)|trainer_state\.json"
)
ADAPTER_KEY = ("adapter_model",)  # of the weights in peft's own file
_OPTIMIZER = re.compile(r"optimizer(_\d+)?(_rank\d+)?(\.bin|\.pt)?")
_MODEL_FOLDER = re.compile(r"pytorch_model_fsdp_\d+")
_SHARD_COUNT = re.compile(r"-\d+-of-(\d+)")
# One model's files, in order of preference. FSDP's own files use the same names as the optimizer.
_WEIGHTS = (
    r"pytorch_model_fsdp_{number}",
    r"pytorch_model_fsdp{suffix}\.bin",
    r"model{suffix}(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    r"pytorch_model{suffix}(-\d+-of-\d+)?\.bin(\.index\.json)?",
)
_CUT_SHORT = "Resume from an earlier checkpoint. To rescue the optimizer, pass its own path."


def enclosing_checkpoint(folder: Path, root: Path) -> Path:
    """The framework's checkpoint under ``root`` that ``folder`` is a part of, or ``folder``."""
    is_part = folder != root and re.fullmatch(r"(pytorch_model_fsdp|optimizer)_\d+", folder.name)
    return folder.parent if is_part else folder


def read(folder: Path, needs_optimizer: bool = True) -> Source:
    paths = sorted(path for path in folder.iterdir() if not unfinished.MARKER.match(path.name))
    packed_models = [x for x in paths if _MODEL_FOLDER.fullmatch(x.name) and is_packed(x)]
    optimizers = [path for path in paths if _OPTIMIZER.fullmatch(path.name)]
    # As in a resume, packed checkpoints take precedence over the stock files that they replaced.
    parts = packed_models or list(filter(is_packed, optimizers)) or optimizers
    source = Source(folder, "", [])
    formats = dict.fromkeys([_add_part(source, path) for path in parts])
    if not packed_models:
        parts += _add_models(source, paths)
    is_usable = source.optimizers or (source.models and not needs_optimizer)
    if not is_usable and any(folder.glob("global_step*")):
        raise UnknownFormatError(f"{str(folder)!r} was saved by DeepSpeed. Use DeepSpeed's tools.")
    if not source.optimizers and needs_optimizer:
        raise CheckpointError(
            f"{str(folder)!r} holds no optimizer state. The save was interrupted, or was made with "
            "save_only_model=True. Resume from an earlier checkpoint, or from the weights alone."
        )

    if not packed_models:
        # Models and optimizers are numbered alike. Only that tells identical models apart.
        models = [key for key in source.models if key != ADAPTER_KEY]
        for optimizer, key in zip(source.optimizers, models, strict=False):
            optimizer.model_key = key if len(models) == len(source.optimizers) else None
    framework = "Trainer" if (folder / "training_args.bin").exists() else "accelerate"
    for name in ("scheduler.pt", "trainer_state.json") if framework == "Trainer" else ():
        if not (folder / name).exists():
            source.problems.append(Problem(f"Trainer's {name} is missing", _CUT_SHORT))
    source.format = f"{framework}, {' and '.join(formats) or 'weights'}"
    ranks = sum(bool(re.fullmatch(r"(random_states|rng_state)(_\d+)?\.p..", p.name)) for p in paths)
    source.world_size = source.world_size or ranks or None
    source.ignored_files = [path.name for path in paths if path not in (*parts, *source.files)]
    return source


def use_adapter_file(source: Source) -> None:
    """Add the tensors of peft's own file to the weights, unless FSDP's files have their modules.

    Only peft's file has embeddings that were resized but not trained.
    """
    if (source.path.stem,) == ADAPTER_KEY and source.path.is_file():
        source.adapter_weights = trees.tensors([source.weights, source.models])
    if ADAPTER_KEY not in source.others:
        return
    del source.others[ADAPTER_KEY]
    parts = [name.split(".") for name in source.weights]
    modules = {".".join(name[:end]) for name in parts for end in range(len(name))}
    of_peft = source.models[ADAPTER_KEY]
    added = {name: x for name, x in of_peft.items() if name.rpartition(".")[0] not in modules}
    source.weights, source.adapter_weights = source.weights | added, trees.tensors(added)


def _add_part(source: Source, path: Path) -> str:
    """Add the optimizers in a file or subfolder to ``source``, and return the part's format."""
    if is_packed(path) or _is_unfinished_packed(path):
        _add_packed_part(source, packed.read(path), path.name)
        return "packed"
    if "_rank" in path.name:
        raise UnknownFormatError(
            f"{str(path.parent)!r} has one optimizer file for each rank, as use_dcp=False writes. "
            "Resume from it on the same ranks, and save again with use_dcp=True."
        )
    if path.is_dir():
        checkpoint_dict.add(source, dcp.read_tree(source, path).get("optimizer"), (path.name,))
        return "dcp"
    source.files.append(path)
    checkpoint_dict.add(source, torch_archive.load(path), (path.stem,))
    return "torch"


def _is_unfinished_packed(path: Path) -> bool:
    has_data = any(manifest.OWN_FILE.fullmatch(file.name) for file in path.glob("*"))
    return has_data and not (path / dcp.METADATA).exists()


def _add_packed_part(source: Source, part: Source, name: str) -> None:
    for optimizer in part.optimizers:
        optimizer.key = (name, *optimizer.key)
        optimizer.model_key = (name,) if source.weights else source.weights_key
    if source.weights:
        source.others[name,] = source.models[name,] = part.weights
    source.weights = source.weights or part.weights
    for field in ("optimizers", "files", "extra_checks", "notes", "differing_values"):
        getattr(source, field).extend(getattr(part, field))
    source.world_size, source.topology = part.world_size, part.topology
    source.versions = part.versions


def _add_models(source: Source, paths: list[Path]) -> list[Path]:
    """Add the first model as the weights and the rest as other entries. Return the paths read."""
    of_adapter = configs.adapter_folder(source.path).iterdir()
    models = {ADAPTER_KEY: sorted(x for x in of_adapter if (x.stem,) == ADAPTER_KEY)}
    for number in itertools.count():
        suffix = f"_{number}" if number else ""
        patterns = (pattern.format(number=number, suffix=suffix) for pattern in _WEIGHTS)
        matches = ([path for path in paths if re.fullmatch(x, path.name)] for x in patterns)
        if not (found := next(filter(None, matches), None)):
            break
        models[f"model{suffix}",] = found
    for key, found in models.items():
        files = [path for path in found if path.suffix != ".json"]
        counts = {int(shard[1]) for path in files if (shard := _SHARD_COUNT.search(path.name))}
        if (found and not files) or counts - {len(files)}:
            raise CheckpointError(f"{str(source.path)!r} lacks some weight files of {key[0]!r}.")
        if weights := {k: v for path in files for k, v in _read_weights(source, path).items()}:
            four_bit_scales.add(source, weights, files[0])
            source.models[key] = weights
            if key == source.weights_key:
                source.weights = weights
            else:
                source.others[key] = weights
    return [path for found in models.values() for path in found]


def _read_weights(source: Source, path: Path) -> dict[str, Any]:
    if path.is_dir():
        return dcp.read_tree(source, path)["model"]
    source.files.append(path)
    if path.suffix == ".safetensors":
        return safetensors.read_tensors(source, path)
    return torch_archive.load(path)
