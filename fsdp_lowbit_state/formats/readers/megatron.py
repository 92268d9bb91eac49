"""Reads Megatron-Core's distributed checkpoints, which are DCP files with Megatron's own keys."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.parsing import checkpoint_dict, torch_archive
from fsdp_lowbit_state.formats.readers import dcp
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.schema import algorithms, param_groups, rules
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

COMMON = "common.pt"
_NAMED_STATE = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(?P<field>\w+)\.(?P<name>.+)")
_BUCKET = re.compile(r"(?P<name>(?:chained_\d+\.)?optimizer\.distributed\..+)\.(?P<field>\w+)")
_PORTABLE_FIELDS = {"param": algorithms.MASTER, "fp32_param": algorithms.MASTER}
_STACKED_LAYERS = re.compile(r"(^|\.)layers\.(?!\d)")
_NOT_SETTINGS = param_groups.TORCH_FLAGS | {"step"}
_UPDATE_SETTINGS = ("lr", "max_lr", "min_lr", "lr_mult", "weight_decay", "wd_mult", "betas", "eps")

_FURTHER_GROUPS = rules.Problem(
    "Some groups have further settings, such as a decoupled learning rate, and Megatron does not "
    "save which parameters are in them",
    "Resume from this checkpoint in Megatron.",
    is_error=False,
)
_NO_NAMES = rules.Problem(
    "The optimizer state is in flat buckets (dp_reshardable), which do not record where each "
    "parameter is",
    "Resume it in Megatron with the same tensor and pipeline parallelism, and save it again with "
    "--dist-ckpt-optim-fully-reshardable. In code, set distrib_optim_sharding_type="
    "'fully_reshardable' in the metadata for sharded_state_dict.",
    is_error=False,
)
_MAYBE_SHIFTED = rules.Problem(
    "Megatron-Core before 0.20.1 shifts the state of padded buckets, and the shift cannot be "
    "detected if the master weights are remainders",
    "Use the state only if a later release saved it, or the job called fsdp_lowbit_state.enable().",
    is_error=False,
)


def read(folder: Path) -> Source:
    source = Source(folder, "megatron", [folder / COMMON])
    common, saved = torch_archive.load(folder / COMMON), dcp.read_tree(source, folder)
    state: dict[rules.Name, dict[str, SavedTensor]] = defaultdict(dict)
    objects, buckets = {}, dict[str, int]()
    for key, value in saved.items():
        if not isinstance(value, SavedTensor):
            objects[key] = value
        elif found := _BUCKET.fullmatch(key):
            number = buckets.setdefault(found["name"], len(buckets))
            state[number][_PORTABLE_FIELDS.get(found["field"], found["field"])] = value
            source.conversion_blocker, source.has_buckets = _NO_NAMES, True
        elif found := _NAMED_STATE.fullmatch(key):
            state[found["name"]][_PORTABLE_FIELDS.get(found["field"], found["field"])] = value
        else:
            source.weights[key] = value

    # The groups and the step are either in common.pt or among DCP's objects.
    places = [common.pop("optimizer", None), objects]
    groups: list[Any] = [
        {key: value for key, value in group.items() if key not in _NOT_SETTINGS} | {"params": []}
        for node in _find_all(places, "param_groups")
        for group in node
    ]
    if state and groups:
        steps = [*_find_all(places, "common_step"), *_find_all(places, "step")]
        step = max(trees.load_numbers(steps), default=None)
        _assign_to_groups(source, groups, state)
        entries = {name: {"step": step, **moments} for name, moments in state.items()}
        checkpoint_dict.add(source, {"state": entries, "param_groups": groups}, ("optimizer",))
    source.others |= {(key,): value for key, value in (common | {"objects": objects}).items()}
    _read_arguments(source, getattr(common.get("args"), "state", None) or {})
    return source


def _find_all(node: Any, key: str) -> Iterator[Any]:
    for name, child in trees.children(node):
        yield from [child] if name == key else _find_all(child, key)


def _assign_to_groups(source: Source, groups: list[dict[str, Any]], state: dict[Any, Any]) -> None:
    """The saved groups do not list their parameters, so follow Megatron's default rule."""
    decayed = next((group for group in groups if group.get("wd_mult", 1)), groups[0])
    undecayed = next((group for group in groups if not group.get("wd_mult", 1)), decayed)
    if source.has_buckets:
        decayed["params"] += state
        return
    if set(map(_update_settings, groups)) != set(map(_update_settings, (decayed, undecayed))):
        source.unknown_settings = _FURTHER_GROUPS
    order = {name: index for index, name in enumerate(source.weights)}
    for name in sorted(state, key=lambda name: order.get(name, len(order))):
        dims = len(next(iter(state[name].values())).shape) - bool(_STACKED_LAYERS.search(name))
        (undecayed if dims == 1 or name.endswith(".bias") else decayed)["params"].append(name)
    source.notes.append(
        "Names and shapes are Megatron's, with the layers stacked on the first dimension. Megatron "
        "does not save which group a parameter is in. Biases and vectors are put in the first "
        "group without weight decay, and all other parameters in the first group with it."
    )


def _update_settings(group: dict[str, Any]) -> str:
    return repr([trees.load_numbers(group.get(key)) for key in _UPDATE_SETTINGS])


def _read_arguments(source: Source, args: dict[str, Any]) -> None:
    """Take the topology and a warning from the command-line arguments that Megatron saved."""
    kinds = ("tensor_model", "pipeline_model", "expert_model", "context", "data")
    keys = (f"{kind}_parallel_size" for kind in kinds)
    sizes = [f"{key} {args[key]}" for key in keys if isinstance(args.get(key), int)]
    sharding = "dp_reshardable" if source.has_buckets else "fully_reshardable"
    source.topology = [*(sizes or source.topology), sharding]
    if isinstance(args.get("world_size"), int):
        source.world_size = args["world_size"]
    if args.get("use_precision_aware_optimizer") and args.get("overlap_grad_reduce"):
        source.problems += [] if source.conversion_blocker else [_MAYBE_SHIFTED]
