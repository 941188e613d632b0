"""Helpers that assign parametrized cases to a test tier, or skip a test."""

import functools

import pytest

make_slow_case = functools.partial(pytest.param, marks=pytest.mark.slow)
make_exhaustive_case = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def sample_cases(names, *default_names):
    """Returns a case for each of `names`. Those not in `default_names` run only with --exhaustive."""
    assert set(default_names) <= set(names)
    return [pytest.param(name) if name in default_names else make_exhaustive_case(name) for name in names]


def import_flax_or_skip(submodule):
    reason = "Flax does not import under every JAX version"
    return pytest.importorskip(f"flax.{submodule}", reason=reason, exc_type=ImportError)
