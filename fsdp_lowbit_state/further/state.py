"""`FurtherState`, through which the stock routes and the packed format reach further state."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fsdp_lowbit_state.errors import InvalidStateError, UnsupportedOptimizerError
from fsdp_lowbit_state.further import bundles, common, fields
from fsdp_lowbit_state.further.bundles import Bundle
from fsdp_lowbit_state.further.encoding import Scope
from fsdp_lowbit_state.further.places import Places


class FurtherState:
    """The further state of one optimizer, during one save or load.

    Args:
        owners: The optimizer's classes that its adapter does not cover.
        state: The optimizer's ``state``, or None if it only passes on another optimizer's.
        is_further: Whether a key in a parameter's entry is unknown to the adapter.
        has_adapter: Whether the entries also have fields that an adapter describes.
    """

    def __init__(
        self,
        optimizer: Any,
        owners: tuple[type, ...],
        state: Any,
        is_further: Callable[[Any], bool],
        has_adapter: bool,
    ) -> None:
        self.scope, self.has_entries = Scope(optimizer, owners), state is not None
        self.live = Places(self.scope, state, is_further)
        self._has_adapter = has_adapter

    def export(
        self, param: Tensor, group: dict[str, Any], name: str | int, *, is_packed: bool = False
    ) -> tuple[dict[str, Any], Bundle | None]:
        """A parameter's fields that are saved as they are, and the bundle of the rest."""
        if not (own := self.live.fields(param, group)):
            return {}, None
        with self._refusing(f" because of parameter {name!r} (shape {list(param.shape)})"):
            return fields.export(
                self.scope, param, own, is_packed=is_packed, lists_all=self._has_adapter
            )

    def check(self, param: Tensor, group: dict[str, Any], saved: fields.Saved) -> None:
        """Raise ``ValueError`` unless `restore` will succeed."""
        if (saved.fields or saved.bundles) and not self.has_entries:
            raise ValueError("this optimizer has no state of its own. Build the one that saved it.")
        fields.restore(self.scope, param, group, saved, is_trial=True)

    def restore(self, param: Tensor, group: dict[str, Any], saved: fields.Saved) -> dict[str, Any]:
        """Replace the parameter's further fields, and return the new ones."""
        if bundles.is_flat_shard(param) and not (param.numel() or saved.fields or saved.bundles):
            return {}  # an empty shard keeps whatever state the constructor gave it
        self.live.clear(param, group)
        values = fields.restore(self.scope, param, group, saved)
        return {name: self.live.add(param, group, name, value) for name, value in values.items()}

    def export_common(self, *, is_packed: bool = False, has_groups: bool = True) -> Bundle | None:
        with self._refusing(""):
            return common.export(self.scope, self.live, is_packed=is_packed, has_groups=has_groups)

    def extend_common(self, bundle: Bundle | None, values: Mapping[str, Any]) -> Bundle | None:
        with self._refusing(""):
            return common.extended(self.scope, bundle, values)

    def check_common(self, saved: Sequence[Bundle]) -> Bundle | None:
        """Choose this rank's bundle, and raise unless `restore_common` will succeed with it."""
        with self.loading():
            if bundle := common.choose(self.scope, saved):
                common.restore(self.scope, self.live, bundle, is_trial=True)
        return bundle

    def restore_common(self, bundle: Bundle | None) -> None:
        if bundle:
            common.restore(self.scope, self.live, bundle)

    def plain_settings(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return common.plain_settings(self.scope, group)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Turn a ``ValueError`` into an `InvalidStateError` that names the optimizer."""
        try:
            yield
        except ValueError as error:
            name = type(self.scope.optimizer).__name__
            raise InvalidStateError(f"Cannot load the state of {name}: {error}") from None

    @contextlib.contextmanager
    def _refusing(self, where: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise UnsupportedOptimizerError(
                f"Cannot checkpoint {type(self.scope.optimizer).__name__}{where}: {error}. Make "
                "the state of tensors, numbers, containers and plain objects. Allow a class from "
                "another package with torch.serialization.add_safe_globals, or describe the "
                "optimizer with register_adapter."
            ) from None
