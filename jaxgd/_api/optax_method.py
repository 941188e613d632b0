"""Converts the `method` argument to a `Method`, and adapts an optax optimizer to that interface."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd._jaxpr.closure import ClosureConverted
from jaxgd._problem.problem import Point, Problem
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.methods import Context, Method, Step
from jaxgd.transforms._constrain import constrain, is_optimizer

type MethodLike = Method | optax.GradientTransformation | optax.MultiSteps


class OptaxMethod(Method):
    """Runs an optax optimizer on the user's pytree, inside `constrain`, which applies the set and the penalty."""

    def __init__(self, optimizer: optax.GradientTransformation, problem: Problem, *, exact_gradients: bool) -> None:
        prox_term = problem.geometry
        layout = prox_term.layout
        constrained = constrain(optimizer, prox_term.constraint, penalty=prox_term.penalty)
        state_types: Tree = None  # set when `init` is traced

        def init(x: Array) -> optax.OptState:
            nonlocal state_types
            state = constrained.init(layout.unflatten(x))
            state_types = tree.map(jax.typeof, state)
            return tree.unwrap_keys(state)  # a stored state holds plain arrays, not typed PRNG keys

        def update(state: optax.OptState, point: Point) -> tuple[Array, optax.OptState]:
            x = layout.unflatten(point.x)
            gradient = layout.unflatten(point.gradient)
            extra = {"value": point.value, "grad": gradient}
            if exact_gradients:  # a line search needs the objective
                extra["value_fn"] = lambda x: problem.compute_value(layout.flatten(x))
            state = tree.map(lambda leaf, leaf_type: tree.cast_leaf(leaf, leaf_type.dtype), state, state_types)
            updates, state = constrained.update(gradient, state, x, **extra)
            return layout.flatten(optax.apply_updates(x, updates)), tree.unwrap_keys(state)

        abstract_x = jax.ShapeDtypeStruct((layout.size,), tree.get_working_dtype(layout.leaves))
        self._init = ClosureConverted(init, abstract_x, source=optimizer.update)
        abstract_inputs = jax.eval_shape(lambda x: (self._init(x), Point.create_unevaluated(x)), abstract_x)
        self._update = ClosureConverted(update, *abstract_inputs, source=optimizer.update)

    def init(self, x: Array) -> optax.OptState:
        return self._init(x)

    def step(self, state: optax.OptState, point: Point, context: Context) -> Step:
        x, new_state = self._update(state, point)
        return Step(x, tree.map(lambda new, old: jnp.asarray(new, old.dtype), new_state, state))


def prepare_method(method: MethodLike, problem: Problem, *, exact_gradients: bool = True) -> Method:
    """Returns the `Method` to run. `exact_gradients` is False if each step sees only a batch or a round."""
    if is_optimizer(method):
        return OptaxMethod(method, problem, exact_gradients=exact_gradients)
    if not isinstance(method, Method):
        raise TypeError(
            "method must be a value from jaxgd.methods, such as gradient_descent(0.1), or an optax optimizer, "
            f"not {method!r}."
        )
    # This precedes the check below, because an error from `prepare` names the solver that supports the method.
    prepared = method.prepare(problem)
    if method.traits.is_adaptive and not exact_gradients:
        raise ValueError(f"{type(method).__name__} needs exact gradients of one objective. Use it with minimize.")
    return prepared
