"""Gives each parameter of an optimizer its plain name and its weight."""

from collections.abc import Iterable

from fsdp_lowbit_state.formats.source import Key, SavedOptimizer, Source
from fsdp_lowbit_state.schema import names
from fsdp_lowbit_state.schema.names import NameIndex
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor


def unwrap_names(source: Source) -> None:
    """Take out the prefixes of DDP and the like, as ``get_state_dict`` would have."""
    plain_weights = {key: [*names.unwrappings(model)][-1] for key, model in source.models.items()}
    for key, plain in plain_weights.items():
        source.models[key] = {plain[name]: value for name, value in source.models[key].items()}
    source.weights = source.models.get(source.weights_key, source.weights) if source.weights else {}
    for optimizer in source.optimizers:
        if optimizer.has_names:
            plain = _plain_names(optimizer, plain_weights.values())
            optimizer.parameters = {plain[str(k)]: own for k, own in optimizer.parameters.items()}
            for group in optimizer.groups:
                group["params"] = [plain[name] for name in group["params"]]


def _plain_names(optimizer: SavedOptimizer, models: Iterable[dict[str, str]]) -> dict[str, str]:
    """Unwrap the names only as far as the weights', since it may train a part called "module"."""
    own = [str(name) for name in optimizer.parameters]
    wanted = {
        (name, model[weight])
        for model in models
        for name, weight in NameIndex(model).match(own).items()
    }
    plainest_first = reversed([*names.unwrappings(own)])
    return max(plainest_first, key=lambda plain: len(wanted.intersection(plain.items())))


def pair(source: Source) -> None:
    models = {source.weights_key: source.weights} | source.models
    by_name = {
        key: {name: x for name, x in model.items() if isinstance(x, SavedTensor)}
        for key, model in models.items()
    }
    for optimizer in source.optimizers:
        for parameter in optimizer.parameters.values():
            if parameter.shape is None and parameter.moments:
                parameter.shape = next(iter(parameter.moments.values())).shape
        if optimizer.has_names:
            _pair(optimizer, by_name)


def _pair(optimizer: SavedOptimizer, models: dict[Key, dict[str, SavedTensor]]) -> None:
    parameters = {str(name): own for name, own in optimizer.parameters.items()}
    weights = {
        key: {name: model[weight] for name, weight in NameIndex(model).match(parameters).items()}
        for key, model in models.items()
    }

    def fit(key: Key) -> tuple[int, int]:
        shared = weights[key]
        return sum(parameters[name].shape == x.shape for name, x in shared.items()), len(shared)

    if any(fit(best := max(models, key=lambda key: (fit(key), key == optimizer.model_key)))):
        is_clear = best == optimizer.model_key or [*map(fit, models)].count(fit(best)) == 1
        optimizer.model_key = best if is_clear else None
        for name, weight in weights[best].items():
            parameters[name].weight, parameters[name].shape = weight, weight.shape
