"""Closure conversion: a user's function as a pytree of a jaxpr and the arrays and floats that it closes over.

Passing a function to `jit` as a static argument would recompile for each new lambda, embed its data in the
executable, hide that data from differentiation, and keep using a global after it has changed. Retracing the function
on each call and comparing the jaxprs avoids all four.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxgd._backend.opaque_call import OPAQUE_CALL_PRIMITIVE, is_staging, replace_jaxpr_inputs
from jaxgd._backend.precision import use_full_precision
from jaxgd._jaxpr import analysis, refs
from jaxgd._jaxpr.hashing import CUSTOM_DERIVATIVE_PRIMITIVES, StructuralKey, compute_jaxpr_key
from jaxgd._jaxpr.nested_constants import hoist_nested_constants
from jaxgd._jaxpr.smoothness import is_smooth_in
from jaxgd._utils import tree
from jaxgd._utils.node import Node
from jaxgd._utils.tree import Tree

_SPECIALIZED_EXPONENTS = (-2, -1, -0.5, 0.5, 1, 2, 3, 4)  # XLA rewrites these powers as products and roots


class HashableJaxpr(StructuralKey):
    """A jaxpr and its output structure, compared structurally instead of by identity."""

    def __init__(self, jaxpr: core.Jaxpr, output_structure: PyTreeDef, source: object) -> None:
        super().__init__(compute_jaxpr_key(jaxpr, source), output_structure)
        self.jaxpr = jaxpr
        self.output_structure = output_structure


class ClosureConverted(Node):
    """`function`, traced at full matmul precision for arguments with the shapes and dtypes of `examples`.

    The inputs of its jaxpr are `constants`, then `nested_constants` (those of the jitted functions that it calls), then
    the entries of `float_literals` (one vector for each dtype), then the arguments. `source` is the user's function, if
    `function` wraps one: see `compute_jaxpr_key`.
    """

    static = ("hashable_jaxpr",)

    def __init__(self, function: Callable[..., Tree], *examples: Tree, source: object = None) -> None:
        with use_full_precision():
            trace = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)
            closed_jaxpr, abstract_outputs = trace(*examples)
            if refs.uses_refs(closed_jaxpr.jaxpr):
                closed_jaxpr = refs.discharge_refs(closed_jaxpr)
        jaxpr, nested_constants = hoist_nested_constants(closed_jaxpr.jaxpr)
        literals_by_dtype: dict[np.dtype, dict[core.Var, Any]] = {}
        # Under `jit` this call has no executable of its own to reuse, and XLA optimises literals better than inputs.
        if not is_staging():
            jaxpr, literals_by_dtype = _hoist_float_literals(jaxpr)
        self.constants = tree.unwrap_keys(list(closed_jaxpr.consts))
        self.nested_constants = tree.unwrap_keys(list(nested_constants.values()))
        self.float_literals = [np.array(list(values.values()), dtype) for dtype, values in literals_by_dtype.items()]
        literal_vars = [var for values in literals_by_dtype.values() for var in values]
        jaxpr = replace_jaxpr_inputs(jaxpr, [*jaxpr.constvars, *nested_constants, *literal_vars, *jaxpr.invars])
        self.hashable_jaxpr = HashableJaxpr(jaxpr, jax.tree.structure(abstract_outputs), source or function)

    def __call__(self, *inputs: Tree) -> Tree:
        jaxpr = self.hashable_jaxpr.jaxpr
        literals = [literal for vector in self.float_literals for literal in vector]
        captured = [*self.constants, *self.nested_constants, *literals]
        # Restore the traced dtypes: a solver casts every leaf of a set or a method to its working dtype.
        captured = [tree.cast_leaf(value, var.aval.dtype) for value, var in zip(captured, jaxpr.invars, strict=False)]
        outputs = jax.core.eval_jaxpr(jaxpr, [], *captured, *tree.leaves(inputs))
        return self.hashable_jaxpr.output_structure.unflatten(outputs)

    @property
    def cost(self) -> int:
        """An estimate of the number of array entries that one call reads."""
        return analysis.estimate_read_count(self.hashable_jaxpr.jaxpr)

    @property
    def has_forward_mode(self) -> bool:
        return not analysis.contains_custom_vjp(self.hashable_jaxpr.jaxpr)

    @property
    def _constant_count(self) -> int:
        return len(self.constants) + len(self.nested_constants)

    @property
    def literal_vars(self) -> list[core.Var]:
        """The inputs of the jaxpr that receive the entries of `float_literals`."""
        literal_count = sum(vector.size for vector in self.float_literals)
        return self.hashable_jaxpr.jaxpr.invars[self._constant_count :][:literal_count]

    @property
    def _first_argument_var(self) -> core.Var:
        return self.hashable_jaxpr.jaxpr.invars[self._constant_count + len(self.literal_vars)]

    @property
    def abstract_first_argument(self) -> jax.ShapeDtypeStruct:
        aval = self._first_argument_var.aval
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype)

    @property
    def is_known_smooth(self) -> bool:
        """Whether the first argument passes only through smooth operations."""
        return is_smooth_in(self.hashable_jaxpr.jaxpr, {self._first_argument_var})


def _hoist_float_literals(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, dict[np.dtype, dict[core.Var, Any]]]:
    """Replaces the scalar float literals in the equations by new variables, and returns their values by dtype."""
    literals_by_dtype: dict[np.dtype, dict[core.Var, Any]] = {}

    def hoist_operand(eqn: core.JaxprEqn, index: int) -> core.Var | core.Literal:
        atom = eqn.invars[index]
        is_scalar_literal = isinstance(atom, core.Literal) and not atom.aval.shape
        if not is_scalar_literal or not jnp.issubdtype(atom.aval.dtype, jnp.inexact) or _must_stay_literal(eqn, index):
            return atom
        var = core.Var(atom.aval)
        literals_by_dtype.setdefault(atom.aval.dtype, {})[var] = atom.val
        return var

    eqns = [eqn.replace(invars=[hoist_operand(eqn, index) for index in range(len(eqn.invars))]) for eqn in jaxpr.eqns]
    return jaxpr.replace(eqns=eqns), literals_by_dtype


def _must_stay_literal(eqn: core.JaxprEqn, index: int) -> bool:
    """Returns whether the value of the literal operand at `index` determines which code is generated."""
    name = eqn.primitive.name
    value = eqn.invars[index].val
    if name == "pow":
        return index == 1 and value in _SPECIALIZED_EXPONENTS
    if name in (*CUSTOM_DERIVATIVE_PRIMITIVES, OPAQUE_CALL_PRIMITIVE.name):
        return bool(value == 0)  # tol=0.0 changes the derivative of a solve, and nothing else in its jaxpr
    return name in ("reduce", "reduce_window")  # the literal is the identity of the reduction
