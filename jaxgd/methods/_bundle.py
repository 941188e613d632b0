"""The proximal bundle method, with a variable metric: the serious-step test and the control of the step size.

Each trial point minimises a cutting-plane model (`_bundle_model.py`) plus ‖W⁻¹(y − c)‖²/(2t), around the stability
centre c (`_bundle_subproblem.py`). If it achieves a fraction of the predicted decrease, it becomes the centre (a
serious step). Otherwise it only adds its plane (a null step).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgd._problem.problem import Point, Problem, compute_length_scale
from jaxgd._utils import tree, validation
from jaxgd.methods._base import Context, Method, Step, StepInfo, Traits
from jaxgd.methods._bundle_model import SPARE_PLANES, CuttingPlaneModel, add_trial_plane, update_scaling
from jaxgd.methods._bundle_subproblem import BundleProposal, propose_trial

MAX_SPANNED_VARIABLES = 256  # up to this many, the default bundle has enough planes to span every direction
_FIRST_REFIT_STEP = 16  # this many planes suffice to estimate each variable's scale
_SERIOUS_STEP_FRACTION = 0.05  # of the predicted decrease

# The step size t.
_MAX_NULL_STREAK = 3  # after more null steps in a row, t may be multiplied by _NULL_STEP_FACTOR
_NULL_STEP_FACTOR = 0.7
_STEP_SIZE_JUMP = 4  # the factor that enlarges t to explore, or reduces it after a numerical failure
_MAX_RESET_DECREASE = 64  # times the objective's scale: the most that the centre's tangent may predict for a reset t
_MAX_LOG2_METRIC_CHANGE = 2  # a refit that changes t by less keeps the adapted t
# t is enlarged while the predicted decrease is below this multiple of the decrease tolerance.
_MIN_PREDICTION = 1 / 4
_MIN_VERIFICATION_PREDICTION = 32

# Distances over which the aggregate plane is extrapolated, in multiples of objective scale / gradient scale.
_PREDICTION_DISTANCE = 1 / 8  # a longer flat region would have shown in the preconditioner
# A set's normal can cancel nearly all of each subgradient, and leave a small remainder that holds over a long distance.
_VERIFICATION_DISTANCE = 1000


class BundleState(NamedTuple):
    model: CuttingPlaneModel
    step_size: Array
    min_step_size: Array
    predicted_decrease: Array  # at the pending trial point
    is_step_size_limited: Array  # the step size, and not only the planes, determined that point
    streak: Array  # the number of consecutive serious steps, or minus that of null steps


class _TrialOutcome(NamedTuple):
    trial: Point
    center: Point  # the trial point after a serious step, and otherwise the old centre
    is_first: Array
    is_finite: Array
    is_serious: Array
    decrease: Array  # from the old centre
    linearization_error: Array  # of the trial's plane


class bundle(Method):
    """The proximal bundle method, for nonsmooth objectives.

    Each step minimises the maximum of the stored cutting planes, plus a quadratic around the stability centre. The
    planes' multipliers give the certified gap.

    Args:
        planes: The number of cutting planes to store; each needs the memory of three or four vectors. The method
            converges fastest with more planes than variables, which the default provides for up to 256 variables.

    Raises:
        TypeError: If `planes` is traced, or not a whole number.
        ValueError: If `planes` is below 16. From the solver, if the set is not convex.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> print(f"{minimize(lambda x: abs(x - 3), 0.0, method=methods.bundle(), tol=0.0, max_steps=20).x:.2f}")
        3.00
    """

    static = ("planes",)
    traits = Traits(is_adaptive=True, can_verify=True, growth_order=1, has_cheap_step=False)

    def __init__(self, planes: int | None = None) -> None:
        self.planes = None if planes is None else validation.check_count(planes, "planes", SPARE_PLANES)

    def prepare(self, problem: Problem) -> Method:
        if not problem.geometry.convex:
            raise ValueError(f"bundle requires a convex constraint, not {problem.geometry.constraint!r}.")
        return self

    def _get_capacity(self, variable_count: int) -> int:
        if self.planes is not None:
            return self.planes
        if variable_count <= MAX_SPANNED_VARIABLES:
            return variable_count + 64
        return 96 if variable_count <= 10**5 else 24

    def idle_limit(self, size: int, steps: Array) -> int:
        return 50 + 4 * min(self._get_capacity(size), size)  # enough to replace the active planes a few times

    def init(self, x: Array) -> BundleState:
        zero = jnp.zeros((), x.dtype)
        return BundleState(
            model=CuttingPlaneModel.create_empty(x, self._get_capacity(x.size)),
            step_size=zero,
            min_step_size=zero,
            predicted_decrease=zero,
            is_step_size_limited=zero > 0,
            streak=zero,
        )

    def step(self, state: BundleState, trial: Point, context: Context) -> Step:
        """Takes a serious or a null step, updates the model and the step size, and proposes the next trial point."""
        is_first = context.is_first_step
        is_verifying = context.is_verifying
        is_finite = jnp.isfinite(trial.value + context.secant.gradient_l1_norm)
        decrease = context.point.value - trial.value
        is_sufficient = decrease > _SERIOUS_STEP_FRACTION * state.predicted_decrease
        is_serious = is_finite & (is_first | is_sufficient)
        center = tree.where(is_serious, trial, context.point)

        model, error = add_trial_plane(state.model, trial, is_serious, context)
        refits = jnp.where(
            is_verifying, context.starts_verification, _is_refit_scheduled(context.steps, model.capacity)
        )
        model, metric_factor = update_scaling(model, center, is_serious, refits)
        if not context.convex:  # a distant plane may then pass near the centre by chance, so verify without old ones
            model = model.remove_planes(context.starts_verification & (model.last_used <= context.steps))

        outcome = _TrialOutcome(
            trial=trial,
            center=center,
            is_first=is_first,
            is_finite=is_finite,
            is_serious=is_serious,
            decrease=decrease,
            linearization_error=error,
        )
        scaling = model.preconditioner.diagonal
        length_scale = compute_length_scale(center.x / scaling, context.origin / scaling)
        state = _adapt_step_size(state._replace(model=model), outcome, metric_factor)
        state = _reset_step_size(state, outcome, length_scale, refits, metric_factor, context)

        model, proposal = propose_trial(model, center, state.step_size, context)
        # If rounding error broke the solve, restart from the tangent at the centre.
        solve_failed = ~jnp.isfinite(proposal.predicted_decrease)
        model = model.remove_planes(solve_failed)
        proposal = proposal._replace(x=jnp.where(solve_failed, center.x, proposal.x))
        state = state._replace(
            model=model,
            predicted_decrease=proposal.predicted_decrease,
            is_step_size_limited=proposal.aggregate_error < 0.9 * proposal.predicted_decrease,
        )
        state = _safeguard_step_size(state, outcome, proposal, length_scale, context)

        # After preconditioning, a step that changes each plane by the objective's scale is long in any direction.
        long_step_decrease = proposal.aggregate_norm / model.gradient_scale * context.scale
        predicted_decrease = proposal.aggregate_error + _PREDICTION_DISTANCE * long_step_decrease
        info = StepInfo(
            accepted=is_serious,
            predicted_decrease=jnp.where(solve_failed, jnp.inf, predicted_decrease),
            speculative_decrease=jnp.where(is_verifying, _VERIFICATION_DISTANCE * long_step_decrease, 0),
            minorant=model.aggregate_objective_planes(),
        )
        return Step(x=proposal.x, state=state, report=info)


def _is_refit_scheduled(steps: Array, capacity: int) -> Array:
    is_periodic = (steps > 0) & (steps % (2 * capacity) == 0)
    return (steps == _FIRST_REFIT_STEP) | (steps == capacity) | is_periodic


def _adapt_step_size(state: BundleState, outcome: _TrialOutcome, metric_factor: Array) -> BundleState:
    """Increases t while the predictions hold, and reduces it after repeated null steps with large errors.

    `metric_factor` converts t and its minimum to the current preconditioner.
    """
    streak = jnp.where(outcome.is_serious, jnp.maximum(state.streak, 0) + 1, jnp.minimum(state.streak, 0) - 1)
    ratio = outcome.decrease / state.predicted_decrease
    interpolated_growth = jnp.clip(0.5 / (1 - jnp.minimum(ratio, 0.95)), 2, 10)  # to the minimiser of a quadratic fit
    growth = jnp.where(ratio > 0.5, interpolated_growth, 1 + (streak > 2))
    grows = outcome.is_serious & state.is_step_size_limited
    shrinks = (streak < -_MAX_NULL_STREAK) & (outcome.linearization_error > state.predicted_decrease)
    factor = jnp.where(grows, growth, jnp.where(shrinks, _NULL_STEP_FACTOR, 1))
    adapted = jnp.maximum(state.step_size * factor, state.min_step_size)
    return state._replace(
        step_size=metric_factor * jnp.where(outcome.is_finite, adapted, state.step_size / _STEP_SIZE_JUMP),
        min_step_size=jnp.where(outcome.is_finite, metric_factor * state.min_step_size, 0),
        streak=jnp.where(shrinks, 0, streak),
    )


def _reset_step_size(
    state: BundleState,
    outcome: _TrialOutcome,
    length_scale: Array,
    refits: Array,
    metric_factor: Array,
    context: Context,
) -> BundleState:
    """Initialises t at the first step, and clips it to the objective's scale then and after a substantial refit."""
    gradient_scale = state.model.gradient_scale
    # With this t, the tangent at the centre predicts a decrease of the objective's scale.
    reference = jnp.where(outcome.is_first, abs(outcome.trial.value), context.scale) / gradient_scale / gradient_scale
    step_size = jnp.where(outcome.is_first, length_scale / 10 / gradient_scale, state.step_size)
    metric_changed = abs(jnp.log2(metric_factor)) > _MAX_LOG2_METRIC_CHANGE
    resets = refits & (context.starts_verification | metric_changed)
    clipped = jnp.clip(step_size, reference * resets, _MAX_RESET_DECREASE * reference)
    return state._replace(step_size=jnp.where((outcome.is_first | resets) & (reference > 0), clipped, step_size))


def _safeguard_step_size(
    state: BundleState, outcome: _TrialOutcome, proposal: BundleProposal, length_scale: Array, context: Context
) -> BundleState:
    """Enlarges t if `proposal` predicts a negligible decrease, and reduces it if `proposal` repeats a null step."""
    eps = tree.get_eps(outcome.trial.x)
    gradient_scale = state.model.gradient_scale
    scaling = state.model.preconditioner.diagonal

    # Once little decrease remains nearby, a certificate needs planes from farther away.
    max_step_size = jnp.maximum(length_scale, context.scale / gradient_scale) / gradient_scale / eps**0.75
    min_prediction = context.goal * jnp.where(context.is_verifying, _MIN_VERIFICATION_PREDICTION, _MIN_PREDICTION)
    is_negligible = proposal.predicted_decrease < jnp.maximum(min_prediction, 4 * eps * abs(outcome.center.value))
    enlarges = is_negligible & (state.step_size < max_step_size)
    min_step_size = jnp.where(enlarges, state.step_size, state.min_step_size)

    # A rejected point is proposed again only if rounding error, which grows with t, dominates the planes.
    distance_to_trial = tree.norm((proposal.x - outcome.trial.x) / scaling)
    distance_to_center = tree.norm((proposal.x - outcome.center.x) / scaling)
    is_repeated = ~outcome.is_serious & ~enlarges & ~(distance_to_trial > distance_to_center / 100)

    step_size = state.step_size / jnp.where(is_repeated, _STEP_SIZE_JUMP, 1) * jnp.where(enlarges, _STEP_SIZE_JUMP, 1)
    return state._replace(step_size=step_size, min_step_size=jnp.where(is_repeated, 0, min_step_size))
