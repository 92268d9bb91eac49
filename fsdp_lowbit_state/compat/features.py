"""Checks the entries of the table in `upstream`, and applies their patches: all or none."""

import functools
import importlib
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import wrapt
from torch.torch_version import TorchVersion

from fsdp_lowbit_state.compat import patching
from fsdp_lowbit_state.errors import UnsupportedVersionError

_logger = logging.getLogger(__name__)
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Library(NamedTuple):
    """A library's module, and the oldest and newest of its releases that are known to work."""

    module: str
    oldest: str
    newest: str

    @property
    def version(self) -> str:
        return str(getattr(sys.modules.get(self.module), "__version__", "(version unknown)"))


@dataclass(eq=False)
class Entry:
    """One name of another library. Calling the entry calls what it names.

    Attributes:
        path: ``"module:name"`` or ``"module:Class.name"``.
        reason: Why we need it.
        issue: The upstream issue, as ``"owner/repository#number"``, if we know of one.
        members: The attributes of a class, or the arguments of a function, that we rely on.
        arguments: All the arguments of a method that we override in a subclass.
        since: The name may be missing in releases before this one.
        until: The patch is not needed in this release or in later ones.
        around: Our replacement, which is called with the original and then its arguments.
    """

    feature: "Feature"
    path: str
    reason: str
    issue: str = ""
    members: str = ""
    arguments: str = ""
    since: str = ""
    until: str = ""
    around: Callable[..., Any] | None = None

    @functools.cached_property
    def value(self) -> Any:
        self.feature.require()
        return pkgutil.resolve_name(self.path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def patch(self, around: _Function) -> _Function:
        """Decorate our replacement. It takes effect when the feature is installed."""
        self.around = around
        return around

    def applies(self) -> bool:
        """Whether the entry concerns the installed release."""
        is_missing = _find(self.path) is None
        version = TorchVersion(self.feature.library.version)
        if self.until and version >= self.until:
            return False
        return not (self.since and version < self.since and is_missing)

    def problems(self) -> Iterator[str]:
        if (found := _find(self.path)) is None:
            yield f"{self.path} is missing"
            return
        for member in self.members.split():
            if not _has_member(found, member):
                yield f"{self.path} has no {member!r}"
        if self._has_other_arguments(found):
            yield f"{self.path} takes other arguments"

    def _has_other_arguments(self, found: Any) -> bool:
        """Whether the arguments that we name are in other places than we expect."""
        ours = (
            inspect.getfullargspec(self.around).args[1:] if self.around else self.arguments.split()
        )
        if not ours or _takes_anything(found):
            return False
        theirs = list(inspect.signature(found).parameters)
        if self.arguments:
            return theirs != ours
        moved = [name for name in theirs if name in ours and ours.index(name) != theirs.index(name)]
        return len(theirs) < len(ours) or bool(moved)


class Feature:
    """The entries that one of our features needs from one library.

    Args:
        purpose: What the user wants to do, for messages.
        patches_in: Our module that defines the feature's patches.
        entry_points: The library's public functions that are unsafe without those patches.
        needs: Another feature that this one builds on.
    """

    def __init__(
        self,
        library: Library,
        purpose: str,
        patches_in: str = "",
        entry_points: Sequence[str] = (),
        needs: "Feature | None" = None,
    ) -> None:
        self.library, self.entries = library, list[Entry]()
        self._purpose, self._patches_in = purpose, patches_in
        self._entry_points, self._needs = entry_points, needs
        self._is_checked = self._is_installed = False
        self._undo: list[Callable[[], None]] = []

    def add(self, path: str, reason: str, issue: str = "", **details: Any) -> Entry:
        self.entries.append(Entry(self, path, reason, issue, **details))
        return self.entries[-1]

    def require(self) -> None:
        """Raise `UnsupportedVersionError` unless the library has every entry. Changes nothing."""
        if self._is_checked:
            return
        if self._needs:
            self._needs.require()
        # This imports the library, and so runs any import hook before our module is half loaded.
        problems = self._problems()
        try:
            if self._patches_in and not problems:
                importlib.import_module(f"fsdp_lowbit_state.{self._patches_in}")
                problems = self._problems()  # the entries now have their replacements
        except ImportError as error:
            if not (error.name or "").startswith(self.library.module):
                raise  # another package is at fault
            problems = [str(error)]
        if problems:
            module, oldest, newest = self.library
            raise UnsupportedVersionError(
                f"fsdp-lowbit-state cannot support {self._purpose} with {module} "
                f"{self.library.version}: {'; '.join(problems)}. It works with {module} {oldest} "
                f"to {newest}. Install one of those releases, or upgrade fsdp-lowbit-state."
            )
        self._is_checked = True

    def _problems(self) -> list[str]:
        return [text for entry in self.entries if entry.applies() for text in entry.problems()]

    def install(self) -> None:
        """Apply all the patches. If a check fails, make the entry points raise its error instead.

        That way, only a program that uses the feature fails, and none is left unprotected.
        """
        if self._is_installed:
            return
        self._is_installed = True
        try:
            self.require()
            if self._needs:
                self._needs.install()
            patches = {x.path: x.around for x in self.entries if x.around and x.applies()}
        except UnsupportedVersionError as error:
            _logger.warning("%s", error)
            refuse = functools.partial(_refuse, str(error))
            patches = {path: refuse for path in self._entry_points if _find(path)}
        for path, around in patches.items():
            module, _, qualified_name = path.partition(":")
            owner_name, _, name = qualified_name.rpartition(".")
            owner = pkgutil.resolve_name(f"{module}:{owner_name}")
            self._undo.append(patching.wrap(owner, name, around))

    def install_after_import(self, module: str) -> None:
        """Install now if the program has imported ``module``, and otherwise when it does."""
        wrapt.register_post_import_hook(lambda imported: self.install(), module)

    def uninstall(self) -> None:
        self._is_installed = False
        while self._undo:
            self._undo.pop()()


def _refuse(message: str, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedVersionError(message)


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _has_member(found: Any, name: str) -> bool:
    """An instance's attribute shows in its class as an annotation, or in the code of a method."""
    if hasattr(found, name):
        return True
    if inspect.isfunction(found):
        return name in inspect.signature(found).parameters or _takes_anything(found)
    bases = getattr(found, "__mro__", ())
    methods = filter(inspect.isfunction, (x for base in bases for x in vars(base).values()))
    return any(name in inspect.get_annotations(base) for base in bases) or any(
        name in inspect.unwrap(method).__code__.co_names for method in methods
    )


def _takes_anything(function: Callable[..., Any]) -> bool:
    """Another library may have wrapped a function in one that passes on ``*args``."""
    return any(x.kind == x.VAR_POSITIONAL for x in inspect.signature(function).parameters.values())
