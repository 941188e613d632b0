"""Optimisation methods, as immutable values: pass one as `method=`. Any optax optimizer is accepted there too."""

from jaxgd.methods._accelerated import accelerated_gradient
from jaxgd.methods._adaptive import adaptive_gd
from jaxgd.methods._base import Context, Method, Step
from jaxgd.methods._bundle import bundle
from jaxgd.methods._exponentiated import exponentiated_gradient
from jaxgd.methods._frank_wolfe import frank_wolfe
from jaxgd.methods._gradient import anytime_gd, gradient_descent, lipschitz_gd, polyak, strongly_convex_gd
from jaxgd.methods._interior_point import interior_point
from jaxgd.methods._newton import newton
from jaxgd.methods._online_newton import online_newton
from jaxgd.methods._quasi_newton import quasi_newton
from jaxgd.methods._rescaled import rescaled
from jaxgd.methods._spectral import spectral_gradient
from jaxgd.methods._svrg import svrg

__all__ = [
    "Context", "Method", "Step", "accelerated_gradient", "bundle", "exponentiated_gradient", "frank_wolfe",
    "gradient_descent", "lipschitz_gd", "newton", "polyak", "quasi_newton", "spectral_gradient",
    "adaptive_gd", "anytime_gd", "interior_point", "online_newton", "rescaled", "strongly_convex_gd", "svrg",
]  # fmt: skip
