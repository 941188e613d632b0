"""The records that a solver returns: `Result`, with its `Status` and `History`."""

import dataclasses
import enum
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ConvergenceWarning(UserWarning):
    """Warns that a solve has not converged. Under `jit` or `vmap` there is no warning, so check `result.converged`.

    Examples:
        >>> import warnings, jaxgd
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", jaxgd.ConvergenceWarning)  # solves in this block raise instead
    """


class Status(enum.IntEnum):
    """The reason why a solve ended. `result.status` holds one of these as an integer array.

    Examples:
        >>> import jaxgd
        >>> print(jaxgd.Status(2).name, jaxgd.Status(2).message)
        OUT_OF_STEPS Reached max_steps before convergence.
    """

    # The order is used: after any status up to STALLED, x and the gap are valid.
    RUNNING = 0
    CONVERGED = 1
    OUT_OF_STEPS = 2
    STALLED = 3
    NOT_FINITE = 4
    UNBOUNDED = 5
    INFEASIBLE = 6
    NOT_CONVEX = 7
    LIPSCHITZ_EXCEEDED = 8
    RADIUS_EXCEEDED = 9
    NO_PROOF = 10
    INTERRUPTED = 11

    @property
    def message(self) -> str:
        """A description of the cause, and of the remedy if there is only one."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.RUNNING: "The run has not ended.",
    Status.CONVERGED: "Converged to the requested accuracy.",
    Status.OUT_OF_STEPS: "Reached max_steps before convergence.",
    Status.STALLED: "Progress stalled before the requested accuracy (tol or max_gap) was reached.",
    Status.NOT_FINITE: "The objective or its gradient is not finite (NaN or inf).",
    Status.UNBOUNDED: (
        "The objective appears unbounded below: x diverged while the objective decreased. Add a constraint or a "
        "penalty."
    ),
    Status.INFEASIBLE: (
        "The problem is infeasible: no point satisfies its constraints, or a set has an invalid parameter."
    ),
    Status.NOT_CONVEX: (
        "convex=True, but the objective is not convex: it violates f(y) >= f(x) + grad f(x)·(y - x). No gap is "
        "certified."
    ),
    Status.LIPSCHITZ_EXCEEDED: (
        "A gradient's norm exceeded lipschitz=, so the method's error bound does not apply. Raise lipschitz=."
    ),
    Status.RADIUS_EXCEEDED: "The solution is farther than radius= from x0, so no gap is certified. Raise radius=.",
    Status.NO_PROOF: "No bound on the constraint is known, so max_gap requires radius= or strong_convexity=.",
    Status.INTERRUPTED: "The run was interrupted. Continue it with state=result.state.",
}


class History(NamedTuple):
    """One entry for each recorded step. Under `jit`, entries past the end are NaN, and their `step` is 0.

    Attributes:
        step: The step's number, from 1.
        value: The objective at that step's iterate.
        best: The lowest value so far.
        gap: The certified gap so far.
        violation: The largest violation of `subject_to`, if there is one.
        recorded: The output of `record=` for each entry, stacked along a leading axis.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> options = {"method": methods.gradient_descent(0.25), "tol": 0.0, "max_steps": 3, "history": True}
        >>> print(minimize(lambda x: x**2, 8.0, **options).history.value)
        [64. 16.  4.]
    """

    step: Array
    value: Array
    best: Array
    gap: Array
    violation: Array | None = None
    recorded: Tree = None


def get_or_create_axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # an optional dependency

    _, ax = plt.subplots()
    return ax


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The solution and diagnostics of a solve. It is a pytree, so it passes through `jit`, `vmap` and `grad`.

    Attributes:
        x: The solution, with the structure of `x0`.
        value: The objective at `x`, with any penalty.
        gap: A certified upper bound on `value` less the optimum; infinite if there is no certificate.
        status: Why the run ended: a `Status`, as an integer array.
        steps: The number of iterates. The start is step 1.
        evaluations: The number of gradient evaluations. A Hessian-vector product counts as one.
        aux: The objective's second output, with `has_aux`.
        history: A `History`, if one was requested.
        state: Pass it as `state=` to continue the run.
        losses: An online run's loss in each round of this call.
        regret_bound: A certified bound on an online run's regret.
        terms: An online run's constraint and penalty, for `regret`.
        multipliers: The Lagrange multipliers, with the structure of `subject_to`: at least 0 at an upper bound, and at
            most 0 at a lower one. The minimum changes by −multiplier for each unit that the bound rises.
        violation: The largest violation of `subject_to`, in the maps' own units.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> options = {"method": methods.gradient_descent(0.25), "tol": 0.0, "max_steps": 3, "history": True}
        >>> result = minimize(lambda x: x**2, 8.0, **options)
        >>> print(result.x, result.value, result.steps)
        2.0 4.0 3
    """

    x: Tree
    value: Array
    gap: Array
    status: Array
    steps: Array
    evaluations: Array
    aux: Tree = None
    history: History | None = None
    state: Any = None
    losses: Array | None = None
    regret_bound: Array | None = None
    terms: dict[str, Any] | None = None
    multipliers: Tree = None
    violation: Array | None = None

    @property
    @jax.transfer_guard("allow")
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value

    @property
    def message(self) -> str:
        """A description of the status. Not for use under `jit` or on a batch."""
        return Status(int(jax.device_get(self.status))).message

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plots the history with matplotlib, and returns the axes. The gap and violation get a logarithmic axis."""
        history = self.history
        if history is None or np.ndim(history.step) != 1:
            raise ValueError("plot requires the history of one run. Pass history=True to the solver, outside vmap.")
        ax = get_or_create_axes(ax)
        is_written = np.asarray(history.step) > 0
        steps = np.asarray(history.step, float)[is_written]
        lines = ax.plot(steps, np.asarray(history.value, float)[is_written], label="value")
        ax.set(xlabel="step", ylabel="value")

        errors = {}
        for name, buffer in (("gap", history.gap), ("violation", history.violation)):
            if buffer is not None:
                values = np.asarray(buffer, float)[is_written]
                is_plottable = (values > 0) & (values < np.inf)
                if is_plottable.any():
                    errors[name] = np.where(is_plottable, values, np.nan)
        if errors:
            log_ax = ax.twinx()
            for index, (name, values) in enumerate(errors.items()):
                lines += log_ax.semilogy(steps, values, f"C{index + 1}--", label=name)
            log_ax.set_ylabel(", ".join(errors))
            ax.legend(handles=lines)
        return ax

    @jax.transfer_guard("allow")
    def __repr__(self) -> str:
        status = self.status
        if _is_concrete_array(status):
            status_names = np.array([member.name.lower() for member in Status])
            status = str(status_names[np.asarray(status)])
        names = ("value", "gap", "violation", "regret_bound", "steps", "evaluations")
        values = {"status": status} | {name: getattr(self, name) for name in names}
        fields = [f"{name}={_format_value(value)}" for name, value in values.items() if value is not None]
        x = _format_value(self.x) if isinstance(self.x, jax.Array) else tree.map(_format_value, self.x)
        return f"Result({', '.join(fields)}, x={x})"


def _is_concrete_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and not tree.is_traced(value)


def _format_value(value: object) -> str:
    if _is_concrete_array(value):
        return np.array2string(np.asarray(value), precision=6, threshold=8)
    return str(value)


def register_result_class(cls: type[Result]) -> None:
    """Registers `Result` or a subclass as a pytree whose children are all its fields."""
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten_with_keys(result: Result) -> tuple[list[tuple[jax.tree_util.GetAttrKey, Tree]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(result, name)) for name in names], None

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, lambda _, children: cls(*children))


register_result_class(Result)
