"""Loops and conditionals that are lowered differently for a CPU and for an accelerator.

An accelerator waits for the host at each data-dependent loop test or branch. Its forms therefore run a fixed number
of unrolled iterations between tests, and discard the results of surplus iterations with a select.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.typing import ArrayLike

from jaxgd._backend.scalar_packing import PackedTree
from jaxgd._backend.sharding import unify_varying_axes
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

# From this number of entries, a pass over an array costs a GPU more than a test of whether the pass is needed.
LARGE_ARRAY_SIZE = 2**22
_MAX_UNROLLED_OPERATIONS = 800  # in one unrolled loop body; this bounds the compile time
_MAX_UNROLL_FACTOR = 32


def dispatch_by_platform[Output](
    operand: Tree, cpu: Callable[[Any], Output], accelerator: Callable[[Any], Output]
) -> Output:
    """Returns `cpu(operand)` or `accelerator(operand)`. Both are traced, and only one is lowered."""
    return lax.platform_dependent(operand, cpu=cpu, default=accelerator)


def _count_operations(jaxpr: Jaxpr) -> int:
    """Counts the equations after unrolling. A nested while loop counts as the maximum, which prevents unrolling."""
    count = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "while":
            count += _MAX_UNROLLED_OPERATIONS
        else:
            nested_count = sum(map(_count_operations, jaxprs_in_params(eqn.params)))
            count += max(1, nested_count * eqn.params.get("unroll", 1))
    return count


def _choose_unroll_factor(length: int, body_fun: Callable[..., Tree], *arguments: Tree) -> int:
    """Returns the number of iterations to unroll.

    A GPU launches each iteration as one graph, at the cost of about 15 kernels, so short iterations share a graph.
    """
    operation_count = _count_operations(jax.make_jaxpr(body_fun)(*arguments).jaxpr)
    return max(1, min(_MAX_UNROLL_FACTOR, length, _MAX_UNROLLED_OPERATIONS // operation_count))


def _run_unrolled_scan[State](
    body_fun: Callable[[State, Tree], tuple[State, Tree]], state: State, inputs: Tree, length: int
) -> tuple[State, Tree]:
    abstract_input = tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), inputs)
    unroll = _choose_unroll_factor(length, body_fun, state, abstract_input)

    def run_body_after_barrier(state: State, item: Tree) -> tuple[State, Tree]:
        # The barrier keeps the kernels of all iterations identical, so they are compiled once.
        return body_fun(lax.optimization_barrier(state), item)

    return lax.scan(run_body_after_barrier if unroll > 1 else body_fun, state, inputs, length, unroll=unroll)


def _strip_weak_types[State](state: State) -> State:
    return tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)


def scan[State](
    body_fun: Callable[[State, Tree], tuple[State, Tree]], state: State, inputs: Tree, length: int
) -> tuple[State, Tree]:
    """Runs `lax.scan`, unrolled on an accelerator."""
    body_fun = jax.jit(body_fun)  # traced once for both platforms
    return dispatch_by_platform(
        _strip_weak_types(state),
        cpu=lambda state: lax.scan(body_fun, state, inputs, length),
        accelerator=lambda state: _run_unrolled_scan(body_fun, state, inputs, length),
    )


def while_loop[State](
    cond_fun: Callable[[State], Array],
    body_fun: Callable[[State], State],
    state: State,
    chunk_size: int = 1,
    *,
    single_chunk: bool = False,
    pack_scalars: bool = False,
) -> State:
    """Runs `lax.while_loop`, in chunks on an accelerator. Both forms give the same result.

    An accelerator runs `chunk_size` iterations between host synchronisations; those after termination leave the state
    unchanged. Set `single_chunk` if the loop always ends within one chunk: there is then no synchronisation.

    `pack_scalars` carries the state as a `PackedTree`, which suits many scalars, except under `vmap` on a CPU.
    """
    if pack_scalars:
        return while_loop(
            lambda packed: cond_fun(packed.unpack()),
            lambda packed: PackedTree(body_fun(packed.unpack())),
            PackedTree(state),
            chunk_size,
            single_chunk=single_chunk,
        ).unpack()
    state, body_fun = unify_varying_axes(state, body_fun)
    if chunk_size == 1:
        return lax.while_loop(cond_fun, body_fun, state)
    body_fun = jax.jit(body_fun)

    def run_in_chunks(state: State) -> State:
        def run_masked_iteration(packed: PackedTree, _: None) -> tuple[PackedTree, None]:
            state = packed.unpack()
            return PackedTree(tree.where(cond_fun(state), body_fun(state), state)), None

        def run_chunk(packed: PackedTree) -> PackedTree:
            return _run_unrolled_scan(run_masked_iteration, packed, None, chunk_size)[0]

        if single_chunk:
            return run_chunk(PackedTree(state)).unpack()
        return lax.while_loop(lambda packed: cond_fun(packed.unpack()), run_chunk, PackedTree(state)).unpack()

    return dispatch_by_platform(
        _strip_weak_types(state), cpu=functools.partial(lax.while_loop, cond_fun, body_fun), accelerator=run_in_chunks
    )


def run_do_while[State](
    body_fun: Callable[[State], tuple[State, Array]],
    state: State,
    max_iterations: int,
    chunk_size: int = 1,
    *,
    pack_scalars: bool = False,
) -> State:
    """Applies `body_fun` between 1 and `max_iterations` times. It returns the next state and whether to continue."""

    def run_iteration(carry: tuple[State, ArrayLike, ArrayLike]) -> tuple[State, Array, Array]:
        state, _, iteration = carry
        state, should_continue = body_fun(state)
        return state, should_continue & (iteration + 1 < max_iterations), iteration + 1

    state, _, _ = while_loop(
        lambda carry: carry[1],
        run_iteration,
        (state, True, 0),
        min(chunk_size, max_iterations),
        single_chunk=chunk_size >= max_iterations,
        pack_scalars=pack_scalars,
    )
    return state


def run_bounded_loop[State](
    count: Array, body_fun: Callable[[Array, State], State], state: State, max_count: int
) -> State:
    """Runs `lax.fori_loop` from 0 to `count`, which is at most `max_count`.

    An accelerator runs `max_count` iterations with no loop test; those from `count` on leave the state unchanged.
    """

    @jax.jit
    def increment_and_run(carry: tuple[Array, State]) -> tuple[Array, State]:
        index, state = carry
        return index + 1, body_fun(index, state)

    initial_carry, run_iteration = unify_varying_axes((jnp.int32(0), _strip_weak_types(state)), increment_and_run)

    def run_with_loop_test(carry: tuple[Array, State]) -> State:
        return lax.while_loop(lambda carry: carry[0] < count, run_iteration, carry)[1]

    def run_masked(carry: tuple[Array, State]) -> State:
        first_index, initial_state = carry
        unroll = _choose_unroll_factor(max_count, run_iteration, carry)

        def run_chunk(packed: PackedTree, chunk_start: Array) -> tuple[PackedTree, None]:
            for offset in lax.optimization_barrier(list(np.arange(unroll, dtype=np.int32))):
                state = tree.map(_apply_barrier_if_float, packed).unpack()
                index = first_index + chunk_start + offset
                is_active = index < count
                _, next_state = run_iteration((jnp.minimum(index, max_count - 1), state))
                packed = PackedTree(tree.where(is_active, next_state, state))
            return packed, None

        packed, _ = lax.scan(run_chunk, PackedTree(initial_state), jnp.arange(0, max_count, unroll, dtype=jnp.int32))
        return packed.unpack()

    return dispatch_by_platform(initial_carry, cpu=run_with_loop_test, accelerator=run_masked)


def _apply_barrier_if_float(leaf: Array) -> Array:
    # Each integer counter that passed through the barrier would cost a kernel in every iteration.
    return lax.optimization_barrier(leaf) if tree.is_float(leaf) else leaf


def cond_or_select[Output](
    condition: Array, true_fun: Callable[[], Output], false_fun: Callable[[], Output], *, is_cheap: bool
) -> Output:
    """Runs `lax.cond`. If `is_cheap`, an accelerator evaluates both branches, which is faster than synchronising."""
    if not is_cheap:
        return lax.cond(condition, true_fun, false_fun)
    true_fun = jax.jit(true_fun)
    return dispatch_by_platform(
        condition,
        cpu=lambda condition: lax.cond(condition, true_fun, false_fun),
        accelerator=lambda condition: tree.where(condition, true_fun(), false_fun()),
    )


def cond_any[State](condition: Array, update: Callable[[State], State], state: State) -> State:
    """Returns `update(state)` if `condition` holds, and `state` otherwise.

    Under `vmap`, `lax.cond` always evaluates both branches. This loop of at most one iteration skips `update` unless
    some batch element needs it.
    """
    return while_loop(lambda carry: carry[0], lambda carry: (False, update(carry[1])), (condition, state))[1]


def call_with_batch_size[Output](function: Callable[..., Output], *arguments: Tree) -> Output:
    """Returns `function(batch_size, *arguments)`, where `batch_size` is the product of the enclosing `vmap` sizes."""

    def make_call(batch_size: int, apply_vmaps: Callable[[Callable[..., Tree]], Callable[..., Tree]]) -> Any:
        call = jax.custom_batching.custom_vmap(apply_vmaps(lambda *arguments: function(batch_size, *arguments)))

        @call.def_vmap
        def retrace_with_axis(axis_size: int, in_batched: Tree, *arguments: Tree) -> tuple[Tree, Tree]:
            in_axes = tree.map(lambda is_batched: 0 if is_batched else None, tuple(in_batched))
            batched_call = make_call(batch_size * axis_size, lambda inner: jax.vmap(apply_vmaps(inner), in_axes))
            result = batched_call(*arguments)
            return result, tree.map(lambda _: True, result)

        return call

    return make_call(1, lambda inner: inner)(*arguments)
