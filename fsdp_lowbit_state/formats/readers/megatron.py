"""Reads Megatron-Core's distributed checkpoints: DCP's files, under keys of its own."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.formats.readers import archive, dcp, nested
from fsdp_lowbit_state.formats.source import Source
from fsdp_lowbit_state.schema.algorithms import MASTER
from fsdp_lowbit_state.schema.param_groups import TORCH_FLAGS
from fsdp_lowbit_state.schema.rules import Name, Problem
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

COMMON = "common.pt"
_NAMED = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+)")
_BUCKET = re.compile(r"((?:chained_\d+\.)?optimizer\.distributed\..+)\.(\w+)")
_FIELDS = {"param": MASTER, "fp32_param": MASTER}
_STACKED = re.compile(r"(^|\.)layers\.(?!\d)")
_NOT_SETTINGS = TORCH_FLAGS | {"step"}
_UPDATE_SETTINGS = ("lr", "max_lr", "min_lr", "lr_mult", "weight_decay", "wd_mult", "betas", "eps")

_FURTHER_GROUPS = Problem(
    "It has groups with further settings, such as a decoupled learning rate, and Megatron does not "
    "save which parameters are in them",
    "Resume it in Megatron.",
    is_error=False,
)
_NAMELESS = Problem(
    "Its optimizer is saved as flat buckets (dp_reshardable), which do not say where each "
    "parameter lies",
    "Resume it in Megatron with the same tensor and pipeline parallelism, and save it again with "
    "--dist-ckpt-optim-fully-reshardable, which is distrib_optim_sharding_type="
    "'fully_reshardable' in the metadata for sharded_state_dict.",
    is_error=False,
)
_MAYBE_SHIFTED = Problem(
    "Megatron-Core before 0.20.1 shifts the state of padded buckets, which cannot be seen where "
    "the masters are remainders",
    "Trust it only if a later release saved it, or a job that called fsdp_lowbit_state.enable().",
    is_error=False,
)


def read(folder: Path) -> Source:
    source = Source(folder, "megatron", [folder / COMMON])
    common, saved = archive.load(folder / COMMON), dcp.contents(source, folder)
    state: dict[Name, dict[str, SavedTensor]] = defaultdict(dict)
    objects, buckets = {}, dict[str, int]()
    for key, value in saved.items():
        if not isinstance(value, SavedTensor):
            objects[key] = value
        elif bucket := _BUCKET.fullmatch(key):
            number = buckets.setdefault(bucket[1], len(buckets))
            state[number][_FIELDS.get(bucket[2], bucket[2])] = value
            source.conversion_blocker, source.has_buckets = _NAMELESS, True
        elif named := _NAMED.fullmatch(key):
            state[named[2]][_FIELDS.get(named[1], named[1])] = value
        else:
            source.weights[key] = value

    # The optimizer's own part, which has the step, is in one place or the other.
    own = [common.pop("optimizer", None), objects]
    groups: list[Any] = [
        {key: value for key, value in group.items() if key not in _NOT_SETTINGS} | {"params": []}
        for node in _values(own, "param_groups")
        for group in node
    ]
    if state and groups:
        steps = [*_values(own, "common_step"), *_values(own, "step")]
        step = max(trees.with_numbers(steps), default=None)
        _fill_groups(source, groups, state)
        entries = {name: {"step": step, **moments} for name, moments in state.items()}
        nested.add(source, {"state": entries, "param_groups": groups}, ("optimizer",))
    source.others |= {(key,): value for key, value in (common | {"objects": objects}).items()}
    _describe(source, getattr(common.get("args"), "state", None) or {})
    return nested.require_optimizer(source)


def _values(node: Any, key: str) -> Iterator[Any]:
    for name, child in trees.children(node):
        yield from [child] if name == key else _values(child, key)


def _fill_groups(
    source: Source, groups: list[dict[str, Any]], state: dict[Any, dict[str, SavedTensor]]
) -> None:
    """The groups do not list their parameters, so we follow Megatron's default rule."""
    decayed = next((group for group in groups if group.get("wd_mult", 1)), groups[0])
    undecayed = next((group for group in groups if not group.get("wd_mult", 1)), decayed)
    if source.conversion_blocker:
        decayed["params"] += state
        return
    settings = {_update_settings(group) for group in groups}
    if settings != {_update_settings(decayed), _update_settings(undecayed)}:
        source.unknown_settings = _FURTHER_GROUPS
    order = {name: index for index, name in enumerate(source.weights)}
    for name in sorted(state, key=lambda name: order.get(name, len(order))):
        dims = len(next(iter(state[name].values())).shape) - bool(_STACKED.search(name))
        (undecayed if dims == 1 or name.endswith(".bias") else decayed)["params"].append(name)
    source.notes.append(
        "Names and shapes are Megatron's, with the layers stacked on the first dimension. It "
        "does not save which group a parameter is in: biases and vectors are put in the first "
        "without weight decay, and all else in the first with it."
    )


def _update_settings(group: dict[str, Any]) -> str:
    return repr([trees.with_numbers(group.get(key)) for key in _UPDATE_SETTINGS])


def _describe(source: Source, args: dict[str, Any]) -> None:
    kinds = ("tensor_model", "pipeline_model", "expert_model", "context", "data")
    sizes = {kind: args.get(f"{kind}_parallel_size") for kind in kinds}
    if known := [f"{k}_parallel_size {n}" for k, n in sizes.items() if isinstance(n, int)]:
        source.topology = known
    if isinstance(args.get("world_size"), int):
        source.world_size = args["world_size"]
    if args.get("use_precision_aware_optimizer") and args.get("overlap_grad_reduce"):
        source.problems += [] if source.conversion_blocker else [_MAYBE_SHIFTED]
    source.topology.append("dp_reshardable" if source.conversion_blocker else "fully_reshardable")
