"""How a model differs from its checkpoint, and the options that let a load accept that."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fsdp_lowbit_state.errors import CheckpointError, InvalidStateError
from fsdp_lowbit_state.tensors.layout import Shape

Settings = Literal["saved", "current"]
Key = tuple[str, str]  # the section and the name of a saved tensor

_MAX_LISTED = 40
_OPTIONS = (
    "If the model or the optimizer has changed, give fsdp_lowbit_state.load strict=False to keep "
    'all that still fits, rename={"old.prefix": "new.prefix"} for names that have changed, or '
    'settings="current" to keep the optimizer\'s own settings.'
)


class Options(NamedTuple):
    """The arguments of `load` that a save lacks."""

    strict: bool = True
    rename: Mapping[str, str] | None = None
    settings: Settings = "saved"

    def check(self) -> None:
        if self.settings not in ("saved", "current"):
            raise CheckpointError(f"settings must be 'saved' or 'current', not {self.settings!r}.")
        rename = {} if self.rename is None else self.rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(prefix, str) for pair in rename.items() for prefix in pair
        ):
            raise CheckpointError(f"rename must map old prefixes to new prefixes, not {rename!r}.")


STRICT = Options()


@dataclass
class Changes:
    """The differences that one rank has found, or all ranks.

    Attributes:
        missing: What the model and the optimizers have and the checkpoint lacks, by full name.
        unexpected: The saved tensors that are not loaded.
        resized: The saved shape and the current shape of each tensor whose shape has changed.
        conflicts: Why some groups cannot take their saved settings.
        hints: Likely causes of the differences, for a strict load's error.
        doubts: What the load has to assume, for warnings.
        labels: The names by which the user knows saved tensors, if not by their saved names.
    """

    missing: set[str] = field(default_factory=set)
    unexpected: set[Key] = field(default_factory=set)
    resized: dict[Key, tuple[Shape, Shape]] = field(default_factory=dict)
    conflicts: set[str] = field(default_factory=set)
    hints: set[str] = field(default_factory=set)
    doubts: set[str] = field(default_factory=set)
    labels: dict[str, str] = field(default_factory=dict)

    @classmethod
    def union(cls, parts: Iterable["Changes"]) -> "Changes":
        merged = cls()
        for part in parts:
            for name, found in vars(part).items():
                getattr(merged, name).update(found)
        return merged

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.resized or self.conflicts)

    def full_name(self, key: Key) -> str:
        return f"{key[0]}/{self.labels.get(key[1], key[1])}"

    def missing_names(self) -> tuple[str, ...]:
        return tuple(sorted(self.missing))

    def unexpected_names(self) -> tuple[str, ...]:
        return tuple(sorted(map(self.full_name, self.unexpected)))

    def resized_by_name(self) -> dict[str, tuple[Shape, Shape]]:
        return dict(sorted((self.full_name(key), shapes) for key, shapes in self.resized.items()))

    def strict_error(self) -> InvalidStateError:
        sentences = [*self._lists(), *sorted(self.conflicts), *sorted(self.hints), _OPTIONS]
        return InvalidStateError(" ".join(["The checkpoint does not match.", *sentences]))

    def nothing_fits_error(self) -> InvalidStateError:
        advice = 'Check the path, or pass rename={"old.prefix": "new.prefix"}.'
        return InvalidStateError(
            " ".join(["None of the saved tensors fits.", *self._lists(), advice])
        )

    def _lists(self) -> list[str]:
        resized = [
            f"{name!r} from {list(saved)} to {list(current)}"
            for name, (saved, current) in self.resized_by_name().items()
        ]
        lists = {
            "Missing": list(map(repr, self.missing_names())),
            "Unexpected": list(map(repr, self.unexpected_names())),
            "Resized": resized,
        }
        return [f"{title}: {_abridged(items)}." for title, items in lists.items() if items]


def _abridged(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(items[:_MAX_LISTED]) + more
