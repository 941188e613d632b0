"""Detects operations that make an output entry a linear combination of several input entries."""

from jax.extend.core import Jaxpr, jaxprs_in_params

_COUPLING_PRIMITIVES = frozenset(["dot_general", "conv_general_dilated", "triangular_solve", "fft"])


def couples_entries(jaxpr: Jaxpr) -> bool:
    """Returns whether `jaxpr`, or a jaxpr nested in it, has a matrix product, convolution, triangular solve or FFT."""
    for equation in jaxpr.eqns:
        # A product with a single output entry is only a scale factor, such as a norm.
        if equation.primitive.name in _COUPLING_PRIMITIVES and equation.outvars[0].aval.size > 1:
            return True
        if any(map(couples_entries, jaxprs_in_params(equation.params))):
            return True
    return False
