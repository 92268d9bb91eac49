"""Finds the saved name of each of the model's tensors, through renames, ties and wrappers."""

import re
from collections.abc import Iterator, Mapping

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.packed.format import manifest
from fsdp_lowbit_state.packed.live.inventory import Inventory
from fsdp_lowbit_state.schema import names

# peft leaves the adapter's name out of its own files, and moves each adapted layer into a wrapper.
_ADDED_BY_PEFT = re.compile(r"\.(base_layer|(modules_to_save\.)?default)(?![^.])")


class SavedNames:
    """Raises `InvalidStateError` if ``rename`` cannot be applied.

    Attributes:
        renamed: The new name of each saved name that ``rename`` changes.
        of: The saved name for each section and live name.
        twins: For each section and live name of a tied tensor, further saved tensors that have
            one of its names. A file of ``torch.save`` has a tied weight under all its names.
    """

    def __init__(
        self, saved: manifest.Manifest, inventory: Inventory, rename: Mapping[str, str] | None
    ) -> None:
        try:
            self.renamed = names.renamed(_lists_of_names(saved), rename) if rename else {}
        except ValueError as error:
            raise InvalidStateError(f"Cannot apply rename: {error}.") from None
        self.of: dict[tuple[str, str], str] = {}
        self.twins: dict[tuple[str, str], list[str]] = {}

        live_shards = (*inventory.shards.values(), *inventory.unlisted.values())
        live = [segment.name for shard in live_shards for segment in shard.segments]
        spellings = {_ADDED_BY_PEFT.sub("", name): name for name in live if "base_model." in name}
        spellings = {k: x for k, x in spellings.items() if k != x} | inventory.aliases
        aliases = {self.new(alias): self.new(name) for alias, name in saved.aliases.items()}
        for section, infos in saved.sections.items():
            old = {self.new(name): name for name in infos}
            index = names.NameIndex(old, aliases)
            self.of |= {(section, name): old[new] for name, new in index.match(live).items()}
            for spelling, new in index.match([*live, *spellings] if spellings else ()).items():
                if spelling in spellings:
                    key = (section, spellings[spelling])
                    if self.of.setdefault(key, old[new]) != old[new]:
                        self.twins.setdefault(key, []).append(old[new])

    def new(self, saved_name: str) -> str:
        return self.renamed.get(saved_name, saved_name)


def _lists_of_names(saved: manifest.Manifest) -> Iterator[list[str]]:
    """The names in the model, and then those in each section of the optimizers."""
    objects = [key.removeprefix("module/") for key in saved.objects if key.startswith("module/")]
    yield [*saved.sections.get(manifest.MODEL, ()), *saved.aliases, *objects]
    for section, infos in saved.sections.items():
        if section != manifest.MODEL:
            yield [name for name in infos if manifest.unnumbered(name) == name]
