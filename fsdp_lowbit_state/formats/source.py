"""`Source`: what a checkpoint holds, described in the same way for every format."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.formats import trees
from fsdp_lowbit_state.schema.algorithms import ADAM, Algorithm
from fsdp_lowbit_state.schema.rules import Name, Problem
from fsdp_lowbit_state.storage.local import open_storage
from fsdp_lowbit_state.storage.protocol import FileStatus
from fsdp_lowbit_state.tensors.layout import Shape
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor


def default_key(index: int) -> trees.Key:
    """The key of the optimizer with this index, where the user has not chosen a key."""
    return (f"optimizer_{index}" if index else "optimizer",)


def require_unused_key(key: str, used: Container[str]) -> None:
    """Refuse keys such as ``("a.b",)`` and ``("a", "b")``, which are equal once they are joined."""
    if key in used:
        raise CheckpointError(
            f"Two entries would both be saved as {key!r}. Rename one of them in the source, or "
            "convert the source with --to torch."
        )


@dataclass
class Parameter:
    """One parameter's optimizer state, under portable names. It may have no state yet."""

    step: int | None = None
    saved_step: Any = None  # the step in its original type, which the optimizer may rely on
    moments: dict[str, SavedTensor] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    bundles: dict[str, SavedTensor] = field(default_factory=dict)  # by their keys in the entry
    shape: Shape | None = None  # None if the checkpoint does not record it
    weight: SavedTensor | None = None

    def portable(self, is_unknown: bool) -> dict[str, Any]:
        """An unknown algorithm keeps the type of its step, and any codes as they are."""
        step = {} if self.step is None else {"step": torch.tensor(float(self.step), device="cpu")}
        if is_unknown and self.saved_step is not None:
            step["step"] = self.saved_step
        codes = {k: x for k, x in self.moments.items() if is_unknown and x.dtype.itemsize == 1}
        moments = {name: moment.portable() for name, moment in self.moments.items()}
        return step | self.scalars | moments | codes | self.bundles


@dataclass
class SavedOptimizer:
    """One optimizer of a checkpoint."""

    key: trees.Key  # where its state dict is in the checkpoint
    groups: list[dict[str, Any]]  # the settings, and the parameters' names under "params"
    parameters: dict[Name, Parameter]  # in the order in which the groups list them
    algorithm: Algorithm | None = None  # None if no adapter's algorithm has these moments
    library: str = ""  # set if the state was saved under a library's own field names
    model_key: trees.Key | None = None  # of the model that it trains, if that is known
    is_in_optimizer_order: bool = False  # whether named parameters are known to be in that order
    flat_groups: dict[str, Any] | None = None  # the settings' entries, if they were saved flattened

    @property
    def label(self) -> str:
        return trees.dotted(self.key) or "optimizer"

    @property
    def has_names(self) -> bool:
        return all(isinstance(name, str) for name in self.parameters)

    @property
    def is_quantized(self) -> bool:
        return any(precision.codec for x in self.moments() for precision in x.precisions)

    def moments(self) -> list[SavedTensor]:
        return [x for parameter in self.parameters.values() for x in parameter.moments.values()]

    def state_dict(self) -> dict[str, Any]:
        """The portable state dict, with a `SavedTensor` for each moment."""
        defaults = {"amsgrad": False} if self.algorithm == ADAM else {}
        state = {name: x.portable(self.algorithm is None) for name, x in self.parameters.items()}
        return {
            # Loading by name needs an entry even for a parameter without state.
            "state": {name: entry for name, entry in state.items() if entry or self.has_names},
            "param_groups": [defaults | group for group in self.groups],
        }


@dataclass
class Source:
    """An open checkpoint. Only its metadata has been read.

    Attributes:
        weights: The main model's state dict, which may be empty.
        models: Every dict of tensors that may be a model, including the weights.
        adapter_weights: The tensors of peft's own file, which holds only what a run has changed.
        others: The entries besides the optimizers and the weights, such as a scheduler's state.
        safetensors_metadata: What the weights' safetensors files say about their tensors.
        extra_checks: Functions that verify the checksums which no tensor's read covers.
        ignored_files: Files in the folder that are not read, such as the random state.
        differing_values: The values that differed between ranks. The first rank's are read.
        has_buckets: Whether each "parameter" is a flat buffer that holds many parameters.
        conversion_blocker: Why an undamaged checkpoint cannot be converted or compared.
        unknown_settings: Why the parameters' settings are unknown. Only a conversion needs them.
        notes: Information for the user that is not a problem.
    """

    path: Path
    format: str
    files: list[Path]
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    weights: dict[str, Any] = field(default_factory=dict)
    weights_key: trees.Key = ("model",)
    models: dict[trees.Key, dict[str, Any]] = field(default_factory=dict)
    adapter_weights: list[SavedTensor] = field(default_factory=list)
    others: dict[trees.Key, Any] = field(default_factory=dict)
    world_size: int | None = None
    topology: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    safetensors_metadata: dict[str, str] = field(default_factory=dict)
    extra_checks: list[Callable[[], object]] = field(default_factory=list)
    ignored_files: list[str] = field(default_factory=list)
    differing_values: list[str] = field(default_factory=list)
    has_buckets: bool = False
    conversion_blocker: Problem | None = None
    unknown_settings: Problem | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def stored_bytes(self) -> int:
        return sum(status.size for status in self.file_statuses())

    def file_statuses(self) -> list[FileStatus]:
        return [x for file in self.files if (x := open_storage(file.parent).stat(file.name))]

    def moments(self) -> list[SavedTensor]:
        return [moment for optimizer in self.optimizers for moment in optimizer.moments()]

    def weight_tensors(self) -> dict[str, SavedTensor]:
        return {name: x for name, x in self.weights.items() if isinstance(x, SavedTensor)}

    def all_tensors(self) -> list[SavedTensor]:
        bundles = [x.bundles for own in self.optimizers for x in own.parameters.values()]
        return trees.tensors([self.moments(), bundles, self.weights, self.others])

    def choose_optimizer(self, label: str | None) -> SavedOptimizer:
        """The optimizer with this label or, without a label, the only optimizer."""
        if len(found := [x for x in self.optimizers if label in (None, x.label)]) == 1:
            return found[0]
        labels = [optimizer.label for optimizer in self.optimizers]
        has = f"the optimizers {labels}. Choose one with --optimizer" if labels else "no optimizer"
        raise CheckpointError(f"{str(self.path)!r} has {has}.")
