"""Loads a sharded optimizer from the frameworks' files. Collective: errors reach every rank.

The frameworks' own loaders are tied to one FSDP version each, and accept a checkpoint that has
nothing in it for this optimizer.
"""

import os
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_lowbit_state import names, saved_state
from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.algorithms import MASTER
from fsdp_lowbit_state.attach import adapter_of, unwrap
from fsdp_lowbit_state.collective import failing_together
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.files import PathLike
from fsdp_lowbit_state.torch_patches import thawed


def read_file(path: PathLike) -> Any:
    """Map a torch file on the host, where each rank then touches only what it needs."""
    try:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except Exception as error:
        raise InvalidStateError(f"Cannot read {os.fspath(path)!r}: {str(error)!r}") from error


def require_readable(path: Path) -> None:
    """Check on every rank, before a loader whose collectives would wait for one that fails."""
    with failing_together():
        if not (path.is_dir() or zipfile.is_zipfile(path)):
            raise InvalidStateError(f"{str(path)!r} is missing, cut short or not a checkpoint.")


def trains(optimizer: Any, model: nn.Module) -> bool:
    """Whether all the parameters of ``optimizer`` are those of ``model``."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # after an evaluation, it still shows its gathered parameters
    return {slot.param for slot in slots(optimizer)} <= set(model.parameters())


def owner(optimizer: Any, models: Iterable[nn.Module]) -> nn.Module:
    for model in models:
        if trains(optimizer, model):
            return model
    raise InvalidStateError(
        "No one model has all the parameters of the optimizer, so they cannot be named. Make one "
        "module of the models that it trains, and create it after any wrapping that replaces them."
    )


def require_state(optimizer: Any, state_dict: Any) -> Any:
    """Refuse a state dict that would load, but restore nothing."""
    saved_state.saved_groups(state_dict)
    # Without an adapter we cannot know: plain SGD has no state.
    if adapter_of(optimizer) and not any(state_dict["state"].values()):
        raise InvalidStateError(
            "The checkpoint holds no optimizer state, so resuming would silently start the "
            "optimizer afresh. Use another checkpoint, or load only the model's weights."
        )
    return state_dict


def load_full(model: nn.Module, optimizer: Any, state_dict: Any, *, broadcast: bool) -> None:
    """Load whole tensors, which only rank 0 needs to have if they are to be broadcast."""
    optimizer = unwrap(optimizer)
    with failing_together():
        if broadcast and torch.distributed.get_rank() != 0:
            state_dict = {}
        else:
            state_dict = _for_model(model, optimizer, require_state(optimizer, state_dict))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    with failing_together():
        set_optimizer_state_dict(model, optimizer, state_dict, options=options)


def load_sharded(model: nn.Module, optimizer: Any, state_dict: Any) -> None:
    """Load this rank's shards, as ``get_optimizer_state_dict`` gives them."""
    optimizer = unwrap(optimizer)
    with failing_together():
        state_dict = _for_model(model, optimizer, require_state(optimizer, state_dict))
    with failing_together():
        set_optimizer_state_dict(model, optimizer, state_dict)


def load_folder(model: nn.Module, optimizer: Any, folder: PathLike, key: str) -> None:
    """Load what a DCP folder holds under ``key``."""
    optimizer = unwrap(optimizer)
    with failing_together():
        groups, fields = _outline(Path(folder), key)
    saved = {names.canonical(name) for name in fields}
    names_of = {
        p: map(names.canonical, own) for p, own in names.of_parameters(model, optimizer).items()
    }
    with thawed(optimizer, names_of, saved):
        options = StateDictOptions(cpu_offload=True)
        template: Any = get_optimizer_state_dict(model, optimizer, options=options)["state"]
    with failing_together():
        live = {names.canonical(name): entry for name, entry in template.items()}
        state = {name: live.get(names.canonical(name), {}) for name in fields}
        for name, entry in state.items():
            if MASTER not in fields[name]:
                entry.pop(MASTER, None)
            if missing := sorted(entry.keys() - fields[name]):
                raise InvalidStateError(
                    f"{os.fspath(folder)!r} has {sorted(fields[name])} for parameter {name!r}, but "
                    f"not {missing}. It was saved by another algorithm, or by FusedAdam or "
                    "bitsandbytes without this package. Resume with the optimizer that saved it, "
                    "or see what `fsdp-lowbit-state convert --to dcp` makes of it."
                )
    # Apart, or DCP would mistake the groups for its old format wherever FSDP1 has an empty shard.
    for part in ({"param_groups": groups}, {"state": state}):
        dcp.load({key: part}, checkpoint_id=folder)
    load_sharded(model, optimizer, {"state": state, "param_groups": groups})


def _outline(folder: Path, key: str) -> tuple[list[dict[str, Any]], dict[str, set[str]]]:
    """Return a template of the saved groups, and the fields that are saved for each parameter."""
    if not (folder / ".metadata").is_file():
        raise InvalidStateError(f"{str(folder)!r} is not a finished DCP checkpoint.")
    metadata = dcp.FileSystemReader(folder).read_metadata()
    groups: dict[int, dict[str, Any]] = defaultdict(dict)
    fields: dict[str, set[str]] = defaultdict(set)
    for flat_key, item in metadata.state_dict_metadata.items():
        match metadata.planner_data[flat_key]:
            case (root, "state", name, field, *_) if root == key:
                fields[name].add(field)
            case (root, "param_groups", index, setting) if root == key:
                groups[index][setting] = None
                if isinstance(item, dcp.TensorStorageMetadata):
                    dtype = item.properties.dtype
                    groups[index][setting] = torch.empty(item.size, dtype=dtype, device="cpu")
    if not groups:
        raise InvalidStateError(f"{str(folder)!r} holds no optimizer under the key {key!r}.")
    return [groups[index] for index in sorted(groups)], fields


def _for_model(model: nn.Module, optimizer: Any, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Key ``state_dict`` by this model's names, and check that both have the same parameters."""
    live = names.of_parameters(model, optimizer)
    saved = [key for group in state_dict["param_groups"] for key in group["params"]]
    if all(isinstance(key, int) for key in saved):
        name_of = _by_number(model, optimizer, state_dict["param_groups"], live)
    else:
        spelling = {names.canonical(name): name for aliases in live.values() for name in aliases}
        name_of = {key: spelling.get(names.canonical(key), key) for key in saved}

    known = {name for aliases in live.values() for name in aliases}
    unknown = [name_of.get(k, k) for k in state_dict["state"] if name_of.get(k) not in known]
    listed = set(name_of.values())
    absent = [own[0] for p, own in live.items() if p.requires_grad and listed.isdisjoint(own)]
    if unknown or absent:
        raise InvalidStateError(
            f"The checkpoint is of other parameters. It lacks {absent[:5]}, and has state for "
            f"{unknown[:5]}, which the optimizer does not hold (at most five of each are shown). "
            "Build the model and the optimizer as they were when it was saved."
        )
    # A trainable parameter that is listed but has no state had not had a gradient.
    state: dict[str, Any] = {
        name: {} for p, own in live.items() if p.requires_grad for name in listed & {*own}
    }
    return {
        "state": state | {name_of[key]: entry for key, entry in state_dict["state"].items()},
        "param_groups": [
            {**group, "params": [name_of[key] for key in group["params"]]}
            for group in state_dict["param_groups"]
        ],
    }


def _by_number(
    model: nn.Module, optimizer: Any, groups: Any, live: Mapping[torch.Tensor, list[str]]
) -> dict[Any, str]:
    """Lightning's sharded strategies number the model's parameters, and torch the optimizer's."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    is_flat = any(not module._use_orig_params for module in FSDP.fsdp_modules(model))
    if is_flat or sizes != [len(group["params"]) for group in groups]:
        raise InvalidStateError(
            "The checkpoint numbers its parameters instead of naming them, so it needs an "
            "optimizer with the same groups and, under FSDP1, use_orig_params=True."
        )
    position: dict[torch.Tensor, int] = {
        param: index for index, param in enumerate(model.parameters())
    }
    pairs = list(zip(groups, optimizer.param_groups, strict=True))
    if all({*saved["params"]} == {position[p] for p in own["params"]} for saved, own in pairs):
        return {position[param]: aliases[0] for param, aliases in live.items()}
    return {
        key: live[param][0]
        for saved, own in pairs
        for key, param in zip(saved["params"], own["params"], strict=True)
    }
