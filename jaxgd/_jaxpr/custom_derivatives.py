"""Derivative rules that differentiate a solution instead of the iteration that computed it.

A solution is differentiated either through a closed-form surrogate, or by the implicit function theorem: if
F(u, θ) = 0 defines the root u(θ), then du = −(∂F/∂u)⁻¹ (∂F/∂θ) dθ.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxgd._backend.opaque_call import make_opaque
from jaxgd._backend.precision import with_library_config
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

LinearMap = Callable[[Array], Array]
LinearSolver = Callable[[LinearMap, Array], Array]  # (v ↦ Av, b) ↦ A⁻¹b


def replace_derivative(value: Tree, surrogate: Tree) -> Tree:
    """Returns `value`, with the derivatives of `surrogate`."""
    return make_opaque(_replace_derivative)(value, surrogate)


@jax.custom_jvp
def _replace_derivative(value: Tree, surrogate: Tree) -> Tree:
    return value


@_replace_derivative.defjvp
def _replace_derivative_jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    return replace_derivative(*primals), tangents[1]


def extract_perturbed(
    primals: Tree, tangents: Tree
) -> tuple[dict[int, Array], dict[int, Array], Callable[[dict[int, Array]], Tree]]:
    """Selects the leaves whose tangent is not a symbolic zero.

    Returns those primals and their tangents, by leaf index, and a function that merges such leaves into `primals`.
    """
    leaves, structure = jax.tree.flatten(primals)
    nonzero_tangents = {
        index: tangent for index, tangent in enumerate(tree.leaves(tangents)) if not isinstance(tangent, SymbolicZero)
    }

    def merge_primals(perturbed: dict[int, Array]) -> Tree:
        return structure.unflatten([perturbed.get(index, leaf) for index, leaf in enumerate(leaves)])

    return {index: leaves[index] for index in nonzero_tangents}, nonzero_tangents, merge_primals


@with_library_config
def compute_sparse_jvp(function: Callable[..., Tree], primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    """Computes `jax.jvp` without instantiating symbolic zeros, such as the tangent of a large data set."""
    perturbed, nonzero_tangents, merge_primals = extract_perturbed(primals, tangents)
    return jax.jvp(lambda perturbed: function(*merge_primals(perturbed)), (perturbed,), (nonzero_tangents,))


def differentiate_via_surrogate(
    surrogate: Callable[..., Tree],
    search: Callable[..., tuple[Tree, Tree]],
    *arguments: Tree,
    solve: Callable[..., Tree] | None = None,
) -> Tree:
    """Returns the solution from `solution, aux = search(*arguments)`, differentiated as `surrogate(aux, *arguments)`.

    `surrogate` is a formula for the solution in a neighbourhood of `arguments`. It is traced only for a derivative.
    `solve` replaces `search` where no derivative is taken, if it returns the solution alone at less cost.
    """

    @jax.custom_jvp
    def run_search(*arguments: Tree) -> Tree:
        return search(*arguments)[0] if solve is None else solve(*arguments)

    @with_library_config
    def run_search_jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        solution, aux = search(*lax.stop_gradient(primals))
        return compute_sparse_jvp(
            lambda *inputs: replace_derivative(solution, surrogate(aux, *inputs)), primals, tangents
        )

    run_search.defjvp(run_search_jvp, symbolic_zeros=True)
    return make_opaque(run_search)(*arguments)


def differentiate_implicitly(
    search: Callable[..., tuple[Tree, Array, Tree]],
    system: Callable[..., tuple[Array, Tree]],
    make_solver: Callable[..., LinearSolver],
    *arguments: Tree,
) -> Tree:
    """Returns the solution from `solution, root, aux = search(*arguments)`, differentiated implicitly through `root`.

    `system(aux, root, *arguments)` returns the residual F, which is 0 at the root, and the solution as a function of
    the root. `make_solver(aux, *arguments)` returns a solver for ∂F/∂root and for its transpose. `aux` holds floats.

    `system` is linearised once, which matters if it contains iterative solves of its own.
    """

    @jax.custom_jvp
    def run_search(*arguments: Tree) -> Tree:
        return search(*arguments)

    @with_library_config
    def run_search_jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        outputs = make_opaque(run_search)(*primals)
        _, root, aux = outputs
        aux = lax.stop_gradient(aux)
        perturbed, input_tangents, merge_primals = extract_perturbed(primals, tangents)
        _, system_jvp = jax.linearize(
            lambda root, perturbed: system(aux, root, *merge_primals(perturbed)), root, perturbed
        )
        solve = make_solver(aux, *lax.stop_gradient(primals))
        zero_tangents = tree.map(jnp.zeros_like, perturbed)

        def multiply_jacobian(direction: Array) -> Array:
            return system_jvp(direction, zero_tangents)[0]

        residual_tangent, _ = system_jvp(jnp.zeros_like(root), input_tangents)
        root_tangent = -lax.custom_linear_solve(multiply_jacobian, residual_tangent, solve, solve)
        _, solution_tangent = system_jvp(root_tangent, input_tangents)
        return outputs, (solution_tangent, root_tangent, tree.map(jnp.zeros_like, aux))

    run_search.defjvp(run_search_jvp, symbolic_zeros=True)
    return make_opaque(run_search)(*arguments)[0]


def attach_root_derivative(
    residual: Callable[[Array], Array], root: Array, solve: LinearSolver, transpose_solve: LinearSolver | None = None
) -> Array:
    """Returns `root`, a zero of `residual`, differentiable with respect to the values that `residual` closes over.

    `solve` inverts the Jacobian of `residual`, and also its transpose if `transpose_solve` is None.
    This replaces `lax.custom_root`, which in JAX 0.12 fails for some residuals under `vmap`.
    """
    if transpose_solve is None:
        transpose_solve = solve
    converted_residual = ClosureConverted(residual, root)

    def multiply_jacobian(direction: Array) -> Array:
        return jax.jvp(lax.stop_gradient(converted_residual), (root,), (direction,))[1]

    def multiply_transpose(cotangent: Array) -> Array:
        return jax.linear_transpose(multiply_jacobian, root)(cotangent)[0]

    inverse = ClosureConverted(lambda b: solve(multiply_jacobian, b), root)
    inverse_transpose = ClosureConverted(lambda b: transpose_solve(multiply_transpose, b), root)
    return make_opaque(_return_root)(converted_residual, *lax.stop_gradient((root, inverse, inverse_transpose)))


@jax.custom_jvp
def _return_root(
    residual: ClosureConverted, root: Array, inverse: ClosureConverted, inverse_transpose: ClosureConverted
) -> Array:
    return root


@with_library_config
def _return_root_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    residual, _, inverse, inverse_transpose = primals
    root = make_opaque(_return_root)(*primals)
    _, residual_tangent = compute_sparse_jvp(lambda residual: residual(root), (residual,), (tangents[0],))

    def multiply_jacobian(direction: Array) -> Array:
        return jax.jvp(residual, (root,), (direction,))[1]

    root_tangent = -lax.custom_linear_solve(
        multiply_jacobian,
        residual_tangent,
        solve=lambda _, b: inverse(b),
        transpose_solve=lambda _, b: inverse_transpose(b),
    )
    return root, root_tangent


_return_root.defjvp(_return_root_jvp, symbolic_zeros=True)


def make_entrywise_solver(*_: Any) -> LinearSolver:
    """Returns a solver for a scalar or diagonal Jacobian. Where a diagonal entry is 0, the root's derivative is 0."""

    def divide_by_diagonal(multiply_jacobian: LinearMap, b: Array) -> Array:
        diagonal = multiply_jacobian(jnp.ones_like(b))
        return b / jnp.where(diagonal == 0, jnp.inf, diagonal)

    return divide_by_diagonal
