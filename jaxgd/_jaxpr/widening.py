"""Evaluates in float64 a function that was traced in float32.

An equation is widened if one of its operands is, so all that does not depend on the arguments keeps its rounding: it is
the function's data. In a loop or a conditional, every float is widened.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgd._backend.opaque_call import OPAQUE_CALL_PRIMITIVE, replace_jaxpr_inputs
from jaxgd._jaxpr.traversal import bind_equation, interpret_jaxpr
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree

_CALL_PRIMITIVES = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", OPAQUE_CALL_PRIMITIVE.name)

# The operations of which affine and quadratic functions consist. Any other runs in its original precision.
_WIDENED_PRIMITIVES = frozenset({
    "add", "add_any", "sub", "neg", "mul", "div", "square", "integer_pow", "dot_general", "conv_general_dilated",
    "reduce_sum", "reduce_window_sum", "cumsum", "triangular_solve", "bcoo_dot_general", "bcsr_dot_general",
    "broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice", "dynamic_update_slice",
    "concatenate", "split", "stack", "unstack", "tile", "pad", "gather", "scatter", "scatter-add", "scatter-sub",
    "select_n", "copy", "convert_element_type", "stop_gradient", "optimization_barrier", "device_put",
    "sharding_constraint", "reshard", "scan", "cond", "while", "custom_linear_solve",
})  # fmt: skip


def trace_for_widening(function: Callable[..., Tree], *examples: Tree) -> Partial:
    """Returns `function` as a pytree to be called with float64 arguments, where float64 is enabled."""
    closed_jaxpr, abstract_outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
    jaxpr = closed_jaxpr.jaxpr
    jaxpr = replace_jaxpr_inputs(jaxpr, [*jaxpr.constvars, *jaxpr.invars])

    def evaluate(constants: list[Any], *arguments: Tree) -> Tree:
        outputs = _evaluate_widened(jaxpr, [*constants, *tree.leaves(arguments)])
        return jax.tree.structure(abstract_outputs).unflatten(outputs)

    return Partial(evaluate, list(closed_jaxpr.consts))


def _widen_dtype(dtype: Any) -> Any:
    return np.dtype(np.float64) if dtype == np.float32 else dtype


def _cast(value: Any, dtype: Any) -> Any:
    return value if getattr(value, "dtype", None) == dtype else jnp.asarray(value, dtype)


def _evaluate_widened(jaxpr: core.Jaxpr, inputs: list[Any]) -> list[Any]:
    outputs = interpret_jaxpr(jaxpr, inputs, _bind_widened, _CALL_PRIMITIVES)
    return [_cast(output, _widen_dtype(atom.aval.dtype)) for output, atom in zip(outputs, jaxpr.outvars, strict=True)]


def _bind_widened(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    dtypes = [atom.aval.dtype for atom in eqn.invars]
    has_wide_operand = any(
        getattr(value, "dtype", dtype) != dtype for value, dtype in zip(operands, dtypes, strict=True)
    )
    if has_wide_operand and eqn.primitive.name in _WIDENED_PRIMITIVES:
        dtypes = [_widen_dtype(dtype) for dtype in dtypes]
        eqn = eqn.replace(params={name: _widen_parameter(value) for name, value in eqn.params.items()})
    return bind_equation(eqn, [_cast(value, dtype) for value, dtype in zip(operands, dtypes, strict=True)])


def _widen_parameter(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return _widen_dtype(value)
    if isinstance(value, tuple) and any(isinstance(item, core.Jaxpr) for item in value):
        return jax.tree.map(_widen_parameter, value)
    if not isinstance(value, core.Jaxpr):
        return value
    inputs = [atom.aval.update(dtype=_widen_dtype(atom.aval.dtype)) for atom in value.invars]
    return jax.make_jaxpr(lambda *inputs: _evaluate_widened(value, list(inputs)))(*inputs)
