"""The warning and the advice for a solve that has not converged."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxgd._problem.constraints import ConstraintSystem
from jaxgd._results.result import ConvergenceWarning, Result, Status
from jaxgd._solvers.checkpoint.entries import CONSTRAINT_SECTION
from jaxgd._utils import tree
from jaxgd.methods import Method

RESUME_ADVICE = ", or continue with state=result.state"
_USER_STACK_LEVEL = 5  # `_warn_if_not_converged`, `finalize_result`, the solver, its wrapper, and the user's call

# None outside a segment.
_is_last_segment: contextvars.ContextVar[bool | None] = contextvars.ContextVar("is_last_segment", default=None)


@contextlib.contextmanager
def enter_segment(is_last: bool) -> Iterator[None]:
    """Marks a solve as one segment of a longer run. Only the last segment warns of OUT_OF_STEPS."""
    token = _is_last_segment.set(is_last)
    try:
        yield
    finally:
        _is_last_segment.reset(token)


def is_in_segment() -> bool:
    return _is_last_segment.get() is not None


class UserArguments(NamedTuple):
    """The arguments that the user has passed, so that a warning advises only what applies."""

    method: Method | None = None
    convex: bool = False
    max_gap: ArrayLike | None = None
    constraint_system: ConstraintSystem | None = None


_NO_ARGUMENTS = UserArguments()


def _get_advice(status: Status, result: Result, arguments: UserArguments) -> str:
    """Returns what to try for the cause that the run shows, or "" if the status's own message says it."""
    has_fixed_step = arguments.method is not None and not arguments.method.traits.is_adaptive
    if status == Status.INFEASIBLE and arguments.constraint_system is not None and result.violation:
        row = int(result.state[f"{CONSTRAINT_SECTION}.worst"])
        advice = f"The most violated constraint is {arguments.constraint_system.describe_row(row)}."
        if not arguments.convex:
            advice += " If the constraints are not convex, another x0 may lead to a feasible point."
        return advice
    if status == Status.OUT_OF_STEPS:
        if has_fixed_step and result.state.get("run.last_value", 0) > result.state.get("run.first_value", 0):
            return "The last value of the objective is above its initial value, so the step size is too large."
        return f"Raise max_steps or epochs{RESUME_ADVICE}."
    if status == Status.NOT_FINITE:
        return "The step size may be too large." if has_fixed_step and result.steps > 2 else "Check the data and x0."
    if status != Status.STALLED:
        return ""
    applies_by_remedy = {
        "a larger step size": has_fixed_step,
        "the default method, which handles nonsmooth and badly scaled objectives": arguments.method is not None,
        "float64 (jax.enable_x64)": result.value.dtype == np.float32,
        "centring any data whose mean is far above its spread": not has_fixed_step and arguments.max_gap is None,
        "a larger max_gap": arguments.max_gap is not None,
        "a larger tol": arguments.max_gap is None,
    }
    return f"Try {', or '.join(remedy for remedy, applies in applies_by_remedy.items() if applies)}."


def _warn_if_not_converged(result: Result, expects_step_limit: bool, arguments: UserArguments, advice: str) -> None:
    status = Status(int(result.status))
    if status == Status.NO_PROOF:
        raise ValueError(status.message)
    has_next_segment = _is_last_segment.get() is False
    if status == Status.CONVERGED or (status == Status.OUT_OF_STEPS and (expects_step_limit or has_next_segment)):
        return
    advice = advice or _get_advice(status, result, arguments)
    message = f"After {result.steps} steps: {status.message} {advice}".rstrip()
    warnings.warn(message, ConvergenceWarning, stacklevel=_USER_STACK_LEVEL)


def finalize_result(
    result: Result,
    expects_step_limit: bool,
    arguments: UserArguments = _NO_ARGUMENTS,
    advice: str = "",
) -> Result:
    """Warns if the solve has not converged, and trims the history. Does nothing if the result is traced.

    `advice` replaces the default advice.
    """
    if tree.is_traced(result.status):
        return result
    _warn_if_not_converged(result, expects_step_limit, arguments, advice)
    if result.history is None:
        return result
    entry_count = np.count_nonzero(result.history.step)
    history = tree.map(lambda buffer: jax.device_put(np.asarray(buffer)[:entry_count]), result.history)
    return dataclasses.replace(result, history=history)
