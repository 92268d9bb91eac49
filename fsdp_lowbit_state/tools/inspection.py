"""`inspect`: what a checkpoint holds, from its metadata."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fsdp_lowbit_state.formats import newest, trees
from fsdp_lowbit_state.formats.source import SavedOptimizer
from fsdp_lowbit_state.runtime.interruptions import gc_paused
from fsdp_lowbit_state.schema.rules import Problem
from fsdp_lowbit_state.storage.files import PathLike
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.saved_tensor import Precision, SavedTensor
from fsdp_lowbit_state.tools import metadata_checks


@dataclass(frozen=True)
class Amount:
    """How much is stored in one precision."""

    precision: str
    elements: int
    bytes: int


@dataclass(frozen=True)
class OptimizerSummary:
    """One optimizer of a checkpoint.

    Attributes:
        key: The value for the ``optimizer`` argument of `convert` and `diff`.
        algorithm: None if it is unknown. Adam and AdamW have the same state.
        library: The library whose native layout the state has, if that is known.
        step: The highest step of any parameter.
    """

    key: str
    algorithm: str | None
    library: str | None
    step: int | None
    groups: int
    parameters: int
    parameters_with_state: int
    has_names: bool
    moments: list[str]
    state: list[Amount]


@dataclass(frozen=True)
class Summary:
    """The result of `inspect`. ``world_size`` is None if the format does not record it."""

    path: str
    format: str
    files: int
    bytes: int
    world_size: int | None
    topology: list[str]
    versions: dict[str, str]
    optimizers: list[OptimizerSummary]
    weights: list[Amount]
    others: list[str]
    problems: list[Problem]
    notes: list[str]


@gc_paused()
def inspect(path: PathLike) -> Summary:
    """Describe the checkpoint at ``path``, reading headers and codebooks but no moments.

    Raises:
        CheckpointError: There is no checkpoint, or its metadata cannot be read.
    """
    source = newest.open_checkpoint(path)
    return Summary(
        path=str(source.path),
        format=source.format,
        files=len(source.files),
        bytes=source.stored_bytes(),
        world_size=source.world_size,
        topology=source.topology,
        versions=source.versions,
        optimizers=[_summary(optimizer, source.format) for optimizer in source.optimizers],
        weights=_amounts(dict.fromkeys(source.weight_tensors().values())),
        others=[trees.dotted(key) for key in source.others],
        problems=metadata_checks.problems(source),
        notes=source.notes,
    )


def _summary(optimizer: SavedOptimizer, format: str) -> OptimizerSummary:
    parameters = optimizer.parameters.values()
    is_torchao = optimizer.is_quantized and "packed" not in format
    return OptimizerSummary(
        key=optimizer.label,
        algorithm=optimizer.algorithm.name if optimizer.algorithm else None,
        library=optimizer.library or ("torchao" if is_torchao else None),
        step=max((p.step for p in parameters if p.step is not None), default=None),
        groups=len(optimizer.groups),
        parameters=len(parameters),
        parameters_with_state=sum(bool(p.moments) and p.step != 0 for p in parameters),
        has_names=optimizer.has_names,
        moments=list(dict.fromkeys(str(name) for p in parameters for name in p.moments)),
        state=_amounts(optimizer.moments()),
    )


def _amounts(tensors: Iterable[SavedTensor]) -> list[Amount]:
    pieces: Counter[tuple[Precision, int]] = Counter()
    for tensor in tensors:
        sizes = (layout.numel(piece.box) for piece in tensor.pieces)
        pieces.update(zip(tensor.precisions, sizes, strict=True))
    elements, stored = Counter[str](), Counter[str]()
    for (precision, numel), count in pieces.items():
        elements[str(precision)] += count * numel
        stored[str(precision)] += count * precision.nbytes(numel)
    return [Amount(name, count, stored[name]) for name, count in elements.most_common()]
