"""Keeps the scales of bitsandbytes' 4-bit layers in a file beside accelerate's stock files.

Under FSDP, a state dict either lacks the scales, or has them under keys that the model refuses to
load. The stock files are left as they are, so that they are read as before without this package.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.integrations import loading
from fsdp_lowbit_state.packed.live.inventory import Inventory
from fsdp_lowbit_state.packed.live.quantized import bitsandbytes, checks
from fsdp_lowbit_state.packed.live.shards import RankMap
from fsdp_lowbit_state.runtime.collective import failing_together
from fsdp_lowbit_state.schema.names import NameIndex


def save(path: Path, model: nn.Module) -> None:
    weights = _four_bit_weights(model)
    if weights and dist.get_rank() == 0:
        saved = {
            name: {"settings": weight.settings, "parts": _on_host(weight.tensors)}
            for name, weight in weights.items()
        }
        torch.save(saved, path)
    elif dist.get_rank() == 0:
        path.unlink(missing_ok=True)  # it would describe an earlier save's weights


@contextlib.contextmanager
def restoring(path: Path, model: nn.Module) -> Iterator[None]:
    """Check the saved scales, let the block load the codes, and then load the scales."""
    with failing_together():
        weights = _four_bit_weights(model) if path.exists() else {}
        saved = NameIndex(weights).rekey(loading.read_file(path)) if weights else {}
        for name, weight in weights.items():
            if name not in saved:
                raise InvalidStateError(f"{name!r} was not quantized at the save, but is now.")
            checks.require_same_settings(weight, saved[name]["settings"])
    if not weights:
        yield
        return

    parts = NameIndex(shard.name for weight in weights.values() for shard in weight.parts.values())

    def drop_scales(module: nn.Module, state_dict: dict[str, Any], *args: Any) -> None:
        for key in [key for key in state_dict if key in parts]:
            del state_dict[key]

    with (
        bitsandbytes.plain_state_dicts([model]),
        model.register_load_state_dict_pre_hook(drop_scales),
    ):
        yield
    for name, weight in weights.items():
        weight.load(saved[name]["parts"])


def _four_bit_weights(model: nn.Module) -> dict[str, bitsandbytes.FourBitWeight]:
    if not any(bitsandbytes.find(model)):
        return {}
    found = Inventory([model], RankMap(range(dist.get_world_size()))).quantized
    return {name: x for name, x in found.items() if isinstance(x, bitsandbytes.FourBitWeight)}


def _on_host(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key: tensor.cpu() for key, tensor in tensors.items()}
