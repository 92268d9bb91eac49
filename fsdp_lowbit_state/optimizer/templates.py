"""Remembers which optimizer a state dict came from, so that ``dcp.load`` can ask for more of it.

Note [Marks]
A state dict must stay plain data, and on its way to ``dcp.load`` it may be renamed, flattened,
copied or merged with others. Its containers do not survive that, but its floats do, as the very
same objects. So the mark of a group is the identity of one of its settings.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer


class Origin(NamedTuple):
    """Where a state dict came from.

    Attributes:
        model: The model whose names it uses. None for the optimizer's own ``state_dict()``.
        is_full: Whether it has whole tensors instead of shards.
    """

    optimizer: Optimizer
    model: nn.Module | None = None
    is_full: bool = False


# A float cannot be referred to weakly, so the latest marks are kept instead.
_marks: deque[tuple[object, weakref.ref[Optimizer], Any, bool]] = deque(maxlen=1 << 14)


def mark(groups: Iterable[dict[str, Any]], origin: Origin) -> None:
    """Mark the groups of a new state dict. Their values stay equal."""
    optimizer = weakref.ref(origin.optimizer)
    model = None if origin.model is None else weakref.ref(origin.model)
    for group in groups:
        if key := next((key for key, value in group.items() if type(value) is float), None):
            group[key] = group[key] * 1.0  # a new float object, which nothing else refers to
            _marks.append((group[key], optimizer, model, origin.is_full))
        elif isinstance(group.get("lr"), Tensor):
            _marks.append((group["lr"], optimizer, model, origin.is_full))


def origins() -> Mapping[int, Origin]:
    """The origins whose optimizers still exist, by the ``id`` of their marks."""
    return {
        id(value): Origin(optimizer, model and model(), is_full)
        for value, reference, model, is_full in list(_marks)
        if (optimizer := reference()) is not None
    }
