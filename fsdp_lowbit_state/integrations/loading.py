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

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.optimizer import by_name
from fsdp_lowbit_state.optimizer.attach import adapter_of, is_portable
from fsdp_lowbit_state.optimizer.parameters import ParameterIndex, is_flat
from fsdp_lowbit_state.optimizer.routes import full_state, placeholders
from fsdp_lowbit_state.optimizer.templates import Origin
from fsdp_lowbit_state.optimizer.wrappers import unwrap
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.schema import state_dicts
from fsdp_lowbit_state.storage.files import PathLike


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
    state_dicts.check_outline(state_dict)
    # With the default adapter we cannot know: plain SGD has no state.
    if is_portable(optimizer) and not any(state_dict["state"].values()):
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
            state_dict = _for_model(model, optimizer, state_dict)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    with failing_together():
        set_optimizer_state_dict(model, optimizer, state_dict, options=options)


def load_sharded(model: nn.Module, optimizer: Any, state_dict: Any) -> None:
    """Load this rank's shards, as ``get_optimizer_state_dict`` gives them."""
    optimizer = unwrap(optimizer)
    with failing_together():
        state_dict = _for_model(model, optimizer, state_dict)
    with failing_together():
        set_optimizer_state_dict(model, optimizer, state_dict)


def load_folder(model: nn.Module, optimizer: Any, folder: PathLike, key: str) -> None:
    """Load what a DCP folder holds under ``key``. The template is made from its metadata."""
    optimizer = unwrap(optimizer)
    index = ParameterIndex.of(model)
    with failing_together():
        groups, entries = _outline(Path(folder), key)
        extras = {(name,): entries.pop(name)[()] for name in [*entries] if () in entries[name]}
        matches, held = index.match(entries), {slot.param for slot in slots(optimizer)}
        params = {name: index.params[own] for name, own in matches.items()}
        by_name.refuse_mismatch([], [name for name in entries if params.get(name) not in held])
        _check_fields(optimizer, groups, entries, params, folder)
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
        maker = placeholders.Entries(Origin(optimizer, model))
        state = {name: maker.make(matches[name], params[name], x) for name, x in entries.items()}
        state |= placeholders.tree(extras)
    # Apart, or DCP would mistake the groups for its old format wherever FSDP1 has an empty shard.
    parts = ({"param_groups": groups}, {"state": state})
    for part in parts:
        dcp.load({key: part}, checkpoint_id=folder)
    load_sharded(model, optimizer, parts[0] | parts[1])


def _outline(folder: Path, key: str) -> tuple[Any, dict[str, placeholders.Items]]:
    """Return a template of the saved groups, and what is saved for each parameter."""
    if not (folder / ".metadata").is_file():
        raise InvalidStateError(f"{str(folder)!r} is not a finished DCP checkpoint.")
    saved = placeholders.under((key,), dcp.FileSystemReader(folder).read_metadata())
    groups = placeholders.tree({p: x for p, x in saved.items() if p[0] == "param_groups"})
    if not groups:
        raise InvalidStateError(f"{str(folder)!r} holds no optimizer under the key {key!r}.")
    return groups["param_groups"], dict(placeholders.section(saved, "state"))


def _check_fields(
    optimizer: Any,
    groups: Any,
    entries: Mapping[str, placeholders.Items],
    params: Mapping[str, torch.Tensor],
    folder: PathLike,
) -> None:
    """Refuse the folder of another algorithm before anything is read."""
    if not (adapter := adapter_of(optimizer)).is_portable:
        expected = optimizer.defaults.keys() & optimizer.param_groups[0].keys()
        if missing := sorted({key for group in groups or () for key in expected - group.keys()}):
            raise InvalidStateError(
                f"{os.fspath(folder)!r} lacks the settings {missing}, so it was not saved by "
                f"{type(optimizer).__name__}. Resume with the optimizer that saved it."
            )
        return
    group_of = {slot.param: slot.group for slot in slots(optimizer)}
    for name, items in entries.items():
        fields = {path[0] for path in items}
        if missing := sorted(
            {"step", *adapter.algorithm.required(group_of[params[name]])} - fields
        ):
            raise InvalidStateError(
                f"{os.fspath(folder)!r} has {sorted(fields)} for parameter {name!r}, but "
                f"not {missing}. It was saved by another algorithm, or by FusedAdam or "
                "bitsandbytes without this package. Resume with the optimizer that saved it, "
                "or see what `fsdp-lowbit-state convert --to dcp` makes of it."
            )


def _for_model(model: nn.Module, optimizer: Any, state_dict: Any) -> Any:
    """Key ``state_dict`` by name, and check that it has state for just this optimizer."""
    index = ParameterIndex.of(model)
    if not state_dicts.has_names(require_state(optimizer, state_dict)):
        params = _by_number(model, optimizer, state_dict["param_groups"])
        state_dict = state_dicts.renamed(state_dict, {k: index.keys[p][0] for k, p in params})
    by_name.require_same_parameters(state_dict, optimizer, index)
    return state_dict


def _by_number(model: nn.Module, optimizer: Any, groups: Any) -> Iterable[tuple[int, torch.Tensor]]:
    """Lightning's sharded strategies number the model's parameters, and torch the optimizer's."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if any(map(is_flat, model.parameters())) or sizes != [len(group["params"]) for group in groups]:
        raise InvalidStateError(
            "The checkpoint numbers its parameters instead of naming them, so it needs an "
            "optimizer with the same groups and, under FSDP1, use_orig_params=True."
        )
    position: dict[Any, int] = {param: index for index, param in enumerate(model.parameters())}
    pairs = zip(groups, optimizer.param_groups, strict=True)
    if all({*saved["params"]} == {position[p] for p in own["params"]} for saved, own in pairs):
        return enumerate(model.parameters())
    return zip(state_dicts.listed(groups), state_dicts.listed(optimizer.param_groups), strict=True)
