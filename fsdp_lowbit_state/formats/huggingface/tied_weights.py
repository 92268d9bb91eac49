"""Finds the names that can be left out of a model's files, because they are tied to another.

Writing a tied weight twice only wastes space, but leaving out an untied one loses it. So equal
values alone are never taken for a tie.
"""

import re
from collections.abc import Container, Mapping

from fsdp_lowbit_state.formats.huggingface.configs import Configs
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_EMBEDDING = re.compile(r"(.*\.)?(shared|wte|(?!embed_out)\w*emb\w*)\.weight")
_HEAD = re.compile(
    r"(.*\.)?(\w*head|decoder|embed_out|output|output_projection|proj_out|vocab_projector)\.weight"
)
# transformers' other ties, each of which gives the name that is kept.
_OTHER_TIES = {
    re.compile(r"(.*\.)?(?:en|de)coder\.embed_tokens\.weight"): r"\1shared.weight",
    re.compile(r"((?:.*\.)?(?:predictions|lm_head))\.decoder\.bias"): r"\1.bias",
}


def aliases(
    weights: Mapping[str, SavedTensor], configs: Configs, trained: Container[object]
) -> dict[str, str]:
    """Map each name to leave out to the name that has its values.

    Args:
        trained: The weights that an optimizer has stepped. It lists a tied weight under one name.
    """
    # from_pretrained expects the embedding's name, and the outermost of several.
    ranked = sorted(weights, key=lambda name: (not _EMBEDDING.fullmatch(name), name.count(".")))
    embeddings = list(filter(_EMBEDDING.fullmatch, ranked))
    if configs.model:
        # from_pretrained restores only the ties that it knows of, whatever the run had tied.
        pairs = _usual_ties(weights, embeddings) if configs.ties_embeddings else []
    else:
        first_names = {weights[name]: name for name in reversed(ranked)}
        pairs = [(name, first_names[x]) for name, x in weights.items() if first_names[x] != name]
        # DCP and FSDP's full state dicts store a copy under each name. Two parameters would not
        # have stayed equal while only one of them was trained.
        usual = _usual_ties(weights, embeddings)
        pairs += [(alias, name) for alias, name in usual if (alias in trained) != (name in trained)]

    found: dict[str, str] = {}
    for alias, name in pairs:
        if alias not in found and _are_equal(weights[alias], weights[name]):
            found[alias] = found.get(name, name)
    return found


def embedding_sizes(weights: Mapping[str, SavedTensor]) -> set[int]:
    return {x.shape[0] for name, x in weights.items() if x.shape and _EMBEDDING.fullmatch(name)}


def _usual_ties(weights: Mapping[str, SavedTensor], embeddings: list[str]) -> list[tuple[str, str]]:
    pairs = [
        (name, found.expand(kept))
        for pattern, kept in _OTHER_TIES.items()
        for name in weights
        if (found := pattern.fullmatch(name)) and found.expand(kept) in weights
    ]
    heads = [name for name in weights if _HEAD.fullmatch(name) and name not in embeddings]
    return pairs + [(head, embedding) for head in heads for embedding in embeddings]


def _are_equal(a: SavedTensor, b: SavedTensor) -> bool:
    return a is b or (a.dtype == b.dtype and a.equals(b))
