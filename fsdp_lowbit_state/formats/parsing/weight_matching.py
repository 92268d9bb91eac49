"""Removes wrappers' prefixes from names, and matches each optimizer parameter to its weight."""

from collections.abc import Iterable

from fsdp_lowbit_state.formats.source import SavedOptimizer, Source
from fsdp_lowbit_state.formats.trees import Key
from fsdp_lowbit_state.schema import names
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor


def remove_wrapper_prefixes(source: Source) -> None:
    """Remove the prefixes of DDP and other wrappers, as ``get_state_dict`` does."""
    renamings = {key: [*names.unwrappings(model)][-1] for key, model in source.models.items()}
    for key, renaming in renamings.items():
        source.models[key] = {renaming[name]: value for name, value in source.models[key].items()}
    source.weights = source.models.get(source.weights_key, source.weights) if source.weights else {}
    for optimizer in source.optimizers:
        if optimizer.has_names:
            renaming = _best_renaming(list(map(str, optimizer.parameters)), renamings.values())
            optimizer.parameters = {renaming[str(k)]: x for k, x in optimizer.parameters.items()}
            for group in optimizer.groups:
                group["params"] = [renaming[name] for name in group["params"]]


def _best_renaming(trained: list[str], of_models: Iterable[dict[str, str]]) -> dict[str, str]:
    """Remove only the prefixes that the weights lost, since "module" may be a real submodule."""
    wanted = {
        (name, renaming[weight])
        for renaming in of_models
        for name, weight in names.NameIndex(renaming).match(trained).items()
    }
    shortest_first = reversed([*names.unwrappings(trained)])
    return max(shortest_first, key=lambda renaming: len(wanted.intersection(renaming.items())))


def match_weights(source: Source) -> None:
    """Set each parameter's shape and weight, and each optimizer's model, where they are known."""
    models = {
        key: {name: x for name, x in model.items() if isinstance(x, SavedTensor)}
        for key, model in ({source.weights_key: source.weights} | source.models).items()
    }
    for optimizer in source.optimizers:
        for parameter in optimizer.parameters.values():
            if parameter.shape is None and parameter.moments:
                parameter.shape = next(iter(parameter.moments.values())).shape
        if optimizer.has_names:
            _match_best_model(optimizer, models)


def _match_best_model(optimizer: SavedOptimizer, models: dict[Key, dict[str, SavedTensor]]) -> None:
    trained = optimizer.parameters
    weights = {
        key: {name: model[weight] for name, weight in names.NameIndex(model).match(trained).items()}
        for key, model in models.items()
    }
    scores = {
        key: (sum(trained[name].shape == x.shape for name, x in found.items()), len(found))
        for key, found in weights.items()
    }
    best = max(scores, key=lambda key: (scores[key], key == optimizer.model_key))
    if weights[best]:
        is_certain = best == optimizer.model_key or [*scores.values()].count(scores[best]) == 1
        optimizer.model_key = best if is_certain else None
        for name, weight in weights[best].items():
            trained[name].weight, trained[name].shape = weight, weight.shape
