"""Decides from a jaxpr whether a function is known to be smooth in some of its inputs.

An equation matters only if it depends on those inputs, and its output reaches the result other than through
`stop_gradient`. So the maximum that a softmax subtracts for stability is no nonsmooth point.
"""

from pathlib import Path

import jax
import jax.extend.core as core
import numpy as np

from jaxgd._utils import tree

# Primitives with a continuous derivative wherever they are finite.
_SMOOTH_PRIMITIVES = frozenset(
    """add add_any sub mul div neg integer_pow square exp exp2 expm1 log log2 log1p logistic tanh sinh cosh sin cos
    tan atan asinh erf erfc lgamma digamma polynomial dot_general conv_general_dilated bcoo_dot_general
    bcsr_dot_general reduce_sum cumsum cumlogsumexp reshape transpose squeeze broadcast_in_dim slice dynamic_slice
    split concatenate stack unstack pad rev gather scatter-add convert_element_type copy copy_p iota real imag complex
    conj reshard fft select_n tile scatter dynamic_update_slice reduce_window_sum reduce_prod cumprod
    name""".split()  # noqa: SIM905
)
# Primitives that are as smooth as their body, whose inputs are their own operands.
_CALL_PRIMITIVES = frozenset(["jit", "scan", "checkpoint", "remat2"])
# JAX's functions that are smooth although the primitives that implement them are not.
_SMOOTH_FUNCTIONS = frozenset(
    """logaddexp _logaddexp logaddexp2 softplus log_sigmoid _logsumexp_impl softmax _softmax log_softmax xlogy
    entr""".split()  # noqa: SIM905
)
_JAX_DIRECTORY = Path(jax.__file__).parent


def is_smooth_in(jaxpr: core.Jaxpr, variables: set[core.Var]) -> bool:
    """Returns whether every equation that carries a derivative from `variables` to the outputs is smooth."""
    dependent = set(variables)
    sums_of_exponentials: set[core.Var] = set()
    for eqn in _list_differentiated_equations(jaxpr):
        is_dependent = [not isinstance(atom, core.Literal) and atom in dependent for atom in eqn.invars]
        if not any(is_dependent):
            continue
        dependent.update(eqn.outvars)
        name = eqn.primitive.name
        is_positive = name in ("reduce_sum", "broadcast_in_dim", "abs") and eqn.invars[0] in sums_of_exponentials
        if is_positive or (name == "exp" and eqn.outvars[0].aval.dtype.kind != "c"):
            sums_of_exponentials.update(eqn.outvars)  # `logsumexp` takes their absolute value
        elif not _is_smooth_equation(eqn, is_dependent):
            return False
    return True


def _list_differentiated_equations(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """Returns the equations that the outputs depend on, other than through `stop_gradient`."""
    live = {atom for atom in jaxpr.outvars if not isinstance(atom, core.Literal)}
    eqns = []
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name != "stop_gradient" and (eqn.effects or live.intersection(eqn.outvars)):
            live.update(atom for atom in eqn.invars if not isinstance(atom, core.Literal))
            eqns.append(eqn)
    return eqns[::-1]


def _is_smooth_equation(eqn: core.JaxprEqn, is_dependent: list[bool]) -> bool:
    name = eqn.primitive.name
    body = next(core.jaxprs_in_params(eqn.params), None)
    if body is not None and _is_smooth_jax_function(body):
        return True
    if body is not None and name in _CALL_PRIMITIVES:
        # In a scan, any float in the carry may become dependent in a later iteration.
        dependent_inputs = {
            var
            for var, has_dependent_operand in zip(body.invars, is_dependent, strict=True)
            if has_dependent_operand or (name == "scan" and tree.is_float(var.aval))
        }
        return is_smooth_in(body, dependent_inputs)
    if name == "convert_element_type":  # to an integer, it is a step function
        return tree.is_float(eqn.outvars[0].aval)
    if name == "pow":
        # A variable exponent is exp(exponent · log(base)) in another form, and both of those count as smooth.
        return is_dependent[-1] or _is_smooth_exponent(eqn.invars[-1])
    return name in _SMOOTH_PRIMITIVES


def _is_smooth_exponent(exponent: core.Var | core.Literal) -> bool:
    """Only an exponent between 0 and 1 has a finite power without a derivative, as the root in a norm does."""
    if not isinstance(exponent, core.Literal):
        return False
    value = np.real(exponent.val)
    return bool(np.all((value <= 0) | (value >= 1)))


def _is_smooth_jax_function(body: core.Jaxpr) -> bool:
    """The name alone is no evidence: a user's function may be called `softplus`."""
    info = body.debug_info
    return info.func_name in _SMOOTH_FUNCTIONS and Path(info.func_filename or "").is_relative_to(_JAX_DIRECTORY)
