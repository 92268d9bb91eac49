"""Tells the sets of docs/versions.md apart."""

from importlib.metadata import version

from packaging.version import Version


def is_before(library, release):
    return Version(version(library)) < Version(release)
