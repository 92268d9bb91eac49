"""Picks one adapter out of a peft model's state dict, under the names of peft's own files."""

import re
from collections.abc import Collection, Container, Mapping

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats.huggingface.configs import Configs
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_PREFIX = "base_model.model."
_DEFAULT_ADAPTER = "default"
_LORA = re.compile(r"\.lora_(?:embedding_)?[AB]\.(?!weight$|bias$)([^.]+)")
# Other adapters, the layers that modules_to_save has replaced, and the scales of a quantized base.
_NEVER_SAVED = re.compile(
    r"\.(lora_\w+|modules_to_save|original_module|token_adapter|weight)\.|\.(SCB|weight_format)$"
)
_BASE_WEIGHTS = (".base_layer.weight", ".base_layer.weight.quantization")
_STATISTICS = (".running_mean", ".running_var")  # of batch norms, which change even if frozen


def is_wrapped(names: Collection[str]) -> bool:
    return bool(names) and all(name.startswith(_PREFIX) for name in names)


def has_adapters(names: Collection[str]) -> bool:
    return any(name.startswith("base_model.") or _LORA.search(name) for name in names)


def is_peft_model(names: Collection[str]) -> bool:
    """Only beside peft's config, since models such as SAM have a prompt encoder of their own."""
    return has_adapters(names) or any(name.startswith("prompt_") for name in names)


def adapter_weights(
    weights: Mapping[str, SavedTensor], configs: Configs, trained: Container[str]
) -> dict[str, SavedTensor]:
    """The adapter, and whatever else the run has changed in the base model."""
    own = _own_part(_adapter_name(weights, configs))
    if any(name.startswith("prompt_encoder.") for name in weights):
        return _prompt(weights)
    if not any(map(own.search, weights)):  # peft has already renamed them
        return dict(weights)

    has_base = any(name.endswith(_BASE_WEIGHTS) and name not in trained for name in weights)
    bias = (configs.adapter or {}).get("bias", "none")
    biases = {"none": (), "all": ("bias",)}.get(bias, (".base_layer.bias",))
    chosen = {}
    for name, weight in weights.items():
        may_have_changed = not has_base or name in trained or name.endswith(biases + _STATISTICS)
        if own.search(name) or (may_have_changed and not _NEVER_SAVED.search(name)):
            # peft's files have DoRA's magnitudes as parameters, and not as modules.
            renamed = own.sub("", name).replace("magnitude_vector.weight", "magnitude_vector")
            chosen[_PREFIX + renamed.removeprefix(_PREFIX)] = weight
    return chosen


def _own_part(adapter: str) -> re.Pattern[str]:
    """Matches the part of a weight's name that says which adapter the weight belongs to."""
    name = re.escape(adapter)
    return re.compile(rf"\.modules_to_save\.{name}(?=\.)|\.{name}(?=(\.[^.]+)?$)")


def _adapter_name(names: Collection[str], configs: Configs) -> str:
    """peft names an adapter's subfolder after it. The default adapter has no subfolder."""
    found = sorted({match[1] for name in names if (match := _LORA.search(name))})
    if len(found) == 1:
        return found[0]
    if any(map(_own_part(configs.adapter_folder_name).search, names)):
        return configs.adapter_folder_name
    if found and _DEFAULT_ADAPTER not in found:
        raise CheckpointError(
            f"The checkpoint has the adapters {found}. Pass the subfolder of one of them as "
            "--config."
        )
    return _DEFAULT_ADAPTER


def _prompt(weights: Mapping[str, SavedTensor]) -> dict[str, SavedTensor]:
    encoder = [name for name in weights if name.startswith("prompt_encoder.")]
    if len(encoder) != 1:
        raise CheckpointError(
            "peft saves the output of this adapter's prompt encoder, which takes the model to "
            "compute. Load the checkpoint into the model, and call save_pretrained."
        )
    return {"prompt_embeddings": weights[encoder[0]]}
