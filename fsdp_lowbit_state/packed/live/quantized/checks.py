"""Refuses a load whose weights are quantized in another way than the model's, before it begins."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_lowbit_state.errors import InvalidStateError
from fsdp_lowbit_state.packed.format import datafile, records
from fsdp_lowbit_state.packed.format.manifest import MODEL, full_name
from fsdp_lowbit_state.packed.format.reader import Checkpoint
from fsdp_lowbit_state.packed.live import inventory, shards
from fsdp_lowbit_state.packed.live.arguments import Arguments
from fsdp_lowbit_state.packed.live.quantized import bitsandbytes, subclasses
from fsdp_lowbit_state.packed.live.quantized import weight as weights
from fsdp_lowbit_state.packed.live.quantized.weight import QuantizedWeight, Settings
from fsdp_lowbit_state.schema import names
from fsdp_lowbit_state.tensors import layout
from fsdp_lowbit_state.tensors.saved_tensor import SavedTensor

_ADVICE = "Quantize the model as it was for the save, before the load."


def prepare_load(checkpoint: Checkpoint, args: Arguments, saved_names: Mapping[str, str]) -> None:
    """Check each weight that will be loaded, and make room for its saved description.

    Call this before matching ``args.weights``, also for a load that is not strict. Afterwards,
    either all the parts of a weight are in the checkpoint with their live shapes, or none is.

    Args:
        saved_names: The saved name of each live name that has one in the model's section.
    """
    _Checker(checkpoint, args, saved_names).run()
    infos, live = checkpoint.manifest.sections.get(MODEL, {}), args.inventory
    descriptions = (live.shards[weight.description] for weight in live.quantized.values())
    args.resize(
        {x: infos[saved_names[x.name]].shape for x in descriptions if x.name in saved_names}
    )


class _Checker:
    def __init__(
        self, checkpoint: Checkpoint, args: Arguments, saved_names: Mapping[str, str]
    ) -> None:
        self._checkpoint, self._args, self._saved_names = checkpoint, args, saved_names
        # Equal parts of several weights, such as their descriptions, may be stored once.
        infos, aliases = checkpoint.manifest.sections.get(MODEL, {}), checkpoint.manifest.aliases
        self._aliases = {alias: name for alias, name in aliases.items() if name in infos}
        self._infos = {**infos, **{alias: infos[name] for alias, name in self._aliases.items()}}
        self._requested, self._matched = set(args.weights), set(saved_names.values())

    def run(self) -> None:
        live = self._args.inventory
        holders = {
            segment.name: shard
            for tensor, shard in live.shards.items()
            if tensor not in live.owners
            for segment in shard.segments
        }
        holders |= {x.name: live.shards[x.description] for x in live.quantized.values()}
        saved_names = self._names_of_wrappers(list(holders)) | dict(self._saved_names)
        for name, shard in holders.items():
            if name in live.aliases:  # a tied weight is checked under its first name
                continue
            if (saved_name := saved_names.get(name)) and self._is_loaded(shard, saved_name):
                self._check(name, saved_name)
            elif not saved_name and name in live.quantized and shard in self._requested:
                self._require_no_parts(live.quantized[name])

    def _names_of_wrappers(self, live_names: Sequence[str]) -> dict[str, str]:
        """Match the saved tensor subclasses, which have no tensor under their own name."""
        suffix = subclasses.DESCRIPTION
        wrappers = {name.removesuffix(suffix) for name in self._infos if name.endswith(suffix)}
        found = names.NameIndex([*self._infos, *wrappers]).match(live_names) if wrappers else {}
        return {name: saved for name, saved in found.items() if saved in wrappers} | {
            name.removesuffix(suffix): saved.removesuffix(suffix)
            for name, saved in self._saved_names.items()
            if name.endswith(suffix)
        }

    def _is_loaded(self, shard: shards.Shard, saved_name: str) -> bool:
        info = self._infos.get(saved_name) or self._infos[saved_name + subclasses.DESCRIPTION]
        return shard in self._requested or bool(self._args.trainable_only and info.is_trained)

    def _check(self, name: str, saved_name: str) -> None:
        weight = self._args.inventory.quantized.get(name)
        description = self._description_name(saved_name)
        if weight is None:
            # A model may keep such scales in buffers of its own.
            if description and self._aliases.get(description, description) not in self._matched:
                raise InvalidStateError(
                    f"{name!r} was saved as {self._settings(saved_name, description)['format']!r}, "
                    f"but is not quantized now. {_ADVICE} A bitsandbytes layer is quantized when "
                    "it is moved to its device."
                )
        elif description is not None:
            settings = self._settings(saved_name, description)
            require_same_settings(weight, settings)
            self._require_parts(weight, settings)
        elif isinstance(weight, bitsandbytes.EightBitWeight) and self._has_int8(saved_name):
            raise InvalidStateError(
                f"The checkpoint has the codes of {name!r}, but not the scales without which they "
                "cannot be decoded. Build the model from the base weights that it was saved with, "
                'and pass weights="trainable".'
            )
        elif not self._has_only_codes(weight, saved_name):
            raise InvalidStateError(
                f"{name!r} was not quantized at the save, but is {weight.settings['format']!r} "
                "now. Load the checkpoint first, and quantize the model afterwards."
            )

    def _description_name(self, name: str) -> str | None:
        candidates = bitsandbytes.four_bit_description_names(name)
        if name not in self._infos:
            candidates = [name + subclasses.DESCRIPTION]
        elif bitsandbytes.scales_name(name) in self._infos:
            candidates.append(f"{name}_format")
        return next((candidate for candidate in candidates if candidate in self._infos), None)

    def _settings(self, name: str, description: str) -> Settings:
        """Read how a saved weight was quantized."""
        checkpoint, own = self._checkpoint, []
        if self._differs(description) and checkpoint.manifest.world_size == self._args.world_size:
            own = checkpoint.select_version(self._args.rank, MODEL, description)
        values = (own[0].tensor(records.VALUES) if own else self._tensor(description)).load()
        try:
            if name not in self._infos:
                return {"format": None} | weights.parse(values)
            if description == f"{name}_format":
                return bitsandbytes.eight_bit_settings(int(values), self._infos[name].shape)
            return bitsandbytes.four_bit_settings(weights.parse(values), self._dtype(name))
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidStateError(
                f"{description!r} does not describe a quantized weight: {error!r}."
            ) from None

    def _require_parts(self, weight: QuantizedWeight, saved: Settings) -> None:
        """Require a saved tensor of the same shape for each part, which this layout can use."""
        is_same_layout = saved.get("sharding") == weight.settings.get("sharding")
        for tensor in weight.parts:
            shard = self._args.inventory.shards[tensor]  # a tied part goes by its first name
            if (name := self._saved_names.get(shard.name)) is None:
                raise InvalidStateError(
                    f"The checkpoint has no {shard.name!r}, without which {weight.name!r} cannot "
                    "be decoded."
                )
            shapes = (self._infos[name].shape, shard.segments[0].shape)
            is_resized = shapes[0] != shapes[1] and tensor is not weight.description
            if (is_resized or self._differs(name)) and not is_same_layout:
                raise InvalidStateError(
                    f"{weight.name!r} cannot be resharded, because each rank had its own "
                    f"{shard.name!r}, which is not a slice of one tensor. Load on the layout of "
                    f"the save: {self._checkpoint.manifest.topology!r}."
                )
            if is_resized:
                raise _setting_error(weight, f"the shape of {shard.name!r}", *map(list, shapes))

    def _require_no_parts(self, weight: QuantizedWeight) -> None:
        """A weight that the checkpoint lacks must keep its scales, as it keeps its codes."""
        for shard in weight.parts.values():
            if shard.name in self._saved_names:
                raise InvalidStateError(
                    f"The checkpoint has {shard.name!r}, but not the rest of {weight.name!r}."
                )

    def _has_only_codes(self, weight: QuantizedWeight, name: str) -> bool:
        """Release 0.2.0 saved sharded 4-bit weights without scales. Those must not change."""
        if not isinstance(weight, bitsandbytes.FourBitWeight):
            return False
        live = self._args.inventory
        codes = live.shards[live.owners[weight.description]]
        first_name = live.aliases.get(weight.name, weight.name)
        segment = next(segment for segment in codes.segments if segment.name == first_name)
        if (self._infos[name].shape, self._dtype(name)) != (segment.shape, codes.tensor.dtype):
            return False
        start, current = segment.start, codes.tensor.reshape(-1)
        for box in codes.boxes(segment):
            for saved in self._tensor(name, box).chunks(box):
                if not _has_same_bytes(current[start : start + len(saved)].cpu(), saved):
                    raise inventory.unloadable_error(name)
                start += len(saved)
        return True

    def _has_int8(self, name: str) -> bool:
        return name in self._infos and self._dtype(name) == torch.int8

    def _differs(self, name: str) -> bool:
        """Whether the replicas of a saved tensor differed."""
        return full_name(MODEL, name) in self._checkpoint.manifest.differing

    def _tensor(self, name: str, box: layout.Box | None = None) -> SavedTensor:
        name = self._aliases.get(name, name)
        return self._checkpoint.select(MODEL, name, box).tensor(records.VALUES)

    def _dtype(self, name: str) -> torch.dtype:
        return self._checkpoint.select_first_element(MODEL, name).tensor(records.VALUES).dtype


def require_same_settings(weight: QuantizedWeight, saved: Settings) -> None:
    """A setting that only one side has comes from another release of the library."""
    for key, value in weight.settings.items():
        if key != "sharding" and saved.get(key, value) != value:
            raise _setting_error(weight, key, saved[key], value)


def _setting_error(weight: QuantizedWeight, what: str, saved: Any, live: Any) -> InvalidStateError:
    return InvalidStateError(
        f"{weight.name!r} is quantized in another way than in the checkpoint: {what} was "
        f"{saved!r:.200}, and is now {live!r:.200}. {_ADVICE}"
    )


def _has_same_bytes(first: Tensor, second: Tensor) -> bool:
    """Codes that are stored as floats may look like NaN."""
    return torch.equal(datafile.as_bytes(first), datafile.as_bytes(second))
