"""Compensated arithmetic: sums and products with twice the precision of their dtype.

It is used for residuals in which large terms cancel.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxgd._utils import tree


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the rounded sum s and its rounding error e, with s + e = a + b exactly (Knuth's TwoSum)."""
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


def split_high_low(a: Array) -> tuple[Array, Array]:
    """Splits `a` into high + low, each with so few significand bits that a product of two such parts is exact."""
    info = jnp.finfo(a.dtype)
    high = lax.reduce_precision(a, info.nexp, (info.nmant - 1) // 2)
    return high, a - high


def subtract_product(x: Array, a: Array, b: Array) -> Array:
    """Returns x − a·b without the rounding error of a·b, which would dominate the result where the two cancel."""
    a_high, a_low = split_high_low(a)
    b_high, b_low = split_high_low(b)
    return ((x - a_high * b_high) - (a_high * b_low + a_low * b_high)) - a_low * b_low


def sum_leading_axis(terms: Array) -> Array:
    """Sums along axis 0, with an error of one rounding of the result plus about eps² times the terms."""
    # Multiples of this spacing add without rounding error.
    spacing = tree.floor_to_power_of_two(jnp.sum(abs(terms), 0) * (2 * tree.get_eps(terms)))
    high = jnp.where(spacing > 0, jnp.round(terms / spacing) * spacing, 0)
    return jnp.sum(high, 0) + jnp.sum(terms - high, 0)


def get_projection_tolerance(x: tree.Tree) -> float:
    """Returns the relative error bound above which a projection is rejected: over half its digits could be wrong."""
    return 4 * tree.get_eps(x) ** 0.5
