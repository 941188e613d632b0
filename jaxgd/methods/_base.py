"""The protocol between a solver and a method: the solver evaluates a point, and the method returns the next one."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxgd._certificate.minorant import AffineMinorant
from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._problem.problem import Point, Problem, Secant
from jaxgd._problem.prox_term import ProxTerm
from jaxgd._utils import tree, validation
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree


class Context(NamedTuple):
    """The solver's inputs to `Method.step`. The fields from `point` on are set only for adaptive methods.

    Attributes:
        problem: The objective and the set. `context.geometry.prox(z, step)` is the proximal map, or the projection.
        steps: The number of steps that this method has taken.
        origin: The first iterate of the run.
        convex: Whether the caller passed `convex=True`.
        primed: Whether `Method.prime` has been called.
        point: The last point that the method accepted.
        secant: Statistics of the step from `point` to the point just evaluated.
        goal: The decrease tolerance: a smaller decrease of the objective is not worth a step.
        scale: The objective's scale: a decrease of this size is large.
        challenge: The step number, from 1, within a verification, which searches for a value below that of a
            candidate solution. It is 0 at other times.

    Examples:
        >>> from jaxgd import methods
        >>> step_size = lambda context: 1 / (context.steps + 1)
        >>> step_size(methods.Context(problem=None, steps=3, origin=0.0))
        0.25
    """

    problem: Problem
    steps: Array
    origin: Array
    convex: bool = False
    primed: bool = False
    # Not typed as optional, since the methods that read these two always receive them.
    point: Point = None  # type: ignore[assignment]
    secant: Secant = None  # type: ignore[assignment]
    goal: ArrayLike = 0.0
    scale: ArrayLike = 0.0
    challenge: ArrayLike = 0

    @property
    def geometry(self) -> ProxTerm:
        return self.problem.geometry

    @property
    def is_first_step(self) -> Array:
        return self.steps == 0

    @property
    def is_verifying(self) -> Array:
        return self.challenge > 0

    @property
    def starts_verification(self) -> Array:
        return self.challenge == 1


class StepInfo(NamedTuple):
    """An adaptive method's diagnostics for the trial point just evaluated, which the termination test reads."""

    accepted: Array
    predicted_decrease: Array  # by the method's model, before this step; infinite if unknown
    curvature_scale: ArrayLike = 0.0  # curvature · x², which converts a relative error in x to one in the objective
    speculative_decrease: ArrayLike = 0.0  # unlikely, but to be searched for before convergence is declared
    minorant: AffineMinorant | None = None  # gives a tighter bound than the tangent at the accepted point
    evaluations: ArrayLike = 0  # gradient evaluations by the method, in addition to the solver's one
    # The model resolves every direction without damping, so a verification would only repeat the prediction.
    is_conclusive: ArrayLike = False


class Traits(NamedTuple):
    """The static properties of a method that the solver depends on."""

    # `step` returns a `StepInfo`. Such a method compares objective values, so it needs exact gradients.
    is_adaptive: bool = False
    # It is preconditioned in every direction, so it can verify a candidate solution.
    can_verify: bool = False
    # The predicted decrease is this power of the distance to the solution: 2 if smooth, 1 if nonsmooth.
    growth_order: int = 2
    # The last accepted point may not have the lowest value so far.
    is_nonmonotone: bool = False
    # The first call of `travel` projects x, which saves compiling a second projection.
    projects_initial_point: bool = False
    # On an accelerator, a redundant step costs less than a test of the loop's predicate.
    has_cheap_step: bool = True
    # The predicted decrease is that of the next step, from the point just evaluated if that is accepted.
    predicts_next_step: bool = False
    # The version of its state's format. A stored state of another version is discarded.
    version: int = 1

    @property
    def can_escape_saddle(self) -> bool:
        """Whether a first-order method perturbs x in a verification, by the projection that it uses for x0."""
        return self.projects_initial_point


class Theorem(NamedTuple):
    """A guarantee: given `radius` and `lipschitz`, the best of `steps` iterates is within `bound` of the optimum."""

    steps: ArrayLike
    bound: ArrayLike
    radius: ArrayLike
    lipschitz: ArrayLike


class Step(NamedTuple):
    """The result of `Method.step`.

    Attributes:
        x: The next point to evaluate, as a flat vector in the set.
        state: The method's next state.
        size: The weight of the point just evaluated in averages of the iterates.
        report: An adaptive method's diagnostics for that point. Other methods leave it as `None`.

    Examples:
        >>> from jaxgd import methods
        >>> methods.Step(1.0, size=0.5)
        Step(x=1.0, state=(), size=0.5, report=None)
    """

    x: Array
    state: Tree = ()
    size: ArrayLike = 1.0
    report: StepInfo = None  # type: ignore[assignment]  # read only if the method is adaptive


class Method(Node):
    """An update rule, which computes the next iterate from an evaluated point.

    The solver runs the outer loop, evaluates each iterate, and tests for termination. One step may contain an inner
    loop with its own exit test and its own evaluations: `newton` solves a subproblem, and `svrg` runs an epoch over
    the data.

    To define a method, subclass this and implement `step`, and `init` if it has a state. `point.x` and
    `point.gradient` are flat vectors, whatever the structure of x.

    Examples:
        >>> from jaxgd import methods, minimize
        >>> class quarter_steps(methods.Method):
        ...     def step(self, state, point, context):
        ...         return methods.Step(context.geometry.prox(point.x - 0.25 * point.gradient, 0.25))
        >>> print(minimize(lambda x: x**2, 8.0, method=quarter_steps(), tol=0.0, max_steps=3).x)
        2.0
    """

    traits: ClassVar[Traits] = Traits()

    @property
    def theorem(self) -> Theorem | None:
        """The convergence guarantee for a run of a fixed length, if the method has one."""
        return None

    def idle_limit(self, size: int, steps: Array) -> ArrayLike:
        """Returns how many steps without progress count as a stall, on `size` variables and after `steps` in total."""
        return 30 + steps // 4  # a slowly converging run has long plateaus

    def init(self, x: Array) -> Tree:
        """Returns the state before the first step. It may depend only on the shape and dtype of `x`."""
        return ()

    def step(self, state: Tree, point: Point, context: Context) -> Step:
        raise NotImplementedError

    def plain_size(self, steps: Array, x: Array) -> Array | None:
        """Returns η if an unconstrained step is exactly x − η·gradient, and otherwise `None`.

        Such a step on a sparse row updates only that row's columns.
        """
        return None

    def prime(self, state: Tree, problem_at: Callable[[Array], Problem], count: ArrayLike, x: Array) -> Tree:
        """Initialises the state from the next `count` losses, `problem_at(0)` onward, evaluated at `x`.

        One-time work done here stays out of the loop of steps.
        """
        return state

    def travel(self, state: Tree, x: Array, context: Context) -> tuple[Array, Tree]:
        """Returns the trial point to evaluate and the next state, given the `x` that the last step returned.

        Unlike work done in `step`, work done here is skipped if the run terminates.
        """
        return x, state

    def evaluate(self, state: Tree, x: Array, context: Context) -> tuple[Point, Tree]:
        """Evaluates an adaptive method's trial point. A method overrides this to keep more than the gradient."""
        return context.problem.evaluate(x), state

    def prepare(self, problem: Problem) -> "Method":
        """Checks that the method supports `problem`, and returns the method to run. Called outside `jit`."""
        return self


class StepSize(Node):
    """A positive number or an optax schedule, as a function of the step count. A negative value becomes NaN."""

    def __init__(self, step_size: optax.ScalarOrSchedule) -> None:
        self.rule: Callable[[Array], Array] | Array
        if callable(step_size):
            self.rule = ClosureConverted(step_size, jax.ShapeDtypeStruct((), jnp.int32))
        else:
            self.rule = validation.check_positive(step_size, "step_size")

    def __call__(self, step_count: Array, x: Array) -> Array:
        step_size = jnp.asarray(self.rule(step_count) if callable(self.rule) else self.rule, x.dtype)
        return tree.fill_nan_unless(step_size >= 0, step_size)

    def __repr__(self) -> str:
        return "schedule" if callable(self.rule) else repr(self.rule)
