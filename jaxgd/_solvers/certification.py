"""Updates the certified gap of a run without general constraints. `_certificate` has the bounds themselves."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._certificate.coercive import compute_coercive_gap
from jaxgd._certificate.minorant import AffineMinorant, Assumptions, compute_certified_gap
from jaxgd._results.result import Status
from jaxgd._solvers.protocol import Task
from jaxgd._solvers.state import RunState
from jaxgd._utils import tree


def tighten_gap(
    task: Task,
    run: RunState,
    minorant: AffineMinorant | None = None,
    *,
    target_gap: ArrayLike | None = None,
    step_size_sum: Array | None = None,
) -> RunState:
    """Lowers `run.gap` to the gap that `minorant` certifies. The default is the tangent at the incumbent.

    The coercive bound can cost gradient evaluations, which are made only if the result may be below `target_gap`.
    `step_size_sum` is passed to `compute_certified_gap`.
    """
    if not task.can_certify:
        return run
    incumbent = run.incumbent
    if task.assumptions.uses_coercive_bound:
        lower_bound = task.assumptions.approximate_lower_bound
        gap, evaluations = compute_coercive_gap(task.problem, incumbent, minorant, target_gap, lower_bound)
        run = run._replace(evaluations=run.evaluations + evaluations)
    elif minorant is None:
        gap = _compute_tangent_gap(task, run, task.assumptions)
    else:
        gap = compute_certified_gap(
            task.problem.geometry, task.assumptions, incumbent, minorant, run.x0, step_size_sum=step_size_sum
        )
        gap += tree.get_eps(gap) * abs(incumbent.value)
    return run._replace(gap=jnp.where(incumbent.value < jnp.inf, jnp.minimum(run.gap, gap), jnp.inf))


def certify_after_steps(task: Task, run: RunState, has_stopped: Array, is_gap_current: bool) -> RunState:
    """Tightens the gap if a method `has_stopped`, or the call has ended. The end of a chunk must change nothing."""
    is_due = has_stopped | (run.steps >= task.end_step) | (run.status != Status.RUNNING)
    if task.assumptions.uses_coercive_bound:  # the steps' own gaps left out the extra evaluations
        target_gap = jnp.where(is_due & (run.status != Status.CONVERGED), jnp.inf, -jnp.inf)
        certified = tighten_gap(task, run, target_gap=target_gap)
        return run._replace(gap=jnp.where(is_due, certified.gap, run.gap), evaluations=certified.evaluations)
    if is_gap_current:
        return run
    return run._replace(gap=jnp.where(is_due, tighten_gap(task, run).gap, run.gap))


def compute_frank_wolfe_gap(task: Task, run: RunState) -> ArrayLike:
    """Returns the gap that convex=True would certify over a bounded convex set, or inf if `convex` is set."""
    geometry = task.problem.geometry
    if task.assumptions.convex or not (geometry.convex and geometry.is_bounded):
        return jnp.inf
    return _compute_tangent_gap(task, run, task.assumptions._replace(convex=True, radius=None, strong_convexity=None))


def _compute_tangent_gap(task: Task, run: RunState, assumptions: Assumptions) -> Array:
    tangent = AffineMinorant(run.incumbent.gradient)
    return compute_certified_gap(task.problem.geometry, assumptions, run.incumbent, tangent, run.x0, is_tangent=True)
