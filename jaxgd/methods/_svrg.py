"""Proximal SVRG (stochastic variance-reduced gradient), with heavy-ball momentum and an adaptive step size.

One step of the method is an epoch. With the anchor z at the last accepted point, each batch B updates

    x ← prox(x + β(x − x_previous) − ηD²(∇f(z) + y)),    y = ∇f_B(x) − ∇f_B(z)

D is an optional diagonal scaling. η follows the short Barzilai-Borwein step |(x − z)ᵀy|/‖Dy‖², with both terms averaged
over recent batches.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import control_flow
from jaxgd._data.batch_loss import MeanLoss
from jaxgd._data.epoch import BatchStepper, run_epoch
from jaxgd._data.sampler import BatchSampler
from jaxgd._problem.problem import Point, Problem, Smoothness, compute_length_scale, estimate_rounding_error
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.methods._base import Context, Method, Step, StepInfo, Traits
from jaxgd.methods._preconditioner import compute_diagonal_scaling

_MOMENTUM = 0.5  # β
_STEP_SIZE_FRACTION = 0.4  # of the Barzilai-Borwein step
_SUM_DECAY = 0.95  # of that step's two running sums, per batch
_MAX_STEP_SIZE_GROWTH = 1.1  # per batch
# The length of a step relative to the length scale: at the start, and at most while no curvature has been observed.
_INITIAL_RELATIVE_STEP = 1e-3
_MAX_RELATIVE_STEP = 1e3
# The backtracking factor is multiplied by the first after a rejected epoch, and otherwise divided by the second.
_BACKTRACKING_GROWTH = 2
_BACKTRACKING_DECAY = 1.2
_MAX_EXTRAPOLATION = 2  # times the last epoch's displacement

_MAX_SCALED_VARIABLES = 2**14  # for which D is estimated
_SCALING_SAMPLE_SIZE = 256  # examples on each shard
_MIN_VARYING_FRACTION = 1 / 8  # of the examples: a feature whose gradient varies in fewer is rare, not small
_MIN_SCALING_RATIO = 16  # below this, D is the identity


class SVRGState(NamedTuple):
    step_size: Array  # at the end of the last epoch
    backtracking_factor: Array  # divides the step size; at least 1
    scaling: Array  # D
    has_anchor: Array  # a point has been accepted, so `travel` is to run an epoch


class _SVRGCarry(NamedTuple):
    x: Array
    previous_x: Array
    step_size: Array
    y_dot_y_sum: Array  # in both sums, y is divided by the gradient scale
    s_dot_y_sum: Array


class svrg(Method):
    """Stochastic variance-reduced gradient, for `minimize_stochastic`.

    Each epoch evaluates the full gradient at its anchor z, and a batch B then steps along ∇f_B(x) − ∇f_B(z) + ∇f(z),
    whose variance vanishes at the optimum. The step size is estimated from the curvature of the batches. An epoch that
    increases the objective is rejected, and repeated with a smaller step size.

    Raises:
        ValueError: From the solver, unless it is `minimize_stochastic` with arrays in memory, a loss without a key, and
            no `subject_to`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxgd
        >>> options = {"key": jax.random.key(0), "method": jaxgd.methods.svrg(), "tol": 0.0}
        >>> print(f"{jaxgd.minimize_stochastic(lambda x, y: (x - y) ** 2, 0.0, jnp.arange(33.0), **options).x:.1f}")
        16.0

    References:
        Johnson and Zhang, "Accelerating stochastic gradient descent using predictive variance reduction", NIPS, 2013.
    """

    static = ("sampler", "uses_scaling")
    traits = Traits(is_adaptive=True)

    def __init__(self) -> None:
        self.sampler: BatchSampler | None = None
        self.uses_scaling = False

    def prepare(self, problem: Problem) -> Method:
        if self.sampler is None or not isinstance(problem.objective, MeanLoss):
            raise ValueError("svrg is for minimize_stochastic only, with in-memory data and a loss that takes no key.")
        geometry = problem.geometry
        loss = problem.objective.loss.objective.function
        supports_scaling = geometry.is_entrywise and geometry.layout.size <= _MAX_SCALED_VARIABLES
        return self._replace(uses_scaling=supports_scaling and problem.classify_smoothness(loss) != Smoothness.UNKNOWN)

    def with_sampler(self, sampler: BatchSampler) -> "svrg":
        return self._replace(sampler=sampler)

    def idle_limit(self, size: int, steps: Array) -> int:
        return 8  # epochs, in which backtracking can reduce the step size 256-fold

    def init(self, x: Array) -> SVRGState:
        zero = jnp.zeros((), x.dtype)
        return SVRGState(
            step_size=zero, backtracking_factor=zero + 1, scaling=jnp.ones_like(x), has_anchor=jnp.array(False)
        )

    def travel(self, state: SVRGState, x: Array, context: Context) -> tuple[Array, SVRGState]:
        """Runs one epoch from `x`, and returns its last iterate as the trial point."""
        assert self.sampler is not None
        anchor = context.point
        scaling = state.scaling if self.uses_scaling else 1.0
        length_scale, gradient_scale = _compute_scales(anchor, scaling, context)

        def compute_secant_terms(y: Array, x: Array, anchor_x: Array, scaling: Array) -> tuple[Array, Array]:
            return (y * scaling / gradient_scale) ** 2, y / gradient_scale * (x - anchor_x)

        def take_batch_step(carry: _SVRGCarry, batch_loss: Callable[[Array], Array]) -> _SVRGCarry:
            x = carry.x
            y = jax.grad(batch_loss)(x) - jax.grad(batch_loss)(anchor.x)
            y_dot_y, s_dot_y = tree.sum_terms_fused(compute_secant_terms, y, x, anchor.x, jnp.asarray(scaling, x.dtype))
            y_dot_y_sum = _SUM_DECAY * carry.y_dot_y_sum + y_dot_y
            s_dot_y_sum = _SUM_DECAY * carry.s_dot_y_sum + abs(s_dot_y)
            # Both are tested, since at the anchor a fused multiply-add can leave y nonzero although s is 0.
            has_curvature = (y_dot_y_sum > 0) & (s_dot_y_sum > 0)
            secant_step = _STEP_SIZE_FRACTION * s_dot_y_sum / y_dot_y_sum / state.backtracking_factor
            max_step_size = jnp.where(has_curvature, secant_step, _MAX_RELATIVE_STEP * length_scale) / gradient_scale
            step_size = jnp.fmin(_MAX_STEP_SIZE_GROWTH * carry.step_size, max_step_size)
            unprojected = x + _MOMENTUM * (x - carry.previous_x) - step_size * scaling**2 * (anchor.gradient + y)
            return _SVRGCarry(
                x=context.geometry.prox(unprojected, step_size * scaling**2),
                previous_x=x,
                step_size=step_size,
                y_dot_y_sum=y_dot_y_sum,
                s_dot_y_sum=s_dot_y_sum,
            )

        objective: MeanLoss = context.problem.objective
        key = jax.random.fold_in(objective.key, context.steps - 1)
        batch_count = state.has_anchor * self.sampler.steps
        initial = _SVRGCarry(
            x=x,
            previous_x=x,
            step_size=state.step_size,
            y_dot_y_sum=0 * state.step_size,
            s_dot_y_sum=0 * state.step_size,
        )
        stepper = BatchStepper(take_batch_step)
        final = run_epoch(stepper, initial, objective.loss, objective.dataset, self.sampler, key, stop=batch_count)
        return final.x, state._replace(step_size=final.step_size)

    def step(self, state: SVRGState, trial: Point, context: Context) -> Step:
        """Accepts or rejects the last epoch, and chooses the start and the step size of the next."""
        assert self.sampler is not None
        current = context.point
        secant = context.secant
        is_first = context.is_first_step
        rounding_error = estimate_rounding_error(current.value, secant.value_sensitivity)
        is_finite = jnp.isfinite(trial.value + secant.gradient_l1_norm)
        accepted = is_finite & (is_first | (trial.value <= current.value + rounding_error))
        anchor = tree.where(accepted, trial, current)
        backtracking_factor = jnp.where(
            accepted,
            jnp.maximum(1, state.backtracking_factor / _BACKTRACKING_DECAY),
            _BACKTRACKING_GROWTH * state.backtracking_factor,
        )

        scaling: ArrayLike = 1.0
        if self.uses_scaling:
            scaling = control_flow.cond_any(
                is_first, lambda _: _estimate_scaling(context.problem, trial.x), state.scaling
            )
        length_scale, gradient_scale = _compute_scales(anchor, scaling, context)
        last_step_size = jnp.where(~is_first & (state.step_size > 0), state.step_size, jnp.nan)
        initial_step_size = _INITIAL_RELATIVE_STEP * length_scale / gradient_scale / backtracking_factor
        keeps_step_size = accepted & (last_step_size > 0)
        step_size = jnp.where(keeps_step_size, last_step_size, jnp.fmin(last_step_size, initial_step_size))

        # If the quadratic along the last epoch's displacement is still decreasing, extrapolate to its minimiser.
        derivative = secant.directional_derivative + (trial.penalty - current.penalty)
        extrapolation = -(derivative + secant.s_dot_y) / secant.s_dot_y
        extrapolates = accepted & ~is_first & (extrapolation > 0)
        extrapolation = jnp.where(extrapolates, jnp.minimum(extrapolation, _MAX_EXTRAPOLATION), 0)
        x = context.geometry.project(anchor.x + jnp.where(extrapolation > 0, extrapolation * (trial.x - current.x), 0))

        # An epoch achieves a large fraction of the remaining decrease, so its own decrease is an estimate of that.
        max_decrease = 4 * abs(secant.s_dot_y) + jnp.maximum(-derivative - rounding_error, 0)
        info = StepInfo(
            accepted=accepted,
            predicted_decrease=jnp.where(accepted & ~is_first, jnp.minimum(abs(derivative), max_decrease), jnp.inf),
            curvature_scale=jnp.fmax(secant.curvature, 0) * secant.x_l1_norm / x.size * secant.x_l1_norm,
            # In batch gradients: two for each batch step, and the full gradient, of which the solver counts one.
            evaluations=state.has_anchor * 2 * self.sampler.steps + self.sampler.steps - 1,
        )
        state = SVRGState(
            step_size=step_size,
            backtracking_factor=backtracking_factor,
            scaling=jnp.broadcast_to(scaling, x.shape).astype(x.dtype),
            has_anchor=anchor.value < jnp.inf,
        )
        return Step(x=x, state=state, report=info)


def _compute_scales(anchor: Point, scaling: ArrayLike, context: Context) -> tuple[Array, Array]:
    """Returns a typical length and a typical gradient norm, both positive, in the variables x/scaling."""
    gradient_norm = tree.norm(anchor.gradient * scaling)
    length_scale = compute_length_scale(anchor.x / scaling, context.origin / scaling)
    return length_scale, jnp.where(gradient_norm > 0, gradient_norm, 1)


def _estimate_scaling(problem: Problem, x: Array) -> Array:
    """Estimates D as the inverse range of each gradient entry over a sample, or as 1 unless the ranges differ widely.

    The Hessian's diagonal caps each entry, since the range misses terms that all examples share, such as a ridge
    penalty, and terms that occur only outside the sample.
    """
    objective: MeanLoss = problem.objective
    row_count = objective.dataset.rows_per_shard
    sample_size = min(row_count, _SCALING_SAMPLE_SIZE)
    sample = objective.dataset.take_rows(jnp.arange(sample_size) * (row_count // sample_size))

    def compute_example_gradient(example: Tree) -> Array:
        return jax.grad(objective.loss.objective)(x, example, None)

    gradients = jax.vmap(jax.vmap(compute_example_gradient))(sample)  # [shard, example, variable]
    references = jnp.moveaxis(gradients[:, :3, None], 1, 0)  # the first three examples of each shard
    differs = abs(gradients - references) > 64 * tree.get_eps(x) * abs(gradients)
    varying_fraction = jnp.mean(jnp.min(jnp.mean(differs, 2, x.dtype), 0), 0)
    ranges = jnp.ptp(gradients, (0, 1))
    scaling = jnp.max(ranges) / jnp.where(varying_fraction > _MIN_VARYING_FRACTION, ranges, jnp.max(ranges))

    def cap_by_curvature(_: Array) -> Array:
        hessian_scaling, _ = compute_diagonal_scaling(problem.make_hessian_product(x), x)
        return jnp.minimum(scaling, hessian_scaling)

    is_badly_scaled = jnp.isfinite(scaling).all() & (scaling.max() > _MIN_SCALING_RATIO)
    return control_flow.cond_any(is_badly_scaled, cap_by_curvature, jnp.ones_like(x))
