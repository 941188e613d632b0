"""The bounded cache of compiled functions."""

import functools
import gc

import jax

from jaxgd._backend import jit_cache
from jaxgd._jaxpr.closure import ClosureConverted


def make_power_function(exponent):
    return ClosureConverted(lambda x: x**exponent, 1.0)


def test_jit_cache_frees_evicted_executables(monkeypatch):
    two_entry_cache = functools.lru_cache(2)(jit_cache._get_jitted_function.__wrapped__)
    monkeypatch.setattr(jit_cache, "_get_jitted_function", two_entry_cache)
    call_function = jit_cache.jit(lambda function, x: function(x))
    executable_counts = []
    for exponent in range(2, 9):
        assert call_function(make_power_function(exponent), 2.0) == 2**exponent
        gc.collect()
        executable_counts.append(len(jax.devices()[0].client.live_executables()))
    assert executable_counts[-1] <= executable_counts[1]
