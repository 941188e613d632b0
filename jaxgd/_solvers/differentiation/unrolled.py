"""Unrolled differentiation, with two-level checkpointing: reverse mode through n steps stores about 2√n carries."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgd._backend import control_flow
from jaxgd._backend.precision import strip_precision_requests
from jaxgd._problem.problem import Problem
from jaxgd._utils.tree import Tree
from jaxgd.methods import Context, Method

StepFunction = Callable[[Tree, Array], Tree]


def _strip_precision_on_cpu(step: StepFunction) -> StepFunction:
    """Returns `step` without matmul precision requests on a CPU, where it is faster without them.

    An opaque call would not do: differentiation inlines it before lowering, but keeps both sides of a platform branch.
    """

    def dispatch_step(*inputs: Tree) -> Tree:
        closed_jaxpr, output_shapes = jax.make_jaxpr(step, return_shape=True)(*inputs)

        def evaluate(jaxpr: Any, leaves: list[Array]) -> list[Array]:
            return jax.core.eval_jaxpr(jaxpr, closed_jaxpr.consts, *leaves)

        outputs = control_flow.dispatch_by_platform(
            jax.tree.leaves(inputs),
            functools.partial(evaluate, strip_precision_requests(closed_jaxpr.jaxpr)),
            functools.partial(evaluate, closed_jaxpr.jaxpr),
        )
        return jax.tree.structure(output_shapes).unflatten(outputs)

    return dispatch_step


def scan_steps(step: StepFunction, carry: Tree, step_count: int) -> Tree:
    """Applies `carry = step(carry, index)` for each index in range(step_count)."""
    step = _strip_precision_on_cpu(step)
    block_size = max(1, math.isqrt(step_count))
    blocked_step_count = step_count // block_size * block_size

    def run_steps(carry: Tree, indices: Array) -> Tree:
        carry, _ = lax.scan(lambda carry, index: (jax.checkpoint(step)(carry, index), None), carry, indices)
        return carry

    @jax.checkpoint
    def run_block(carry: Tree, first_index: Array) -> tuple[Tree, None]:
        return run_steps(carry, first_index + jnp.arange(block_size, dtype=jnp.int32)), None

    carry, _ = lax.scan(run_block, carry, jnp.arange(0, blocked_step_count, block_size, dtype=jnp.int32))
    if blocked_step_count < step_count:
        carry = run_steps(carry, jnp.arange(blocked_step_count, step_count, dtype=jnp.int32))
    return carry


def replay_steps(problem: Problem, method: Method, x0: Array, iterate_count: int, selected_index: Array) -> Array:
    """Recomputes iterate `selected_index` of a run with `iterate_count` iterates, as a differentiable function."""
    initial_iterate = problem.geometry.project(x0)

    def take_step(carry: tuple[Array, Tree], index: Array) -> tuple[Array, Tree]:
        x, method_state = carry
        step = method.step(method_state, problem.evaluate(x), Context(problem, index, initial_iterate))
        return jax.tree.map(lambda new, old: jnp.where(index < selected_index, new, old), (step.x, step.state), carry)

    x, _ = scan_steps(take_step, (initial_iterate, method.init(initial_iterate)), iterate_count - 1)
    return x
