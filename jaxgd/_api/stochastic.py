"""`minimize_stochastic`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgd._api.constraint_validation import validate_start_and_constraint
from jaxgd._api.optax_method import MethodLike, prepare_method
from jaxgd._backend import sharding
from jaxgd._backend.precision import use_full_precision
from jaxgd._certificate.minorant import Assumptions
from jaxgd._data.batch_loss import ExampleLoss, MeanLoss
from jaxgd._data.dataset import Dataset, is_stream
from jaxgd._data.epoch import make_sampler
from jaxgd._data.sampler import BatchSampler
from jaxgd._jaxpr.custom_derivatives import differentiate_via_surrogate
from jaxgd._problem.problem import Problem
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._results.result import Result, Status
from jaxgd._solvers import selection
from jaxgd._solvers.checkpoint.serialization import validate_and_migrate
from jaxgd._solvers.diagnostics import UserArguments, finalize_result
from jaxgd._solvers.differentiation.solve import compute_aux, solve_differentiably
from jaxgd._solvers.options import make_solver_options
from jaxgd._solvers.stochastic import conditioning, epoch_driver, streaming
from jaxgd._solvers.stochastic.constraints import Violation, make_batch_constraints
from jaxgd._solvers.stochastic.minibatch import MinibatchSolver
from jaxgd._solvers.stochastic.step import get_key_data, perturb_nonsmooth_start
from jaxgd._utils import input_conversion, tree, validation
from jaxgd._utils.tree import Tree
from jaxgd.methods import adaptive_gd, lipschitz_gd, svrg
from jaxgd.methods._gradient import MAX_STEPS_LIMIT

DEFAULT_EPOCHS = 30
_MAX_DEFAULT_BATCH_SIZE = 128
_MIN_DEFAULT_BATCHES_PER_EPOCH = 32
_DEFAULT_AVERAGING_DECAY = 8  # the default method's average gives little weight to the early iterates
_MAX_SVRG_STAGE_EPOCHS = 20  # enough for features of any scale, unless they are strongly correlated
_ROWS_PER_SCAN = 65536  # rows copied to the host at a time, in the search for a non-finite row


@sharding.wrap_public_solver
def minimize_stochastic(
    loss: Callable[..., Any],
    x0: Tree,
    data: Tree | Iterable[Tree],
    *,
    key: Array | int,
    batch_size: int | None = None,
    epochs: int | Array | None = None,
    replace: bool = False,
    average: bool | None = None,
    args: tuple[Any, ...] = (),
    constraint: Tree = None,
    penalty: Tree = None,
    subject_to: Tree = None,
    method: MethodLike | None = None,
    convex: bool = False,
    radius: ArrayLike | None = None,
    strong_convexity: ArrayLike | None = None,
    max_gap: ArrayLike | None = None,
    max_violation: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | Array | None = None,
    has_aux: bool = False,
    history: bool | int = False,
    record: Callable[[Tree], Tree] | None = None,
    progress: bool | None = None,
    state: dict[str, Array] | None = None,
) -> Result:
    """Minimises the mean of `loss(x, example, *args)` over `data`, plus `penalty`, with minibatch gradients.

    Args:
        loss: The loss of one example. If it has a parameter `key` or `rng`, each example gets a new random key.
        x0: The initial point: an array or a pytree of arrays. It is projected onto `constraint` first.
        data: A pytree of arrays with a leading example axis (dense, sparse, sharded or memory-mapped), or an iterable
            of such batches.
        key: A JAX random key, which makes the run deterministic.
        batch_size: The maximum number of examples in a step. The batches of an iterable are used unchanged.
        epochs: The number of passes over the data in this call: by default 30, or 1 for an iterator.
        replace: Whether to sample examples uniformly with replacement, instead of shuffling each epoch.
        average: True returns the mean of the iterates, and False the last iterate. By default an explicit `method`
            returns the last iterate, and the default method a mean of recent iterates.
        args: Further arguments of `loss`.
        constraint: A set, a pytree of sets, or a projection function.
        penalty: One of `jaxgd.penalties`, or a pytree or a sum of them.
        subject_to: A general constraint `S.of(map, *args)`, or a pytree of them. Each step calls
            `map(x, batch, *args)` on its whole batch, and the constraint applies to the mean over batches.
        method: By default `svrg()` if `convex` is set, the data is in memory and there are no general constraints;
            otherwise `adaptive_gd()`.
        convex: Declares that the mean loss and the constraint are convex.
        radius: A bound on the distance from `x0` to an optimum.
        strong_convexity: The strong convexity modulus of the mean loss.
        max_gap: Terminate once the certified `gap` is at most this. It needs a loss without a key, and data that can
            be read more than once.
        max_violation: The violation of the general constraints that termination by `max_gap` accepts, in the units of
            the maps: by default 0. A run that ends with a larger violation warns. If neither is given, a run warns
            if it ends with a constraint clearly violated.
        tol: The relative tolerance of `svrg`'s termination test, as in `minimize`.
        max_steps: The maximum number of minibatch steps in this call. `svrg` rounds it up to whole epochs.
        has_aux: Whether `loss` returns (value, aux). The result's `aux` is the mean over the examples, or None for an
            iterator.
        history: True to record every epoch, or an integer k to record every k-th.
        record: A function of x, whose value at each history entry is stored in `history.recorded`.
        progress: Whether to show a progress bar. By default one appears after two seconds of an eager call, if tqdm
            detects a terminal or a notebook.
        state: The `state` of an earlier result, to resume that run.

    Raises:
        TypeError: If `key`, `method` or a general constraint has the wrong type, or if `data` is memory-mapped or an
            iterable and the call is under `jit`.
        ValueError: If `data` is empty or malformed, or the method does not support `tol`, `max_gap` or `subject_to`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxgd
        >>> result = jaxgd.minimize_stochastic(
        ...     lambda x, y: (x - y) ** 2, 0.0, jnp.arange(101.0), key=jax.random.key(0), convex=True
        ... )
        >>> print(f"{result.x:.2f}")
        50.00
    """
    x0 = validate_start_and_constraint(x0, constraint)
    key_data = get_key_data(key)
    state = validate_and_migrate(state)
    if average not in (None, True, False):
        raise ValueError(f"average must be True, False or None, not {average!r}.")
    history = history or record is not None
    args = input_conversion.wrap_args(args)

    # The data and the problem.
    dataset, first_epoch = _open_data(data)
    is_iterable = first_epoch is not None
    is_single_pass = isinstance(data, Iterator)
    is_on_host = is_iterable or dataset.is_memory_mapped
    if not is_on_host:
        dataset = dataset.copy_to_device()
    example_loss = ExampleLoss(loss, x0, dataset.get_example_shapes(), args, has_aux)
    prox_term = ProxTerm(x0, constraint, penalty)
    problem = Problem(MeanLoss(example_loss, dataset, jax.random.wrap_key_data(key_data)), prox_term)
    assumptions = Assumptions(prox_term, convex, radius, strong_convexity)
    user_arguments = UserArguments(method, assumptions.convex, max_gap)
    if max_gap is not None and (example_loss.takes_key or is_single_pass):
        raise ValueError("max_gap needs exact passes over the data: a loss without a key, and not an iterator.")
    if batch_size is None:
        batch_size = max(1, min(_MAX_DEFAULT_BATCH_SIZE, dataset.row_count // _MIN_DEFAULT_BATCHES_PER_EPOCH))
    sampler = make_sampler(example_loss, dataset, validation.check_count(batch_size, "batch_size"), bool(replace))
    batch_rows = dataset.rows_per_shard if is_iterable else sampler.batch_size_per_shard
    constraints = make_batch_constraints(subject_to, x0, dataset, batch_rows, not is_on_host, max_violation)

    # The method and its limits.
    is_default_method = method is None
    has_exact_gradients = not is_on_host and not example_loss.takes_key
    if constraints is not None and isinstance(method, svrg):
        raise ValueError("svrg takes no subject_to. Omit method, or pass an optax optimizer.")
    if is_default_method and assumptions.convex and has_exact_gradients and average is None and constraints is None:
        method = svrg()
    if isinstance(method, lipschitz_gd) and max_steps is None and epochs is None:
        max_steps = method.steps
    if epochs is None:
        min_steps_per_epoch = 1 if is_iterable else sampler.steps  # the length of an iterable is unknown
        epochs = _get_default_epochs(max_steps, min_steps_per_epoch, is_single_pass, is_iterable and bool(history))
    if is_single_pass and epochs != 1:
        raise ValueError(
            f"data is an iterator and can be read only once, but epochs={epochs}. Pass a list or a loader."
        )
    step_limit = _check_traceable_count(MAX_STEPS_LIMIT if max_steps is None else max_steps, "max_steps")
    epochs = _check_traceable_count(epochs, "epochs")
    has_accuracy_target = max_gap is not None or bool(tree.is_traced(tol) or tol)

    violation = None
    if isinstance(method, svrg):
        method = (method.with_sampler(sampler) if has_exact_gradients else method).prepare(problem)
        # The driver counts full passes: one before each epoch, and one to evaluate the last epoch's result.
        epoch_limit = epochs if max_steps is None else jnp.minimum(epochs, -(-step_limit // sampler.steps))
        pass_limit = epoch_limit + (state is None)
        options = make_solver_options(problem, assumptions, max_gap, tol, pass_limit, history, progress)
        options = options.with_recorder(record, prox_term.layout)
        function = example_loss.objective.function
        pass_cost = function.cost * dataset.row_count
        needs_verification = options.stops_by_tolerance
        if is_default_method and function.is_known_smooth:
            full_batch_solver = selection.select_default_solver(
                problem, function, pass_cost, needs_verification, method, _MAX_SVRG_STAGE_EPOCHS
            )
        else:
            full_batch_solver = selection.select_solver_for_method(
                method, problem, function, pass_cost, needs_verification
            )
        result = solve_differentiably(problem, assumptions, options, full_batch_solver, x0, state, has_aux, False)
        result = _convert_passes_to_steps(result, sampler.steps)
    else:
        averaging_decay = _select_averaging_decay(average, is_default_method, prox_term)
        if has_accuracy_target and max_gap is None:
            alternatives = "convex=True with the default method, or max_gap, or " if constraints is None else ""
            raise ValueError(f"tol needs full gradients. Use {alternatives}epochs.")
        method = adaptive_gd() if method is None else prepare_method(method, problem, exact_gradients=False)
        options = make_solver_options(problem, assumptions, max_gap, tol, epochs, history, progress)
        options = options.with_recorder(record, prox_term.layout)
        if state is None:
            x0 = perturb_nonsmooth_start(example_loss, dataset, prox_term, x0)
        sums_losses = is_on_host or bool(progress)
        solver = MinibatchSolver(
            example_loss, prox_term, constraints, method, assumptions, averaging_decay, sums_losses
        )
        if is_on_host:
            if tree.is_traced((x0, key_data, solver, options)):
                raise TypeError("data is memory-mapped or an iterable, so this call cannot be under jit or grad.")
            if first_epoch is None:
                source = streaming.make_dataset_source(dataset, sampler)
            else:
                source = streaming.make_iterable_source(data, first_epoch, dataset.rows_per_shard)
            result, violation = streaming.run_epochs(solver, source, options, step_limit, x0, key_data, state)
        else:
            inputs = solver, dataset, options, step_limit, x0, key_data, state
            result, violation = _run_differentiable_epochs(sampler, epochs, step_limit, inputs)
            if has_aux:
                with use_full_precision():
                    result = dataclasses.replace(result, aux=compute_aux(problem, result.x))

    # The advice for the convergence warning. Any advice forces a warning, even without an accuracy target.
    status = None if is_iterable or tree.is_traced(result.status) else int(result.status)
    advice = _describe_non_finite_row(dataset) if status == Status.NOT_FINITE else ""
    if constraints is not None:
        has_limit = has_accuracy_target or max_violation is not None
        advice = advice or _describe_violation(violation, constraints.max_violation if has_limit else None)
    elif status == Status.OUT_OF_STEPS and is_default_method and has_exact_gradients and max_steps is None:
        advice = conditioning.diagnose_conditioning(problem, result.x)
    expects_step_limit = not has_accuracy_target and not advice
    return finalize_result(result, expects_step_limit, user_arguments, advice)


def _open_data(data: Tree | Iterable[Tree]) -> tuple[Dataset, Iterator[Tree] | None]:
    """Returns `data` as a dataset and None; or for an iterable, its first batch and an iterator over all batches."""
    if not is_stream(data):
        return Dataset(data), None
    batches = iter(data)
    first_batch = next(batches, None)
    if first_batch is None:
        raise ValueError("data is empty.")
    return Dataset(first_batch), itertools.chain([first_batch], batches)


def _check_traceable_count(count: int | Array, name: str) -> int | Array:
    return count if tree.is_traced(count) else validation.check_count(count, name)


def _get_default_epochs(
    max_steps: int | Array | None, steps_per_epoch: int, is_single_pass: bool, has_stream_history: bool
) -> int:
    """Returns the default of `epochs`. With `max_steps`, it is enough for those steps from any position in an epoch."""
    if is_single_pass:
        return 1
    if max_steps is None or has_stream_history:
        return DEFAULT_EPOCHS
    if tree.is_traced(max_steps):
        return MAX_STEPS_LIMIT
    return -(-validation.check_count(max_steps, "max_steps") // steps_per_epoch) + 1


def _select_averaging_decay(average: bool | None, is_default_method: bool, prox_term: ProxTerm) -> int | None:
    """Returns None for the last iterate, 0 for the uniform mean, or a larger value to favour recent iterates."""
    default = _DEFAULT_AVERAGING_DECAY if is_default_method else None
    decay = {None: default, True: 0, False: None}[average]
    if decay is None or prox_term.constraint.convex:
        return decay
    if average:
        raise ValueError("average=True, but a mean of iterates can leave a non-convex set. Use average=False.")
    return None


def _run_differentiable_epochs(
    sampler: BatchSampler, epochs: int | Array, step_limit: int | Array, inputs: tuple[Any, ...]
) -> tuple[Result, Violation | None]:
    """Calls `epoch_driver.run_epochs` on `inputs`. Its derivative is that of an unrolled replay of the steps.

    A traced call cannot warn, so it returns no violation.
    """

    def run(solver: MinibatchSolver, dataset: Dataset, *other_inputs: Any) -> tuple[Result, Result]:
        result, _ = epoch_driver.run_epochs(solver, dataset, sampler, *other_inputs)
        return result, result

    def replay(*replay_inputs: Any) -> Result:
        if tree.is_traced((epochs, step_limit)):
            raise ValueError("Differentiating through the steps needs epochs and max_steps that are not traced.")
        return epoch_driver.replay_epochs(sampler, min(epochs * sampler.steps, step_limit), *replay_inputs)

    if tree.is_traced(inputs):
        return differentiate_via_surrogate(replay, run, *inputs), None
    solver, dataset, *other_inputs = inputs
    return epoch_driver.run_epochs(solver, dataset, sampler, *other_inputs)


def _convert_passes_to_steps(result: Result, steps_per_epoch: int) -> Result:
    """Converts the step counts of an `svrg` result from full passes to minibatch steps."""
    history = result.history
    if history is not None:
        history = history._replace(step=jnp.where(history.step > 0, (history.step - 1) * steps_per_epoch + 1, 0))
    return dataclasses.replace(result, steps=(result.steps - 1) * steps_per_epoch + 1, history=history)


def _describe_violation(violation: Violation | None, max_violation: ArrayLike | None) -> str:
    """Returns advice if the violation is not finite, exceeds `max_violation`, or is clear without one. Otherwise ""."""
    if violation is None or tree.is_traced(violation):
        return ""
    if not np.isfinite(violation.largest):
        return (
            "Check the step size, and that each map of subject_to is finite on every batch: a mean over a group is NaN "
            "if the batch has no example of that group."
        )
    if max_violation is None and violation.is_clear:
        return (
            f"subject_to is violated by {violation.largest:.3g}. Increase epochs or batch_size, check that the "
            "constraints are feasible, or accept the violation with max_violation."
        )
    if max_violation is not None and violation.largest > max_violation:
        return (
            f"The violation is {violation.largest:.3g}, above max_violation={max_violation:.3g}. "
            "Increase max_violation or epochs."
        )
    return ""


def _describe_non_finite_row(dataset: Dataset) -> str:
    """Returns a message that names the first row with a non-finite entry, or "" if there is none."""
    columns = [leaf for leaf in tree.leaves(dataset.columns) if len(leaf) == dataset.row_count and tree.is_float(leaf)]
    for start in range(0, dataset.row_count, _ROWS_PER_SCAN):
        offsets = []
        for column in columns:
            block = np.asarray(column[start : start + _ROWS_PER_SCAN], complex)
            offsets += np.argwhere(~np.isfinite(block))[:1, 0].tolist()
        if offsets:
            return f"Row {start + min(offsets)} of the data is not finite."
    return ""
