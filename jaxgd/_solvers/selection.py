"""Builds the solver for a problem from static facts: its size and smoothness, and the cost of a gradient.

The default is a `Cascade`, of which a run enters only the stages that it needs:

    1. a first-order method: `spectral_gradient` or `quasi_newton`
    2. truncated Newton, then dense `newton`, to verify the candidate or to finish an ill-conditioned problem
    3. `bundle`, if the objective may be nonsmooth

A named method is `Verified` by Newton's method, unless it can verify its own candidate. With general constraints,
either is the inner solver of `AugmentedLagrangian`. On a linear or quadratic program, `InteriorPoint` runs first if
that is small, and otherwise `PDHG`.
"""

from collections.abc import Mapping

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxgd._backend.double_precision import has_float64
from jaxgd._backend.platform import is_cpu_backend
from jaxgd._jaxpr.analysis import infer_polynomial_degree
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._problem.constraints import AugmentedObjective
from jaxgd._problem.problem import Problem, Smoothness
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._solvers.checkpoint.entries import has_section
from jaxgd._solvers.checkpoint.stored_keys import get_class_tag
from jaxgd._solvers.constrained.augmented_lagrangian import AugmentedLagrangian
from jaxgd._solvers.constrained.fallback import Fallback
from jaxgd._solvers.constrained.pdhg import PDHG
from jaxgd._solvers.constrained.pdhg_iteration import RestartedPDHG
from jaxgd._solvers.descent.cascade import Cascade
from jaxgd._solvers.descent.solver import FIXED_STEP_STAGE_NAME, Descent, RestartableSolver
from jaxgd._solvers.descent.termination import StoppingRules, Verification
from jaxgd._solvers.descent.verified import Verified
from jaxgd._solvers.interior_point import lifting
from jaxgd._solvers.interior_point.solver import SECTION as INTERIOR_POINT_SECTION
from jaxgd._solvers.interior_point.solver import InteriorPoint
from jaxgd._solvers.options import can_stop_by_tolerance
from jaxgd._solvers.protocol import Solver
from jaxgd._utils import tree
from jaxgd.methods import Method, bundle, interior_point, newton, quasi_newton, spectral_gradient
from jaxgd.methods._bundle import MAX_SPANNED_VARIABLES
from jaxgd.methods._interior_point import WRONG_SOLVER_MESSAGE
from jaxgd.methods._newton import TruncatedNewton

# Stage names. They appear in stored keys and checksums.
_NEWTON = "newton"
_TRUNCATED_NEWTON = "truncated"
_BUNDLE = "bundle"
_VERIFIER = "challenge"

# Numbers of variables.
_MAX_NEWTON_ONLY_SIZE = 32  # Newton's method is the fastest from the first step
_MAX_SMALL_SIZE = 64  # a dense Hessian costs no more than the Hessian-vector products of a verification
_MAX_DENSE_HESSIAN_SIZE = 1024

# Objective costs, in numbers read, at which a gradient takes about as long as a quasi-Newton update.
_QUASI_NEWTON_COST_ON_CPU = 200_000
_QUASI_NEWTON_COST_ON_ACCELERATOR = 10**9  # each of the update's 500 kernels is a launch

# Step limits. The first stage takes one step for each variable plus one of the first two numbers, by which it has
# cost about as much as Newton's method will.
_CHEAP_STEP_LIMIT = 500
_COSTLY_STEP_LIMIT = 60
_TRUNCATED_NEWTON_STEP_LIMIT = 10  # by then it has taken about as many products as a few dense Hessians would
_NEWTON_STEP_LIMIT = 60  # more than a smooth problem needs, so a nonsmooth point is the likely cause
_PDHG_STEP_LIMIT = 2**14  # beyond it, the problem is probably too ill-conditioned for PDHG

# Sizes for the interior-point solver. The variables include one for each entry of an l1 term.
_MAX_DEFAULT_INTERIOR_POINT_SIZE = 512  # from about 400 variables, PDHG is often the faster on a CPU
_MAX_DEFAULT_FACTORIZATION_COST = 2 * 512**3
_MAX_INTERIOR_POINT_SIZE = 4096
_MAX_INTERIOR_POINT_ENTRIES = 2**26  # 0.5 GB for each copy of the matrices

_VERIFIES_ITSELF = StoppingRules(Verification.SELF)


def allows_interior_point(tol: ArrayLike | None, stored: Mapping[str, ArrayLike] | None) -> bool:
    """Returns False if the run must take all its steps, or continues one that another solver has stored."""
    has_other_solver = isinstance(stored, Mapping) and not has_section(stored, INTERIOR_POINT_SECTION)
    return can_stop_by_tolerance(None, tol) and not has_other_solver


def select_solver(
    problem: Problem, method: Method | None, needs_verification: bool, may_use_interior_point: bool = True
) -> Solver:
    """Returns the solver of `minimize`. A run that ends by `max_gap` or `max_steps` needs no verification."""
    function = problem.objective.function
    if isinstance(method, interior_point):
        return _make_interior_point_solver(problem, method)
    if problem.constraint_system is not None:
        return _select_constrained_solver(problem, method, function.cost, may_use_interior_point)
    if method is None:
        return select_default_solver(problem, function, function.cost, needs_verification)
    return select_solver_for_method(method, problem, function, function.cost, needs_verification)


def select_solver_for_method(
    method: Method,
    problem: Problem,
    function: ClosureConverted | AugmentedObjective,
    cost: int,
    needs_verification: bool = True,
) -> RestartableSolver:
    """Returns a solver for the user's method, with a verifier if one is needed and a Hessian exists."""
    if isinstance(method, interior_point):
        raise ValueError(WRONG_SOLVER_MESSAGE)
    traits = method.traits
    name = get_class_tag(type(method)) if traits.is_adaptive else FIXED_STEP_STAGE_NAME
    if traits.can_verify or not needs_verification or problem.classify_smoothness(function) == Smoothness.UNKNOWN:
        verification = Verification.SELF if traits.is_adaptive and needs_verification else Verification.NONE
        return Descent(name, method, StoppingRules(verification), cost)
    return add_newton_verifier(name, method, problem.geometry, cost)


def add_newton_verifier(name: str, method: Method, geometry: ProxTerm, cost: int) -> Verified:
    """Returns a solver in which Newton's method verifies each candidate of `method`."""
    verifier = newton() if geometry.layout.size <= _MAX_SMALL_SIZE and geometry.convex else TruncatedNewton()
    return Verified(
        main=Descent(name, method, StoppingRules(Verification.EXTERNAL), cost),
        verifier=Descent(_VERIFIER, verifier, _VERIFIES_ITSELF, cost),
    )


def select_default_solver(
    problem: Problem,
    function: ClosureConverted | AugmentedObjective,
    cost: int,
    needs_verification: bool,
    first_method: Method | None = None,
    max_first_stage_steps: int | None = None,
) -> RestartableSolver:
    """Returns the default cascade. The last two arguments override its first stage's method and step limit."""
    geometry = problem.geometry
    size = geometry.layout.size
    smoothness = problem.classify_smoothness(function)
    uses_bundle = geometry.convex and not function.is_known_smooth
    is_piecewise_linear = smoothness == Smoothness.PIECEWISE_LINEAR and uses_bundle
    bundle_stage = Descent(_BUNDLE, bundle(), _VERIFIES_ITSELF, cost)

    if first_method is None:
        is_tiny = size <= _MAX_NEWTON_ONLY_SIZE and cost <= _QUASI_NEWTON_COST_ON_CPU
        if smoothness == Smoothness.SMOOTH and is_tiny and geometry.is_entrywise and not geometry.is_user_defined:
            return Descent(_NEWTON, newton(), _VERIFIES_ITSELF, cost)
        if is_piecewise_linear and size <= _MAX_SMALL_SIZE:  # a first-order stage would save nothing
            return bundle_stage
        first_method = _select_first_order_method(geometry, cost)

    newton_stages = []
    if smoothness == Smoothness.UNKNOWN:  # there is no Hessian, so the first stage verifies itself
        rules = StoppingRules(Verification.SELF, max_steps=2 * _CHEAP_STEP_LIMIT if uses_bundle else None)
    elif is_piecewise_linear and (size <= MAX_SPANNED_VARIABLES or geometry.is_unconstrained):  # the Hessian is 0
        rules = StoppingRules(Verification.EXTERNAL, max_steps=size + _COSTLY_STEP_LIMIT)
    else:
        newton_stages = _select_newton_stages(geometry, cost, needs_verification, uses_bundle)
        newton_names = [stage.name for stage in newton_stages]
        rules = _select_first_stage_rules(geometry, first_method, newton_names, max_first_stage_steps)
    rules = rules._replace(delegates_if_nonsmooth=uses_bundle)
    first_stage = Descent(get_class_tag(type(first_method)), first_method, rules, cost)
    later_stages = newton_stages + [bundle_stage] * uses_bundle
    if not later_stages:
        return first_stage
    # Truncated Newton is the cheaper verifier, but dense Newton is the one to finish an ill-conditioned problem.
    verify_only = (_TRUNCATED_NEWTON,) if len(newton_stages) == 2 else ()
    return Cascade([first_stage, *later_stages], verify_only)


def _select_first_order_method(geometry: ProxTerm, cost: int) -> Method:
    """Returns `quasi_newton`, with a memory that grows with the cost per variable, where its update pays off."""
    size = geometry.layout.size
    if geometry.is_unconstrained:
        return quasi_newton(min(max(cost // (16 * size), 6), 32))
    projection_cost = size * (50 * size**0.5 if geometry.has_matrix_sets else 100)
    update_cost = _QUASI_NEWTON_COST_ON_CPU if is_cpu_backend() else _QUASI_NEWTON_COST_ON_ACCELERATOR
    # The quasi-Newton step uses the projection's derivative, which may be absent or wrong in a user-defined one.
    if geometry.convex and not geometry.is_user_defined and cost >= max(update_cost, projection_cost):
        return quasi_newton(min(max(cost // (48 * size), 4), 16))
    return spectral_gradient()


def _select_newton_stages(geometry: ProxTerm, cost: int, needs_verification: bool, uses_bundle: bool) -> list[Descent]:
    """Returns the truncated Newton stage and the dense one, in that order. Either may be absent."""
    size = geometry.layout.size
    uses_dense = size <= _MAX_DENSE_HESSIAN_SIZE and geometry.convex
    if needs_verification:
        uses_truncated = not uses_dense or size > _MAX_SMALL_SIZE
    else:
        uses_truncated = not uses_dense and geometry.convex and geometry.supports_diagonal_metric

    max_steps = _NEWTON_STEP_LIMIT if uses_bundle else None
    rules = StoppingRules(Verification.SELF, max_steps=max_steps, delegates_if_nonsmooth=uses_bundle)
    stages = []
    if uses_truncated:
        truncated_rules = rules._replace(max_steps=_TRUNCATED_NEWTON_STEP_LIMIT) if uses_dense else rules
        stages.append(Descent(_TRUNCATED_NEWTON, TruncatedNewton(), truncated_rules, cost))
    if uses_dense:
        stages.append(Descent(_NEWTON, newton(), rules, cost))
    return stages


def _select_first_stage_rules(
    geometry: ProxTerm, method: Method, newton_names: list[str], max_steps: int | None
) -> StoppingRules:
    """Returns the step limits after which the first stage leaves the problem to a Newton stage."""
    size = geometry.layout.size
    uses_dense = _NEWTON in newton_names
    if max_steps is None and newton_names and geometry.convex:
        max_steps = _CHEAP_STEP_LIMIT
        if uses_dense:
            has_costly_step = not method.traits.is_nonmonotone or geometry.has_polyhedra
            max_steps = size + (_COSTLY_STEP_LIMIT if has_costly_step else _CHEAP_STEP_LIMIT)
    return StoppingRules(
        verification=Verification.EXTERNAL if newton_names else Verification.NONE,
        max_steps=max_steps,
        max_steps_if_ill_conditioned=size + _COSTLY_STEP_LIMIT if uses_dense else None,
    )


def _make_interior_point_solver(problem: Problem, method: interior_point) -> InteriorPoint:
    """Returns the solver that the user has named, and raises ValueError if it does not support `problem`."""
    reason = lifting.find_unsupported_part(problem) if has_float64() else f"a {jax.default_backend()} has no float64"
    if reason is not None:
        raise ValueError(f"interior_point does not support this problem, because {reason}. Omit method=.")
    dimensions = lifting.compute_dimensions(problem)
    size = dimensions.variable_count
    if size > _MAX_INTERIOR_POINT_SIZE or size * (size + dimensions.row_count) > _MAX_INTERIOR_POINT_ENTRIES:
        raise ValueError(
            f"interior_point is limited to {_MAX_INTERIOR_POINT_SIZE} variables and {_MAX_INTERIOR_POINT_ENTRIES} "
            f"matrix entries, but this problem has {size} variables and {dimensions.row_count} rows. Omit method=."
        )
    is_smoothed = tree.is_traced(method.smoothing) or bool(np.any(method.smoothing))
    return InteriorPoint(dimensions, method.smoothing if is_smoothed else None)


def _prefers_interior_point(problem: Problem) -> bool:
    if not has_float64() or problem.geometry.layout.size > _MAX_DEFAULT_INTERIOR_POINT_SIZE:
        return False
    if lifting.find_unsupported_part(problem) is not None:
        return False
    dimensions = lifting.compute_dimensions(problem)
    is_small = dimensions.variable_count <= _MAX_DEFAULT_INTERIOR_POINT_SIZE
    return is_small and dimensions.factorization_cost <= _MAX_DEFAULT_FACTORIZATION_COST


def _select_constrained_solver(
    problem: Problem, method: Method | None, objective_cost: int, may_use_interior_point: bool
) -> Solver:
    """Returns the augmented Lagrangian method, preceded or replaced by a solver that is faster on this problem."""
    constraints = problem.constraint_system
    layout = problem.geometry.layout
    x = jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(layout.leaves))
    ones = np.ones(constraints.size, x.dtype)
    subproblem = problem.make_augmented_problem(ones, ones)
    cost = objective_cost + constraints.cost
    if method is not None:
        if not method.traits.is_adaptive:
            raise ValueError(
                f"subject_to and penalties on a map require an adaptive method, but method={type(method).__name__} "
                "has fixed steps, and no fixed step size suits every penalty parameter. Omit method=, or train with "
                "jaxgd.constrain(optimizer, subject_to=...)."
            )
        return AugmentedLagrangian(select_solver_for_method(method, subproblem, subproblem.objective, cost))

    if may_use_interior_point and _prefers_interior_point(problem):
        # The fallback rarely runs, so it has only one stage to compile.
        inner: RestartableSolver = Descent(_NEWTON, newton(), _VERIFIES_ITSELF, cost)
        return Fallback(
            InteriorPoint(lifting.compute_dimensions(problem), has_fallback=True), AugmentedLagrangian(inner)
        )
    degree = infer_polynomial_degree(problem.objective, x) if _allows_pdhg(problem) else None
    iteration = RestartedPDHG(has_curvature=degree == 2, multiplier_count=constraints.size)
    if degree == 1 and x.size > _MAX_DENSE_HESSIAN_SIZE:
        return PDHG(iteration, cost)
    inner = select_default_solver(subproblem, subproblem.objective, cost, needs_verification=True)
    if degree is None or degree > 2:
        return AugmentedLagrangian(inner)
    max_steps = _PDHG_STEP_LIMIT if x.size <= _MAX_DENSE_HESSIAN_SIZE else None
    return Fallback(PDHG(iteration, cost, max_steps, has_fallback=True), AugmentedLagrangian(inner))


def _allows_pdhg(problem: Problem) -> bool:
    """Returns whether the problem is not small, every map is affine, and every set is convex and built in."""

    def is_unsupported(geometry: ProxTerm) -> bool:
        return geometry.is_user_defined or not geometry.convex

    constraints = problem.constraint_system
    return (
        problem.geometry.layout.size > _MAX_SMALL_SIZE
        and bool(constraints.is_affine_row.all())
        and not is_unsupported(problem.geometry)
        and not constraints.any_term(lambda term: is_unsupported(term.geometry))
    )
