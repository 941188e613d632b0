"""Turns the large arrays that jitted functions close over into inputs of the calling jaxpr.

JAX stores those arrays in the callee's jaxpr. A cached program would keep them alive, and serve no other data.
"""

import functools
import weakref
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
import jax.numpy as jnp

from jaxgd._backend.opaque_call import replace_jaxpr_inputs

_MIN_HOISTED_SIZE = 1024  # a smaller array costs little memory, and XLA can fold it


class _OpenCallee(NamedTuple):
    jaxpr: core.ClosedJaxpr  # its first inputs receive `constants`
    constants: list[Any]


# By the callee's original jaxpr, so that the result recurs as long as that does. None if it has no large array.
_open_callees: weakref.WeakKeyDictionary[core.ClosedJaxpr, _OpenCallee | None] = weakref.WeakKeyDictionary()
_hoisted_counts: weakref.WeakKeyDictionary[core.ClosedJaxpr, int] = weakref.WeakKeyDictionary()


def hoist_nested_constants(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, dict[core.Var, Any]]:
    """Returns `jaxpr` with new free variables, which the caller must make inputs, and the value of each."""
    constants: dict[core.Var, Any] = {}
    vars_by_identity: dict[int, core.Var] = {}

    def hoist_from_equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        callee = _open_callee(eqn.params["jaxpr"]) if eqn.primitive.name == "jit" else None
        if callee is None:
            return eqn
        operands = []
        for constant, callee_var in zip(callee.constants, callee.jaxpr.jaxpr.invars, strict=False):
            operands.append(vars_by_identity.setdefault(id(constant), core.Var(callee_var.aval)))
            constants[operands[-1]] = constant
        params = {name: item * len(operands) + eqn.params[name] for name, item in _get_operand_defaults().items()}
        return eqn.replace(invars=[*operands, *eqn.invars], params=eqn.params | params | {"jaxpr": callee.jaxpr})

    eqns = list(map(hoist_from_equation, jaxpr.eqns))
    return (jaxpr.replace(eqns=eqns) if constants else jaxpr), constants


def get_original_params(eqn: core.JaxprEqn) -> dict[str, Any]:
    """Returns the parameters of `eqn` without the items that hoisting added. Stored checksums depend on them."""
    if eqn.primitive.name != "jit":
        return eqn.params
    hoisted_count = _hoisted_counts.get(eqn.params["jaxpr"], 0)
    return eqn.params | {name: eqn.params[name][hoisted_count:] for name in _get_operand_defaults()}


def _open_callee(callee: core.ClosedJaxpr) -> _OpenCallee | None:
    if callee not in _open_callees:
        body, nested_constants = hoist_nested_constants(callee.jaxpr)
        _open_callees[callee] = None
        if nested_constants or any(jnp.size(constant) >= _MIN_HOISTED_SIZE for constant in callee.consts):
            constants = dict(zip(callee.jaxpr.constvars, callee.consts, strict=True)) | nested_constants
            jaxpr = core.ClosedJaxpr(replace_jaxpr_inputs(body, [*constants, *callee.jaxpr.invars]), [])
            _hoisted_counts[jaxpr] = len(constants)
            _open_callees[callee] = _OpenCallee(jaxpr=jaxpr, constants=list(constants.values()))
    return _open_callees[callee]


@functools.cache
def _get_operand_defaults() -> dict[str, tuple[Any]]:
    """Returns the parameters of a `jit` equation that have an item for each operand, for one ordinary operand."""
    (eqn,) = jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns
    return {name: eqn.params[name] for name in ("in_shardings", "in_layouts", "donated_invars")}
