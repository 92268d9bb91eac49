"""Reads live optimizer state. It imports no library, so a script under test imports its own."""

import torch


def decoded_by_library(state):
    """One parameter's local moments in fp32, in order, without any code of ours."""
    if "state1" not in state:
        shards = [local(value) for key, value in state.items() if key != "step"]
        return [x.dequantize() if hasattr(x, "codes") else x.float() for x in shards]
    moments = []
    for n in "12":
        if (data := state.get(f"state{n}")) is None:
            continue
        is_stacked = n == "1" and "state2" in state and data.dim() > state["state2"].dim()
        for i, part in enumerate(data if is_stacked else [data]):
            if part.dtype == torch.uint8:
                scales = state[f"absmax{n}"][i] if is_stacked else state[f"absmax{n}"]
                part = torch.ops.bitsandbytes.dequantize_blockwise(
                    part.to(scales.device), scales, state[f"qmap{n}"], 256, torch.float32
                )
            moments.append(part.clone())
    return moments


def local(value):
    return getattr(value, "_local_tensor", value)
