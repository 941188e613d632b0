"""The Frank-Wolfe (conditional gradient) method, with the open-loop step length 2/(t + 2)."""

from jaxgd._problem.problem import Point, Problem
from jaxgd._utils.tree import Tree
from jaxgd.methods._base import Context, Method, Step


class frank_wolfe(Method):
    """The conditional gradient method: x ← x + 2/(t + 2) · (v − x), where v minimises ∇f(x)·v over the set.

    With an L-Lipschitz gradient and a set of diameter D, the error after t steps is at most 2LD²/(t + 2).

    Raises:
        ValueError: From the solver, if there is a penalty, or the set is not bounded and convex.

    Examples:
        >>> from jaxgd import methods, minimize, sets
        >>> options = {"constraint": sets.Box(1, 8), "method": methods.frank_wolfe()}
        >>> print(minimize(lambda x: x**2, 8.0, tol=0.0, max_steps=2, **options).x)
        1.0

    References:
        Bubeck, "Convex optimization: algorithms and complexity", Foundations and Trends in Machine Learning, 2015,
        Theorem 3.8.
    """

    def prepare(self, problem: Problem) -> Method:
        geometry = problem.geometry
        if geometry.has_penalty or not (geometry.is_bounded and geometry.constraint.convex):
            raise ValueError("frank_wolfe requires a bounded convex constraint=, and does not support penalty=.")
        return self

    def step(self, state: Tree, point: Point, context: Context) -> Step:
        t = context.steps.astype(point.x.dtype)
        vertex = context.geometry.minimize_linear(point.gradient)
        return Step(x=point.x + 2 / (t + 2) * (vertex - point.x), size=t + 1)
