"""Finds the files that describe a model: its configs, its tokenizer and its custom code."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.storage.files import reading

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
NAMES = (MODEL_CONFIG, ADAPTER_CONFIG, "generation_config.json")
USE_THE_MODEL = "Load the checkpoint into the model, and call save_pretrained."
_COMPANION = re.compile(
    r"(generation|tokenizer|\w*processor)_config\.json|tokenizer\.json|chat_template\.(jinja|json)"
    r"|(special_tokens_map|added_tokens|normalizer|tekken)\.json|\w*vocab\w*\.(json|txt)|merges\.txt"
    r"|.*\.(model|spm|tiktoken)|bpe\.codes"
)
_CHAT_TEMPLATES = "additional_chat_templates/*.jinja"


@dataclass
class Configs:
    """The description of a model. It is empty if the folder has none.

    Attributes:
        model: The contents of transformers' config.json.
        adapter: The contents of peft's adapter_config.json.
        adapter_folder_name: The folder of that file. It may be named after the adapter.
        companions: The files to copy as they are, by their paths in the new folder.
        files: Every file that is read.
    """

    model: dict[str, Any] | None = None
    adapter: dict[str, Any] | None = None
    adapter_folder_name: str = ""
    companions: dict[str, Path] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.model or self.adapter)

    @property
    def ties_embeddings(self) -> bool:
        """Whether ``from_pretrained`` will use the input embedding as the output layer too."""
        model = self.model or {}
        parts = (model, model.get("text_config") or {})
        stated = [part["tie_word_embeddings"] for part in parts if "tie_word_embeddings" in part]
        # transformers 4 ties by default, and leaves defaults out of the file.
        return all(stated) if stated else str(model.get("transformers_version")).startswith("4.")


def adapter_folder(folder: Path) -> Path:
    """peft keeps its default adapter in the folder itself, and any other in a subfolder."""
    if (folder / ADAPTER_CONFIG).exists() or (folder / MODEL_CONFIG).exists():
        return folder
    named = [path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}")]
    return named[0] if len(named) == 1 else folder


def read(folder: Path) -> Configs:
    with reading(folder):
        of_adapter = adapter_folder(folder)
        paths = (folder / MODEL_CONFIG, of_adapter / ADAPTER_CONFIG)
        configs = Configs(_read_json(paths[0], "model_type"), _read_json(paths[1], "peft_type"))
        if not configs:
            return configs
        found = [path for path in folder.iterdir() if _COMPANION.fullmatch(path.name)]
        found += folder.glob(_CHAT_TEMPLATES)
        described = [configs.model or {}, _read_json(folder / "tokenizer_config.json", "auto_map")]
        if any("auto_map" in config for config in filter(None, described)):
            found += folder.glob("*.py")
        configs.companions = {str(x.relative_to(folder)): x for x in sorted(found) if x.is_file()}
    configs.adapter_folder_name = of_adapter.absolute().name
    configs.files = [*filter(Path.exists, paths), *configs.companions.values()]
    return configs


def _read_json(path: Path, required_key: str) -> dict[str, Any] | None:
    """None if the file is missing, or is something else of that name, such as a job's settings."""
    if not path.exists():
        return None
    with reading(path):
        contents = json.loads(path.read_bytes())
    return contents if isinstance(contents, dict) and required_key in contents else None


def require(configs: Configs, folder: Path) -> None:
    if not configs:
        raise CheckpointError(
            f"{str(folder)!r} has neither transformers' {MODEL_CONFIG} nor peft's "
            f"{ADAPTER_CONFIG}. Pass a local folder that save_pretrained wrote."
        )


def with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Set the dtype in which ``from_pretrained`` loads a model, and each of its parts."""
    # Older releases call the setting `torch_dtype`.
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    parts = {
        key: with_dtype(part, dtype)
        for key, part in config.items()
        if isinstance(part, dict) and "model_type" in part
    }
    return config | parts | dict.fromkeys(keys, str(dtype).removeprefix("torch."))
