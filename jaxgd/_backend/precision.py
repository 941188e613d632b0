"""Matmul precision. By default, accelerators compute float32 matrix products to about three digits."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.extend.core as core

from jaxgd._backend import promotion


def use_full_precision() -> AbstractContextManager[Any]:
    return jax.default_matmul_precision("highest")


def strip_precision_requests(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Returns `jaxpr` with each `Precision.HIGHEST` parameter removed, including those in nested jaxprs.

    A CPU always multiplies at full precision, and from JAX 0.12 the request makes its matrix-vector products ten times
    slower. The platform is known only at lowering, so `opaque_call` applies this in its CPU lowering rule.
    """

    @functools.cache  # a function that is called twice keeps one jaxpr, and is lowered once
    def rewrite_jaxpr(jaxpr: core.Jaxpr) -> core.Jaxpr:
        eqns = [
            eqn.replace(params={name: rewrite_param(value) for name, value in eqn.params.items()}) for eqn in jaxpr.eqns
        ]
        return jaxpr.replace(eqns=eqns)

    def rewrite_param(value: Any) -> Any:
        if isinstance(value, tuple) and value and all(item is jax.lax.Precision.HIGHEST for item in value):
            return None
        if isinstance(value, tuple) and any(isinstance(item, core.Jaxpr) for item in value):
            return jax.tree.map(rewrite_param, value)
        return rewrite_jaxpr(value) if isinstance(value, core.Jaxpr) else value

    return rewrite_jaxpr(jaxpr)


def with_library_config(function: Callable[..., Any]) -> Any:
    """Wraps `function` to run with full matmul precision and standard promotion, whatever the caller has configured.

    Every custom derivative rule needs this too, because JAX traces the rule after the function has returned.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with use_full_precision(), promotion.use_standard_rules():
            return function(*args, **kwargs)

    return wrapper
