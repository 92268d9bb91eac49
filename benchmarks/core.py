"""Speed and memory of `make_fsdp_checkpointable`, each beside its peer."""

import argparse
from functools import partial
from typing import Any

import torch
from harness import (
    DEVICE,
    MIB,
    OPTIMIZERS,
    Layer,
    build_model,
    medians,
    peak_host_bytes,
    row,
    shard,
    shard_flat,
    table,
    with_state,
)
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from fsdp_lowbit_state import make_fsdp_checkpointable
from fsdp_lowbit_state.adapters import PlainMoment
from fsdp_lowbit_state.adapters.base import slots
from fsdp_lowbit_state.optimizer.attach import adapter_of
from fsdp_lowbit_state.schema import native
from fsdp_lowbit_state.tensors import moments
from support.memory import peak_bytes


def codecs(args: argparse.Namespace) -> None:
    columns = ("encode", "torchao", "speed-up", "decode", "torchao", "speed-up")
    table("Codecs, ns per element", "format", "elements", *columns)
    for name in ("torchao 8-bit", "torchao 4-bit", "torchao fp8"):
        for numel in (1 << 20, 1 << 25):
            param = torch.randn(numel, device=DEVICE)
            state = OPTIMIZERS[name]([param])._new_buffer(param, True).copy_(param)
            values, moment = state.dequantize(), native.tensor_moment(state)
            times = medians(
                {
                    "encode": partial(moment.fill, PlainMoment(values)),
                    "their encode": partial(state.copy_, values),
                    "decode": partial(moments.to_host, moment, torch.float32),
                    "their decode": lambda state=state: state.dequantize().cpu(),
                },
                args.repeats,
                calls=max((8 << 20) // numel, 1),
            )
            cells = []
            for job in ("encode", "decode"):
                ours, theirs = (times[key] / numel * 1e9 for key in (job, f"their {job}"))
                cells += [f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}x"]
            row(name, f"{numel >> 20}M", *cells)


def _wrapped(name: str, model: nn.Module) -> Any:
    return make_fsdp_checkpointable(OPTIMIZERS[name](model.parameters()))


def step(args: argparse.Namespace) -> None:
    table("One step, ms", "model", "optimizer", "wrapped", "unwrapped", "overhead")
    for shape, millions in (("transformer", args.sizes[0]), ("tiny", args.sizes[0] // 4)):
        sharded = list(shard(build_model(shape, millions)).parameters())
        plain = [nn.Parameter(param.to_local().detach()) for param in sharded]
        for param, twin in zip(plain, sharded, strict=True):
            twin.grad = twin.detach() * 1e-3
            param.grad = twin.grad.to_local()
        cases = [(name, name, plain) for name in ("torch AdamW", "torchao 8-bit")]
        cases += [("bitsandbytes 8-bit", "bitsandbytes 8-bit", plain)]
        cases += [("bitsandbytes 8-bit, FSDP2", "bitsandbytes 8-bit", sharded)]
        for title, name, params in cases:
            wrapped = make_fsdp_checkpointable(OPTIMIZERS[name](params))
            unwrapped = OPTIMIZERS[name](plain)
            works = {"ours": wrapped.step, "theirs": unwrapped.step}
            with torch.compiler.set_stance("default"):
                # Both work on the same buffers, since where they lie shows in the time.
                wrapped.step()
                unwrapped.state.update(zip(plain, wrapped.state.values(), strict=True))
                ours, theirs = medians(
                    works, 7 * args.repeats, 20 if shape == "tiny" else 1
                ).values()
            row(
                shape,
                title,
                f"{ours * 1e3:.1f}",
                f"{theirs * 1e3:.1f}",
                f"{ours / theirs - 1:+.1%}",
            )


def memory(args: argparse.Namespace) -> None:
    columns = ("device, save", "device, load", "host, save", "fp32 moments", "torchao's dequantize")
    table("Peak memory of one rank, MiB", "optimizer", "parameters", *columns)
    for name in list(OPTIMIZERS)[1:]:
        for millions in args.sizes:
            model = shard(build_model("huge", millions))
            optimizer = with_state(_wrapped(name, model))
            host = peak_host_bytes(optimizer.state_dict)
            save = peak_bytes(optimizer.state_dict)
            saved, new = optimizer.state_dict(), _wrapped(name, model)
            load = peak_bytes(partial(new.load_state_dict, saved))
            load -= peak_bytes(partial(_allocate, _wrapped(name, model)))
            fp32 = 8 * sum(param.to_local().numel() for param in model.parameters())
            peer = "-"
            if name.startswith("torchao"):
                peer = f"{peak_bytes(partial(_dequantize, optimizer)) / MIB:.0f}"
            row(name, f"{millions}M", *(f"{x / MIB:.0f}" for x in (save, load, host, fp32)), peer)


def _allocate(optimizer: Any) -> None:
    adapter = adapter_of(optimizer)
    with torch.no_grad():
        for slot in slots(optimizer):
            adapter.allocate(slot)


def _dequantize(optimizer: Any) -> list[torch.Tensor]:
    live = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    return [moment._local_tensor.dequantize() for moment in live]


def fsdp1_memory(args: argparse.Namespace) -> None:
    columns = ("state dict", "offload_to_cpu", "device, MiB", "largest unit in fp32, MiB")
    table("Peak memory of FSDP.optim_state_dict", "units", *columns)
    kinds = {
        "sharded": (fsdp.StateDictType.SHARDED_STATE_DICT, fsdp.ShardedOptimStateDictConfig),
        "full": (fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullOptimStateDictConfig),
    }
    for units, policy in (("one per layer", ModuleWrapPolicy([Layer])), ("one", None)):
        module = build_model("transformer", args.sizes[1])
        unit = 4 * sum(p.numel() for p in (module[0] if policy else module).parameters())
        model = shard_flat(module, policy)
        optimizer = _wrapped("bitsandbytes 8-bit", model)
        model(torch.zeros(1, device=DEVICE)).backward()
        optimizer.step()
        for title, (kind, config) in kinds.items():
            for offload in (False, True):
                with FSDP.state_dict_type(model, kind, None, config(offload_to_cpu=offload)):
                    peak = peak_bytes(partial(FSDP.optim_state_dict, model, optimizer))
                row(units, title, offload, f"{peak / MIB:.0f}", f"{unit / MIB:.0f}")
