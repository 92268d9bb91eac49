"""The sample that `make test` runs has every value of a grid, in few cases."""

import itertools

import pytest

from support.sampling import sample

GRID = [{"a": a, "b": b, "c": c} for a, b, c in itertools.product(range(2), range(3), range(5))]


@pytest.mark.parametrize(("axes", "size"), [((), 5), (("b",), 3), (("a,b", "c"), 6)])
def test_each_axis_is_covered(axes, size):
    chosen = [GRID[index] for index in sample(GRID, axes)]
    assert len(chosen) == size
    for axis in axes or "abc":
        found, expected = (
            {tuple(case[name] for name in axis.split(",")) for case in cases}
            for cases in (chosen, GRID)
        )
        assert found == expected
