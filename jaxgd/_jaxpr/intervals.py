"""A global lower bound on a function, by interval arithmetic on its jaxpr. For a sum of squares it is 0.

The interpreter represents each variable by an array if it is independent of x, by an `Interval` if it has known
bounds, and by None otherwise.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
import jax.numpy as jnp
from jax import Array

from jaxgd._jaxpr.traversal import Atom, bind_equation, interpret_jaxpr
from jaxgd._utils import tree

# Primitives that are nondecreasing in every operand.
_MONOTONE_PRIMITIVES = frozenset(
    """add add_any max min exp exp2 expm1 tanh logistic reduce_sum reduce_max reduce_min cumsum reshape transpose
    squeeze broadcast_in_dim slice concatenate stack rev copy stop_gradient convert_element_type""".split()  # noqa: SIM905
)
# Primitives that are nondecreasing on their domain, with its lower end.
_DOMAIN_MINIMA = {"sqrt": 0, "log": 0, "log1p": -1}
# Besides squares and even functions, these can have a finite bound although an operand has none.
_BOUNDING_PRIMITIVES = ("max", "min", "exp", "logistic", "select_n")
_PRODUCT_PRIMITIVES = ("mul", "dot_general")
_ROUNDING_MARGIN = 8  # the bound is lowered by this multiple of eps·|bound|


class Interval(NamedTuple):
    """Elementwise bounds on an array that depends on x. A NaN endpoint means no bound."""

    low: Array
    high: Array


type _Value = Array | Interval | None
# Maps the id of a variable that equals factor·base, for a constant scalar factor, to (base, factor).
type _ScalarMultiples = dict[int, tuple[Atom, Array]]


def compute_interval_lower_bound(function: Callable[[Array], Array], x: Array) -> Array:
    """Returns a lower bound on `function` over all arrays of the shape of `x`, or −inf if its jaxpr implies none."""
    closed_jaxpr = jax.make_jaxpr(lambda x: function(x))(x)
    rule = functools.partial(_interpret_equation, {})
    (value,) = interpret_jaxpr(closed_jaxpr, [None], rule, inlined_primitives=("jit", "custom_jvp_call"))
    if value is None:
        value = -jnp.inf
    elif isinstance(value, Interval):
        value = value.low
    low = jnp.asarray(value, x.dtype)
    return jnp.where(low < jnp.inf, low - _ROUNDING_MARGIN * tree.get_eps(x) * abs(low), -jnp.inf)


def _depends_on_x(value: _Value) -> bool:
    return value is None or isinstance(value, Interval)


def _get_first_value_index(eqn: core.JaxprEqn) -> int:
    """Returns the index of the first operand that is not the predicate of a `select_n`."""
    return 1 if eqn.primitive.name == "select_n" else 0


def _interpret_equation(multiples: _ScalarMultiples, eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
    """Returns the results of `eqn`. It updates `multiples`, by which (0.5 * r) @ r is recognised as a square."""
    for var in eqn.outvars:  # a function that is called twice reuses its variables
        multiples.pop(id(var), None)
    unknown: list[_Value] = [None] * len(eqn.outvars)
    if eqn.effects or not eqn.outvars:
        return unknown
    if not any(map(_depends_on_x, operands)):
        return bind_equation(eqn, operands)

    name = eqn.primitive.name
    output = eqn.outvars[0].aval
    has_repeated_operand = len(operands) == 2 and eqn.invars[0] is eqn.invars[1]
    if name == "ne" and has_repeated_operand:  # a NaN test
        return [jnp.zeros(output.shape, bool)]
    if name == "abs" and jnp.iscomplexobj(eqn.invars[0].aval):
        return [Interval(low=jnp.zeros(output.shape, output.dtype), high=jnp.full(output.shape, jnp.inf, output.dtype))]
    atoms = [*eqn.invars[_get_first_value_index(eqn) :], *eqn.outvars]
    if len(eqn.outvars) != 1 or not all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in atoms):
        return unknown

    if name in _PRODUCT_PRIMITIVES:
        for index, other_index in ((0, 1), (1, 0)):
            base, factor = multiples.get(id(eqn.invars[index]), (None, None))
            if base is eqn.invars[other_index]:
                square = _propagate_interval(eqn, [operands[other_index]] * 2, has_repeated_operand=True)
                if square is not None:
                    return [_multiply_intervals(square, Interval(low=factor, high=factor))]
            if name == "mul" and not _depends_on_x(operands[index]) and jnp.ndim(operands[index]) == 0:
                multiples[id(eqn.outvars[0])] = (eqn.invars[other_index], operands[index])
    return [_propagate_interval(eqn, operands, has_repeated_operand)]


def _convert_to_interval(value: _Value, aval: Any) -> Interval:
    """Returns bounds on `value`. A missing bound becomes infinite."""
    if value is None:
        return Interval(low=jnp.full(aval.shape, -jnp.inf, aval.dtype), high=jnp.full(aval.shape, jnp.inf, aval.dtype))
    if not isinstance(value, Interval):
        return Interval(low=jnp.asarray(value, aval.dtype), high=jnp.asarray(value, aval.dtype))
    return Interval(low=jnp.fmax(value.low, -jnp.inf), high=jnp.fmin(value.high, jnp.inf))


def _compute_hull(values: list[Array]) -> Interval:
    return Interval(low=functools.reduce(jnp.minimum, values), high=functools.reduce(jnp.maximum, values))


def _multiply_intervals(first: Interval, second: Interval) -> Interval:
    # 0·inf is 0 here: an endpoint may be infinite, but the values are finite.
    return _compute_hull([jnp.where((a == 0) | (b == 0), 0, a * b) for a in first for b in second])


def _propagate_interval(eqn: core.JaxprEqn, operands: list[_Value], has_repeated_operand: bool) -> Interval | None:
    """Returns bounds on the one real result of `eqn`, or None if no rule applies."""
    name = eqn.primitive.name
    is_even_power = name == "integer_pow" and eqn.params["y"] > 0 and eqn.params["y"] % 2 == 0
    is_even_function = name in ("abs", "square") or is_even_power
    is_self_product = has_repeated_operand and name in _PRODUCT_PRIMITIVES
    accepts_unbounded = is_even_function or is_self_product or name in _BOUNDING_PRIMITIVES
    if not accepts_unbounded and any(value is None for value in operands):
        return None

    def evaluate_at(*inputs: Array) -> Array:
        return bind_equation(eqn, list(inputs))[0]

    start = _get_first_value_index(eqn)
    pairs = zip(operands[start:], eqn.invars[start:], strict=True)
    intervals = [_convert_to_interval(value, atom.aval) for value, atom in pairs]
    lows, highs = zip(*intervals, strict=True)
    low, high = intervals[0]
    min_magnitude = jnp.maximum(jnp.maximum(low, -high), 0)
    max_magnitude = jnp.maximum(-low, high)

    if is_even_function:
        return Interval(low=evaluate_at(min_magnitude), high=evaluate_at(max_magnitude))
    if is_self_product and (name == "mul" or _contracts_matching_entries(eqn)):
        return Interval(low=evaluate_at(min_magnitude, min_magnitude), high=evaluate_at(max_magnitude, max_magnitude))
    if name in _MONOTONE_PRIMITIVES:
        return Interval(low=evaluate_at(*lows), high=evaluate_at(*highs))
    if name in _DOMAIN_MINIMA:
        return Interval(low=evaluate_at(jnp.maximum(low, _DOMAIN_MINIMA[name])), high=evaluate_at(high))
    if name == "neg":
        return Interval(low=-high, high=-low)
    if name == "sub":
        return Interval(low=low - intervals[1].high, high=high - intervals[1].low)
    if name == "mul":
        return _multiply_intervals(*intervals)
    if name == "div" and not _depends_on_x(operands[1]):
        divisor = intervals[1].low
        return _compute_hull([evaluate_at(low, divisor), evaluate_at(high, divisor)])
    if name == "pow" and not _depends_on_x(operands[1]):
        exponent = intervals[1].low
        return _compute_hull([jnp.where(low >= 0, evaluate_at(base, exponent), jnp.nan) for base in (low, high)])
    if name == "select_n":
        predicate = operands[0]
        if _depends_on_x(predicate):
            return _compute_hull([endpoint for interval in intervals for endpoint in interval])
        return Interval(low=evaluate_at(predicate, *lows), high=evaluate_at(predicate, *highs))
    return None


def _contracts_matching_entries(eqn: core.JaxprEqn) -> bool:
    """Returns whether a `dot_general` multiplies only entries at equal indices, so that r·r is a sum of squares."""
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    has_free_axes = len(lhs_contracted) + len(lhs_batch) != eqn.invars[0].aval.ndim
    return lhs_contracted == rhs_contracted and lhs_batch == rhs_batch and not has_free_axes
