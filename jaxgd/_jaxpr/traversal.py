"""Interpreting, inlining and partitioning the equations of a jaxpr."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.extend.core as core
import numpy as np
from jax.tree_util import PyTreeDef

from jaxgd._backend.precision import use_full_precision
from jaxgd._utils.tree import Tree

type Atom = core.Var | core.Literal
type EquationRule = Callable[[core.JaxprEqn, list[Any]], list[Any]]  # (equation, operands) ↦ results
# For each variable that depends on x: an ndarray of its entries' indices in x, or None unless it only rearranges x.
type IndexMap = dict[core.Var, Any]

# The primitives that only rearrange an array, applied to an array of indices.
_INDEX_RULES: dict[str, Callable[..., Sequence[np.ndarray | None]]] = {
    "copy": lambda indices, **_: [indices],
    "convert_element_type": lambda indices, new_dtype, **_: [
        indices if new_dtype in (np.float32, np.float64) else None
    ],
    "reshape": lambda indices, new_sizes, dimensions, **_: [None if dimensions else indices.reshape(new_sizes)],
    "squeeze": lambda indices, dimensions: [indices.squeeze(tuple(dimensions))],
    "transpose": lambda indices, permutation: [indices.transpose(permutation)],
    "split": lambda indices, sizes, axis: np.split(indices, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda indices, axis: list(np.moveaxis(indices, axis, 0)),
    "slice": lambda indices, start_indices, limit_indices, strides: [
        indices[tuple(map(slice, start_indices, limit_indices, strides or [1] * indices.ndim))]
    ],
}


def bind_equation(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    """Applies the primitive of `eqn` to `operands`, and returns the list of its results."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def get_high_level_operation(eqn: core.JaxprEqn) -> object | None:
    """Returns the object that defines `eqn` if it is a hijax call, such as `custom_root`, and otherwise None."""
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def expand_high_level_call(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """Returns the jaxpr that computes the values of a hijax call. It lacks the call's derivative rules."""
    trace = jax.make_jaxpr(lambda *inputs: eqn.primitive.to_lojax(*inputs, **eqn.params))
    return trace(*[atom.aval for atom in eqn.invars])


def interpret_jaxpr(
    closed_jaxpr: core.ClosedJaxpr,
    inputs: Sequence[Any],
    rule: EquationRule,
    inlined_primitives: Collection[str] = ("jit",),
) -> list[Any]:
    """Evaluates a jaxpr by applying `rule` to each equation. It recurses into the calls in `inlined_primitives`."""
    jaxpr = closed_jaxpr.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed_jaxpr.consts, *inputs], strict=True))

    def read_atom(atom: Atom) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        operands = [read_atom(atom) for atom in eqn.invars]
        if eqn.primitive.name in inlined_primitives:
            callee = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
            results = interpret_jaxpr(callee, operands, rule, inlined_primitives)
        else:
            results = rule(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def make_inlined_jaxpr(function: Callable[..., Tree], *abstract_inputs: Any) -> tuple[core.ClosedJaxpr, PyTreeDef]:
    """Traces a function of arrays with every `jit` call inlined. Returns the jaxpr and the output structure."""
    with use_full_precision():
        nested, abstract_outputs = jax.make_jaxpr(function, return_shape=True)(*abstract_inputs)
        inlined = jax.make_jaxpr(lambda *inputs: interpret_jaxpr(nested, inputs, bind_equation))(*abstract_inputs)
    return inlined, jax.tree.structure(abstract_outputs)


def partition_equations(jaxpr: core.Jaxpr) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn], IndexMap]:
    """Returns the equations that depend on the first input x, the other equations, and the `IndexMap` of x."""
    x = jaxpr.invars[0]
    index_map: IndexMap = {x: np.arange(x.aval.size)}
    dependent_eqns = []
    independent_eqns = []
    for eqn in jaxpr.eqns:
        if not any(not isinstance(atom, core.Literal) and atom in index_map for atom in eqn.invars):
            independent_eqns.append(eqn)
            continue
        dependent_eqns.append(eqn)
        rule = _INDEX_RULES.get(eqn.primitive.name)
        if rule is not None and index_map[eqn.invars[0]] is not None:
            index_map.update(zip(eqn.outvars, rule(index_map[eqn.invars[0]], **eqn.params), strict=True))
        else:
            index_map.update(dict.fromkeys(eqn.outvars, None))
    return dependent_eqns, independent_eqns, index_map
