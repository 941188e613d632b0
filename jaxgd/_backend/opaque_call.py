"""A call primitive that is opaque to partial evaluation, so that custom derivative rules survive `lax.scan`.

When JAX differentiates a scan in reverse mode, it hoists loop-invariant computations, and in doing so replaces each
`custom_jvp` function by its body. A second derivative would then differentiate that body. JAX cannot inline a
primitive that it does not know.

The called jaxpr is also lowered as a unit, which lets the CPU lowering apply `precision.strip_precision_requests`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as core
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching, mlir

from jaxgd._backend.precision import strip_precision_requests
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

OPAQUE_CALL_PRIMITIVE = core.Primitive("jaxgd_sealed")  # the name is part of stored checksums
OPAQUE_CALL_PRIMITIVE.multiple_results = True


def is_staging() -> bool:
    """Returns whether operations are being staged into a jaxpr, as under `jit` or in a loop body."""
    return tree.is_traced(jax.device_put(0))


def make_opaque(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Wraps a function of pytrees of arrays so that it is staged as one opaque call. Eager calls are unaffected."""

    def call_opaque(*arguments: Tree) -> Tree:
        if not is_staging():
            return function(*arguments)
        closed_jaxpr, abstract_outputs = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(
            *arguments
        )
        jaxpr = closed_jaxpr.jaxpr
        jaxpr = replace_jaxpr_inputs(jaxpr, [*jaxpr.constvars, *jaxpr.invars])
        outputs = OPAQUE_CALL_PRIMITIVE.bind(*closed_jaxpr.consts, *tree.leaves(arguments), jaxpr=jaxpr)
        return jax.tree.structure(abstract_outputs).unflatten(outputs)

    return call_opaque


def replace_jaxpr_inputs(jaxpr: core.Jaxpr, inputs: list[core.Var]) -> core.Jaxpr:
    """Returns a jaxpr with the same equations and outputs, with `inputs` as its invars and no constvars."""
    return core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, jaxpr.debug_info.with_unknown_names())


def _evaluate_jaxpr(*inputs: Array, jaxpr: core.Jaxpr) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, [], *inputs)


def _evaluate_jaxpr_on_cpu(*inputs: Array, jaxpr: core.Jaxpr) -> list[Array]:
    return _evaluate_jaxpr(*inputs, jaxpr=strip_precision_requests(jaxpr))


def _get_nonzero_tangents(tangents: Sequence[Any]) -> dict[int, Array]:
    """Returns the tangents that are not symbolic zeros, by input index."""
    return {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero | SymbolicZero)}


def _compute_jvp(
    jaxpr: core.Jaxpr, primals: Sequence[Array], nonzero_tangents: dict[int, Array]
) -> tuple[list[Array], list[Array | None]]:
    """Returns the outputs of `jaxpr` and their tangents. The tangent of a non-float output is None."""

    def evaluate_with(perturbed: dict[int, Array]) -> list[Array]:
        return _evaluate_jaxpr(*(perturbed.get(index, primal) for index, primal in enumerate(primals)), jaxpr=jaxpr)

    perturbed = {index: primals[index] for index in nonzero_tangents}
    outputs, tangents = jax.jvp(evaluate_with, (perturbed,), (nonzero_tangents,))
    pairs = zip(outputs, tangents, strict=True)
    return outputs, [tangent if tree.is_float(output) else None for output, tangent in pairs]


def _fill_symbolic_zeros(zero_type: type, outputs: list[Array], tangents: list[Array | None]) -> list[Any]:
    return [
        zero_type(jax.typeof(output).to_tangent_aval()) if tangent is None else tangent
        for output, tangent in zip(outputs, tangents, strict=True)
    ]


def _jvp_rule(primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: core.Jaxpr) -> tuple[list[Array], list[Any]]:
    outputs, output_tangents = _compute_jvp(jaxpr, primals, _get_nonzero_tangents(tangents))
    return outputs, _fill_symbolic_zeros(ad.Zero, outputs, output_tangents)


def _batching_rule(
    axis_data: Any, inputs: Sequence[Array], in_axes: Sequence[int | None], *, jaxpr: core.Jaxpr
) -> tuple[list[Array], Sequence[int | None]]:
    if all(axis is None for axis in in_axes) and not jaxpr.effects:  # using an axis name is an effect
        return OPAQUE_CALL_PRIMITIVE.bind(*inputs, jaxpr=jaxpr), [None] * len(jaxpr.outvars)
    vmap = functools.partial(
        jax.vmap, axis_name=axis_data.name, axis_size=axis_data.size, spmd_axis_name=axis_data.spmd_name
    )
    batched_function = jax.custom_jvp(vmap(lambda *inputs: _evaluate_jaxpr(*inputs, jaxpr=jaxpr), tuple(in_axes)))

    # JAX's own batching of a custom rule fails if the rule and its function put the batch on different axes.
    def compute_batched_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        nonzero_tangents = _get_nonzero_tangents(tangents)
        tangent_axes = {index: in_axes[index] for index in nonzero_tangents}
        batched_jvp = vmap(functools.partial(_compute_jvp, jaxpr), (tuple(in_axes), tangent_axes))
        outputs, output_tangents = batched_jvp(tuple(primals), nonzero_tangents)
        return outputs, _fill_symbolic_zeros(SymbolicZero, outputs, output_tangents)

    batched_function.defjvp(compute_batched_jvp, symbolic_zeros=True)
    return make_opaque(batched_function)(*inputs), [0] * len(jaxpr.outvars)


OPAQUE_CALL_PRIMITIVE.def_impl(_evaluate_jaxpr)
OPAQUE_CALL_PRIMITIVE.def_effectful_abstract_eval(
    lambda *_, jaxpr: ([atom.aval for atom in jaxpr.outvars], jaxpr.effects)
)
mlir.register_lowering(OPAQUE_CALL_PRIMITIVE, mlir.lower_fun(_evaluate_jaxpr, multiple_results=True))
mlir.register_lowering(
    OPAQUE_CALL_PRIMITIVE, mlir.lower_fun(_evaluate_jaxpr_on_cpu, multiple_results=True), platform="cpu"
)
ad.primitive_jvps[OPAQUE_CALL_PRIMITIVE] = _jvp_rule
batching.fancy_primitive_batchers[OPAQUE_CALL_PRIMITIVE] = _batching_rule
