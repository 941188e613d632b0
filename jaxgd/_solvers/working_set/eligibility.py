"""Decides from static facts whether the working-set method suits a problem."""

import jax

from jaxgd._backend.column_storage import COLUMN_BLOCK_SIZE
from jaxgd._certificate.minorant import Assumptions
from jaxgd._jaxpr.linear_composite import LinearComposite, find_linear_composite
from jaxgd._problem.problem import Problem, Smoothness
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.working_set.feature_selection import (
    MIN_REDUCTION_FACTOR,
    SPARSE_PENALTIES,
    SPARSE_SETS,
    induces_sparsity,
)
from jaxgd._utils import tree

# With fewer, a dense Newton step on all columns is cheap, and compiling a second solver does not pay.
_MIN_COLUMNS = 500
_MIN_PRODUCT_COST_RATIO = 4  # the cost of the product Xw, relative to that of the rest of the objective


def find_eligible_composite(
    problem: Problem, assumptions: Assumptions, options: SolverOptions
) -> LinearComposite | None:
    """Returns the objective in the form g(Xw, x) if the working-set method suits the problem, and otherwise None."""
    objective = problem.objective
    prox_term = problem.geometry
    function = getattr(objective, "function", None)
    if prox_term.layout.size < _MIN_COLUMNS or function is None:
        return None
    is_supported = _is_prox_term_supported(prox_term) and _are_options_supported(assumptions, options)
    if not (is_supported and objective.has_forward_mode) or _is_sharded(problem):
        return None
    composite = find_linear_composite(objective, prox_term.layout)
    if composite is None or not induces_sparsity(prox_term, composite.features) or not _is_matrix_large(composite):
        return None
    is_smooth = problem.classify_smoothness(function) in (Smoothness.SMOOTH, Smoothness.PIECEWISE_SMOOTH)
    return composite if is_smooth else None


def _is_prox_term_supported(prox_term: ProxTerm) -> bool:
    layout = prox_term.layout
    has_supported_dtypes = not (layout.has_low_precision_leaf or tree.is_complex(layout.leaves))
    has_sparse_component = any(
        operator.has_component(lambda component: isinstance(component, SPARSE_PENALTIES + SPARSE_SETS))
        for operator in (prox_term.penalty, prox_term.constraint)
    )
    return prox_term.convex and not prox_term.is_user_defined and has_supported_dtypes and has_sparse_component


def _are_options_supported(assumptions: Assumptions, options: SolverOptions) -> bool:
    has_stopping_criterion = options.stops_by_tolerance or options.max_gap is not None
    monitors_iterates = options.history_interval > 0 or options.progress or assumptions.radius is not None
    return has_stopping_criterion and not monitors_iterates


def _is_sharded(problem: Problem) -> bool:
    arrays = [leaf for leaf in tree.leaves(problem) if isinstance(leaf, jax.Array) and not tree.is_traced(leaf)]
    return not jax.sharding.get_abstract_mesh().empty or any(len(array.devices()) > 1 for array in arrays)


def _is_matrix_large(composite: LinearComposite) -> bool:
    column_count = composite.matrix_shape[1]
    # If a column has more entries than there are columns, the general solver needs only a few steps.
    is_wide = column_count >= max(_MIN_COLUMNS, composite.stored_entry_count / column_count)
    is_product_dominant = composite.product_read_count >= _MIN_PRODUCT_COST_RATIO * composite.outer_read_count
    has_enough_features = composite.features.count >= 2 * MIN_REDUCTION_FACTOR * COLUMN_BLOCK_SIZE
    return is_wide and is_product_dominant and has_enough_features
