"""bitsandbytes' 8-bit, 32-bit and paged optimizers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_lowbit_state.adapters.base import Adapter, Slot, slots
from fsdp_lowbit_state.errors import UnsupportedOptimizerError
from fsdp_lowbit_state.schema import algorithms, native, param_groups
from fsdp_lowbit_state.tensors.moments import Moment

_ALGORITHMS = {
    "adagrad": algorithms.ADAGRAD,
    "adam": algorithms.ADAM,
    "ademamix": algorithms.ADEMAMIX,
    "lamb": algorithms.LAMB,
    "lars": algorithms.LARS,
    "lion": algorithms.LION,
    "momentum": algorithms.SGD,
    "rmsprop": algorithms.RMSPROP,
}
# Without clipping of the update's norm, LAMB is Adam and LARS is SGD.
_WITHOUT_CLIPPING = {"lamb": "adam", "lars": "momentum"}
# Options of bitsandbytes 0.48, by the key that each adds to a parameter's state.
_REMOVED_OPTIONS = {"gnorm_vec": "percentile_clipping", "max1": "block_wise=False"}


def _layouts(optimizer: Any) -> dict[tuple[int, ...], native.BnbLayout]:
    """The layout of each parameter's state, by group and index. Moving the state keeps it."""
    return vars(optimizer).setdefault("_layouts_by_index", {})


def _layout_of(optimizer: Any, param: Tensor, *indices: int) -> native.BnbLayout:
    if indices not in (layouts := _layouts(optimizer)):  # the state was made before our call
        layouts[indices] = native.guess_bnb_layout(optimizer.state[param], param.device)
    return layouts[indices]


class _StepOnShards:
    """Lets DTensor parameters train, by showing the kernels each shard as a plain tensor.

    The state stays under the DTensor's key, and holds plain tensors in the shape of the shard.
    State that has been moved to another type of device is first given that device's layout.
    """

    state: dict[Tensor, dict[str, Any]]

    def init_state(self, group: dict[str, Any], p: Tensor, gindex: int, pindex: int) -> None:
        init_state = super().init_state  # type: ignore[misc]
        _layouts(self)[gindex, pindex] = native.bnb_layout(p.device)
        if not isinstance(p, DTensor):
            return init_state(group, p, gindex, pindex)
        self._on_shard(init_state, p, p.to_local().detach(), group, gindex, pindex)

    def update_step(self, group: dict[str, Any], p: Tensor, gindex: int, pindex: int) -> None:
        update_step = super().update_step  # type: ignore[misc]
        if (old := _layout_of(self, p, gindex, pindex)) != (new := native.bnb_layout(p.device)):
            native.change_bnb_layout(self.state[p], old, new)
            _layouts(self)[gindex, pindex] = new
        if not isinstance(p, DTensor):
            return update_step(group, p, gindex, pindex)
        grad: Any = p.grad
        if grad.placements != p.placements:
            # A partial gradient, as tensor parallelism makes, would pull replicas apart.
            grad = grad.redistribute(placements=p.placements, async_op=False)
        storage = p.to_local()
        if storage.numel() == 0:
            # CUDA cannot launch a kernel on nothing, but all ranks must agree on the step.
            self.state[p]["step"] += 1
            return
        shard = storage.detach()
        shard.grad = grad.to_local()
        self._on_shard(update_step, p, shard, group, gindex, pindex)
        if not storage.is_contiguous():  # bitsandbytes has then updated a copy
            storage.copy_(shard)

    def _on_shard(
        self, method: Callable[..., None], p: Tensor, shard: Tensor, group: Any, *indices: int
    ) -> None:
        self.state[shard] = self.state[p]
        try:
            method(group, shard, *indices)
        finally:
            del self.state[shard]


class BitsAndBytesAdapter(Adapter):
    mixin = _StepOnShards

    @classmethod
    def handles(cls, optimizer: Optimizer) -> bool:
        return not native.has_projections(optimizer.param_groups)

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        name = getattr(optimizer, "optimizer_name", "")
        if name not in _ALGORITHMS:
            raise UnsupportedOptimizerError(
                f"{type(optimizer).__name__} runs the bitsandbytes kernel {name!r}, but only "
                f"{sorted(_ALGORITHMS)} are known. Register an adapter for it."
            )
        self._refuse_removed_options()
        if not self.optimizer.args.max_unorm:
            name = _WITHOUT_CLIPPING.get(name, name)
        self.algorithm = _ALGORITHMS[name]
        if self.algorithm != algorithms.ADEMAMIX:
            self.flags = param_groups.ADEMAMIX_SETTINGS
        self._has_checked_overrides = False
        self._note_overrides()

    def _refuse_removed_options(self) -> None:
        """bitsandbytes 0.48 has two options whose state a resume would not bring back."""
        args = self.optimizer.args
        if getattr(args, "percentile_clipping", 100) < 100:
            why = "percentile_clipping keeps each shard's last 100 gradient norms. Leave it at 100"
        elif args.optim_bits == 8 and not getattr(args, "block_wise", True):
            why = "block_wise=False has one scale for a whole shard. Use blocks or 32 bits"
        else:
            return
        raise UnsupportedOptimizerError(
            f"Cannot checkpoint {type(self.optimizer).__name__}: {why}, or upgrade bitsandbytes."
        )

    def _note_overrides(self) -> None:
        """Remember which parameters the modules' overrides apply to, while that can be seen.

        After a forward pass without a backward, FSDP2's modules hold gathered copies instead.
        """
        self._overrides = vars(self.optimizer).setdefault("_overrides_by_index", {})
        triples = self.optimizer.mng.module_weight_config_triple
        if configs := {getattr(module, name): config for module, name, config in triples}:
            found = [slot for slot in slots(self.optimizer) if slot.param in configs]
            self._overrides |= {slot.index: configs[slot.param] for slot in found}

    def allocate(self, slot: Slot) -> None:
        if not self._has_checked_overrides:
            # bitsandbytes checks in the first step, which is too late for a 32-bit override.
            self.optimizer.check_overrides()
            self._has_checked_overrides = True
        if slot.index in self._overrides:
            # As `check_overrides` does where it finds the parameter.
            manager, config = self.optimizer.mng, self._overrides[slot.index]
            manager.pid2config[id(slot.param)] = config
            manager.index2config[slot.group_index, slot.index_in_group] = config
        self.optimizer.init_state(slot.group, slot.param, slot.group_index, slot.index_in_group)

    def describes(self, key: str) -> bool:
        return key in native.BNB_FIELDS

    def moments(self, slot: Slot) -> Mapping[str, Moment]:
        state = self.state(slot)
        if removed := [option for key, option in _REMOVED_OPTIONS.items() if key in state]:
            raise ValueError(f"an override sets {removed[0]}, whose state no checkpoint holds")
        layout = _layout_of(self.optimizer, slot.param, slot.group_index, slot.index_in_group)
        return native.bnb_moments(state, self.algorithm, slot.param.device, layout)

    def can_free(self, slot: Slot) -> bool:
        # `is_paged` is no evidence: it survives `torch.save` on what is then an ordinary tensor.
        return id(self.state(slot).get("state1")) not in self._paged_ids

    @functools.cached_property
    def _paged_ids(self) -> set[int]:
        return {id(buffer) for buffer in self.optimizer.page_mng.paged_tensors}


class PytorchLARSAdapter(Adapter):
    """The one optimizer of bitsandbytes that is plain torch. Its only state is the momentum."""

    algorithm = algorithms.PYTORCH_LARS

    def allocate(self, slot: Slot) -> None:
        self.optimizer.state[slot.param]["momentum_buffer"] = torch.zeros_like(slot.param)

    def get_step(self, slot: Slot) -> float:
        return 1  # it matters only whether there has been a step

    def set_step(self, slot: Slot, step: int) -> None:
        pass
