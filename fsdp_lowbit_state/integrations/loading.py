"""Loads a sharded optimizer from the frameworks' files. Collective: errors reach every rank.

The frameworks' own loaders are tied to one FSDP version each, and accept a checkpoint that has
nothing in it for this optimizer.
"""

import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_lowbit_state import full_state, names, placeholders, saved_state
from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.algorithms import MASTER
from fsdp_lowbit_state.attach import adapter_of, unwrap
from fsdp_lowbit_state.collective import failing_together
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.files import PathLike
from fsdp_lowbit_state.templates import Origin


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
    """Load what a DCP folder holds under ``key``. The template is made from its metadata."""
    optimizer = unwrap(optimizer)
    index = names.Index(names.of_parameters(model))
    with failing_together():
        groups, entries = _outline(Path(folder), key)
        _check_fields(optimizer, index, groups, entries, folder)
    params = {name: index.params[own] for name in entries if (own := index.find(name))}
    full_state.allocate_if_needed(
        optimizer,
        (
            (param, path[0], item.size)
            for name, param in params.items()
            for path, item in entries[name].items()
            if isinstance(item, dcp.TensorStorageMetadata)
        ),
    )
    with failing_together():
        maker, state = placeholders.Entries(Origin(optimizer, model)), {}
        for name, items in entries.items():
            if own := index.find(name):
                state[name] = maker.make(own, params[name], items)
            else:  # a key of the optimizer's own, or another parameter, which is refused below
                state |= placeholders.tree({(name,): items[()]}) if () in items else {name: {}}
    # Apart, or DCP would mistake the groups for its old format wherever FSDP1 has an empty shard.
    parts = ({"param_groups": groups}, {"state": state})
    for part in parts:
        dcp.load({key: part}, checkpoint_id=folder)
    load_sharded(model, optimizer, parts[0] | parts[1])


def _outline(folder: Path, key: str) -> tuple[Any, Mapping[str, placeholders.Items]]:
    """Return a template of the saved groups, and what is saved for each parameter."""
    if not (folder / ".metadata").is_file():
        raise InvalidStateError(f"{str(folder)!r} is not a finished DCP checkpoint.")
    saved = placeholders.under((key,), dcp.FileSystemReader(folder).read_metadata())
    groups = placeholders.tree({p: x for p, x in saved.items() if p[0] == "param_groups"})
    if not groups:
        raise InvalidStateError(f"{str(folder)!r} holds no optimizer under the key {key!r}.")
    return groups["param_groups"], placeholders.section(saved, "state")


def _check_fields(
    optimizer: Any,
    index: names.Index,
    groups: Any,
    entries: Mapping[str, placeholders.Items],
    folder: PathLike,
) -> None:
    """Refuse the folder of another algorithm before anything is read."""
    if (adapter := adapter_of(optimizer)) is None:
        expected = optimizer.defaults.keys() & optimizer.param_groups[0].keys()
        if missing := sorted({key for group in groups or () for key in expected - group.keys()}):
            raise InvalidStateError(
                f"{os.fspath(folder)!r} lacks the settings {missing}, so it was not saved by "
                f"{type(optimizer).__name__}. Resume with the optimizer that saved it."
            )
        return
    saved = index.rekey(entries)
    for slot in slots(optimizer):
        expected = {"step", *adapter.algorithm.moment_names(slot.group)} - {MASTER}
        for name in saved.keys() & index.keys[slot.param]:
            fields = {path[0] for path in saved[name] if path}
            if missing := sorted(expected - fields):
                raise InvalidStateError(
                    f"{os.fspath(folder)!r} has {sorted(fields)} for parameter {name!r}, but "
                    f"not {missing}. It was saved by another algorithm, or by FusedAdam or "
                    "bitsandbytes without this package. Resume with the optimizer that saved it, "
                    "or see what `fsdp-lowbit-state convert --to dcp` makes of it."
                )


def _for_model(model: nn.Module, optimizer: Any, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Key ``state_dict`` by this model's names, and check that both have the same parameters."""
    live = names.of_parameters(model, optimizer)
    index = names.Index(names.of_parameters(model))
    saved = [key for group in state_dict["param_groups"] for key in group["params"]]
    if all(isinstance(key, int) for key in saved):
        name_of = _by_number(model, optimizer, state_dict["param_groups"], live)
    else:
        name_of = {key: index.find(key) or key for key in saved}

    held = {key for param in live for key in index.keys[param]}
    entries = {k: x for k, x in state_dict["state"].items() if isinstance(x, Mapping)}
    unknown = [name_of.get(key, key) for key in entries if name_of.get(key) not in held]
    listed = set(name_of.values())
    absent = [own[0] for p, own in live.items() if p.requires_grad and listed.isdisjoint(own)]
    if unknown or absent:
        raise InvalidStateError(
            f"The checkpoint is of other parameters. It lacks {absent[:5]}, and has state for "
            f"{unknown[:5]}, which the optimizer does not hold (at most five of each are shown). "
            "Build the model and the optimizer as they were when it was saved."
        )
    return {
        "state": {name_of.get(key, key): entry for key, entry in state_dict["state"].items()},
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
