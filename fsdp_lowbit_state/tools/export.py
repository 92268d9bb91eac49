"""`convert` to safetensors: a checkpoint's weights, as a folder that transformers or peft loads."""

import functools
import math
import re
import shutil
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import bulk_reads, trees
from fsdp_lowbit_state.formats.huggingface import (
    configs,
    peft_names,
    quantized_layers,
    tied_weights,
)
from fsdp_lowbit_state.formats.readers import frameworks
from fsdp_lowbit_state.formats.source import Parameter, Source
from fsdp_lowbit_state.formats.writers import safetensors_writer
from fsdp_lowbit_state.formats.writers.safetensors_writer import Weight
from fsdp_lowbit_state.schema import names, rules
from fsdp_lowbit_state.storage import files
from fsdp_lowbit_state.tensors.moments import ValueRange
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32")}
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?)B|B)?", re.IGNORECASE)
_LIGHTNING_KEYS = {("pytorch-lightning_version",), ("lightning",)}  # in stock and in packed files


@dataclass
class Options:
    """The arguments of `convert` that only an export has."""

    dtype: torch.dtype | None
    max_shard_bytes: float
    config: Path | None

    @classmethod
    def parse(
        cls,
        dtype: str | torch.dtype | None,
        max_shard_size: str | int | None,
        config: files.PathLike | None,
    ) -> "Options":
        if dtype is not None and (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
            raise CheckpointError(f"Expected a dtype among {list(_DTYPES)}, but got {dtype!r}.")
        size = _SIZE.fullmatch(str("5GB" if max_shard_size is None else max_shard_size))
        if not size or not float(size[1]):
            raise CheckpointError(f"Expected a size such as '5GB', but got {max_shard_size!r}.")
        unit = (1024 if size[3] else 1000) ** " KMGT".index((size[2] or " ").upper())
        return cls(
            None if dtype is None else _DTYPES[name],
            float(size[1]) * unit,
            None if config is None else files.local_path(config),
        )


class Export:
    """Decides what the folder will hold. Apart from tied weights, it reads none until `write`.

    Attributes:
        left_out: The parts of the source that will not be written.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._configs = _find_configs(source, options.config)
        source.files += self._configs.files
        self.left_out = ["the optimizer state"] if source.optimizers else []

        weights = self._tensors(_choose_model(source))
        stepped = {parameter.weight for parameter in _stepped_parameters(source)}
        # An optimizer without names may have trained any weight whose shape fits.
        shapes = {x.shape for x in _stepped_parameters(source) if x.weight is None}
        trained = {name for name, x in weights.items() if x in stepped or x.shape in shapes}
        self._is_adapter = bool(self._configs.adapter) and peft_names.is_peft_model(weights)
        if self._is_adapter:
            # Only peft's own file has the embeddings that were resized but not trained.
            of_peft = self._tensors(source.models.get(frameworks.ADAPTER_KEY, {}))
            chosen = peft_names.adapter_weights(weights, self._configs, trained)
            self.left_out += ["the base model's weights"] if len(chosen) < len(weights) else []
            weights = of_peft | chosen
        else:
            weights = self._without_aliases(weights, trained)
            self._check_config(weights)

        self._weights = self._with_dtypes(weights, stepped)
        self.left_out += self._other_entries()

    @property
    def companions(self) -> list[str]:
        """The files that are copied, such as the tokenizer's."""
        return list(self._configs.companions)

    def write(self, folder: Path, progress: bool) -> None:
        folder.mkdir()
        for name, path in self._configs.companions.items():
            (folder / name).parent.mkdir(exist_ok=True)
            files.sync(Path(shutil.copyfile(path, folder / name)))
        if self._is_adapter:
            safetensors_writer.write_json(folder / configs.ADAPTER_CONFIG, self._configs.adapter)
        elif config := self._configs.model:
            config = configs.with_dtype(config, dtype) if (dtype := self._main_dtype()) else config
            safetensors_writer.write_json(folder / configs.MODEL_CONFIG, config)

        stem, max_bytes = "model", self._options.max_shard_bytes
        if self._is_adapter:
            stem, max_bytes = "adapter_model", math.inf  # peft reads no shards
        tensors = [weight.saved for weight in self._weights.values()]
        with bulk_reads.progress_bar("writing", tensors, progress) as bar:
            metadata = self._source.safetensors_metadata
            safetensors_writer.write(folder, stem, self._weights, max_bytes, metadata, bar.update)
        files.sync(folder)

    def _tensors(self, state_dict: dict[str, object]) -> dict[str, SavedTensor]:
        """A state dict's tensors, under the names that the model itself has for them."""
        name_of = [*names.unwrappings(state_dict)][-1]
        attributes = {name.partition(".")[0] for name in name_of.values()}
        if self._configs and len(attributes) == 1 and _LIGHTNING_KEYS & self._source.others.keys():
            # The config describes the model that the LightningModule holds.
            name_of = {key: name.partition(".")[2] for key, name in name_of.items()}

        tensors = {}
        for key, value in state_dict.items():
            if key.endswith("_flat_param") or not (
                trees.is_writable(value) or key.endswith(names.EXTRA_STATE)
            ):
                kind = getattr(value, "name", "flat parameter")
                raise self._error(
                    f"{key!r} is a {kind}, whose values the checkpoint does not hold as one plain "
                    f"tensor. {configs.USE_THE_MODEL}"
                )
            if isinstance(value, SavedTensor):
                tensors[name_of[key]] = value
            else:
                self.left_out.append(name_of[key])
        return tensors

    def _without_aliases(
        self, weights: dict[str, SavedTensor], trained: set[str]
    ) -> dict[str, SavedTensor]:
        aliases = tied_weights.aliases(weights, self._configs, trained)
        if aliases:
            ties = [f"{alias!r} as {name!r}" for alias, name in aliases.items()]
            more = f" and {len(ties) - 3} more" if len(ties) > 3 else ""
            self._source.notes.append(f"Tied weights are stored once: {', '.join(ties[:3])}{more}.")
        return {name: weight for name, weight in weights.items() if name not in aliases}

    def _check_config(self, weights: dict[str, SavedTensor]) -> None:
        if self._configs.model and peft_names.is_wrapped(weights):
            raise self._error(
                f"These are a peft model's weights, none of which from_pretrained would find. Pass "
                f"a folder that has the {configs.ADAPTER_CONFIG} as --config."
            )
        if peft_names.has_adapters(weights):
            self._source.notes.append(
                f"These are a peft model's weights, but there is no {configs.ADAPTER_CONFIG}, so "
                "peft cannot load the result. Pass a folder that has one as --config."
            )
        elif not self._configs.model:
            self._source.notes.append(
                f"The checkpoint has no {configs.MODEL_CONFIG}. For from_pretrained, pass a folder "
                "that has one as --config."
            )
        elif blocker := quantized_layers.loading_blocker(weights, self._configs.model):
            raise self._error(blocker)
        elif (
            (size := self._configs.model.get("vocab_size"))
            and (rows := tied_weights.embedding_sizes(weights))
            and size not in rows
        ):
            self._source.notes.append(
                f"The config has a vocab_size of {size}, but no embedding has that many rows. If "
                "the run resized them, pass a folder that model.config.save_pretrained wrote as "
                "--config."
            )

    def _with_dtypes(
        self, weights: dict[str, SavedTensor], stepped: Container[object]
    ) -> dict[str, Weight]:
        """Only floating-point values are cast and checked. Codes may even look like NaN."""
        codes, planned = quantized_layers.codes_and_scales(weights), {}
        for name, saved in weights.items():
            if name in codes or not saved.dtype.is_floating_point:
                planned[name] = Weight(saved, saved.dtype)
            else:
                check = functools.partial(self._check_values, name, saved in stepped)
                planned[name] = Weight(saved, self._options.dtype or saved.dtype, check)
        return planned

    def _other_entries(self) -> list[str]:
        source, copied = self._source, {path.name for path in self._configs.files}
        written = ((), source.weights_key, frameworks.ADAPTER_KEY)
        return [
            *(trees.dotted(key) for key in source.others if key not in written),
            *(f"other ranks' versions of {name}" for name in source.differing_values),
            *(name for name in source.ignored_files if name not in copied),
        ]

    def _main_dtype(self) -> torch.dtype | None:
        """A config may still name the dtype of the model from which the run started."""
        elements = Counter[torch.dtype]()
        for weight in self._weights.values():
            if weight.check:
                elements[weight.dtype] += weight.saved.numel
        return max(elements, key=elements.__getitem__, default=None)

    def _check_values(self, name: str, is_trained: bool, read: Tensor, cast: Tensor) -> None:
        if all(map(math.isfinite, found := ValueRange.of([cast]))):
            return
        # A mask may hold infinity.
        if math.isnan(found.low) or (is_trained and read.isinf().any()):
            raise self._error(f"{name!r} holds NaN or infinity. {rules.DIVERGED}")
        if not torch.equal(read.isinf(), cast.isinf()):
            raise self._error(f"{name!r} has values too large for {cast.dtype}. Use another dtype.")

    def _error(self, reason: str) -> CheckpointError:
        return CheckpointError(f"Cannot export {str(self._source.path)!r}. {reason}")


def _find_configs(source: Source, given: Path | None) -> configs.Configs:
    if given is not None:
        configs.require(found := configs.read(given.parent if given.is_file() else given), given)
        return found
    path = source.path.absolute()
    folder = path.parent if path.is_file() else frameworks.enclosing_checkpoint(path, path.parent)
    return configs.read(folder)


def _stepped_parameters(source: Source) -> list[Parameter]:
    parameters = (x for optimizer in source.optimizers for x in optimizer.parameters.values())
    return [x for x in parameters if x.moments and x.step != 0]


def _choose_model(source: Source) -> dict[str, object]:
    if source.weights:
        return source.weights
    if frameworks.ADAPTER_KEY in source.models:
        return source.models[frameworks.ADAPTER_KEY]
    # Beside an optimizer, a dict of tensors that fits none of its parameters is something else.
    if len(source.models) == 1 and not source.optimizers:
        ((source.weights_key, weights),) = source.models.items()
        return weights
    labels = [trees.dotted(key) for key in source.models]
    remedy = (
        f"Of its dicts of tensors, {labels}, none is known to be the model. Save the model under "
        "the key 'model'."
        if labels
        else "Pass the model's file, or the folder of the whole checkpoint."
    )
    raise CheckpointError(f"{str(source.path)!r} holds no weights. {remedy}")
