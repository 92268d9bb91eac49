"""Picks the cases of a grid that `make test` runs. The others are marked ``slow``.

    sample                                Each value of each parameter
    sample("route")                       Each route
    sample("framework,layout", "files")   Each framework on each layout, and each kind of files

A value that is added to a grid is thus in the sample without anyone choosing a case for it.
"""

from collections import Counter, defaultdict

import pytest


def slow(value):
    """One case that `make test` leaves out."""
    return pytest.param(value, marks=pytest.mark.slow)


def mark_slow_cases(items):
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sample") and not item.get_closest_marker("skip"):
            grids[item.function].append(item)
    for cases in grids.values():
        axes = cases[0].get_closest_marker("sample").args
        chosen = sample([case.callspec.params for case in cases], axes)
        for index, case in enumerate(cases):
            if index not in chosen:
                case.add_marker(pytest.mark.slow)


def sample(cases, axes=()):
    """The indices of a few cases that together have every value on each axis."""

    def values(case, axes):
        return {(axis, *(repr(case[name]) for name in axis.split(","))) for axis in axes}

    required = [values(case, axes or case) for case in cases]
    missing, uses, chosen = set().union(*required), Counter(), set()

    def merit(index):
        """Among equally useful cases, prefer the one least like those chosen so far."""
        likeness = sum(uses[value] for value in values(cases[index], cases[index]))
        return len(required[index] & missing), -likeness

    while missing:
        chosen.add(best := max(range(len(cases)), key=merit))
        missing -= required[best]
        uses.update(values(cases[best], cases[best]))
    return chosen
