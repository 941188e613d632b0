"""Adapters that run mesh-unaware code on sharded arrays: under Explicit mesh axes, and inside `shard_map`."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxgd._backend import promotion
from jaxgd._utils import progress_bar, tree
from jaxgd._utils.tree import Tree


def _find_explicit_mesh(arguments: Tree) -> AbstractMesh | None:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in tree.leaves(arguments) if isinstance(leaf, jax.Array))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _is_inside_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _get_varying_axes(leaf: Array) -> frozenset[Hashable]:
    return jax.typeof(leaf).manual_axis_type.varying


def call_with_auto_axes(function: Callable[..., Tree], *arguments: Tree, sharded_like: Tree = None) -> Tree:
    """Calls `function` with Explicit mesh axes switched to Auto, under which the compiler can partition any operation.

    The result has the sharding of `sharded_like`, or is replicated if that is None.
    """
    mesh = _find_explicit_mesh(arguments)
    if mesh is None:
        return function(*arguments)
    specs = PartitionSpec() if sharded_like is None else tree.map(lambda x: jax.typeof(x).sharding.spec, sharded_like)
    shardings = tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=shardings)(*arguments)


def unify_varying_axes(state: Tree, body_fun: Callable[[Tree], Tree]) -> tuple[Tree, Callable[[Tree], Tree]]:
    """Returns the initial state and the body of a loop, adapted so that the carry has one type inside `shard_map`.

    Every leaf is marked as varying over each mesh axis over which some input or output of `body_fun` varies.
    """
    if not _is_inside_shard_map():
        return state, body_fun
    carry_leaves = tree.leaves((state, jax.eval_shape(body_fun, state)))
    varying_axes = frozenset().union(*map(_get_varying_axes, carry_leaves))

    def mark_varying(leaf: Array) -> Array:
        return jax.lax.pcast(leaf, tuple(varying_axes - _get_varying_axes(leaf)), to="varying")

    return tree.map(mark_varying, state), lambda state: tree.map(mark_varying, body_fun(state))


def require_shard_invariant(values: Tree, name: str) -> None:
    """Rejects `values` that vary across the shards of a `shard_map`: JAX would sum the separate problems' gradients."""
    if not _is_inside_shard_map():
        return
    if any(_get_varying_axes(leaf) for leaf in tree.leaves(values) if tree.is_traced(leaf)):
        raise ValueError(
            f"{name} differs between the shards of this shard_map. For a separate solve on each shard, pass "
            "check_vma=False to shard_map. For one solve over all shards, end minimize's objective in a psum."
        )


def wrap_public_solver(solver: Callable[..., Any]) -> Any:
    """Wraps `solver` to run with standard promotion, the default progress bar, and Explicit mesh axes set to Auto.

    On a mesh with Explicit axes, its result is replicated. The caller's transfer guard is lifted, because a solve
    passes its scalar options to the device and reads its status back.
    """

    @functools.wraps(solver)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() - {"args"}:
            require_shard_invariant(kwargs[name], name)
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=lambda node: isinstance(node, Iterator))
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        # Only JAX arrays pass through `auto_axes`. This list keeps the result's structure and its host values.
        results: list[Any] = []

        def solve_from_arrays(arrays: dict[int, Array]) -> list[Array]:
            args, kwargs = structure.unflatten([arrays.get(index, leaf) for index, leaf in enumerate(leaves)])
            results.append(solver(*args, **kwargs))
            return [leaf for leaf in tree.leaves(results) if isinstance(leaf, jax.Array)]

        with (
            jax.transfer_guard("allow"),  # as a decorator it would add a frame between a warning and its caller
            promotion.use_standard_rules(),
            progress_bar.display_after_delay(enabled=kwargs.get("progress") is None),
        ):
            if _find_explicit_mesh(arrays) is None:
                return solver(*args, **kwargs)
            replicated = iter(call_with_auto_axes(solve_from_arrays, arrays))
            return tree.map(lambda leaf: next(replicated) if isinstance(leaf, jax.Array) else leaf, results[0])

    return wrapper
