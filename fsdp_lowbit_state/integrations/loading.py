"""Loads a sharded optimizer from the frameworks' files. Collective: errors reach every rank.

The frameworks' own loaders are tied to one FSDP version each, and accept a checkpoint that has
nothing in it for this optimizer.
"""

import functools
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict
from torch.distributed.fsdp import FSDPModule

from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.formats import unfinished
from fsdp_lowbit_state.further import bundles, copies, holders
from fsdp_lowbit_state.optimizer import attach, by_name, parameters, templates
from fsdp_lowbit_state.optimizer.routes import full_state, members, placeholders
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.schema import rules, state_dicts
from fsdp_lowbit_state.schema.rules import Problem
from fsdp_lowbit_state.storage.files import PathLike, local_path


def read_file(path: PathLike) -> Any:
    """Map a torch file on the host, where each rank then touches only what it needs."""
    try:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except Exception as error:
        raise InvalidStateError(f"Cannot read {os.fspath(path)!r}: {str(error)!r}") from error


def finished_checkpoint(given: PathLike) -> Path:
    """Check a path on all ranks, since a loader's collectives would wait for a failed rank."""
    with failing_together():
        if not ((path := local_path(given)).is_dir() or zipfile.is_zipfile(path)):
            raise InvalidStateError(f"{str(path)!r} is missing, cut short or not a checkpoint.")
    unfinished.require_finished_on_all_ranks(path)
    return path


def trains(optimizer: Any, model: nn.Module) -> bool:
    """Whether all the parameters of ``optimizer`` are those of ``model``."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # after an evaluation, the module holds gathered parameters
    # An optimizer that only holds others may have a dummy parameter.
    inner = (member for member in holders.members(optimizer) if not holders.held_by(member))
    params = {copies.in_model(slot.param) for member in inner for slot in slots(member)}
    return params <= set(model.parameters())


def owner(optimizer: Any, models: Iterable[nn.Module]) -> nn.Module:
    for model in models:
        if trains(optimizer, model):
            return model
    raise InvalidStateError(
        "No single model has all the optimizer's parameters, so they cannot be named. Put the "
        "models that it trains in one module. Create the optimizer after any wrapping that "
        "replaces their parameters."
    )


def require_state(optimizer: Any, state_dict: Any) -> Any:
    """Refuse a state dict that would load, but restore nothing."""
    state_dicts.check_outline(state_dict)
    # With the default adapter we cannot know: plain SGD has no state.
    if attach.is_portable(optimizer) and not any(state_dict["state"].values()):
        raise InvalidStateError(
            "The checkpoint holds no optimizer state, so resuming would silently start the "
            "optimizer afresh. Use another checkpoint, or load only the model's weights."
        )
    return state_dict


def load_state_dict(
    model: nn.Module,
    optimizer: Any,
    state_dict: Any,
    is_full: bool = False,
    broadcast: bool = False,
) -> None:
    """Load this rank's shards, or whole tensors. With ``broadcast``, only rank 0 has those."""
    optimizer, own = holders.unwrap(optimizer), members.all_by_level([optimizer])[0]
    index = parameters.ParameterIndex.of(model, own)
    with failing_together():
        if not broadcast or torch.distributed.get_rank() == 0:
            if not state_dicts.has_names(require_state(own[0], state_dict)):
                params = _by_number(model, optimizer, state_dict["param_groups"])
                name_of = {number: index.keys[param][0] for number, param in params}
                state_dict = state_dict | state_dicts.renamed(state_dict, name_of)
            by_name.require_same_parameters(state_dict, own, index)
    options = StateDictOptions(full_state_dict=is_full, broadcast_from_rank0=broadcast)
    with failing_together():
        set_optimizer_state_dict(model, optimizer, state_dict or {}, options=options)


def load_folder(model: nn.Module, optimizer: Any, folder: PathLike, key: str) -> None:
    """Load what a DCP folder holds under ``key``. The template is made from its metadata."""
    levels = members.all_by_level([optimizer])
    with failing_together():
        if not Path(folder, ".metadata").is_file():
            raise InvalidStateError(f"{os.fspath(folder)!r} is not a finished DCP checkpoint.")
        metadata = dcp.FileSystemReader(folder).read_metadata()
        held = {path[0] for path in placeholders.saved_under((key, state_dicts.HELD), metadata)}
        members.require_all_levels(held, len(levels))
    state_dict = _read_level(model, levels[0], folder, metadata, (key,))
    for level in sorted(held):
        root = (key, state_dicts.HELD, level)
        own = _read_level(model, levels[int(level)], folder, metadata, root)
        state_dict.setdefault(state_dicts.HELD, {})[level] = own
    load_state_dict(model, optimizer, state_dict)


def _read_level(
    model: nn.Module, optimizers: Sequence[Any], folder: PathLike, metadata: dcp.Metadata, root: Any
) -> dict[str, Any]:
    """Read this rank's part of the state dict at ``root``, which ``optimizers`` share."""
    index = parameters.ParameterIndex.of(model, optimizers)
    owners = {slot.param: optimizer for optimizer in optimizers for slot in slots(optimizer)}
    with failing_together():
        groups, entries = _outline(folder, metadata, root)
        extras = {(name,): entries.pop(name)[()] for name in [*entries] if () in entries[name]}
        matches = index.match(entries)
        params = {name: index.params[own] for name, own in matches.items()}
        by_name.refuse_mismatch([], [name for name in entries if params.get(name) not in owners])
        entries_of = {
            x: {k: entries[k] for k in entries if owners[params[k]] is x} for x in optimizers
        }
        for optimizer, own in entries_of.items():
            for problem in _other_algorithm(optimizer, groups, own, params):
                raise InvalidStateError(f"Cannot load {os.fspath(folder)!r}: {problem}")
    state: dict[Any, Any] = {}
    for optimizer, own in entries_of.items():
        shapes = (
            (params[name], path[0], item.size)
            for name, items in own.items()
            for path, item in items.items()
            if isinstance(item, dcp.TensorStorageMetadata) and not bundles.parse_key(path[0])
        )
        full_state.allocate_if_needed(optimizer, shapes)
        with failing_together():
            maker = placeholders.EntryMaker(templates.Origin(optimizer, model))
            state |= {name: maker.make(matches[name], params[name], x) for name, x in own.items()}
    # Two loads: in one, an empty shard under FSDP1 makes DCP take the groups for its old format.
    parts = ({"param_groups": groups}, {"state": state | placeholders.tree(extras)})
    for part in parts:
        dcp.load(functools.reduce(lambda x, key: {key: x}, root[::-1], part), checkpoint_id=folder)
    return parts[0] | parts[1]


def _outline(
    folder: PathLike, metadata: dcp.Metadata, root: Any
) -> tuple[Any, dict[str, placeholders.Items]]:
    """Return a template of the saved groups, and what is saved for each parameter."""
    saved = placeholders.saved_under(root, metadata)
    groups = placeholders.tree({p: x for p, x in saved.items() if p[0] == "param_groups"})
    if not groups:
        raise InvalidStateError(
            f"{os.fspath(folder)!r} holds no optimizer under the key {root[0]!r}."
        )
    return groups["param_groups"], dict(placeholders.section(saved, "state"))


def _other_algorithm(
    optimizer: Any, groups: Any, entries: Mapping[str, Any], params: Mapping[str, torch.Tensor]
) -> Iterator[Problem]:
    """Notice from the metadata that another algorithm saved the folder."""
    remedy = "Resume with the optimizer that saved it."
    if not attach.is_portable(optimizer):
        expected = optimizer.defaults.keys() & optimizer.param_groups[0].keys()
        # The folder may also have the groups of the optimizers beside this one.
        if missing := sorted(min((expected - group.keys() for group in groups), key=len)):
            name = type(optimizer).__name__
            yield Problem(f"it lacks the settings {missing}, so it was not saved by {name}", remedy)
        return
    remedy += (
        " If that was FusedAdam or bitsandbytes without this package, see what "
        "`fsdp-lowbit-state convert --to dcp` makes of it."
    )
    adapter, group_of = attach.adapter_of(optimizer), {x.param: x.group for x in slots(optimizer)}
    algorithm = adapter.algorithm
    for name, items in entries.items():
        fields = set(adapter.split_saved({path[0]: None for path in items})[0])
        if not fields:  # a frozen parameter, whose entry carries a bundle
            continue
        for problem in rules.check_fields(algorithm, group_of[params[name]], fields - {"step"}):
            yield Problem(problem.what, remedy, (name,))
        if "step" not in fields:
            yield Problem("'step' is missing", remedy, (name,))


def _by_number(model: nn.Module, optimizer: Any, groups: Any) -> Iterable[tuple[int, torch.Tensor]]:
    """Lightning's sharded strategies number the model's parameters, and torch the optimizer's."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if any(map(parameters.is_flat, model.parameters())) or sizes != [
        len(group["params"]) for group in groups
    ]:
        raise InvalidStateError(
            "The checkpoint numbers its parameters instead of naming them, so it needs an "
            "optimizer with the same groups and, under FSDP1, use_orig_params=True."
        )
    position: dict[Any, int] = {param: index for index, param in enumerate(model.parameters())}
    pairs = zip(groups, optimizer.param_groups, strict=True)
    if all({*saved["params"]} == {position[p] for p in own["params"]} for saved, own in pairs):
        return enumerate(model.parameters())
    return zip(state_dicts.listed(groups), state_dicts.listed(optimizer.param_groups), strict=True)
