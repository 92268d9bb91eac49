"""Matches the names of parameters between models that were wrapped in different ways."""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

EXTRA_STATE = "_extra_state"  # the end of a state dict's key that `get_extra_state` has filled

_T = TypeVar("_T")

_INNER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER = re.compile(r"^(module\.|_forward_module\.)+")


def without_inner_wrappers(name: str) -> str:
    return _INNER.sub("", name)


def unwrappings(names: Collection[str]) -> Iterator[dict[str, str]]:
    """Map one model's names to themselves, and then to their forms with fewer and fewer wrappers.

    An outer prefix is removed only if all the names have it, since a model may have a part called
    "module". No two names are ever given the same form.
    """
    yield {name: name for name in names}
    forms = {name: without_inner_wrappers(name) for name in names}
    while len(set(forms.values())) == len(forms):
        yield forms
        prefixes = {"".join(form.partition(".")[:2]) for form in forms.values()}
        if len(prefixes) != 1 or not _OUTER.fullmatch(prefix := prefixes.pop()):
            return
        forms = {name: form.removeprefix(prefix) for name, form in forms.items()}


def renamed(parts: Iterable[Collection[str]], prefixes: Mapping[str, str]) -> dict[str, str]:
    """Replace prefixes, all at once, and return the new form of each name that changes.

    A prefix is whole dotted components, and the longest one wins. The empty prefix is the root. A
    prefix may leave out the wrappers, which then stay.

    Args:
        parts: The names of the weights, and then any other lists, which may be wrapped otherwise.

    Raises:
        ValueError: A prefix matches no name, or two names would become equal.
    """
    unwrapped: dict[str, str] = {}
    for part in parts:
        unwrapped = [*unwrappings(part)][-1] | unwrapped
    rules = [(_dotted(old), _dotted(new)) for old, new in prefixes.items()]
    changed = {}
    for old, new in sorted(rules, key=lambda rule: len(rule[0])):
        found = {}
        for name, bare in unwrapped.items():
            if f"{bare}.".startswith(old):
                wrappers = without_inner_wrappers(name).removesuffix(bare)
                found[name] = wrappers + new + f"{bare}.".removeprefix(old)
            elif f"{name}.".startswith(old):
                found[name] = new + f"{name}.".removeprefix(old)
        if not found:
            roots = sorted({bare.partition(".")[0] for bare in unwrapped.values()})
            raise ValueError(
                f"no saved name starts with {old[:-1]!r}. A prefix is whole dotted components, "
                f"and the saved names start with {roots[:10]}"
            )
        changed.update({name: form[:-1] for name, form in found.items()})

    owners: dict[str, str] = {}
    for name in sorted(unwrapped):
        if (other := owners.setdefault(new := changed.get(name, name), name)) != name:
            raise ValueError(
                f"{other!r} and {name!r} would both be called {new!r}. To leave one of them out, "
                "rename it to a name that the model lacks, and pass strict=False"
            )
    return {name: new for name, new in changed.items() if new != name}


class NameIndex:
    """One model's names, among which the names of another model can be looked up.

    A name that could stand for two tensors matches neither, and ``fc.weight`` is never confused
    with a ``module.fc.weight`` of the same model.

    Args:
        aliases: Further spellings, such as those of tied weights, each with the name it stands for.
    """

    def __init__(self, names: Iterable[str], aliases: Mapping[str, str] | None = None) -> None:
        own = {name: name for name in names}
        self._spellings = {alias: name for alias, name in (aliases or {}).items() if name in own}
        self._spellings |= own

    def match(self, names: Iterable[Any]) -> dict[str, str]:
        """Map each of the other model's names to ours. Pass them all, so that prefixes show."""
        others = {name: name for name in names if isinstance(name, str)}
        if others.keys() <= self._spellings.keys():
            return {name: self._spellings[name] for name in others}
        pairs = itertools.product(_lookups(others), self._lookups)
        matches = ({theirs[x]: ours[x] for x in theirs if x in ours} for theirs, ours in pairs)
        return max(matches, key=len)

    def rekey(self, by_name: Mapping[Any, _T]) -> dict[str, _T]:
        """Keep the values whose keys match, under our names. A name wins over its aliases."""
        matches = sorted(self.match(by_name).items(), key=lambda pair: pair[0] == pair[1])
        return {ours: by_name[theirs] for theirs, ours in matches}

    def __contains__(self, name: object) -> bool:
        """Whether any of our names is ``name`` but for wrappers."""
        return isinstance(name, str) and _bare(name) in self._bare_names

    @functools.cached_property
    def _bare_names(self) -> set[str]:
        return set(map(_bare, self._spellings))

    @functools.cached_property
    def _lookups(self) -> list[dict[str, str]]:
        return _lookups(self._spellings)


def _dotted(prefix: str) -> str:
    return f"{prefix.strip('.')}.".lstrip(".")


def _bare(name: str) -> str:
    return _OUTER.sub("", without_inner_wrappers(name))


def _lookups(spellings: Mapping[str, str]) -> list[dict[str, str]]:
    """For each degree of unwrapping, the name that each form stands for, if only one does."""
    found: list[dict[str, str]] = []
    for forms in (*unwrappings(spellings), {spelling: _bare(spelling) for spelling in spellings}):
        lookup = {form: spellings[spelling] for spelling, form in forms.items()}
        ambiguous = {
            form for spelling, form in forms.items() if lookup[form] != spellings[spelling]
        }
        if (lookup := {x: name for x, name in lookup.items() if x not in ambiguous}) not in found:
            found.append(lookup)
    return found
