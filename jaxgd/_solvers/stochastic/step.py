"""The state and the step that the stochastic and online solvers share. Each step receives a different loss.

With functional constraints c(x) ∈ S, the step is primal-dual: it updates the multipliers λ, and passes the method the
gradient of the Lagrangian, ∇f(x) + Jᵀλ, where J is the Jacobian of c.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgd._backend import jit_cache
from jaxgd._data.batch_loss import BatchLoss, ExampleLoss
from jaxgd._data.dataset import Dataset
from jaxgd._problem.problem import Point, Problem, compute_length_scale, perturb_start_point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._results.result import Result, Status
from jaxgd._solvers.checkpoint import serialization
from jaxgd._solvers.stochastic.constraints import BatchConstraints
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.methods import Context, Method
from jaxgd.transforms._multipliers import MultiplierState, record_step, update_multipliers

_PROJECTION_ULPS = 16  # projecting an already projected point may move it by this many eps, relative to its norm
_MULTIPLIER_KEY_PREFIX = "descent.duals."  # in a stored state


class StochasticState(NamedTuple):
    """The part of the stored state that stochastic and online runs have in common."""

    x: Array
    initial_iterate: Array
    method_state: Tree
    steps: Array
    multiplier_state: Tree  # a MultiplierState; None, and so not stored, if there are no functional constraints

    @classmethod
    def create_initial(
        cls, x0: Array, prox_term: ProxTerm, method: Method, constraints: BatchConstraints | None
    ) -> "StochasticState":
        x = prox_term.project(x0)
        return cls(
            x=x,
            initial_iterate=x,
            method_state=method.init(x),
            steps=jnp.zeros((), jnp.int32),
            multiplier_state=None if constraints is None else constraints.initial_state,
        )

    def project_iterate(self, prox_term: ProxTerm) -> "StochasticState":
        """Projects a restored iterate, in case the set has changed. One that is feasible up to rounding is kept."""
        projection = prox_term.project(self.x)
        is_feasible = tree.norm(projection - self.x) <= _PROJECTION_ULPS * tree.get_eps(self.x) * tree.norm(self.x)
        return self._replace(x=jnp.where(is_feasible, self.x, projection))

    def initialize_method(
        self,
        get_batch_loss: Callable[[Array], BatchLoss],
        step_count: Array | int,
        prox_term: ProxTerm,
        method: Method,
        constraints: BatchConstraints | None,
    ) -> "StochasticState":
        """Runs the method's data-dependent initialisation on the losses of the next `step_count` steps."""

        def get_problem(index: Array) -> Problem:
            loss = get_batch_loss(index)
            problem = Problem(loss, prox_term)
            if constraints is None:
                return problem
            constraint_gradient, _ = self._update_multipliers(constraints, loss, problem.evaluate(self.x))
            return _make_linearized_lagrangian(problem, constraint_gradient, self.x)

        return self._replace(method_state=method.prime(self.method_state, get_problem, step_count, self.x))

    def take_step(
        self, loss: BatchLoss, prox_term: ProxTerm, method: Method, constraints: BatchConstraints | None
    ) -> tuple["StochasticState", Point]:
        """Returns the next state, and the evaluation of `loss` at the current iterate, without multiplier terms."""
        if loss.sgd_step is not None and prox_term.is_unconstrained and constraints is None:
            step_size = method.plain_size(self.steps, self.x)
            if step_size is not None:
                x, value = loss.sgd_step(self.x, step_size)
                return self._replace(x=x, steps=self.steps + 1), Point.create_unevaluated(self.x)._replace(value=value)

        problem = Problem(loss, prox_term)
        point = problem.evaluate(self.x)
        lagrangian_point = point
        multiplier_state = None
        if constraints is not None:
            constraint_gradient, multiplier_state = self._update_multipliers(constraints, loss, point)
            problem = _make_linearized_lagrangian(problem, constraint_gradient, self.x)
            lagrangian_point = point._replace(gradient=point.gradient + constraint_gradient)

        context = Context(problem, self.steps, self.initial_iterate, primed=True)
        step = method.step(self.method_state, lagrangian_point, context)
        if multiplier_state is not None:
            gradient_norm = _compute_gradient_mapping_norm(lax.stop_gradient(lagrangian_point), prox_term)
            multiplier_state = record_step(multiplier_state, gradient_norm, tree.norm(step.x - self.x))
        next_state = self._replace(
            x=step.x, method_state=step.state, steps=self.steps + 1, multiplier_state=multiplier_state
        )
        return next_state, point

    def add_constraint_results(
        self, result: Result, constraints: BatchConstraints | None, violation: Array | None = None
    ) -> Result:
        """Adds the multipliers and `violation` to `result`. The default violation is that of the recent steps."""
        if constraints is None:
            return result
        if violation is None:
            violation = constraints.measure_violation(self.multiplier_state, self.x).largest
        return dataclasses.replace(result, multipliers=self.multiplier_state.multipliers, violation=violation)

    def get_status(self, x0: Array, *values: Array | None) -> Array:
        """Returns OUT_OF_STEPS if the iterate, the multipliers and `values` are finite, and otherwise the failure."""
        is_set_empty = tree.all_finite(x0) & ~tree.all_finite(self.initial_iterate)
        failure = jnp.where(is_set_empty, Status.INFEASIBLE, Status.NOT_FINITE)
        is_finite = tree.all_finite((self.x, self.multiplier_state, values))
        return jnp.where(is_finite, Status.OUT_OF_STEPS, failure).astype(jnp.int32)

    def _update_multipliers(
        self, constraints: BatchConstraints, loss: BatchLoss, point: Point
    ) -> tuple[Array, MultiplierState]:
        """Returns Jᵀλ on the batch of `loss`, and the new multiplier state."""
        maps = constraints.bind_batch(loss.batch)
        return update_multipliers(constraints.targets, self.multiplier_state, maps, self.x, point.gradient)


def _make_linearized_lagrangian(problem: Problem, constraint_gradient: Array, center: Array) -> Problem:
    """Returns the problem with the objective f(x) + (Jᵀλ)·(x − center)."""
    return problem._replace(objective=lambda x: problem.objective(x) + tree.dot(constraint_gradient, x - center))


def _compute_gradient_mapping_norm(point: Point, prox_term: ProxTerm) -> Array:
    """Returns ‖prox(x − t∇f(x)) − x‖ / t for a small t: the gradient that the set and the penalty do not cancel."""
    x = point.x
    gradient_norm = tree.norm(point.gradient)
    if prox_term.is_unconstrained:
        return gradient_norm
    t = tree.get_eps(x) ** (1 / 3) * compute_length_scale(x, x) / jnp.where(gradient_norm > 0, gradient_norm, 1)
    return tree.norm(prox_term.prox(x - t * point.gradient, t) - x) / t


def restore_state(stored_state: dict[str, Array], initial_state: Tree) -> Tree:
    """Unpacks `stored_state` into the structure of `initial_state`, which supplies any missing multipliers."""
    initial_entries = serialization.pack_state(initial_state)
    defaults = {key: leaf for key, leaf in initial_entries.items() if key.startswith(_MULTIPLIER_KEY_PREFIX)}
    return serialization.unpack_state(defaults | stored_state, initial_state)


def perturb_nonsmooth_start(loss: ExampleLoss, dataset: Dataset, prox_term: ProxTerm, x0: Tree) -> Tree:
    """Returns `x0`, or a nearby point if the first example's loss is finite at `x0` but its gradient is not."""
    if loss.objective.function.is_known_smooth:
        return x0
    return _perturb_if_gradient_not_finite(loss, dataset.take_rows(np.zeros(1, np.int32)), prox_term, x0)


@jit_cache.jit
def _perturb_if_gradient_not_finite(loss: ExampleLoss, batch: Tree, prox_term: ProxTerm, x0: Tree) -> Tree:
    def compute_loss(x: Array) -> Array:
        return loss.compute_mean(x, batch, None, jax.random.key(0))

    x = prox_term.layout.flatten(x0)
    value, gradient = jax.value_and_grad(compute_loss)(prox_term.project(x))
    needs_perturbation = jnp.isfinite(value) & ~tree.all_finite(gradient)
    return prox_term.layout.unflatten_and_cast(jnp.where(needs_perturbation, perturb_start_point(x), x))


@jax.jit
def _make_default_key_data() -> Array:
    return jax.random.key_data(jax.random.key(0))


def get_key_data(key: Array | int) -> Array:
    """Returns the raw data of a random key or a seed. Not every checkpoint format can store a typed key."""
    if isinstance(key, numbers.Integral):
        key = jax.random.key(int(key))
    try:
        key_data = jax.random.key_data(key)
    except (TypeError, AttributeError) as error:
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.") from error
    if key_data.ndim != 1:
        raise ValueError(f"key must be a single key, but has shape {key_data.shape[:-1]}. For several, use jax.vmap.")
    default_shape = _make_default_key_data.eval_shape().shape
    if key_data.shape == default_shape:
        return key_data
    # The data is later wrapped as a key of the default PRNG implementation, so it must have that shape.
    return jax.random.bits(key, default_shape, jnp.uint32)
