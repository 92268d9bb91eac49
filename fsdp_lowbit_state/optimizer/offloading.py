"""Links the host copies that torchao's ``CPUOffloadOptimizer`` trains to the model's parameters.

Each of its steps overwrites a parameter with its copy. After a load, the copies must therefore be
taken from the model again. That is done once more before the next step, since the model may be
loaded after the optimizer.
"""

from typing import Any

import torch
from torch import Tensor

_ORIGINAL, _IS_STALE = "_copy_of", "_has_stale_copy"


def link_copies(optimizer: Any) -> None:
    for param, copy in vars(optimizer).get("param_d2h_map", {}).items():
        if _ORIGINAL not in vars(copy):
            vars(copy)[_ORIGINAL] = param
            optimizer.optim_dict[param].register_step_pre_hook(_before_step)


def in_model(param: Tensor) -> Tensor:
    """The model's parameter that an optimizer's parameter is, or is a copy of."""
    return vars(param).get(_ORIGINAL, param)


def note_loaded_weights(param: Tensor) -> None:
    vars(param)[_IS_STALE] = True


@torch.no_grad()
def refresh_copies(optimizer: Any) -> None:
    for copy in (param for group in optimizer.param_groups for param in group["params"]):
        if (param := in_model(copy)) is not copy:
            copy.copy_(param)
            note_loaded_weights(param)


@torch.no_grad()
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    for copy in (param for group in optimizer.param_groups for param in group["params"]):
        if vars(param := in_model(copy)).pop(_IS_STALE, False):
            copy.copy_(param)
