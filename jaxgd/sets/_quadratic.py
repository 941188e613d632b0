"""Sets bounded by a quadric: the ellipsoid and the second-order cone.

With d = x − center and the diagonal metric W, the projection onto yᵀM y ≤ radius² is y = (W + λM)⁻¹ W d. The
multiplier λ ≥ 0 solves a secular equation, by Newton's method.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from numpy.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._backend.precision import with_library_config
from jaxgd._jaxpr.custom_derivatives import differentiate_implicitly, make_entrywise_solver
from jaxgd._linalg.secular import MAX_NEWTON_STEPS, GroupReductions, solve_secular_equation
from jaxgd._prox.operator import ParameterCheck, compute_reference_step
from jaxgd._utils import tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import Set
from jaxgd.sets._linear import MatrixLike, flatten_point
from jaxgd.sets._radius import SetWithCenter

# The tolerance on a negative eigenvalue, in multiples of float32's eps: a matrix that was formed in float32 is
# accepted in float64 too.
_SEMIDEFINITE_ULPS = 16
_ORTHOGONALITY_EXPONENT = 1 / 3  # the singular vectors are accurate if orthonormal to within eps to this power
_SECULAR_TOLERANCE_ULPS = 4  # Newton's method stops when √(yᵀM y) / radius − 1 is below this many eps


class _EllipsoidProblem(NamedTuple):
    displacement: Array  # d
    weights: Array  # the diagonal of W
    matrix: Array  # M
    radius: Array
    eigenvalues: Array  # of M, in ascending order
    eigenvectors: Array


# ((y, is_inside), multiplier, is_inside): the result, root and auxiliary data of `differentiate_implicitly`.
_EllipsoidSolution = tuple[tuple[Array, Array], Array, Array]


@with_library_config
def _compute_eigendecomposition(matrix: Array, xp: ModuleType) -> tuple[Array, Array, Array]:
    """Returns the ascending eigenvalues, the eigenvectors, and whether `matrix` is semidefinite and they are accurate.

    `eigh` loses the small eigenvalues of a badly scaled matrix, so they are computed as the squared singular values
    of a factor F with FᵀF = matrix. `xp` is `numpy` or `jax.numpy`.
    """
    eps = xp.finfo(matrix.dtype).eps
    is_finite = xp.all(xp.isfinite(matrix))
    matrix = xp.where(is_finite, matrix, 0)
    scaling = xp.sqrt(abs(xp.diag(matrix)))
    scaling = xp.where(scaling > 0, scaling, xp.where(scaling.max() > 0, scaling.max(), 1))

    scaled_values, scaled_vectors = xp.linalg.eigh(matrix / scaling / scaling[:, None])
    error_scale = len(matrix) ** 0.5 * scaled_values[-1]
    is_semidefinite = scaled_values[0] >= -_SEMIDEFINITE_ULPS * xp.finfo("float32").eps * error_scale
    is_nonzero = scaled_values > eps * error_scale
    factor = xp.sqrt(xp.where(is_nonzero, scaled_values, 0))[:, None] * scaled_vectors.T * scaling

    column_order = xp.argsort(-scaling)
    _, singular_values, right_vectors = xp.linalg.svd(factor[:, column_order])
    singular_values = xp.where(is_nonzero, singular_values[::-1], 0)
    eigenvectors = right_vectors[::-1, xp.argsort(column_order)].T
    left_vectors = factor @ eigenvectors * is_nonzero / xp.where(singular_values > 0, singular_values, 1)
    is_accurate = abs(left_vectors.T @ left_vectors - xp.diag(is_nonzero)).max() <= eps**_ORTHOGONALITY_EXPONENT
    return singular_values**2, eigenvectors, is_finite & is_semidefinite & is_accurate


def _make_solution(y: Array, multiplier: Array, radius: Array) -> _EllipsoidSolution:
    is_inside = ((multiplier == 0) & (radius > 0)).astype(y.dtype)
    return (y, is_inside), multiplier, is_inside


def _solve_in_eigenbasis(problem: _EllipsoidProblem) -> _EllipsoidSolution:
    """Solves the Euclidean case W = I, in which W + λM is diagonal in the eigenbasis of M."""
    eigenvalues = problem.eigenvalues
    coordinates = problem.displacement @ problem.eigenvectors
    is_constrained = (eigenvalues > 0) & (problem.radius > 0)
    axis_ratios = jnp.where(is_constrained, jnp.sqrt(eigenvalues[-1] / eigenvalues), 1)  # to the shortest semi-axis
    max_eigenvalue = eigenvalues[-1]
    numerators = jnp.where(is_constrained, axis_ratios * (coordinates * (jnp.sqrt(max_eigenvalue) / problem.radius)), 0)
    scaled_multiplier = solve_secular_equation(GroupReductions(), numerators, axis_ratios**2)
    multiplier = scaled_multiplier / jnp.where(max_eigenvalue > 0, max_eigenvalue, 1)
    y = problem.eigenvectors @ (coordinates / (1 + multiplier * eigenvalues))
    return _make_solution(y, multiplier, problem.radius)


def _make_shifted_solver(problem: _EllipsoidProblem, multiplier: Array) -> Callable[[Array], Array]:
    """Returns a solver for W + multiplier·M. It uses Cholesky, whose accuracy does not depend on the rows' scales."""
    system = jnp.diag(problem.weights) + multiplier * problem.matrix
    # A singular M needs the regularisation.
    regularization = tree.get_eps(system) * len(system) ** 0.5 * jnp.diag(jnp.diag(system))
    factor = jnp.linalg.cholesky(system + regularization, symmetrize_input=False)

    def solve_and_refine(b: Array) -> Array:
        y = cho_solve((factor, True), b)
        return y + cho_solve((factor, True), b - system @ y)

    return solve_and_refine


def _solve_by_cholesky(problem: _EllipsoidProblem) -> _EllipsoidSolution:
    """Solves for a general W, which the eigenbasis does not diagonalise, by Newton's method as in `secular`."""
    radius = problem.radius

    def take_newton_step(state: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
        _, multiplier, _ = state
        solve = _make_shifted_solver(problem, multiplier)
        y = solve(problem.weights * problem.displacement)
        y_norm = tree.norm(jnp.sqrt(problem.eigenvalues) * (y @ problem.eigenvectors))  # √(yᵀM y)
        normal = problem.matrix @ (y / y_norm)
        violation = y_norm / jnp.where(radius > 0, radius, jnp.inf) - 1
        next_multiplier = multiplier + jnp.where(violation <= 0, 0, violation / (normal @ solve(normal)))
        should_continue = (next_multiplier > multiplier) & (violation > _SECULAR_TOLERANCE_ULPS * tree.get_eps(y))
        return (multiplier, next_multiplier, y), should_continue

    initial = jnp.zeros_like(radius), jnp.zeros_like(radius), problem.displacement
    multiplier, _, y = control_flow.run_do_while(take_newton_step, initial, MAX_NEWTON_STEPS)
    return _make_solution(y, multiplier, radius)


def _evaluate_ellipsoid_system(
    is_inside: Array, multiplier: Array, problem: _EllipsoidProblem
) -> tuple[Array, tuple[Array, Array]]:
    """Returns the residual whose root is the multiplier, and the result as a function of `multiplier`."""
    y = _make_shifted_solver(problem, multiplier)(problem.weights * problem.displacement)
    residual = jnp.where(
        is_inside > 0, multiplier, y @ problem.matrix @ y - jnp.where(is_inside > 0, 0, problem.radius) ** 2
    )
    return residual, (y, is_inside)


class Ellipsoid(SetWithCenter):
    """(x − center)ᵀ matrix (x − center) ≤ radius².

    Args:
        matrix: Positive semidefinite, and factorised once. A singular one leaves x unconstrained along its null space.
        center: A scalar, or shaped like x. By default the origin.
        radius: A scalar.

    Raises:
        ValueError: If `matrix` is not square, finite and semidefinite, or does not match x; `radius` is negative
            or NaN; or `center` is not finite.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.Ellipsoid([[4, 0], [0, 0]])([3, 7])).round(3))
        [0.5 7. ]
    """

    supports_complex = False

    def __init__(self, matrix: MatrixLike, center: Tree = None, radius: ArrayLike = 1.0) -> None:
        array = validation.check_array(matrix, "matrix", 2)
        if array.shape[0] != array.shape[1]:
            raise ValueError(f"Ellipsoid: matrix must be square, but has shape {array.shape}.")
        with jax.ensure_compile_time_eval():
            self.matrix = array / 2 + array.T / 2
            if tree.is_traced(array):
                decomposition = _compute_eigendecomposition(lax.stop_gradient(self.matrix), jnp)
            else:  # NumPy has float64, and `matrix` has all the digits that the caller passed
                host_matrix = np.asarray(np.real(matrix), float)
                decomposition = _compute_eigendecomposition(host_matrix / 2 + host_matrix.T / 2, np)
            dtype = tree.get_working_dtype(array)
            self._eigenvalues, self._eigenvectors, self._is_valid = (jnp.asarray(part, dtype) for part in decomposition)
        super().__init__(radius, center)

    def _conditions(self) -> list[ParameterCheck]:
        return [*super()._conditions(), (self._is_valid > 0, "matrix must be positive definite or semidefinite")]

    def project(self, x: Tree) -> Tree:
        return self._compute_diagonal_prox(x, None)

    def _compute_diagonal_prox(self, x: Tree, steps: Tree) -> Tree:
        d = flatten_point(self.subtract_center(x), len(self.matrix), "matrix")
        problem = _EllipsoidProblem(
            displacement=d,
            weights=jnp.ones_like(d) if steps is None else compute_reference_step(steps) / tree.ravel(steps),
            matrix=self.matrix,
            radius=jnp.asarray(self.radius, d.dtype),
            eigenvalues=self._eigenvalues,
            eigenvectors=self._eigenvectors,
        )
        solve = _solve_in_eigenbasis if steps is None else _solve_by_cholesky
        y, is_inside = differentiate_implicitly(solve, _evaluate_ellipsoid_system, make_entrywise_solver, problem)
        # With a radius of 0, the set is the null space of the matrix.
        has_zero_radius = problem.radius == 0
        null_component = self._eigenvectors @ jnp.where(self._eigenvalues == 0, d @ self._eigenvectors, 0 * d)
        y = jnp.where(has_zero_radius, null_component, y)
        return tree.where(is_inside > 0, x, self.add_center(tree.unravel(y, x)))

    def lowest(self, direction: Tree) -> Tree:
        semi_axes = lax.rsqrt(self._eigenvalues)
        coordinates = tree.normalize(tree.ravel(direction)) @ self._eigenvectors
        y = self._eigenvectors @ (semi_axes * tree.normalize(semi_axes * coordinates))
        return self.add_center(tree.unravel(-self.radius * y, direction))

    def compute_linear_lower_bound(self, gradient: Tree, x: Tree) -> Array:
        # The error of the eigendecomposition grows with the condition number.
        relative_error = tree.get_eps(x) * self._eigenvalues[-1] / self._eigenvalues[0]
        bound = super().compute_linear_lower_bound(gradient, x)
        bound += relative_error * tree.dot(gradient, self.subtract_center(self.lowest(gradient)))
        return jnp.where(self._eigenvalues[0] == 0, -jnp.inf, bound)

    def compute_diameter(self, x: Tree) -> Array:
        return 2 * self.radius * lax.rsqrt(self._eigenvalues[0])


class SecondOrderCone(Set):
    """‖x[:-1]‖ ≤ x[-1], the Lorentz cone: the last entry bounds the norm of the others.

    Examples:
        >>> import numpy as np
        >>> from jaxgd import sets
        >>> print(np.array(sets.SecondOrderCone()([3, 4, 0])).round(3))
        [1.5 2.  2.5]

    References:
        Parikh and Boyd, "Proximal algorithms", Foundations and Trends in Optimization, 2014, §6.3.2.
    """

    supports_complex = False

    def project(self, x: Tree) -> Tree:
        flat = tree.ravel(x)
        v = flat[:-1]
        t = flat[-1]
        v_norm = tree.norm(v)
        projected_t = jnp.where(v_norm <= -t, 0, v_norm / 2 + t / 2)
        y = jnp.where(v_norm <= t, flat, projected_t * jnp.append(tree.normalize(v), jnp.ones_like(t)))
        return tree.unravel(y, x)
