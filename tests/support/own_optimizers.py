"""Optimizers that keep their state in the unusual ways that users' own ones do.

Each update depends on all the state, so that an exact resume shows that none of it was lost.
"""

import collections
import dataclasses
import enum
import functools
import random

import numpy
import torch

from support.decoding import local


class Base(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            torch.enable_grad()(closure)()
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                self.update(param, group["lr"], self.state[param])


class Phase(enum.Enum):
    EARLY = 1
    LATE = 2


@dataclasses.dataclass(slots=True)
class History:
    grads: collections.deque
    phase: Phase = Phase.EARLY


Pair = collections.namedtuple("Pair", "mean count")


class Nested(Base):
    """Containers within containers, objects, a tensor in two places, and a link to the group."""

    def update(self, param, lr, state):
        if not state:
            mean = torch.zeros_like(param)
            state["parts"] = {"pair": Pair(mean, 0), 3: [mean, None, {}], "scale": numpy.float32(1)}
            state["history"] = History(collections.deque(maxlen=2))
            state["name"], state["group"] = "text", self.param_groups[0]
        parts, history = state["parts"], state["history"]
        parts[3][0].lerp_(param.grad, 0.5)
        parts["pair"] = Pair(parts["pair"].mean, parts["pair"].count + 1)
        parts["scale"] *= numpy.float32(0.9)
        history.grads.append(param.grad.clone())
        direction = parts["pair"].mean + sum(history.grads) * history.phase.value
        history.phase = Phase.LATE
        assert (state["name"], state["group"]) == ("text", self.param_groups[0])
        param -= lr * float(parts["scale"]) * direction / parts["pair"].count


class OnShards(Base):
    """Works on the local shard, so that its numbers and plain tensors differ between the ranks."""

    def update(self, param, lr, state):
        shard, grad = local(param), local(param.grad)
        state["mean"] = state.get("mean", 0) * 0.5 + grad.double()
        state["largest"] = max(state.get("largest", 0.0), float(grad.norm()))
        state["extremes"] = state.get("extremes", 0) + torch.stack([grad.sum(), grad.norm()])
        scale = 1 + state["largest"] + state["extremes"].abs().sum()
        shard -= (lr * state["mean"] / scale).to(shard.dtype)


class Quantizing(Base):
    """Keeps codes and a scale that no adapter knows."""

    def update(self, param, lr, state):
        shard, mean = local(param), local(param.grad).float()
        if state:
            mean = mean + 0.5 * state["codes"] * state["scale"]
        state["scale"] = (mean.abs().sum() + 1e-9) / 127
        state["codes"] = (mean / state["scale"]).round().to(torch.int8)
        shard -= (lr * mean).to(shard.dtype)


class InAttributes(Base):
    """Keeps nothing in ``state``, so its own state dict loses everything."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.count, self.means, self.recent = 0, {}, []
        self.generator, self.random = torch.Generator().manual_seed(0), random.Random(0)

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        self.recent.append(self.random.random() + float(torch.rand((), generator=self.generator)))
        for param in (x for x in self.param_groups[0]["params"] if x.grad is not None):
            mean = self.means.setdefault(param, torch.zeros_like(param)).lerp_(param.grad, 0.5)
            param -= self.param_groups[0]["lr"] * mean * sum(self.recent) / self.count


class Restructured(torch.optim.RMSprop):
    """Has a state dict of its own structure, and a counter that only that state dict tells."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        self.param_groups[0]["lr"] = 0.01 / self.count
        return super().step(closure)

    def state_dict(self):
        return {"count": self.count, "inner": super().state_dict()}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]
        super().load_state_dict(state_dict["inner"])


def with_hooks(optimizer):
    """Hooks keep a counter that is nowhere in the optimizer."""
    outside = {"count": 0}

    def before_step(optimizer, args, kwargs):
        outside["count"] += 1
        optimizer.param_groups[0]["lr"] = 0.01 / outside["count"]

    optimizer.register_step_pre_hook(before_step)
    optimizer.register_state_dict_post_hook(lambda _, state_dict: state_dict | outside)
    optimizer.register_load_state_dict_pre_hook(
        lambda _, state_dict: outside.update(count=state_dict.pop("count"))
    )
    return optimizer


@dataclasses.dataclass
class Decay:
    value: float = 0.5


@functools.cache
def with_average(base):
    """A subclass of an optimizer with an adapter, which pulls the weights to their average."""

    class Averaging(base):
        @torch.no_grad()
        def step(self, closure=None):
            super().step(closure)
            for param in (x for x in self.param_groups[0]["params"] if x.grad is not None):
                state = self.state[param]
                state["decay"] = Decay(state.get("decay", Decay()).value * 0.9)
                state["visits"] = state.get("visits", 0) + 1
                state.setdefault("average", param.detach().clone()).lerp_(
                    param, state["decay"].value
                )
                param.lerp_(state["average"], 0.5 / state["visits"])

    return Averaging


class Combined(torch.optim.Optimizer):
    """Steps several optimizers, as scripts do that train matrices with Muon. It saves nothing."""

    def __init__(self, optimizers):
        self.optimizers = optimizers
        super().__init__([group for own in optimizers for group in own.param_groups], {})

    def step(self, closure=None):
        for optimizer in self.optimizers:
            optimizer.step()


class WithMasters(torch.optim.Optimizer):
    """Has another optimizer train more precise copies of the weights, which it does not save."""

    def __init__(self, params, lr):
        self.weights = list(params)
        self.masters = [weight.detach().double() for weight in self.weights]
        self.inner = torch.optim.AdamW(self.masters, lr)
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults

    @torch.no_grad()
    def step(self, closure=None):
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad = weight.grad.double()
        self.inner.step()
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.copy_(master)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)
