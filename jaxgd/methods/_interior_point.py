"""`interior_point`, by which a user selects the solver in `_solvers/interior_point`."""

from jax.typing import ArrayLike

from jaxgd._problem.problem import Point
from jaxgd._utils import validation
from jaxgd._utils.tree import Tree
from jaxgd.methods._base import Context, Method, Step, Traits

WRONG_SOLVER_MESSAGE = "interior_point solves one linear or quadratic program. Use it with minimize."


class interior_point(Method):
    """Solves a dense linear or convex quadratic program to rounding error, in float64 whatever the dtype of x.

    The objective must be linear or quadratic, each map affine, and each set and penalty polyhedral or a square. It
    takes Mehrotra's predictor-corrector steps, and solves the KKT equations of the active set. Each step factorises one
    n × n matrix. The default selects it for small programs with `subject_to`.

    Args:
        smoothing: With μ > 0, the result is the minimiser of f − μ Σ log(slack) over all inequalities. It is strictly
            inside them, and smooth in the data even where the solution of a linear program is piecewise constant.

    Raises:
        ValueError: If `smoothing` is negative. From `minimize`, if the problem is not such a program, if it has more
            than 4,096 variables or 2²⁶ matrix entries, or if the device has no float64.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxgd
        >>> method = jaxgd.methods.interior_point(smoothing=0.1)
        >>> cost = lambda x: x @ jnp.array([1.0, 2.0])
        >>> result = jaxgd.minimize(cost, jnp.zeros(2), constraint=jaxgd.sets.Simplex(), method=method)
        >>> print(*(f"{entry:.3f}" for entry in result.x))
        0.910 0.090
    """

    traits = Traits(is_adaptive=True)

    def __init__(self, smoothing: ArrayLike = 0.0) -> None:
        self.smoothing = validation.check_positive(smoothing, "smoothing", allow_zero=True)

    def step(self, state: Tree, point: Point, context: Context) -> Step:
        raise ValueError(WRONG_SOLVER_MESSAGE)
