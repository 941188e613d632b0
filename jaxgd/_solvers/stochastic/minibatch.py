"""Minibatch steps with iterate averaging, for any method that does not need exact gradients.

The average is a polynomial-decay average with exponent η. When it contains k iterates, the next iterate x updates it as

    average += (η + 1) / (k + η + 1) · (x − average).

η = 0 gives the uniform (Polyak-Ruppert) average, and a larger η gives later iterates more weight.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgd._certificate.minorant import AffineMinorant, Assumptions, compute_certified_gap
from jaxgd._data import epoch
from jaxgd._data.batch_loss import BatchLoss, ExampleLoss
from jaxgd._data.dataset import Dataset
from jaxgd._data.sampler import BatchSampler
from jaxgd._problem.problem import Point
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._results.result import History, Result, Status
from jaxgd._solvers.checkpoint import serialization
from jaxgd._solvers.checkpoint.checksum import UNKNOWN_CHECKSUM, compute_checksums
from jaxgd._solvers.checkpoint.entries import STRICT_CHECKSUM_KEY
from jaxgd._solvers.options import SolverOptions
from jaxgd._solvers.stochastic.constraints import BatchConstraints, Violation
from jaxgd._solvers.stochastic.step import StochasticState, restore_state
from jaxgd._utils import tree
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.methods import Method

_RADIUS_MARGIN = 1.02  # the status is RADIUS_EXCEEDED if the solution is farther from x0 than this times `radius`


class MinibatchState(NamedTuple):
    inner: StochasticState
    average: Array | None
    loss_sum: Array  # of the batch losses in the current epoch
    x0: Array
    key_data: Array
    epoch: Array
    step_in_epoch: Array
    averaged_count: Array  # the number of iterates in `average`
    checksum: ArrayLike  # the coarse checksum of the problem
    strict_checksum: ArrayLike

    @property
    def solution(self) -> Array:
        return self.inner.x if self.average is None else self.average

    def make_epoch_key(self) -> Array:
        return jax.random.fold_in(jax.random.wrap_key_data(self.key_data), self.epoch)

    def compute_mean_batch_loss(self) -> Array:
        return self.loss_sum / self.step_in_epoch

    def start_next_epoch(self) -> "MinibatchState":
        return self._replace(
            loss_sum=jnp.zeros_like(self.loss_sum),
            epoch=self.epoch + 1,
            step_in_epoch=jnp.zeros_like(self.step_in_epoch),
        )


class MinibatchCarry(NamedTuple):
    """The part of a MinibatchState that the loop over batches needs."""

    inner: StochasticState
    average: Array | None
    loss_sum: Array
    averaging_start_step: Array


class MinibatchSolver(Node):
    """A method and the problem that it solves, without the data.

    `averaging_exponent` is η, or None to return the last iterate. `loss_sum` is updated only if `tracks_loss`.
    """

    static = ("averaging_exponent", "tracks_loss")

    def __init__(
        self,
        loss: ExampleLoss,
        prox_term: ProxTerm,
        constraints: BatchConstraints | None,
        method: Method,
        assumptions: Assumptions,
        averaging_exponent: int | None,
        tracks_loss: bool,
    ) -> None:
        self.loss = loss
        self.prox_term = prox_term
        self.averaging_exponent = averaging_exponent
        self.tracks_loss = tracks_loss
        self.constraints = constraints
        self.method = method
        self.assumptions = assumptions

    @property
    def can_certify(self) -> bool:
        return self.assumptions.can_certify(self.prox_term) and not self.loss.takes_key

    def initialize_state(
        self, x0: Tree, key_data: Array, stored_state: dict[str, Array] | None, data: Tree
    ) -> MinibatchState:
        """Creates the initial state, or restores `stored_state`.

        `data` is used only in the checksum. It is None for a stream, whose later batches are not a change of problem.
        """
        x0 = self.prox_term.layout.flatten(x0)
        zero = jnp.zeros((), jnp.int32)
        inner = StochasticState.create_initial(x0, self.prox_term, self._cast_method(x0), self.constraints)
        constraint_terms = None if self.constraints is None else (self.constraints.maps, self.constraints.targets)
        checksums = compute_checksums(self.loss, self.prox_term, data, constraint_terms)
        initial_state = MinibatchState(
            inner=inner,
            average=None if self.averaging_exponent is None else inner.x,
            loss_sum=jnp.zeros((), x0.dtype),
            x0=x0,
            key_data=key_data,
            epoch=zero,
            step_in_epoch=zero,
            averaged_count=zero,
            checksum=checksums.coarse,
            strict_checksum=checksums.strict,
        )
        if stored_state is None:
            return initial_state
        stored_state = {STRICT_CHECKSUM_KEY: checksums.strict} | stored_state  # release 0.4.0 did not store it
        return self._resume_or_warm_start(restore_state(stored_state, initial_state), initial_state)

    def _resume_or_warm_start(self, restored: MinibatchState, initial: MinibatchState) -> MinibatchState:
        """Resumes exactly if the problem is unchanged. Otherwise starts a new epoch and a new average."""
        inner = restored.inner.project_iterate(self.prox_term)
        checksum_matches = (restored.checksum == initial.checksum) | (restored.checksum == UNKNOWN_CHECKSUM)
        checksum_matches &= restored.strict_checksum == initial.strict_checksum
        is_unchanged = checksum_matches & jnp.all(inner.x == restored.inner.x)
        warm_start = restored.start_next_epoch()._replace(
            average=None if restored.average is None else inner.x,
            averaged_count=initial.averaged_count,
            x0=initial.x0,
        )
        if self.constraints is not None:
            # The multipliers remain a good start, but the controller's scale estimates may be those of another map.
            initial_controller = self.constraints.initial_state.controller
            controller = tree.where(is_unchanged, inner.multiplier_state.controller, initial_controller)
            inner = inner._replace(multiplier_state=inner.multiplier_state._replace(controller=controller))
        state = tree.where(is_unchanged, restored, warm_start)
        return state._replace(inner=inner, checksum=initial.checksum, strict_checksum=initial.strict_checksum)

    def run_block(
        self, state: MinibatchState, batches: Tree, weights: Array | None, step_count: Array | int | None
    ) -> MinibatchState:
        """Takes one step for each of the first `step_count` batches, or for every batch if `step_count` is None."""
        stepper = epoch.BatchStepper(step=self._take_step, begin_block=self._begin_block)
        carry = _make_carry(state)
        key = state.make_epoch_key()
        carry = epoch.run_block(stepper, carry, self.loss, batches, weights, key, state.step_in_epoch, step_count)
        return _update_from_carry(state, carry)

    def run_epoch(self, state: MinibatchState, dataset: Dataset, sampler: BatchSampler, stop: Array) -> MinibatchState:
        """Continues the current epoch until `step_in_epoch` equals `stop`."""
        stepper = epoch.BatchStepper(step=self._take_step, begin_block=self._begin_block)
        carry = _make_carry(state)
        key = state.make_epoch_key()
        carry = epoch.run_epoch(stepper, carry, self.loss, dataset, sampler, key, state.step_in_epoch, stop)
        return _update_from_carry(state, carry)

    def _cast_method(self, x: Array) -> Method:
        return tree.cast_floats(self.method, x.dtype)

    def _begin_block(
        self, carry: MinibatchCarry, get_batch_loss: Callable[[Array], BatchLoss], step_count: Array | int
    ) -> MinibatchCarry:
        method = self._cast_method(carry.inner.x)
        inner = carry.inner.initialize_method(get_batch_loss, step_count, self.prox_term, method, self.constraints)
        return carry._replace(inner=inner)

    def _take_step(self, carry: MinibatchCarry, loss: BatchLoss) -> MinibatchCarry:
        inner = carry.inner
        average = carry.average
        eta = self.averaging_exponent
        if eta is not None and average is not None:
            k = (inner.steps - carry.averaging_start_step).astype(average.dtype)
            average += (eta + 1) / (k + eta + 1) * (inner.x - average)
        inner, point = inner.take_step(loss, self.prox_term, self._cast_method(inner.x), self.constraints)
        loss_sum = carry.loss_sum + point.value if self.tracks_loss else carry.loss_sum
        return carry._replace(inner=inner, average=average, loss_sum=loss_sum)

    def compute_gap(self, state: MinibatchState, point: Point, violation: Violation | None) -> Array:
        """Returns the certified gap at `point`, or infinity if `violation` exceeds `max_violation`.

        The bound is on the optimum without the functional constraints, which is no higher than the constrained one.
        """
        assumptions = tree.cast_floats(self.assumptions, point.x.dtype)
        tangent = AffineMinorant(point.gradient)
        gap = compute_certified_gap(self.prox_term, assumptions, point, tangent, state.x0, is_tangent=True)
        gap = jnp.maximum(gap, 0)
        if self.constraints is None or violation is None:
            return gap
        return jnp.where(violation.largest <= self.constraints.max_violation, gap, jnp.inf)

    def make_result(
        self,
        state: MinibatchState,
        value: Array,
        gap: Array,
        options: SolverOptions,
        history: History | None,
        aux: Tree = None,
        violation: Violation | None = None,
    ) -> Result:
        largest_violation = None if violation is None else violation.largest
        status = state.inner.get_status(state.x0, value, largest_violation)
        is_finite = status == Status.OUT_OF_STEPS
        if options.max_gap is not None:
            status = jnp.where(is_finite & (gap <= options.max_gap), jnp.int32(Status.CONVERGED), status)
        if self.can_certify and self.assumptions.radius is not None:
            exceeds_radius = tree.norm(state.solution - state.x0) > _RADIUS_MARGIN * self.assumptions.radius
            status = jnp.where(is_finite & exceeds_radius, jnp.int32(Status.RADIUS_EXCEEDED), status)
        gap = jnp.where(status <= Status.STALLED, gap, jnp.inf)
        result = Result(
            x=self.prox_term.layout.unflatten_and_cast(state.solution),
            value=value,
            gap=gap,
            status=status,
            steps=state.inner.steps,
            evaluations=state.inner.steps,
            aux=aux,
            history=history,
            state=serialization.pack_state(state),
        )
        return state.inner.add_constraint_results(result, self.constraints, largest_violation)


def _make_carry(state: MinibatchState) -> MinibatchCarry:
    return MinibatchCarry(
        inner=state.inner,
        average=state.average,
        loss_sum=state.loss_sum,
        averaging_start_step=state.inner.steps - state.averaged_count,
    )


def _update_from_carry(state: MinibatchState, carry: MinibatchCarry) -> MinibatchState:
    steps_taken = carry.inner.steps - state.inner.steps
    return state._replace(
        inner=carry.inner,
        average=carry.average,
        loss_sum=carry.loss_sum,
        step_in_epoch=state.step_in_epoch + steps_taken,
        averaged_count=state.averaged_count + steps_taken,
    )
