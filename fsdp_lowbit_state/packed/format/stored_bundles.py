"""Stores bundles among a checkpoint's objects, with an array for each of a bundle's tensors.

All ranks use the same keys. So the manifest does not grow with the ranks, a tensor that the ranks
share is written once, and each rank writes its own version of the others.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from fsdp_lowbit_state.further import bundles
from fsdp_lowbit_state.further.bundles import Bundle
from fsdp_lowbit_state.packed.format import manifest, records
from fsdp_lowbit_state.storage.files import reading
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.saved_tensor import Piece, SavedTensor

if TYPE_CHECKING:
    from fsdp_lowbit_state.packed.format.reader import Checkpoint


class StoredFurther(NamedTuple):
    """What a checkpoint has of some further state, beside the scalars and moments in its records.

    Attributes:
        bundles: By their kind.
        fields: Other formats' fields that are neither moments nor scalars.
        is_packed: Whether the dtypes and devices follow the rules of this format, or torch's.
    """

    bundles: Mapping[str, Sequence[Bundle]]
    fields: dict[str, Any]
    is_packed: bool = True


def common_name(optimizer: int, member: int) -> str:
    """The name of the state that belongs to no parameter, for one of `holders.members`."""
    return f"{bundles.COMMON}/{optimizer}.{member}"


def additions_name(optimizer: int) -> str:
    return f"{bundles.ADDITIONS}/{optimizer}"


def is_of_a_wrapper(name: str) -> bool:
    """Whether a bundle has the attributes of a wrapper that has no entries to carry them."""
    return name.startswith(f"{bundles.COMMON}/") and not name.endswith(".0")


def to_arrays(name: str, bundle: Bundle | None) -> dict[str, Tensor]:
    if bundle is None:
        return {}
    is_shared = bundle.shard in (bundles.WHOLE, bundles.ANY)
    prefix = manifest.BUNDLE if is_shared else manifest.SHARD_BUNDLE
    return {f"{prefix}{name}#{n}": x.detach() for n, x in bundle.arrays().items()}


def names(saved: manifest.Manifest) -> list[str]:
    suffix = f"#{bundles.TREE}"
    keys = (key for key in saved.objects if manifest.is_bundle(key) and key.endswith(suffix))
    return list(dict.fromkeys(key.partition("/")[2].removesuffix(suffix) for key in keys))


def read(
    checkpoint: "Checkpoint", name: str, rank: int = 0, shard: str | None = None
) -> list[Bundle]:
    """Return a bundle for each saved shard, or only that of ``shard`` if it was saved.

    Args:
        rank: Whose version to prefer, where replicas differ.
    """
    found: dict[str, Bundle] = {}
    for bundle in _versions(checkpoint, name, rank):
        if bundle.shard == shard and bundle.shard.startswith("dtensor"):
            return [bundle]
        found.setdefault(bundle.shard, bundle)
        # Other shards are named by their rank, whose version comes first.
        if shard and not shard.startswith("dtensor") and bundles.same_layout(bundle.shard, shard):
            return [bundle]
    return list(found.values())


def _versions(checkpoint: "Checkpoint", name: str, own_rank: int) -> Iterator[Bundle]:
    saved = checkpoint.manifest
    for start in (manifest.SHARD_BUNDLE + name, manifest.BUNDLE + name):
        if (key := f"{start}#{bundles.TREE}") not in saved.objects:
            continue
        own = [own_rank] if own_rank < saved.world_size else []
        for rank in dict.fromkeys([*own, *range(saved.world_size)]):
            if key not in saved.differing or checkpoint.has_object(key, rank):
                yield _read_version(checkpoint, start, rank)
                if key not in saved.differing:
                    break


def _read_version(checkpoint: "Checkpoint", start: str, rank: int) -> Bundle:
    def array(number: str, shape: layout.Shape | None) -> SavedTensor:
        key, saved = f"{start}#{number}", checkpoint.manifest
        is_own = key in saved.differing and checkpoint.has_object(key, rank)
        file = checkpoint.file_with(key, rank if is_own else None)
        shape = (file.arrays[key].numel,) if shape is None else shape
        moment = records.StoredMoment(file, key, layout.numel(layout.whole(shape)), None)
        return SavedTensor(shape, moment.dtype, [Piece(layout.whole(shape), lambda _: moment)])

    with reading(checkpoint.storage.path):
        return bundles.parse(array(bundles.TREE, None).load(), array)


def as_keys(checkpoint: "Checkpoint", name: str) -> dict[str, SavedTensor]:
    """The keys that all the shards' bundles would have in an entry of a state dict."""
    kind = name.partition("/")[0]
    kind = kind if kind in bundles.OF_OPTIMIZER else bundles.FIELDS
    arrays = (x for bundle in read(checkpoint, name) for x in bundles.to_keys(kind, bundle).items())
    return {key: SavedTensor.of(x) if isinstance(x, Tensor) else x for key, x in arrays}


def by_entry(checkpoint: "Checkpoint") -> dict[tuple[str, str], dict[str, SavedTensor]]:
    """`as_keys` of all the bundles, by the section and name of the entry that carries them."""
    saved, found = checkpoint.manifest, dict[tuple[str, str], dict[str, SavedTensor]]()
    first_entries: dict[int, tuple[str, str]] = {}
    for section, infos in saved.sections.items():
        for name, info in infos.items():
            if info.group is not None:
                first_entries.setdefault(saved.groups[info.group].optimizer, (section, name))
    for name in (name for name in names(saved) if not is_of_a_wrapper(name)):
        section, _, rest = name.partition("/")
        place = (section, rest)
        if section in bundles.OF_OPTIMIZER:
            place = first_entries.get(int(rest.partition(".")[0]), place)
        found.setdefault(place, {}).update(as_keys(checkpoint, name))
    return found
