"""Gives each parameter of an optimizer its plain name and its weight."""

from collections.abc import Iterable
from typing import Any

from fsdp_lowbit_state import names
from fsdp_lowbit_state.formats.source import Key, SavedOptimizer, Source
from fsdp_lowbit_state.formats.tensors import SavedTensor


def unwrap_names(source: Source) -> None:
    """Take out the prefixes of DDP and the like, as ``get_state_dict`` would have."""
    for key, model in source.models.items():
        plain = _plain(model)
        source.models[key] = {plain[name]: value for name, value in model.items()}
    source.weights = source.models.get(source.weights_key, source.weights) if source.weights else {}
    for optimizer in source.optimizers:
        plain = _plain(optimizer.parameters)
        optimizer.parameters = {plain[name]: own for name, own in optimizer.parameters.items()}
        for group in optimizer.groups:
            group["params"] = [plain[name] for name in group["params"]]


def _plain(saved: Iterable[Any]) -> dict[Any, Any]:
    if not all(isinstance(name, str) for name in saved):
        return {name: name for name in saved}
    inner = {name: names.without_inner_wrappers(name) for name in saved}
    outer = {name: names.canonical(name) for name in saved}
    # A model may have a part called "module", but hardly as its only one.
    plain = outer if all(outer[name] != inner[name] for name in saved) else inner
    return plain if len(set(plain.values())) == len(plain) else {name: name for name in saved}


def pair(source: Source) -> None:
    models = {source.weights_key: source.weights} | source.models
    by_name = {
        key: {names.canonical(n): x for n, x in model.items() if isinstance(x, SavedTensor)}
        for key, model in models.items()
    }
    for optimizer in source.optimizers:
        for parameter in optimizer.parameters.values():
            if parameter.shape is None and parameter.moments:
                parameter.shape = next(iter(parameter.moments.values())).shape
        if optimizer.has_names:
            _pair(optimizer, by_name)


def _pair(optimizer: SavedOptimizer, models: dict[Key, dict[str, SavedTensor]]) -> None:
    parameters = {names.canonical(str(name)): own for name, own in optimizer.parameters.items()}

    def fit(key: Key) -> tuple[int, int]:
        shared = parameters.keys() & models[key].keys()
        return sum(parameters[n].shape == models[key][n].shape for n in shared), len(shared)

    if any(fit(best := max(models, key=lambda key: (fit(key), key == optimizer.model_key)))):
        is_clear = best == optimizer.model_key or [*map(fit, models)].count(fit(best)) == 1
        optimizer.model_key = best if is_clear else None
        for name, parameter in parameters.items():
            if weight := models[best].get(name):
                parameter.weight, parameter.shape = weight, weight.shape
