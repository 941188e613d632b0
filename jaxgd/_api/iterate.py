"""`iterate`: one run, split into segments. Each segment is a solver call that resumes from the previous state."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgd._api.least_squares import least_squares
from jaxgd._api.minimize import minimize
from jaxgd._api.online import minimize_online
from jaxgd._api.stochastic import DEFAULT_EPOCHS, minimize_stochastic
from jaxgd._data.dataset import Dataset, is_stream
from jaxgd._results.result import Result, Status
from jaxgd._solvers.constrained.pdhg import PDHG
from jaxgd._solvers.diagnostics import enter_segment
from jaxgd._solvers.options import DEFAULT_MAX_STEPS
from jaxgd._utils import input_conversion, tree, validation
from jaxgd._utils.tree import Tree

# Keys of the stored state.
_MINIBATCH_EPOCH_KEY = "epoch"
_SOLVER_STEPS_KEY = "run.steps"
_PDHG_KEY_PREFIX = "primal_dual."

# The name of each solver's third parameter.
_DATA_NAMES = {minimize: "args", least_squares: "args", minimize_stochastic: "data", minimize_online: "rounds"}


def iterate(
    fun: Callable[..., Any],
    x0: Tree,
    *data: Any,
    every: int = 100,
    solver: Callable[..., Result] = minimize,
    **options: Any,
) -> Iterator[Result]:
    """Yields a `Result` after each `every` steps of one run, and at its end, so that a loop can log, save or stop it.

    The iterates are those of a single call of `solver`, except that working sets are not used. Each result before the
    last has the status `RUNNING`, or `OUT_OF_STEPS` in an online run. Its `history` and `losses` cover only the steps
    since the previous result. It cannot run under `jit`.

    Args:
        fun: The solver's objective, residuals or loss.
        x0: The initial point.
        *data: The solver's third argument: `args`, `data` or `rounds`.
        every: The number of steps, minibatches or rounds between results. `svrg` rounds it up to whole epochs.
        solver: `minimize`, `least_squares`, `minimize_stochastic` or `minimize_online`.
        **options: The solver's keywords. `max_steps` and `epochs` limit the whole run, counted from `state` if that is
            given.

    Raises:
        TypeError: If `solver` is not one of those four, or under `jit`.
        ValueError: If `every` is less than 1.

    Examples:
        >>> import jaxgd
        >>> halving = {"method": jaxgd.methods.gradient_descent(0.25), "tol": 0.0, "max_steps": 5}
        >>> print(*(result.x for result in jaxgd.iterate(lambda x: x**2, 16.0, every=2, **halving)))
        8.0 2.0 1.0
    """
    every = validation.check_count(every, "every")
    if not any(solver is supported for supported in _DATA_NAMES):
        raise TypeError(
            f"solver must be jaxgd's minimize, least_squares, minimize_stochastic or minimize_online, not {solver!r}."
        )
    data_name = _DATA_NAMES[solver]
    given_count = len(data) + (data_name in options)
    if given_count > 1 or (given_count == 0 and data_name != "args"):
        raise TypeError(f"{solver.__name__} takes its {data_name} once, as the third argument or by keyword.")
    solver_data = data[0] if data else options.pop(data_name, ())
    if solver is minimize_online:
        return _iterate_online(fun, x0, solver_data, every, options)
    return _iterate_segments(solver, fun, x0, solver_data, every, options)


def _count_epochs(state: dict[str, Array] | None) -> int:
    """Returns the number of epochs that a stored run has completed."""
    if state is None:
        return 0
    if _MINIBATCH_EPOCH_KEY in state:
        return int(jax.device_get(state[_MINIBATCH_EPOCH_KEY]))
    # `svrg` counts full passes, and takes one before its first epoch.
    return int(jax.device_get(state[_SOLVER_STEPS_KEY])) - 1


def _iterate_segments(
    solver: Callable[..., Result], fun: Callable[..., Any], x0: Tree, data: Any, every: int, options: dict[str, Any]
) -> Iterator[Result]:
    """Yields the result of each segment of `minimize`, `least_squares` or `minimize_stochastic`."""
    state = options.pop("state", None)
    max_steps = options.pop("max_steps", None)
    epochs = options.pop("epochs", None)
    theorem = getattr(options.get("method"), "theorem", None)
    has_epochs = solver is minimize_stochastic
    is_single_pass = isinstance(data, Iterator)
    if not has_epochs and epochs is not None:
        options["epochs"] = epochs  # so that the solver raises its own TypeError
    if max_steps is None and epochs is None:
        if theorem is not None:
            max_steps = theorem.steps
        elif has_epochs and not is_single_pass:
            epochs = DEFAULT_EPOCHS
    step_limit = np.inf if max_steps is None else validation.check_count(max_steps, "max_steps")

    initial_epoch = _count_epochs(state)
    steps_taken = 0  # by this generator, whereas `result.steps` includes the steps of a resumed run
    previous_total = None
    while True:
        if epochs is not None and has_epochs:
            options["epochs"] = epochs - (_count_epochs(state) - initial_epoch)
        remaining_steps = step_limit - steps_taken
        with enter_segment(is_last=remaining_steps <= every):
            result = solver(fun, x0, data, **options, max_steps=int(min(every, remaining_steps)), state=state)
        if tree.is_traced(result.status):
            raise TypeError("iterate is a Python generator, so it cannot run under jit. Call the solver directly.")

        total, status = map(int, jax.device_get((result.steps, result.status)))
        steps_taken += min(every, total) if previous_total is None else total - previous_total
        has_advanced = total != previous_total
        previous_total = total
        state = result.state
        if not has_epochs and step_limit == np.inf:
            # The default limit depends on the algorithm, which is known only after the first segment.
            is_pdhg = any(key.startswith(_PDHG_KEY_PREFIX) for key in state)
            step_limit = PDHG.default_max_steps if is_pdhg else DEFAULT_MAX_STEPS

        has_epochs_left = epochs is None or _count_epochs(state) - initial_epoch < epochs
        has_budget_left = steps_taken < step_limit and has_epochs_left
        continues = status == Status.OUT_OF_STEPS and has_advanced and has_budget_left
        if continues and is_single_pass:
            next_batches = list(itertools.islice(data, 1))
            continues = bool(next_batches)
            data = itertools.chain(next_batches, data)
        if not continues:
            yield result
            return
        yield dataclasses.replace(result, status=jax.device_put(np.int32(Status.RUNNING)))


def _split_rounds(rounds: Tree | Iterable[Tree], every: int) -> Iterator[Tree]:
    """Yields consecutive slices of at most `every` rounds."""
    for part in rounds if is_stream(rounds) else [rounds]:
        row_count = Dataset(part, "rounds").row_count
        columns = tree.convert_lists_to_arrays(part)
        columns = input_conversion.map_named_leaves(input_conversion.convert_data, columns, "rounds")
        for start in range(0, row_count, every):
            rows = slice(start, start + every)
            yield tree.map(lambda leaf, rows=rows: leaf[rows], columns, is_leaf=lambda node: hasattr(node, "shape"))


def _iterate_online(
    loss: Callable[..., Any], x0: Tree, rounds: Tree | Iterable[Tree], every: int, options: dict[str, Any]
) -> Iterator[Result]:
    """Yields the result of each online segment. It never reads ahead: `rounds` may depend on earlier results."""
    state = options.pop("state", None)
    remaining_rounds = options.pop("max_steps", None)
    for segment in _split_rounds(rounds, every):
        with enter_segment(is_last=True):
            result = minimize_online(loss, x0, segment, **options, max_steps=remaining_rounds, state=state)
        state = result.state
        if remaining_rounds is not None:
            remaining_rounds = remaining_rounds - len(result.losses)
        yield result
        if remaining_rounds == 0 or jax.device_get(result.status) != Status.OUT_OF_STEPS:
            return
