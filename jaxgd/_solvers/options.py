"""The validated options of a solve: when it stops, and what it records."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgd._backend import promotion
from jaxgd._certificate.minorant import NO_CERTIFICATE_MESSAGE, Assumptions
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._problem.problem import Problem
from jaxgd._utils import tree, validation
from jaxgd._utils.layout import Layout
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree
from jaxgd.methods._gradient import MAX_STEPS_LIMIT

DEFAULT_MAX_STEPS = 10_000

_DEFAULT_TOL_FLOAT32 = 1e-5
_DEFAULT_TOL_FLOAT64 = 1e-9
# PDHG accumulates rounding error, and on a curved set or penalty its error falls only as a power of the step count.
_DEFAULT_PDHG_TOL_FLOAT32 = 1e-4
_DEFAULT_PDHG_TOL_FLOAT64_CURVED = 1e-6


def _is_single_precision(x: Tree) -> bool:
    return tree.get_eps(x) > 1e-10


def get_default_tol(x: Tree) -> float:
    return _DEFAULT_TOL_FLOAT32 if _is_single_precision(x) else _DEFAULT_TOL_FLOAT64


def can_stop_by_tolerance(max_gap: ArrayLike | None, tol: ArrayLike | None) -> bool:
    """Returns whether there is no `max_gap`, and `tol` is not known to be 0."""
    if max_gap is not None:
        return False
    return tol is None or tree.is_traced(tol) or bool(np.any(np.asarray(tol) != 0))


def make_recorder(record: Callable[[Tree], Tree], layout: Layout) -> ClosureConverted:
    """Returns the user's `record` as a function of the solver's flat vector."""
    if not callable(record):
        raise TypeError(f"record must be a function of x, such as lambda x: x, not {record!r}.")

    def record_flat(x: Array) -> Tree:
        with promotion.use_caller_rules():
            return tree.map(jnp.asarray, record(layout.unflatten_and_cast(x)))

    abstract_x = jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(layout.leaves))
    return ClosureConverted(record_flat, abstract_x, source=record)


class SolverOptions(Node):
    """`max_steps` counts from the start of this call. A `history_interval` of 0 means that no history is kept."""

    static = ("history_interval", "history_length", "progress", "stops_by_tolerance")

    def __init__(
        self,
        max_gap: ArrayLike | None,
        tol: ArrayLike,
        max_steps: ArrayLike,
        history_interval: int,
        history_length: int,
        progress: bool,
    ) -> None:
        self.max_gap = max_gap
        self.tol = tol
        self.max_steps = max_steps
        self.history_interval = history_interval
        self.history_length = history_length
        self.progress = progress
        self.stops_by_tolerance = can_stop_by_tolerance(max_gap, tol)
        self.max_violation: ArrayLike | None = None
        self.pdhg_tol: ArrayLike | None = None
        self.record: ClosureConverted | None = None
        self.initial_multipliers: Array | None = None

        # What an outer solver can set for a descent method.
        self.min_total_decrease: Array | None = None  # for the objective's scale, if the start is already close
        self.x_norm_limit: Array | None = None  # `advance` returns at an iterate with a larger ‖x‖₁
        self.value_limit: Array | None = None  # or with a lower value

    def get_effective_tol(self, x: Array) -> Array:
        """Returns `tol`, or the default if that is 0."""
        return jnp.where(self.tol > 0, self.tol, get_default_tol(x))

    def with_recorder(self, record: Callable[[Tree], Tree] | None, layout: Layout) -> "SolverOptions":
        return self if record is None else self._replace(record=make_recorder(record, layout))

    def with_constraint_tolerances(
        self, problem: Problem, max_violation: ArrayLike | None, tol: ArrayLike | None
    ) -> "SolverOptions":
        """Sets `max_violation` and `pdhg_tol` from the user's arguments. PDHG's default tolerance is looser."""
        if max_violation is not None:
            max_violation = validation.check_positive(max_violation, "max_violation")
        if problem.constraint_system is None:
            return self
        pdhg_tol = self.tol
        if tol is None and _is_single_precision(problem.geometry.layout.leaves):
            pdhg_tol = _DEFAULT_PDHG_TOL_FLOAT32
        elif tol is None and not problem.constraint_system.is_entrywise:
            pdhg_tol = _DEFAULT_PDHG_TOL_FLOAT64_CURVED
        return self._replace(max_violation=max_violation, pdhg_tol=pdhg_tol)


def make_solver_options(
    problem: Problem,
    assumptions: Assumptions,
    max_gap: ArrayLike | None,
    tol: ArrayLike | None,
    max_steps: ArrayLike | None,
    history: bool | int | None,
    progress: bool | None,
) -> SolverOptions:
    """Validates the user's arguments, and fills in the defaults."""
    if max_gap is not None:
        max_gap = validation.check_positive(max_gap, "max_gap", allow_zero=True)
        if not assumptions.can_certify(problem.geometry):
            raise ValueError(NO_CERTIFICATE_MESSAGE)
    if tol is None:
        tol = get_default_tol(problem.geometry.layout.leaves)
    if max_steps is None:
        max_steps = DEFAULT_MAX_STEPS
    elif history or not tree.is_traced(max_steps):  # the history's length depends on max_steps
        max_steps = validation.check_count(max_steps, "max_steps")
        if max_steps > MAX_STEPS_LIMIT:
            raise ValueError(f"max_steps is limited to {MAX_STEPS_LIMIT:.0e}, but is {max_steps}.")
    else:
        max_steps = max_steps.astype(jnp.int32)
    interval = int(history) if isinstance(history, bool) else history or 0
    history_interval = validation.check_count(interval, "history", 0)
    return SolverOptions(
        max_gap=max_gap,
        tol=validation.check_positive(tol, "tol", allow_zero=True),
        max_steps=max_steps,
        history_interval=history_interval,
        history_length=-(-max_steps // history_interval) if history_interval else 0,
        progress=bool(progress),
    )
