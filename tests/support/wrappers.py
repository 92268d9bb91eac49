"""Optimizers that wrap another, in the ways that published ones do."""

from collections import defaultdict

import torch


class PassThrough(torch.optim.Optimizer):
    def __init__(self, optimizer):
        self.optimizer, self.defaults = optimizer, optimizer.defaults

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    def step(self, closure=None):
        return self.optimizer.step(closure)

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)


class Lookahead(PassThrough):
    """Pulls the weights halfway back to a slow copy after every step."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.state = defaultdict(dict)

    def _params(self):
        return [param for group in self.param_groups for param in group["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        slow = [self.state[param].setdefault("slow", param.clone()) for param in self._params()]
        super().step(closure)
        for param, own in zip(self._params(), slow, strict=True):
            param.lerp_(own.lerp_(param, 0.25), 0.5)

    def state_dict(self):
        slow = [self.state[param] for param in self._params()]
        return {"slow": slow, "inner": super().state_dict()}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["inner"])
        self.state.update(zip(self._params(), state_dict["slow"], strict=True))
