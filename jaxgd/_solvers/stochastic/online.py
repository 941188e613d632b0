"""The online solver: round t incurs the loss fₜ(xₜ), and then takes one step of the method on fₜ.

For convex losses, fₜ(y) ≥ fₜ(xₜ) + gₜ·(y − xₜ) + μ/2·‖y − xₜ‖², where μ is the strong convexity modulus or 0. So

    regret = Σ fₜ(xₜ) − min_y Σ fₜ(y) ≤ −min_y Σ [gₜ·(y − xₜ) + μ/2·‖y − xₜ‖²],

and the right-hand side needs only running sums. It is the certified `regret_bound`.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow, jit_cache
from jaxgd._backend.precision import use_full_precision
from jaxgd._certificate.minorant import AffineMinorant, Assumptions, MinorantAverage, compute_certified_gap
from jaxgd._data.batch_loss import BatchLoss, ExampleLoss
from jaxgd._data.dataset import Dataset
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._problem.problem import Point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._results.result import History, Result, Status
from jaxgd._solvers.checkpoint.serialization import pack_state
from jaxgd._solvers.progress_callback import report_progress
from jaxgd._solvers.stochastic.constraints import BatchConstraints
from jaxgd._solvers.stochastic.step import StochasticState, restore_state
from jaxgd._utils import progress_bar, tree
from jaxgd._utils.tree import Tree
from jaxgd.methods import Method, adaptive_gd, strongly_convex_gd

_MAX_BLOCK_ENTRIES = 2**18  # limits rounds × variables in a block, whose iterates and gradients are kept in memory
_RADIUS_MARGIN = 1.25  # the regret bound uses a radius of at least this times the distance from x0 to the last iterate

# The result for one dataset of rounds, and the values of `record` in those rounds.
_DatasetOutput = tuple[Result, Tree]


class OnlineProblem(NamedTuple):
    loss: ExampleLoss
    prox_term: ProxTerm
    constraints: BatchConstraints | None
    method: Method | None  # None selects the default
    assumptions: Assumptions


class OnlineState(NamedTuple):
    iteration: StochasticState
    x0: Array  # before projection; `radius` is measured from it
    loss_sums: tuple[Array, Array]  # [Σ (loss + penalty), Σ penalty], and the error term of that compensated sum
    minorants: MinorantAverage

    @property
    def total_loss(self) -> Array:
        return self.loss_sums[0][0]

    @property
    def total_penalty(self) -> Array:
        return self.loss_sums[0][1]


def run_rounds(
    problem: OnlineProblem,
    datasets: Iterable[Dataset],
    x0: Tree,
    stored_state: dict[str, Array] | None,
    *,
    recorder: ClosureConverted | None,
    max_rounds: int | None,
    history_interval: int,
    progress: bool,
) -> Result:
    """Runs one round for each row of `datasets`, with one compiled call for each dataset."""
    outputs = []
    remaining = max_rounds
    for dataset in datasets:
        round_count = dataset.rows_per_shard if remaining is None else min(remaining, dataset.rows_per_shard)
        result, recorded = _run_dataset(problem, dataset, x0, stored_state, recorder, round_count, progress)
        outputs.append((result, recorded))
        stored_state = result.state
        progress_bar.update_progress(result.steps, None, "round")
        if remaining is not None:
            remaining -= round_count
        if remaining == 0:
            break
    return _concatenate_outputs(outputs, history_interval)


def _concatenate_outputs(outputs: list[_DatasetOutput], history_interval: int) -> Result:
    """Returns the last result, with the losses, aux and history of all the rounds in `outputs`."""

    def concatenate(*parts: Array) -> Array:
        return jnp.concatenate(parts) if len(parts) > 1 else parts[0]

    last_result, _ = outputs[-1]
    losses, aux, recorded = tree.map(concatenate, *[(result.losses, result.aux, values) for result, values in outputs])
    history = None
    if history_interval:
        full_history = History(
            step=last_result.steps - len(losses) + 1 + jnp.arange(len(losses), dtype=jnp.int32),
            value=losses,
            best=lax.cummin(losses),
            gap=jnp.full_like(losses, jnp.inf),
            violation=None,
            recorded=recorded,
        )
        history = tree.map(lambda column: column[history_interval - 1 :: history_interval], full_history)
    return dataclasses.replace(last_result, losses=losses, aux=aux, history=history)


@functools.partial(jit_cache.jit, static_argnums=(5, 6))
def _run_dataset(
    problem: OnlineProblem,
    dataset: Dataset,
    x0: Tree,
    stored_state: dict[str, Array] | None,
    recorder: ClosureConverted | None,
    round_count: int,
    progress: bool,
) -> _DatasetOutput:
    """Runs the first `round_count` rounds of `dataset`, from `stored_state` if there is one, and else from `x0`."""
    prox_term = problem.prox_term
    with use_full_precision():
        x0 = prox_term.layout.flatten(x0)
        method = _select_default_method(problem, x0) if problem.method is None else problem.method
        method, assumptions = tree.cast_floats((method, problem.assumptions), x0.dtype)
        problem = problem._replace(method=method, assumptions=assumptions)
        zero_sums = jnp.zeros(2, x0.dtype)
        state = OnlineState(
            iteration=StochasticState.create_initial(x0, prox_term, method, problem.constraints),
            x0=x0,
            loss_sums=(zero_sums, zero_sums),
            minorants=MinorantAverage.create_empty(x0),
        )
        if stored_state is not None:
            state = restore_state(stored_state, state)
            state = state._replace(iteration=state.iteration.project_iterate(prox_term))

        state, (losses, aux, recorded) = _scan_blocks(problem, dataset, state, recorder, round_count, progress)

        iteration = state.iteration
        infinity = jnp.full((), jnp.inf, x0.dtype)
        mean_loss = state.total_loss / iteration.steps.astype(x0.dtype)
        status = iteration.get_status(state.x0, mean_loss)
        regret_bound = infinity
        if assumptions.can_certify(prox_term):
            regret_bound = _compute_regret_bound(*lax.stop_gradient((state, prox_term, assumptions)))
        if progress:
            report_progress(jnp.int32(round_count), round_count, mean_loss, infinity, finished=True)
        result = Result(
            x=prox_term.layout.unflatten_and_cast(iteration.x),
            value=mean_loss,
            gap=infinity,
            status=status,
            steps=iteration.steps,
            evaluations=iteration.steps,
            aux=aux,
            regret_bound=jnp.where(status == Status.OUT_OF_STEPS, regret_bound, jnp.inf),
            state=pack_state(state),
            losses=losses,
        )
        return iteration.add_constraint_results(result, problem.constraints), recorded


def _select_default_method(problem: OnlineProblem, x0: Array) -> Method:
    assumptions = problem.assumptions
    if assumptions.strong_convexity is not None:
        return strongly_convex_gd(assumptions.strong_convexity)
    diameter = problem.prox_term.compute_diameter(x0) if problem.prox_term.is_bounded else jnp.inf
    return adaptive_gd(diameter if assumptions.radius is None else jnp.minimum(diameter, assumptions.radius))


def _scan_blocks(
    problem: OnlineProblem,
    dataset: Dataset,
    state: OnlineState,
    recorder: ClosureConverted | None,
    round_count: int,
    progress: bool,
) -> tuple[OnlineState, tuple[Array, Tree, Tree]]:
    """Runs the rounds in blocks. Returns the new state, and the loss, aux and recorded value of each round.

    The sums for the certificate are updated once per block, which keeps them out of the sequential loop.
    """
    loss, prox_term, constraints, method, assumptions = problem
    assert method is not None
    can_certify = assumptions.can_certify(prox_term)
    initial_iterate = state.iteration.initial_iterate

    def make_round_loss(example: Tree) -> BatchLoss:
        return BatchLoss(lambda x: loss.objective(x, example, None), example)

    def run_round(iteration: StochasticState, example: Tree) -> tuple[StochasticState, tuple[Point, Tree, Tree]]:
        _, aux = loss.objective.evaluate_with_aux(iteration.x, example, None)
        recorded = None if recorder is None else recorder(iteration.x)
        iteration, point = iteration.take_step(make_round_loss(example), prox_term, method, constraints)
        if not can_certify:
            point = point._replace(x=None, gradient=None)
        return iteration, (point, aux, recorded)

    def run_block(state: OnlineState, rows: Array) -> tuple[OnlineState, tuple[Array, Tree, Tree]]:
        examples = tree.map(lambda leaf: leaf[0], dataset.take_rows(rows))  # drops the shard axis

        def get_round_loss(index: Array) -> BatchLoss:
            return make_round_loss(tree.map(lambda leaf: leaf[index], examples))

        iteration = state.iteration.initialize_method(get_round_loss, len(rows), prox_term, method, constraints)
        iteration, (points, aux, recorded) = control_flow.scan(run_round, iteration, examples, len(rows))
        loss_sums = tree.add_compensated(*state.loss_sums, jnp.stack([points.value.sum(), points.penalty.sum()]))
        state = state._replace(iteration=iteration, loss_sums=loss_sums)
        if can_certify:
            tangents = _shift_tangents(points, initial_iterate, assumptions)
            state = state._replace(minorants=state.minorants.add_tangent(tangents, initial_iterate, 1.0))
        if progress:
            report_progress(rows[-1] + 1, round_count, state.total_loss / iteration.steps, jnp.inf)
        return state, (points.value, aux, recorded)

    block_size = min(round_count, max(1, min(loss.rows_per_block, _MAX_BLOCK_ENTRIES // state.x0.size)))
    rounds_in_full_blocks = round_count // block_size * block_size
    rows = jnp.arange(round_count, dtype=jnp.int32)
    full_blocks = rows[:rounds_in_full_blocks].reshape(-1, block_size)
    state, outputs = lax.scan(jax.checkpoint(run_block, prevent_cse=False), state, full_blocks)
    outputs = tree.map(lambda leaf: leaf.reshape(rounds_in_full_blocks, *leaf.shape[2:]), outputs)
    if rounds_in_full_blocks < round_count:
        state, last_outputs = run_block(state, rows[rounds_in_full_blocks:])
        outputs = tree.map(lambda *parts: jnp.concatenate(parts), outputs, last_outputs)
    return state, outputs


def _shift_tangents(points: Point, origin: Array, assumptions: Assumptions) -> Point:
    """Returns the value and gradient at xₜ of the convex function y ↦ fₜ(y) − fₜ(xₜ) − μ/2·‖y − origin‖², for all t."""
    modulus = 0.0 if assumptions.strong_convexity is None else assumptions.strong_convexity
    displacements = points.x - origin
    values = -modulus / 2 * jnp.sum(displacements * displacements, -1)
    return Point(
        x=points.x, value=values, penalty=jnp.zeros_like(values), gradient=points.gradient - modulus * displacements
    )


def _compute_regret_bound(state: OnlineState, prox_term: ProxTerm, assumptions: Assumptions) -> Array:
    """Returns the regret against the minorants of the losses, which is an upper bound on the regret."""
    origin = state.iteration.initial_iterate
    penalty = prox_term.evaluate_penalty(origin)
    point = Point(x=origin, value=penalty, penalty=penalty, gradient=origin)  # the gradient is a placeholder
    mean_minorant = state.minorants.get_minorant(point, origin)
    if assumptions.radius is not None:
        # An iterate outside the assumed radius suggests that the radius is too small.
        distance = tree.norm(state.iteration.x - state.x0)
        assumptions = assumptions._replace(radius=jnp.maximum(assumptions.radius, _RADIUS_MARGIN * distance))
    linear_part = AffineMinorant(
        subgradient=mean_minorant.subgradient, linearization_error=0.0, error_bound=mean_minorant.error_bound
    )
    is_strongly_convex = assumptions.strong_convexity is not None
    gap = compute_certified_gap(prox_term, assumptions, point, linear_part, state.x0, is_tangent=is_strongly_convex)
    return state.minorants.total_weight * (gap + mean_minorant.linearization_error - penalty) + state.total_penalty
