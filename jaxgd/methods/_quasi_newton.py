"""Proximal L-BFGS, with the Hessian approximation in compact form.

    B = σ(I − WᵀK⁻¹W)

The rows of W are the stored steps sᵢ and gradient changes yᵢ/σ, interleaved. Up to that ordering,
K = [[SᵀS, L], [Lᵀ, −D]], where L and D are the strict lower triangle and the diagonal of SᵀY/σ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._jaxpr.custom_derivatives import LinearMap
from jaxgd._problem.problem import Point, Secant
from jaxgd._utils import validation
from jaxgd.methods._secant import SecantMethod, reduce_curvature_if_nonconvex
from jaxgd.methods._subproblem import QuadraticModel, solve_augmented_matrix

_MIN_PAIR_COSINE = 1e-6  # the curvature condition: a pair is stored only if sᵀy exceeds this times ‖s‖‖y‖
# A rejected step with more than this times the model's curvature overshot too far to describe the curvature at x.
_MAX_REJECTED_CURVATURE_RATIO = 1e3
_MAX_ASYMMETRY = 1e-4  # times sᵀy: up to this, the objective counts as quadratic between two pairs
# A conjugated pair must keep more curvature than this fraction of sᵀy, plus this multiple of the total asymmetry.
_MIN_REMAINING_CURVATURE = 1e-3
_ASYMMETRY_MARGIN = 100


class LBFGSMemory(NamedTuple):
    pairs: Array  # a ring buffer whose rows 2i and 2i + 1 are sᵢ/‖sᵢ‖ and yᵢ/(‖sᵢ‖ · y_scale)
    gram: Array  # pairs @ pairs.T
    sequence_numbers: Array  # the order in which the slots were written, from 1; 0 for an empty slot
    sigma: Array  # the curvature in the directions that no pair spans
    y_scale: Array

    @property
    def last_number(self) -> Array:
        return self.sequence_numbers.max()

    @property
    def is_empty(self) -> Array:
        return self.last_number == 0


def _conjugate_pair(pair: Array, memory: LBFGSMemory) -> Array:
    """Makes `pair` = [s, y] conjugate to the latest stored pairs, as far back as the objective appears quadratic.

    The BFGS update then preserves their secant equations. An exact line search would too, but costs evaluations.
    """
    products = (pair @ memory.pairs.T).reshape(2, -1, 2)
    s_dot_stored_y = products[0, :, 1]
    y_dot_stored_s = products[1, :, 0]  # the same, if the objective is quadratic
    s_dot_y = pair[0] @ pair[1]
    stored_curvatures = jnp.where(memory.sequence_numbers > 0, jnp.diagonal(memory.gram, 1)[::2], jnp.inf)
    asymmetry = (s_dot_stored_y - y_dot_stored_s) ** 2 / stored_curvatures
    last_asymmetric = jnp.max(jnp.where(asymmetry <= _MAX_ASYMMETRY * s_dot_y, 0, memory.sequence_numbers))
    is_selected = memory.sequence_numbers > last_asymmetric
    coefficients = jnp.where(is_selected, s_dot_stored_y / stored_curvatures, 0)

    remaining_curvature = s_dot_y - coefficients @ s_dot_stored_y
    total_asymmetry = jnp.sum(jnp.where(is_selected, asymmetry, 0))
    is_safe = remaining_curvature > _MIN_REMAINING_CURVATURE * s_dot_y + _ASYMMETRY_MARGIN * total_asymmetry
    correction = jnp.where(is_safe, coefficients, 0) @ memory.pairs.reshape(len(coefficients), -1)
    return pair - correction.reshape(pair.shape)


def _put_odd_rows_first(array: Array) -> Array:
    return jnp.concatenate([array[1::2], array[::2]])


def _make_middle_solver(matrix: Array) -> LinearMap:
    """Returns b ↦ matrix⁻¹b, for a matrix with the structure of K. A CPU solves by LU for each b.

    The block of odd rows and columns is negative definite, and its Schur complement positive definite. So Gauss-Jordan
    elimination in that order needs no pivoting, and on a GPU its one kernel for each row is faster than a library call.
    """
    size = len(matrix)

    def eliminate_column(rows: Array, _: None) -> tuple[Array, None]:
        # The pivot is always at [0, 0]: each finished row and column is rolled to the end.
        pivot_row = rows[0] / rows[0, 0]
        rows = jnp.concatenate([pivot_row[None], rows[1:] - rows[1:, :1] * pivot_row])
        return jnp.roll(rows, (-1, -1), (0, 1)), None

    def invert_matrix(matrix: Array) -> Array:
        augmented = jnp.concatenate([_put_odd_rows_first(matrix.T).T, jnp.eye(size, dtype=matrix.dtype)], 1)
        eliminated, _ = control_flow.scan(eliminate_column, _put_odd_rows_first(augmented), None, size)
        odd_rows, even_rows = jnp.split(eliminated[:, :size], 2)
        return jnp.stack([even_rows, odd_rows], 1).reshape(matrix.shape)

    matrix_or_inverse = control_flow.dispatch_by_platform(matrix, lambda matrix: matrix, invert_matrix)

    def solve_by_lu(b: Array) -> Array:
        return solve_augmented_matrix(jnp.column_stack([matrix_or_inverse, b]))

    return lambda b: control_flow.dispatch_by_platform(b, solve_by_lu, lambda b: matrix_or_inverse @ b)


def _build_middle_matrix(gram: Array, sequence_numbers: Array, is_s_row: Array) -> Array:
    """Builds K from `gram` = WWᵀ, with identity rows for empty slots. The other arguments describe each row of W."""
    in_lower_triangle = is_s_row[:, None] & ~is_s_row & (sequence_numbers[:, None] > sequence_numbers)
    in_s_block = is_s_row[:, None] & is_s_row
    middle = jnp.where(in_s_block | in_lower_triangle | in_lower_triangle.T, gram, 0)
    s_dot_y = jnp.sum(jnp.where((sequence_numbers[:, None] == sequence_numbers) & is_s_row, gram, 0), 1)
    ridge = 16 * jnp.finfo(gram.dtype).eps  # keeps K nonsingular when steps are parallel
    diagonal = jnp.where(is_s_row, ridge * jnp.diag(gram), -s_dot_y)
    return middle + jnp.diag(jnp.where(sequence_numbers > 0, diagonal, 1))


class quasi_newton(SecantMethod):
    """Proximal L-BFGS: each step minimises a limited-memory BFGS model, plus the penalty, over the set.

    It suits smooth objectives whose gradients are expensive.

    Args:
        memory: The number of secant pairs to store. Each is two vectors.

    Raises:
        TypeError: If `memory` is traced, or not a whole number.
        ValueError: If `memory` is below 1.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> result = minimize(lambda x: (x - 3) ** 2, 0.0, method=methods.quasi_newton(), tol=0.0, max_steps=20)
        >>> print(f"{result.x:.2f}")
        3.00

    References:
        Byrd, Nocedal and Schnabel, "Representations of quasi-Newton matrices and their use in limited memory methods",
        Mathematical Programming, 1994, for the compact form of the model.
    """

    static = ("memory",)
    _max_subproblem_iterations = 6

    def __init__(self, memory: int = 12) -> None:
        self.memory = validation.check_count(memory, "memory")

    def _init_memory(self, x: Array) -> LBFGSMemory:
        row_count = 2 * self.memory
        one = jnp.ones((), x.dtype)
        return LBFGSMemory(
            pairs=jnp.zeros((row_count, x.size), x.dtype),
            gram=jnp.zeros((row_count, row_count), x.dtype),
            sequence_numbers=jnp.zeros(self.memory, jnp.int32),
            sigma=one,
            y_scale=one,
        )

    def _update_memory(
        self,
        memory: LBFGSMemory,
        secant: Secant,
        accepted: Array,
        restart_curvature: Array,
        current: Point,
        trial: Point,
    ) -> LBFGSMemory:
        has_positive_curvature = secant.curvature > _MIN_PAIR_COSINE * secant.lipschitz_estimate
        is_local = accepted | (secant.curvature < _MAX_REJECTED_CURVATURE_RATIO * memory.sigma) | memory.is_empty
        is_usable = has_positive_curvature & (restart_curvature == 0) & is_local

        y_scale = jnp.where(is_usable & memory.is_empty, secant.curvature, memory.y_scale)
        s = (trial.x - current.x) / secant.step_norm
        y = (trial.gradient - current.gradient) / secant.step_norm / y_scale
        pair = _conjugate_pair(jnp.where(is_usable, jnp.stack([s, y]), 0), memory)

        # The slot is written in any case. An unusable pair leaves it empty.
        slot = memory.last_number % self.memory
        pairs = lax.dynamic_update_index_in_dim(memory.pairs.reshape(self.memory, 2, -1), pair, slot, 0)
        pairs = pairs.reshape(memory.pairs.shape)
        products = pair @ pairs.T
        gram = lax.dynamic_update_slice_in_dim(memory.gram, products, 2 * slot, 0)
        gram = lax.dynamic_update_slice_in_dim(gram, products.T, 2 * slot, 1)
        new_number = jnp.where(is_usable, memory.last_number + 1, 0)
        sequence_numbers = jnp.where(jnp.arange(self.memory) == slot, new_number, memory.sequence_numbers)

        sigma = jnp.where(is_usable, jnp.sqrt(secant.curvature) * jnp.sqrt(secant.lipschitz_estimate), memory.sigma)
        sigma = reduce_curvature_if_nonconvex(sigma, secant, accepted)
        return LBFGSMemory(
            pairs=pairs,
            gram=gram,
            sequence_numbers=jnp.where(restart_curvature > 0, 0, sequence_numbers),
            sigma=jnp.where(restart_curvature > 0, restart_curvature, sigma),
            y_scale=y_scale,
        )

    def _build_model(self, memory: LBFGSMemory, damping: Array) -> QuadraticModel:
        sigma = memory.sigma
        sequence_numbers = jnp.repeat(memory.sequence_numbers, 2)
        is_s_row = jnp.arange(len(sequence_numbers)) % 2 == 0
        # W = diag(row_scales) @ memory.pairs
        row_scales = jnp.where(sequence_numbers > 0, jnp.where(is_s_row, 1, memory.y_scale / sigma), 0)
        gram = row_scales[:, None] * memory.gram * row_scales
        middle = _build_middle_matrix(gram, sequence_numbers, is_s_row)
        step_size = 1 / (sigma + damping)
        solve_middle = _make_middle_solver(middle)

        def matvec(direction: Array) -> Array:
            coefficients = solve_middle(row_scales * (memory.pairs @ direction))
            return direction / step_size - (sigma * row_scales * coefficients) @ memory.pairs

        def solve_on_face(jacobian: LinearMap, residual: Array) -> tuple[Array, None]:
            """Solves by the Woodbury identity, with one system of the size of K."""
            face_pairs = jax.vmap(jacobian)(memory.pairs)
            if face_pairs is memory.pairs:  # the Jacobian is the identity
                face_gram = gram
            else:
                face_gram = row_scales[:, None] * (face_pairs @ memory.pairs.T) * row_scales
            solve_capacitance = _make_middle_solver(middle / (sigma * step_size) - face_gram)
            coefficients = solve_capacitance(row_scales * (face_pairs @ residual))
            return step_size * (residual + (row_scales * coefficients) @ memory.pairs), None

        return QuadraticModel(step_size=step_size, matvec=matvec, solve_on_face=solve_on_face)
