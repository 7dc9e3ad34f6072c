"""Puts some cases of a test into a later tier. pyproject.toml says what each tier is for."""

import pytest

slow, full = pytest.mark.slow, pytest.mark.full


def seeds(count, *, quick_every):
    """An even sample of `range(count)` is quick, and the rest are slow."""
    return [pytest.param(seed, marks=[slow] * bool(seed % quick_every)) for seed in range(count)]
