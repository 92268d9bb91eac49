"""What a checkpoint holds, in the same terms for every format."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fsdp_lowbit_state.errors import CheckpointError
from fsdp_lowbit_state.runtime import threads
from fsdp_lowbit_state.schema.algorithms import ADAM, Algorithm
from fsdp_lowbit_state.schema.rules import Name, Problem
from fsdp_lowbit_state.storage.local import open_storage
from fsdp_lowbit_state.storage.protocol import FileStatus
from fsdp_lowbit_state.tensors.layout import Shape
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

Key = tuple[str | int, ...]  # a path into nested dicts and lists


def optimizer_key(index: int) -> Key:
    """Where an optimizer goes in a format that has no keys of the user's."""
    return (f"optimizer_{index}" if index else "optimizer",)


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def refuse_taken(key: str, taken: Container[str]) -> None:
    """Keys such as ``("a.b",)`` and ``("a", "b")`` are the same once they are joined."""
    if key in taken:
        raise CheckpointError(
            f"Two entries would both be saved as {key!r}. Rename one of them in the source, or "
            "convert it to torch."
        )


@dataclass
class Parameter:
    """One parameter's state under portable names. It has no moments if it has no state yet."""

    step: int | None = None
    saved_step: Any = None  # in the type that it was saved in, which its optimizer may rely on
    moments: dict[str, SavedTensor] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    shape: Shape | None = None  # if the checkpoint says
    weight: SavedTensor | None = None

    def portable(self, keep_step_type: bool) -> dict[str, Any]:
        step = {} if self.step is None else {"step": torch.tensor(float(self.step), device="cpu")}
        if keep_step_type and self.saved_step is not None:
            step["step"] = self.saved_step
        return step | self.scalars | {name: x.portable() for name, x in self.moments.items()}


@dataclass
class SavedOptimizer:
    """One optimizer of a checkpoint.

    Attributes:
        key: Where it lies in the checkpoint.
        library: Whose own names the state had, if they were not the portable ones.
        algorithm: None if no adapter has one with these moments.
        groups: Settings, and the names of the parameters under ``params``.
        parameters: All that the groups list, in their order.
        model_key: Of the model that it trains, if that can be told.
        has_own_order: Whether the order of named parameters is known to be the optimizer's.
    """

    key: Key
    library: str
    algorithm: Algorithm | None
    groups: list[dict[str, Any]]
    parameters: dict[Name, Parameter]
    model_key: Key | None = None
    has_own_order: bool = False

    @property
    def label(self) -> str:
        return dotted(self.key) or "optimizer"

    @property
    def has_names(self) -> bool:
        return all(isinstance(name, str) for name in self.parameters)

    @property
    def has_codes(self) -> bool:
        return any(precision.codec for x in self.moments() for precision in x.precisions)

    def moments(self) -> Iterator[SavedTensor]:
        for parameter in self.parameters.values():
            yield from parameter.moments.values()

    def state_dict(self) -> dict[str, Any]:
        """Portable state, with moments that are yet to be read."""
        defaults = {"amsgrad": False} if self.algorithm == ADAM else {}
        is_unknown = self.algorithm is None
        state = {name: own.portable(is_unknown) for name, own in self.parameters.items()}
        return {
            # Loading by name needs an entry for each parameter, and loading by number needs none.
            "state": {name: entry for name, entry in state.items() if entry or self.has_names},
            "param_groups": [defaults | group for group in self.groups],
        }


@dataclass
class Source:
    """An open checkpoint, of which only the metadata has been read.

    Attributes:
        files: All that it consists of.
        weights: The model's state dict, or nothing.
        models: Each dict of tensors that may be a model, whether the weights or among the others.
        others: The remaining entries, such as a scheduler's state.
        checks: Verify the checksums that reading all the tensors does not.
        keeps_keys: Whether a conversion to DCP puts everything under the keys that it has here.
        unread: Files beside it that are of no concern here, such as random state.
        other_versions: Values that differed between the ranks. Only the first rank's are here.
        has_buckets: Whether its "parameters" are flat buffers that each hold many.
        conversion_blocker: Why it cannot be converted or compared, though it may be sound.
        unknown_settings: Why its parameters' settings cannot be told, which a conversion needs.
        notes: What a user should know, though nothing is wrong.
    """

    path: Path
    format: str
    files: list[Path]
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    weights: dict[str, Any] = field(default_factory=dict)
    weights_key: Key = ("model",)
    models: dict[Key, dict[str, Any]] = field(default_factory=dict)
    others: dict[Key, Any] = field(default_factory=dict)
    world_size: int | None = None
    topology: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    checks: list[Callable[[], object]] = field(default_factory=list)
    keeps_keys: bool = False
    unread: list[str] = field(default_factory=list)
    other_versions: list[str] = field(default_factory=list)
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


def thread_count(tensors: Iterable[SavedTensor]) -> int:
    """How many threads to read with. On small tensors, threads would only compete for the GIL."""
    sizes = [tensor.numel for tensor in tensors]
    return threads.CORES if sum(sizes) > len(sizes) * (1 << 16) else 1
