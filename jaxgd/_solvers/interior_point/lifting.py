"""Restates a problem as a smooth quadratic program in v = (x, t), and extracts that program's matrices.

Each absolute value |a(x)| of an l1 term has an auxiliary variable t, with the rows a(x) − t ≤ 0 and −a(x) − t ≤ 0. They
are the last rows, in that order.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial, PyTreeDef

from jaxgd._backend import jit_cache
from jaxgd._jaxpr.analysis import infer_polynomial_degree
from jaxgd._jaxpr.widening import trace_for_widening
from jaxgd._problem.problem import Problem
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._solvers.interior_point import polyhedral
from jaxgd._solvers.interior_point.polyhedral import AbsoluteSum, QuadraticPenalty, Rows, Term
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_MAX_BATCHED_COST = 2**26  # array entries for the columns that are extracted together: 0.5 GB in float64


class Dimensions(NamedTuple):
    x_size: int
    auxiliary_count: int
    row_count: int
    is_linear: bool

    @property
    def variable_count(self) -> int:
        return self.x_size + self.auxiliary_count

    @property
    def factorization_cost(self) -> int:
        """The multiplications that form and factorise the matrix of one step."""
        return self.variable_count**2 * (self.row_count + self.variable_count // 6)


class LiftedValues(NamedTuple):
    """The program at one v. Its constraints are lower ≤ (v, rows) ≤ upper."""

    penalty: Array  # the objective without the user's function
    rows: Array
    lower: Array
    upper: Array


def find_unsupported_part(problem: Problem) -> str | None:
    """Returns why `problem` is not known to be a linear or quadratic program, or None if it is one."""
    if tree.is_complex(problem.geometry.layout.leaves):
        return "x is complex"
    geometries = {"constraint or penalty": problem.geometry}
    for term in [] if problem.constraint_system is None else problem.constraint_system.terms:
        function = term.function
        is_real = not tree.is_complex(term.geometry.layout.leaves)
        if not (term.is_affine and function.is_known_smooth and function.has_forward_mode and is_real):
            return f"the map of {term.name} is not known to be real and affine"
        geometries[term.name] = term.geometry
    for name, geometry in geometries.items():
        for op in (geometry.constraint, geometry.penalty):
            unsupported = polyhedral.find_unsupported_operator(op)
            if unsupported is not None:
                return f"{type(unsupported).__name__}, in {name}, is not a built-in polyhedral set or penalty"
    objective = problem.objective
    is_polynomial = objective.is_known_smooth and objective.has_forward_mode
    if not is_polynomial or infer_polynomial_degree(objective, _make_abstract_x(problem)) > 2:
        return "the objective is not known to be linear or quadratic: it may only add and multiply entries of x"
    return None


def _make_abstract_x(problem: Problem) -> jax.ShapeDtypeStruct:
    layout = problem.geometry.layout
    return jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(layout.leaves))


def compute_dimensions(problem: Problem) -> Dimensions:
    leaves, structure = jax.tree.flatten(problem)
    degree = infer_polynomial_degree(problem.objective, _make_abstract_x(problem))
    return _compute_dimensions_from_types(structure, tuple(map(jax.typeof, leaves)), degree)


@functools.lru_cache(maxsize=jit_cache.MAX_CACHED_EXECUTABLES)
def _compute_dimensions_from_types(structure: PyTreeDef, leaf_types: tuple[Tree, ...], degree: int) -> Dimensions:
    problem = structure.unflatten(leaf_types)
    x = _make_abstract_x(problem)
    terms = jax.eval_shape(lambda problem, x: _list_all_terms(problem, x, compute_outputs(problem, x)), problem, x)
    sums = [term for term in terms if isinstance(term, AbsoluteSum)]
    auxiliary_count = sum(term.values.size for term in sums)
    row_count = sum(term.values.size for term in terms if isinstance(term, Rows))
    row_count += sum(term.limit.size for term in sums if term.limit is not None) + 2 * auxiliary_count
    has_quadratic_penalty = any(isinstance(term, QuadraticPenalty) for term in terms)
    is_linear = degree == 1 and not has_quadratic_penalty
    return Dimensions(x_size=x.size, auxiliary_count=auxiliary_count, row_count=row_count, is_linear=is_linear)


def compute_outputs(problem: Problem, x: Array) -> Array:
    """Returns c(x), which is empty without general constraints."""
    return x[:0] if problem.constraint_system is None else problem.constraint_system(x)


def _compute_entry_bounds(geometry: ProxTerm, x: Array) -> list[Array]:
    constraint = tree.cast_floats(geometry.constraint, x.dtype)
    point = geometry.layout.unflatten(x)
    return [geometry.layout.flatten(polyhedral.compute_entry_bound(constraint, point, side)) for side in (False, True)]


def _list_geometry_terms(geometry: ProxTerm, x: Array) -> list[Term]:
    operators = tree.cast_floats((geometry.constraint, geometry.penalty), x.dtype)
    return [term for op in operators for term in polyhedral.list_terms(op, geometry.layout.unflatten(x))]


def _list_all_terms(problem: Problem, x: Array, outputs: Array) -> list[Term]:
    terms = _list_geometry_terms(problem.geometry, x)
    constraints = problem.constraint_system
    if constraints is None:
        return terms
    for composite, block in zip(constraints.terms, constraints.split_by_term(outputs), strict=True):
        if composite.size and polyhedral.has_entry_bounds(composite.geometry.constraint):
            terms.append(Rows(block, *_compute_entry_bounds(composite.geometry, block)))
        terms += _list_geometry_terms(composite.geometry, block)
    return terms


def evaluate_lifted(problem: Problem, v: Array, outputs: Array | None = None) -> LiftedValues:
    """Evaluates the program at `v`. `outputs` replaces c(x), so that it can be varied by itself."""
    x, auxiliary = jnp.split(v, [problem.geometry.layout.size])
    terms = _list_all_terms(problem, x, compute_outputs(problem, x) if outputs is None else outputs)
    penalty = sum((term.value.sum() for term in terms if isinstance(term, QuadraticPenalty)), jnp.zeros((), v.dtype))
    rows = [term for term in terms if isinstance(term, Rows)]
    sums = [term for term in terms if isinstance(term, AbsoluteSum)]
    start = 0
    for term in sums:
        magnitudes = auxiliary[start : start + term.values.size].reshape(term.values.shape)
        start += magnitudes.size
        if term.limit is None:
            penalty += jnp.sum(term.weights * magnitudes)
        else:
            rows.append(Rows(magnitudes.sum(-1), jnp.full_like(term.limit, -jnp.inf), term.limit))

    def concatenate(arrays: list[Array]) -> Array:
        return jnp.concatenate([x[:0], *map(jnp.ravel, arrays)])

    arguments = concatenate([term.values for term in sums])
    infinities = jnp.full_like(auxiliary, jnp.inf)
    rows += [Rows(sign * arguments - auxiliary, -infinities, jnp.zeros_like(auxiliary)) for sign in (1, -1)]
    lower, upper = _compute_entry_bounds(problem.geometry, x)
    return LiftedValues(
        penalty=penalty,
        rows=concatenate([term.values for term in rows]),
        lower=concatenate([lower, -infinities, *(term.lower for term in rows)]),
        upper=concatenate([upper, infinities, *(term.upper for term in rows)]),
    )


def evaluate_objective(problem: Problem, v: Array) -> Array:
    return problem.objective(v[: problem.geometry.layout.size]) + evaluate_lifted(problem, v).penalty


def evaluate_original(problem: Problem, x: Array) -> Array:
    """Returns the objective with all its penalties, and without auxiliary variables."""
    constraints = problem.constraint_system
    return problem.compute_value(x) + (0 if constraints is None else constraints.evaluate_penalty(constraints(x)))


def compute_multipliers(problem: Problem, v: Array, row_multipliers: Array) -> Array:
    """Returns the multipliers of c(x): the gradient in c(x) of the terms of the Lagrangian that depend on it."""

    def evaluate_lagrangian(outputs: Array) -> Array:
        values = evaluate_lifted(problem, v, outputs)
        return values.penalty + tree.dot(row_multipliers, values.rows)

    return jax.grad(evaluate_lagrangian)(compute_outputs(problem, v[: problem.geometry.layout.size]))


def estimate_row_multipliers(problem: Problem, dimensions: Dimensions, multipliers: Array) -> Array:
    """Maps multipliers of c(x) to the rows. That is exact for intervals, and a guess for other sets."""
    v = jnp.zeros(dimensions.variable_count, multipliers.dtype)
    return jax.jvp(lambda outputs: evaluate_lifted(problem, v, outputs).rows, (multipliers,), (multipliers,))[1]


def make_extractor(problem: Problem, dimensions: Dimensions) -> Partial:
    """Returns a function of the origin and the identity matrix, to be called in float64.

    It returns P, q, C, b and the two bounds, where ∇objective = Pv + q and (v, rows) = Cv + b.
    """
    size = dimensions.variable_count
    cost = problem.objective.function.cost + (problem.constraint_system.cost if problem.constraint_system else 0)
    batch_size = int(np.clip(_MAX_BATCHED_COST // max(cost, 1), 1, size))

    def evaluate_affine_maps(v: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        values = evaluate_lifted(problem, v)
        gradient = jax.grad(functools.partial(evaluate_objective, problem))(v)
        return (gradient, jnp.append(v, values.rows)), (values.lower, values.upper)

    def extract(origin: Array, identity: Array) -> tuple[Array, ...]:
        (cost, offsets), multiply, bounds = jax.linearize(evaluate_affine_maps, origin, has_aux=True)
        if batch_size == size:
            hessian, columns = jax.vmap(multiply)(identity)
        else:
            hessian, columns = lax.map(multiply, identity, batch_size=batch_size)
        return hessian, cost, columns.T, offsets, *bounds

    dtype = _make_abstract_x(problem).dtype
    return trace_for_widening(extract, jax.ShapeDtypeStruct((size,), dtype), jax.ShapeDtypeStruct((size, size), dtype))
