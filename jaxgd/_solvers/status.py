"""The statuses that do not come from a convergence test: failures, contradicted assumptions and the step limit.

At every step of a descent method, with (x⁺, f⁺) the trial point, f the incumbent's value, f₀ the initial value and M
the largest float, the first of these that holds ends the run:

    UNBOUNDED           ‖x⁺‖₁ > min(max(M^0.4, 1e6·‖x0‖₁), M/1000) and f⁺ ≤ f and f⁺ < f₀; or f⁺ = −inf and f < inf
    NOT_FINITE          the value or gradient is not finite at the start of the run or of a subproblem; for a
                        fixed-step method, at any iterate. A new run first retries from a perturbed start
    NOT_CONVEX          convex=True, and the step violates the gradient inequality (`contradicts_convexity`)
    LIPSCHITZ_EXCEEDED  ‖g‖ > lipschitz·(1 + √eps), for a method with a `theorem` (tested in `descent.steps`)

When the solver returns, in this order:

    INFEASIBLE          x0 is finite and its projection is not. This replaces any status
    RADIUS_EXCEEDED     a gap is certified with radius=, and either gap < −√eps·(|f| + |f₀ − f|) or
                        ‖x − x0‖ > 1.02·radius (2.42·radius with a `theorem`). This replaces RUNNING, CONVERGED
                        and STALLED, if f < inf
    NOT_CONVEX          the same negative gap, without radius=
    OUT_OF_STEPS        the status is still RUNNING: the run has taken `max_steps` steps, or those of the `theorem`

`driver` adds two cases:

    NO_PROOF            before the first step: `max_gap` is given, the set is the only bound on x, and its diameter is
                        infinite
    STALLED             CONVERGED, but gap > max_gap once x is rounded to the lower precision of x0's leaves
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._problem.problem import Point
from jaxgd._results.result import Status
from jaxgd._solvers.state import RunState
from jaxgd._utils import tree

DIVERGENCE_EXPONENT = 0.4  # the largest float, to this power, counts as infinitely far
_DIVERGENCE_FACTOR = 1e6  # a diverged x must also exceed this multiple of ‖x0‖₁
_OVERFLOW_MARGIN = 1e3  # the divergence threshold stays this factor below the largest float
# Covers rounding error, and a method's overshoot of an optimum that lies on the boundary of the ball.
_RADIUS_MARGIN = 1.02
_THEOREM_RADIUS_MARGIN = 2.42  # the theorem's iterates can reach (1 + √2) times a correct radius


def select_first(*cases: tuple[ArrayLike, ArrayLike], default: ArrayLike = 0) -> Array:
    """Returns the integer of the first (condition, integer) pair whose condition holds.

    A condition that is the Python constant False adds no operation to the jaxpr.
    """
    selected = default
    for condition, value in reversed(cases):
        if condition is not False:
            selected = jnp.where(condition, jnp.int32(value), selected)
    return jnp.int32(selected)


def set_status(run: RunState, *cases: tuple[ArrayLike, Status]) -> RunState:
    """Replaces a RUNNING status by that of the first (condition, status) pair whose condition holds."""
    return run._replace(status=jnp.where(run.status == Status.RUNNING, select_first(*cases), run.status))


def check_step_failure(
    run: RunState, trial: Point, trial_l1_norm: Array, *, can_continue: Array, violates_convexity: ArrayLike
) -> RunState:
    """Sets UNBOUNDED, NOT_FINITE or NOT_CONVEX: the failures from which no further step can recover."""
    max_float = jnp.finfo(run.x.dtype).max
    max_norm = jnp.maximum(max_float**DIVERGENCE_EXPONENT, _DIVERGENCE_FACTOR * jnp.sum(abs(run.x0)))
    max_norm = jnp.minimum(max_norm, max_float / _OVERFLOW_MARGIN)
    diverged = (trial_l1_norm > max_norm) & (trial.value <= run.incumbent.value) & (trial.value < run.initial_value)
    reached_minus_infinity = (trial.value == -jnp.inf) & (run.incumbent.value < jnp.inf)
    return set_status(
        run,
        (diverged | reached_minus_infinity, Status.UNBOUNDED),
        (~can_continue, Status.NOT_FINITE),
        (violates_convexity, Status.NOT_CONVEX),
    )


def compute_final_status(
    run: RunState, radius: ArrayLike | None, can_certify: bool, has_theorem: bool
) -> tuple[Array, Array]:
    """Returns the status and the gap to report, after checking the user's assumptions against the incumbent."""
    incumbent = run.incumbent
    x0_norm, projection_norm = tree.sum_terms_fused(lambda x0, x: (abs(x0), abs(x)), run.x0, run.initial_iterate)
    projection_failed = jnp.isfinite(x0_norm) & ~jnp.isfinite(projection_norm)
    status = jnp.where(projection_failed, jnp.int32(Status.INFEASIBLE), run.status)
    if can_certify:
        sqrt_eps = tree.get_eps(run.x) ** 0.5
        margin = sqrt_eps * (abs(incumbent.value) + abs(run.initial_value - incumbent.value))
        contradicted = run.gap < -margin  # the value is below its own lower bound
        if radius is not None:
            radius_margin = _THEOREM_RADIUS_MARGIN if has_theorem else _RADIUS_MARGIN
            contradicted |= tree.norm(incumbent.x - run.x0) > radius_margin * radius
        failure = Status.NOT_CONVEX if radius is None else Status.RADIUS_EXCEEDED
        has_solution = (status <= Status.STALLED) & (incumbent.value < jnp.inf)
        status = jnp.where(has_solution & contradicted, jnp.int32(failure), status)
    status = jnp.where(status == Status.RUNNING, jnp.int32(Status.OUT_OF_STEPS), status)
    gap = jnp.where(status <= Status.STALLED, jnp.maximum(run.gap, 0), jnp.inf)
    return status, gap
