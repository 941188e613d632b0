"""`minimize_online` and `regret`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxgd._api.constraint_validation import validate_start_and_constraint
from jaxgd._api.minimize import minimize
from jaxgd._api.optax_method import MethodLike, prepare_method
from jaxgd._backend import sharding
from jaxgd._certificate.minorant import Assumptions
from jaxgd._data.batch_loss import ExampleLoss, MeanLoss
from jaxgd._data.dataset import Dataset, is_stream
from jaxgd._problem.problem import Problem
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._results.result import Result
from jaxgd._solvers.checkpoint.serialization import validate_and_migrate
from jaxgd._solvers.diagnostics import finalize_result
from jaxgd._solvers.options import make_recorder
from jaxgd._solvers.stochastic.constraints import make_batch_constraints
from jaxgd._solvers.stochastic.online import OnlineProblem, run_rounds
from jaxgd._solvers.stochastic.step import perturb_nonsmooth_start
from jaxgd._utils import input_conversion, tree, validation
from jaxgd._utils.tree import Tree


@sharding.wrap_public_solver
def minimize_online(
    loss: Callable[..., Any],
    x0: Tree,
    rounds: Tree | Iterable[Tree],
    *,
    args: tuple[Any, ...] = (),
    constraint: Tree = None,
    penalty: Tree = None,
    subject_to: Tree = None,
    method: MethodLike | None = None,
    convex: bool = False,
    radius: ArrayLike | None = None,
    strong_convexity: ArrayLike | None = None,
    max_gap: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    has_aux: bool = False,
    history: bool | int = False,
    record: Callable[[Tree], Tree] | None = None,
    progress: bool | None = None,
    state: dict[str, Array] | None = None,
) -> Result:
    """Runs online convex optimisation: each round incurs `loss(x, round, *args)` at the current x, then takes a step.

    In the result, `x` is the iterate for the next round, `losses` and `aux` have an entry for each round of this call,
    and `value` is the mean loss over all rounds so far.

    Args:
        loss: The loss of one round.
        x0: The initial point: an array or a pytree of arrays. It is projected onto `constraint` first.
        rounds: A pytree of arrays with a leading axis of rounds, or an iterable of such pytrees.
        args: Further arguments of `loss`.
        constraint: A set, a pytree of sets, or a projection function.
        penalty: One of `jaxgd.penalties`, or a pytree or a sum of them. It is added to the loss of every round.
        subject_to: A general constraint `S.of(map, *args)`, or a pytree of them, on the mean of `map(x, round, *args)`
            over the rounds. The result's `violation` is measured over about the last eighth of the rounds.
        method: By default `strongly_convex_gd` if `strong_convexity` is given, and otherwise `adaptive_gd`.
        convex: Declares that each loss and the constraint are convex. `regret_bound` is then a certified bound on the
            total loss minus that of the best fixed point, if the set is bounded or `radius` or `strong_convexity` is
            given.
        radius: A bound on the distance from `x0` to the best fixed point.
        strong_convexity: The strong convexity modulus of each loss.
        max_gap: Must be None, because an online run has no termination test.
        tol: Must be None or 0, for the same reason.
        max_steps: The maximum number of rounds in this call.
        has_aux: Whether `loss` returns (value, aux).
        history: True to record every round, or an integer k to record every k-th.
        record: A function of x, whose value at each history entry is stored in `history.recorded`.
        progress: Whether to show a progress bar. By default one appears after two seconds of an eager call, if tqdm
            detects a terminal or a notebook.
        state: The `state` of an earlier result. Rounds split over several calls give the same result as in one call.

    Raises:
        TypeError: If `method` or a general constraint has the wrong type.
        ValueError: If `rounds` is empty or malformed, `loss` takes a key, or `max_gap` or `tol` is given.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> costs = jnp.tile(jnp.array([1.0, 0.0]), (50, 1))
        >>> result = jaxgd.minimize_online(jnp.dot, jnp.zeros(2), costs, constraint=jaxgd.sets.Simplex(), convex=True)
        >>> print(f"{result.x[1]:.3f} {result.losses.sum():.3f} {result.regret_bound:.3f}")
        1.000 0.500 0.500

    References:
        Orabona, "A modern introduction to online learning", arXiv:1912.13213, 2025 edition, Algorithm 2.1.
    """
    if max_gap is not None or (tol is not None and tol != 0):
        raise ValueError(
            f"minimize_online has no termination test, so it takes no max_gap or tol, but got {max_gap=} and {tol=}. "
            "See result.regret_bound."
        )
    x0 = validate_start_and_constraint(x0, constraint)
    state = validate_and_migrate(state)
    prox_term = ProxTerm(x0, constraint, penalty)
    assumptions = Assumptions(prox_term, convex, radius, strong_convexity)
    recorder = None if record is None else make_recorder(record, prox_term.layout)
    max_rounds = None if max_steps is None else validation.check_count(max_steps, "max_steps")
    history_interval = validation.check_count(int(history or record is not None), "history", 0)

    datasets = _iterate_datasets(rounds)
    first_dataset = next(datasets, None)
    if first_dataset is None:
        raise ValueError("rounds is empty.")
    args = input_conversion.wrap_args(args)
    round_loss = ExampleLoss(loss, x0, first_dataset.get_example_shapes(), args, has_aux)
    if round_loss.takes_key:
        raise ValueError("loss takes a key, but minimize_online passes none. Put a key for each round in rounds.")
    if method is not None:
        method = prepare_method(method, Problem(MeanLoss(round_loss, first_dataset), prox_term), exact_gradients=False)
    constraints = make_batch_constraints(subject_to, x0, first_dataset)
    if state is None:
        x0 = perturb_nonsmooth_start(round_loss, first_dataset, prox_term, x0)

    problem = OnlineProblem(
        loss=round_loss, prox_term=prox_term, constraints=constraints, method=method, assumptions=assumptions
    )
    result = run_rounds(
        problem,
        itertools.chain([first_dataset], datasets),
        x0,
        state,
        recorder=recorder,
        max_rounds=max_rounds,
        history_interval=history_interval,
        progress=bool(progress),
    )
    terms = {"constraint": prox_term.constraint, "penalty": prox_term.penalty}
    return finalize_result(dataclasses.replace(result, terms=terms), True)  # OUT_OF_STEPS is expected: no warning


def _iterate_datasets(rounds: Tree | Iterable[Tree]) -> Iterator[Dataset]:
    """Yields each pytree of `rounds` as a dataset with a single shard, because rounds must be read in order."""
    for part in rounds if is_stream(rounds) else [rounds]:
        dataset = Dataset(part, "rounds")
        yield dataset._replace(rows_per_shard=dataset.row_count, shard_count=1)


@sharding.wrap_public_solver
def regret(
    loss: Callable[..., Any], result: Result, rounds: Tree, *, args: tuple[Any, ...] = (), **options: Any
) -> Array:
    """Computes Σ fₜ(xₜ) − min Σ fₜ(x): the total loss of an online run minus that of the best fixed point.

    It finds that point with `minimize`, under the run's constraint and penalty, so the losses should be convex. The
    point need not satisfy the run's general constraints.

    Args:
        loss: The loss that the run used.
        result: The result of `minimize_online`.
        rounds: All the rounds of the run, as one pytree of arrays.
        args: Further arguments of `loss`.
        **options: Passed to `minimize`.

    Raises:
        ValueError: If the number of rounds differs from `result.steps`.

    Examples:
        >>> import jax.numpy as jnp, jaxgd
        >>> costs = jnp.tile(jnp.array([1.0, 0.0]), (50, 1))
        >>> result = jaxgd.minimize_online(jnp.dot, jnp.zeros(2), costs, constraint=jaxgd.sets.Simplex(), convex=True)
        >>> print(f"{jaxgd.regret(jnp.dot, result, costs):.3f}")
        0.500
    """
    dataset = Dataset(rounds, "rounds")
    if not tree.is_traced(result.steps) and result.steps != dataset.row_count:
        raise ValueError(f"result is from a run of {result.steps} rounds, but rounds has {dataset.row_count} rows.")
    args = input_conversion.wrap_args(args)
    has_aux = result.aux is not None
    mean_loss = MeanLoss(ExampleLoss(loss, result.x, dataset.get_example_shapes(), args, has_aux), dataset)
    layout = ProxTerm(result.x, None, None).layout
    options = {"convex": True} | (result.terms or {}) | options
    best_fixed = minimize(lambda x: mean_loss(layout.flatten(x)), result.x, **options)
    return dataset.row_count * (result.value - best_fixed.value)
