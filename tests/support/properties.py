"""Sizes for the tests that Hypothesis draws. `conftest.py` has the other settings."""

from hypothesis import settings


def examples(count):
    """Draw ``count`` examples where the default is 100, and so ten times as many if thorough."""
    return settings(max_examples=count * settings.default.max_examples // 100)
