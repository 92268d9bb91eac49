"""Links the copies of the weights that an inner optimizer trains to the model's parameters.

A wrapper's master weights are state, and are saved like any other field. The host copies of
torchao's ``CPUOffloadOptimizer`` are not, but each of its steps overwrites a parameter with its
copy. So after a load those copies are taken from the model again. That is done once more before the
next step, since the model may be loaded after the optimizer.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_lowbit_state.compat import upstream
from fsdp_lowbit_state.schema import state_dicts

_ORIGINAL = "_copy_of"  # an attribute of a copy
_IS_STALE = "_has_stale_copy"  # an attribute of a parameter that is offloaded


def link(holder: Any, inner: Sequence[Any]) -> None:
    """Link the parameters of the optimizers that ``holder`` holds, if they are copies."""
    trained = [param for own in inner for param in state_dicts.listed(own.param_groups)]
    if not trained or any(_ORIGINAL in vars(param) for param in trained):
        return
    for param, copy in vars(holder).get("param_d2h_map", {}).items():
        vars(copy)[_ORIGINAL], vars(param)[_IS_STALE] = param, False
        holder.optim_dict[param].register_step_pre_hook(_before_step)
    # Masters are told by being as many as the other parameters, alike in shape and more precise.
    known = set(trained)
    others = [x for x in _parameters_in(holder) if x not in known and _IS_STALE not in vars(x)]
    if [x.shape for x in others] == [x.shape for x in trained]:
        pairs = list(zip(trained, others, strict=True))
        if any(x.itemsize > y.itemsize or not isinstance(x, nn.Parameter) for x, y in pairs):
            for master, param in pairs:
                vars(master)[_ORIGINAL] = param


def _parameters_in(holder: Any) -> Iterable[Tensor]:
    values = [[*x, *x.values()] if isinstance(x, dict) else x for x in vars(holder).values()]
    leaves = (
        x.parameters() if isinstance(x, nn.Module) else [x] for x in upstream.tree_leaves(values)
    )
    found = (x for own in leaves for x in own if isinstance(x, nn.Parameter) and x.requires_grad)
    return dict.fromkeys(found)


def is_master(param: Tensor) -> bool:
    return _ORIGINAL in vars(param) and _IS_STALE not in vars(in_model(param))


def in_model(param: Tensor) -> Tensor:
    """The model's parameter that an optimizer's parameter is, or is a copy of."""
    return vars(param).get(_ORIGINAL, param)


def note_loaded_weights(params: Iterable[Tensor]) -> None:
    for param in (param for param in params if _IS_STALE in vars(param)):
        vars(param)[_IS_STALE] = True


@torch.no_grad()
def refresh_copies(optimizer: Any) -> None:
    for copy, param in _pairs(optimizer):
        copy.copy_(param)
        note_loaded_weights([param])


@torch.no_grad()
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    for copy, param in _pairs(optimizer):
        if vars(param)[_IS_STALE]:
            copy.copy_(param)
            vars(param)[_IS_STALE] = False


def _pairs(optimizer: Any) -> Iterator[tuple[Tensor, Tensor]]:
    trained = (param for group in optimizer.param_groups for param in group["params"])
    return (
        (copy, in_model(copy))
        for copy in trained
        if _IS_STALE in vars(in_model(copy)) and _ORIGINAL in vars(copy)
    )
