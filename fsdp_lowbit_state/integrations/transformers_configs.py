"""Writes what ``save_pretrained`` does beside the weights, so that a checkpoint can be exported."""

import copy
import warnings
from pathlib import Path
from typing import Any

from accelerate.utils.modeling import is_peft_model
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from fsdp_lowbit_state.schema import names


def save(trainer: Any, folder: Path) -> None:
    """Write the model's configs and the tokenizer. Not collective."""
    model = _unwrapped(trainer.model)
    tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    try:
        if is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False):
            _save_adapter_configs(model, folder)
        elif isinstance(model, PreTrainedModel):
            _save_model_configs(model, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    except OSError:
        raise
    except Exception as error:  # a resume needs none of these files, so the run goes on
        warnings.warn(
            f"Cannot save the config in {str(folder)!r}: {error!r}. To export this checkpoint, "
            "pass --config.",
            stacklevel=1,
        )


def _unwrapped(model: nn.Module) -> Any:
    """The module inside FSDP1's and the compiler's wrappers. accelerate's way would remove them."""
    roots = (x for name, x in model.named_modules() if not names.without_inner_wrappers(f"{name}."))
    return [model, *roots][-1]


def _own_class(model: nn.Module) -> type[Any]:
    """The class that the model had before FSDP2 derived one from it."""
    return next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))


def _save_model_configs(model: Any, folder: Path) -> None:
    config, own_class = copy.deepcopy(model.config), _own_class(model)
    config.architectures = [own_class.__name__]
    if model._auto_class is not None:
        # It copies the file of the object's class, so it needs an object of the model's own class.
        nn.Module.__init__(empty := object.__new__(own_class))
        custom_object_save(empty, folder, config=config)
    if config._auto_class is not None:
        custom_object_save(config, folder, config=config)
    # `save_pretrained` would refuse settings that the run has so far been allowed to have.
    (folder / CONFIG_NAME).write_text(config.to_json_string())
    if model.can_generate():
        generation = copy.copy(model.generation_config)
        generation.compile_config = None  # which cannot be read back
        (folder / GENERATION_CONFIG_NAME).write_text(generation.to_json_string())


def _save_adapter_configs(model: Any, folder: Path) -> None:
    """Only the active adapters are trained, so a sharded checkpoint has only their weights."""
    # It is a method where transformers itself has added the adapter.
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    base = next((x for x in model.modules() if isinstance(x, PreTrainedModel)), None)
    for name in active:
        config = copy.copy(model.peft_config[name])
        config.inference_mode = True
        auto_mapping = None  # from which peft's auto classes learn the base model's class
        if config.task_type is None and base is not None:
            kind = _own_class(base)
            auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        place = folder if name == "default" else folder / name
        config.save_pretrained(str(place), auto_mapping_dict=auto_mapping)
