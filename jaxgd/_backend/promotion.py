"""Dtype and rank promotion. Library code runs under JAX's standard rules, and a user's function under the caller's."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax


class _PromotionRules(NamedTuple):
    dtype: str
    rank: str


_STANDARD_RULES = _PromotionRules(dtype="standard", rank="allow")
# The rules that `use_standard_rules` has replaced, or None if it has replaced none.
_caller_rules: contextvars.ContextVar[_PromotionRules | None] = contextvars.ContextVar("promotion", default=None)


@contextlib.contextmanager
def _use_rules(rules: _PromotionRules, caller_rules: _PromotionRules | None) -> Iterator[None]:
    token = _caller_rules.set(caller_rules)
    try:
        with jax.numpy_dtype_promotion(rules.dtype), jax.numpy_rank_promotion(rules.rank):
            yield
    finally:
        _caller_rules.reset(token)


def use_standard_rules() -> contextlib.AbstractContextManager[None]:
    """Returns the context for library code. It may be nested."""
    current_rules = _PromotionRules(dtype=jax.numpy_dtype_promotion.value, rank=jax.numpy_rank_promotion.value)
    if current_rules == _STANDARD_RULES:
        return contextlib.nullcontext()
    return _use_rules(_STANDARD_RULES, caller_rules=current_rules)


def use_caller_rules() -> contextlib.AbstractContextManager[None]:
    """Returns the context for a user's function, which restores the rules from before `use_standard_rules`."""
    rules = _caller_rules.get()
    return contextlib.nullcontext() if rules is None else _use_rules(rules, caller_rules=None)


def with_standard_rules(function: Callable[..., Any]) -> Any:
    """Wraps a public function to run under `use_standard_rules`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with use_standard_rules():
            return function(*args, **kwargs)

    return wrapper
