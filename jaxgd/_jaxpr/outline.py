"""Describes a jaxpr by plain Python values that are the same in every process, for a stored checksum."""

import enum
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.extend.core as core
import jax.numpy as jnp
import numpy as np

from jaxgd._jaxpr.nested_constants import get_original_params
from jaxgd._jaxpr.traversal import Atom, expand_high_level_call, get_high_level_operation
from jaxgd._utils import tree


def _has_only_integers(parameter: Any) -> bool:
    return all(type(leaf) in (int, bool) for leaf in tree.leaves(parameter))


def build_outline(jaxpr: core.Jaxpr) -> tuple[list[Any], list[np.ndarray]]:
    """Returns the outline of `jaxpr`, and its float literals.

    For each equation, the outline lists the primitive's name, the integer literals, the integer parameters and the
    outlines of nested jaxprs. Its `repr` is hashed, so its form is part of the stored format.
    """
    outline = []
    float_literals = []
    for eqn in jaxpr.eqns:
        literals = [np.asarray(atom.val, atom.aval.dtype) for atom in eqn.invars if isinstance(atom, core.Literal)]
        float_literals += [literal for literal in literals if jnp.issubdtype(literal.dtype, jnp.inexact)]
        integer_literals = [literal.tolist() for literal in literals if not jnp.issubdtype(literal.dtype, jnp.inexact)]
        parameters = [parameter for parameter in get_original_params(eqn).values() if _has_only_integers(parameter)]
        nested_outlines = []
        for nested_jaxpr in core.jaxprs_in_params(eqn.params):
            nested_outline, nested_literals = build_outline(nested_jaxpr)
            nested_outlines.append(nested_outline)
            float_literals += nested_literals
        outline.append((eqn.primitive.name, integer_literals, parameters, nested_outlines))
    return outline, float_literals


class Dataflow(NamedTuple):
    """What an outline omits. It is the same whether or not the float literals have been hoisted to inputs."""

    # For each equation: the source of each operand, its plain parameters, and the same for its nested jaxprs.
    graph: list[Any]
    # The float literals that remain in the equations, each with its index among all uses of float literals.
    literals: list[tuple[int, np.generic]]
    # That index, for each hoisted literal.
    hoisted_indices: list[int]
    # The arrays that nested jaxprs close over, as those of a jitted function do.
    nested_constants: list[Any]


def _describe_parameter(parameter: Any) -> list[str]:
    """Returns the leaves of `parameter` whose text is the same in every process."""
    plain_types = int | float | str | np.number | np.dtype | enum.Enum
    return [str(leaf) for leaf in tree.leaves(parameter) if isinstance(leaf, plain_types)]


def describe_dataflow(jaxpr: core.Jaxpr, hoisted_vars: Sequence[core.Var]) -> Dataflow:
    """Describes `jaxpr`, whose inputs `hoisted_vars` each replace one use of a float literal."""
    literal_indices = itertools.count()
    hoisted_indices = dict.fromkeys(hoisted_vars, 0)
    literals: list[tuple[int, np.generic]] = []
    nested_constants: list[Any] = []

    def describe_jaxpr(jaxpr: core.Jaxpr) -> list[Any]:
        inputs = [var for var in (*jaxpr.constvars, *jaxpr.invars) if var not in hoisted_indices]
        variables = [*inputs, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
        variable_indices = {var: index for index, var in enumerate(variables)}
        nested_constants.extend(jaxpr.consts)

        def describe_atom(atom: Atom) -> Any:
            if isinstance(atom, core.Literal):
                value = np.asarray(atom.val, atom.aval.dtype)
                if not jnp.issubdtype(value.dtype, jnp.inexact):
                    return [value.tolist()]
                literals.extend((next(literal_indices), entry) for entry in value.ravel())
            elif atom in hoisted_indices:
                hoisted_indices[atom] = next(literal_indices)
            else:
                return variable_indices[atom]
            return "float"

        def describe_equation(eqn: core.JaxprEqn) -> tuple[Any, ...]:
            operands = [describe_atom(atom) for atom in eqn.invars]
            # Renaming a jitted function does not change the problem.
            parameters = [_describe_parameter(value) for name, value in sorted(eqn.params.items()) if name != "name"]
            is_high_level = get_high_level_operation(eqn) is not None
            nested_jaxprs = [expand_high_level_call(eqn)] if is_high_level else core.jaxprs_in_params(eqn.params)
            return eqn.primitive.name, operands, parameters, [describe_jaxpr(nested) for nested in nested_jaxprs]

        return [[describe_equation(eqn) for eqn in jaxpr.eqns], [describe_atom(atom) for atom in jaxpr.outvars]]

    graph = describe_jaxpr(jaxpr)
    return Dataflow(
        graph=graph,
        literals=literals,
        hoisted_indices=list(hoisted_indices.values()),
        nested_constants=nested_constants,
    )
