"""The functional constraints and mapped penalties of a problem as one term h(c(x)), and its augmented Lagrangian.

c stacks the flat outputs of all the maps, and each of its entries is called a row. h is the sum, over the terms, of
the indicator of a set or of a penalty.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxgd._backend.precision import with_library_config
from jaxgd._jaxpr.custom_derivatives import compute_sparse_jvp
from jaxgd._linalg.randomized import compute_geometric_mean
from jaxgd._problem.composite_term import CompositeTerm
from jaxgd._prox.maps import Composition
from jaxgd._utils import tree
from jaxgd._utils.layout import Layout
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.sets._base import flatten_functional_constraints


class DualEstimate(NamedTuple):
    """Multipliers y and slack variables s ≈ c(x), such that y is a subgradient of h at s."""

    multipliers: Array
    slacks: Array


class ConstraintSystem(Node):
    """All the terms, with their outputs concatenated. The terms of `subject_to` come before the penalties."""

    static = ("structure",)

    def __init__(self, subject_to: Tree, penalties: tuple[Composition, ...], layout: Layout) -> None:
        named_constraints, self.structure = flatten_functional_constraints(subject_to)
        named_terms = [*named_constraints.items(), *(("penalty", penalty) for penalty in penalties)]
        self.terms = [CompositeTerm(name, composition, layout) for name, composition in named_terms]

    @property
    def size(self) -> int:
        """The number of rows."""
        return sum(term.size for term in self.terms)

    @property
    def cost(self) -> int:
        return sum(term.function.cost for term in self.terms)

    def _make_row_mask(self, predicate: Callable[[CompositeTerm], bool]) -> np.ndarray:
        return np.repeat([predicate(term) for term in self.terms], [term.size for term in self.terms])

    @property
    def is_constraint_row(self) -> np.ndarray:
        """For each row, whether it is constrained to a set. The other rows are penalised."""
        return self._make_row_mask(lambda term: not term.geometry.has_penalty)

    @property
    def is_interval_row(self) -> np.ndarray:
        """For each row, whether it is constrained to an interval."""
        return self.is_constraint_row & self._make_row_mask(lambda term: term.geometry.is_entrywise)

    @property
    def is_affine_row(self) -> np.ndarray:
        return self._make_row_mask(lambda term: term.is_affine)

    @property
    def has_explicit_jacobian(self) -> bool:
        return all(term.has_explicit_jacobian for term in self.terms)

    @property
    def is_entrywise(self) -> bool:
        return all(term.geometry.is_entrywise for term in self.terms)

    @property
    def is_known_smooth(self) -> bool:
        """Whether c is known to be smooth and h to be convex, so that the Moreau envelope of h at c(x) is smooth."""
        return all(
            (term.is_affine or term.function.is_known_smooth)
            and term.geometry.convex
            and not term.geometry.is_user_defined
            for term in self.terms
        )

    def any_term(self, predicate: Callable[[CompositeTerm], bool]) -> bool:
        return any(map(predicate, self.terms))

    def validate_convexity(self, convex: bool) -> None:
        """Raises ValueError if the user passed `convex=True` with a non-convex set."""
        for term in self.terms:
            if convex and not term.geometry.convex:
                raise ValueError(f"convex=True, but the set of {term.name} is not convex.")

    def split_by_term(self, vector: Array) -> list[Array]:
        offsets = np.cumsum([0] + [term.size for term in self.terms])
        return [vector[start:stop] for start, stop in itertools.pairwise(offsets)]

    def _map_terms(self, function: Callable[..., Array], *vectors: Array) -> list[Array]:
        """Returns `function(term, *blocks)` for each term that has rows, where `blocks` are its rows of `vectors`."""
        terms_and_blocks = zip(self.terms, *map(self.split_by_term, vectors), strict=True)
        return [function(term, *blocks) for term, *blocks in terms_and_blocks if term.size]

    def _map_and_concatenate(self, function: Callable[..., Array], *vectors: Array) -> Array:
        return tree.ravel(self._map_terms(function, *vectors))

    def __call__(self, x: Array) -> Array:
        """Returns c(x)."""
        return self._map_and_concatenate(lambda term: term.function(x))

    def compute_vjp(self, x: Array, multipliers: Array) -> Array:
        """Returns Jᵀ multipliers, where J is the Jacobian of c at `x`."""
        return sum(self._map_terms(lambda term, block: term.compute_vjp(x, block), multipliers))

    def compute_dual_estimate(self, shifted_outputs: Array, penalty_parameters: Array) -> DualEstimate:
        """Returns s = prox of h at v = `shifted_outputs` with step sizes 1/ρ, and y = ρ(v − s).

        ρ = `penalty_parameters` must be constant on the rows that a term couples, as `pool_blocks` makes it.
        """

        def apply_prox(term: CompositeTerm, block: Array, steps: Array) -> Array:
            return term.geometry.prox(block, steps if term.geometry.is_entrywise else steps[0])

        slacks = self._map_and_concatenate(apply_prox, shifted_outputs, 1 / penalty_parameters)
        return DualEstimate(multipliers=penalty_parameters * (shifted_outputs - slacks), slacks=slacks)

    def pool_blocks(self, values: Array, pool: Callable[[Array], Array] = jnp.max) -> Array:
        """Fills the block of each term that couples its rows with the one value `pool(block)`."""

        def pool_block(term: CompositeTerm, block: Array) -> Array:
            return block if term.geometry.is_entrywise else jnp.full_like(block, pool(block))

        return self._map_and_concatenate(pool_block, values)

    def evaluate_penalty(self, outputs: Array) -> Array:
        return sum(self._map_terms(lambda term, block: term.geometry.evaluate_penalty(block), outputs))

    def compute_violation(self, outputs: Array) -> Array:
        """Returns `outputs` minus their projection onto the sets."""
        return outputs - self._map_and_concatenate(lambda term, block: term.geometry.project(block), outputs)

    def compute_bound_distance(self, outputs: Array) -> Array:
        """Returns the distance from each output to its nearest interval bound, or 0 if it has no finite one."""

        def compute_distance(term: CompositeTerm, block: Array) -> Array:
            if not term.geometry.is_entrywise or term.geometry.has_penalty:
                return jnp.zeros_like(block)
            bounds = jax.vmap(term.geometry.project)(jnp.array([[-jnp.inf], [jnp.inf]], block.dtype) + block)
            return jnp.nan_to_num(jnp.min(abs(bounds - block), 0), posinf=0)

        return self._map_and_concatenate(compute_distance, outputs)

    def compute_row_norms(self, x: Array, scaling: Array, order: float = 2, seed: ArrayLike = 0) -> Array:
        """Returns the row norms of J · diag(scaling), where J is the Jacobian of c at `x`."""
        return self._map_and_concatenate(
            lambda term: term.compute_jacobian_norms(x, scaling, axis=1, order=order, seed=seed)
        )

    def compute_column_norms(self, x: Array, scaling: Array, order: float = 2, seed: ArrayLike = 0) -> Array:
        """Returns the column norms of diag(scaling) · J, where J is the Jacobian of c at `x`."""
        term_norms = self._map_terms(
            lambda term, block: term.compute_jacobian_norms(x, block, axis=0, order=order, seed=seed), scaling
        )
        if len(term_norms) == 1:
            return term_norms[0]
        stacked = jnp.stack(term_norms)
        return compute_geometric_mean(stacked, 0) if order == 0 else jnp.linalg.norm(stacked, order, 0)

    def unflatten_outputs(self, vector: Array) -> Tree:
        """Returns the constraint rows of `vector`, with the structure of `subject_to` and of each map's output."""
        constraint_terms = self.terms[: self.structure.num_leaves]
        terms_and_blocks = zip(constraint_terms, self.split_by_term(vector), strict=False)
        outputs = [term.geometry.layout.unflatten_and_cast(block) for term, block in terms_and_blocks]
        return self.structure.unflatten(outputs)

    def flatten_multipliers(self, multipliers: Tree, dtype: np.dtype) -> Array:
        """Inverts `unflatten_outputs`. The rows of penalties on a map, which the user never sees, get zeros."""
        constraint_terms = self.terms[: self.structure.num_leaves]
        if not constraint_terms:
            raise ValueError("multipliers= was given, but subject_to has no constraints.")
        try:
            parts = self.structure.flatten_up_to(multipliers)
        except ValueError as error:
            raise ValueError(f"multipliers must have the structure of subject_to: {error}") from None
        blocks = [term.flatten_multipliers(part) for term, part in zip(constraint_terms, parts, strict=True)]
        blocks += [jnp.zeros(term.size) for term in self.terms[len(constraint_terms) :]]
        return jnp.concatenate([block.astype(dtype) for block in blocks])

    def describe_row(self, row: int) -> str:
        """Returns the name of the term that contains `row`, and its index there, for a message."""
        for term in self.terms:
            if row < term.size:
                return f"{term.name} (entry {row})" if term.size > 1 else term.name
            row -= term.size
        raise IndexError(row)


class AugmentedObjective(Node):
    """The augmented Lagrangian for multipliers y and penalty parameters ρ, up to a constant:

        L(x) = f(x) + min over s of h(s) + y·(c(x) − s) + Σ ρᵢ(cᵢ(x) − sᵢ)² / 2

    Its gradient is ∇f + Jᵀy′, where y′ are the multipliers that `estimate_duals` returns.
    """

    def __init__(
        self, objective: Any, constraint_system: ConstraintSystem, multipliers: Array, penalty_parameters: Array
    ) -> None:
        self.objective = objective
        self.constraint_system = constraint_system
        self.multipliers = multipliers
        self.penalty_parameters = penalty_parameters

    @property
    def is_known_smooth(self) -> bool:
        """Whether the gradient is known to be continuous. The Hessian need not be."""
        return self.objective.is_known_smooth and self.constraint_system.is_known_smooth

    @property
    def has_forward_mode(self) -> bool:
        terms = self.constraint_system.terms
        return self.objective.has_forward_mode and all(term.function.has_forward_mode for term in terms)

    def estimate_duals(self, outputs: Array) -> DualEstimate:
        """Returns the minimising s for c(x) = `outputs`, and the first-order update y′ = y + ρ(c(x) − s)."""
        shifted_outputs = outputs + self.multipliers / self.penalty_parameters
        return self.constraint_system.compute_dual_estimate(shifted_outputs, self.penalty_parameters)

    def __call__(self, x: Array) -> Array:
        return self.objective(x) + _evaluate_envelope(self._replace(objective=None), self.constraint_system(x))


@jax.custom_jvp
def _evaluate_envelope(lagrangian: AugmentedObjective, outputs: Array) -> Array:
    """Returns L(x) − f(x), a shifted Moreau envelope of h, as a function of c(x) = `outputs`."""
    slacks = lagrangian.estimate_duals(outputs).slacks
    residual = outputs - slacks
    penalty = lagrangian.constraint_system.evaluate_penalty(slacks)
    return penalty + tree.dot(residual, lagrangian.multipliers + lagrangian.penalty_parameters * residual / 2)


def _evaluate_envelope_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    # The gradient in `outputs` is y′. Autodiff would compute it as a sum of terms that cancel only where h is smooth.
    lagrangian, outputs = primals
    lagrangian_tangent, outputs_tangent = tangents
    _, tangent = compute_sparse_jvp(
        lambda lagrangian: _evaluate_envelope.fun(lagrangian, outputs), (lagrangian,), (lagrangian_tangent,)
    )
    if not isinstance(outputs_tangent, SymbolicZero):
        tangent += tree.dot(lagrangian.estimate_duals(outputs).multipliers, outputs_tangent)
    return _evaluate_envelope(lagrangian, outputs), tangent


_evaluate_envelope.defjvp(with_library_config(_evaluate_envelope_jvp), symbolic_zeros=True)
