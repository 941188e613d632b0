"""Rewrites a jaxpr that uses `jax.Ref` as a pure one, which a solver can evaluate any number of times."""

import jax
import jax.extend.core as core
from jax import Array

from jaxgd._backend.opaque_call import replace_jaxpr_inputs


def _is_ref(var: core.Var) -> bool:
    return isinstance(var.aval, jax.ref.AbstractRef)


def uses_refs(jaxpr: core.Jaxpr) -> bool:
    """Returns whether `jaxpr` or a nested jaxpr closes over a ref or creates one."""
    return any(map(_is_ref, jaxpr.constvars)) or any(
        any(map(_is_ref, eqn.outvars)) or (eqn.effects and any(map(uses_refs, core.jaxprs_in_params(eqn.params))))
        for eqn in jaxpr.eqns
    )


def discharge_refs(closed_jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Returns an equivalent jaxpr without refs, whose constants hold the current value of each closed-over ref."""
    # JAX has no public equivalent. The import is deferred, so that a move in JAX affects only functions with refs.
    from jax._src.state.discharge import discharge_state
    from jax._src.state.types import AccumEffect, WriteEffect

    jaxpr = closed_jaxpr.jaxpr
    if any(isinstance(effect, WriteEffect | AccumEffect) for effect in jaxpr.effects):
        raise TypeError(
            "The function writes to a jax.Ref that it did not create, but a solver evaluates it an unspecified number "
            "of times. Return the value instead, with has_aux=True."
        )
    constants = [
        constant[...] if _is_ref(var) else constant
        for var, constant in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True)
    ]
    # Lowering would replace `custom_root` by its iteration, and so lose its derivative rule.
    pure_jaxpr = discharge_state(replace_jaxpr_inputs(jaxpr, [*jaxpr.constvars, *jaxpr.invars]), lower=False)

    def evaluate_pure(*inputs: Array) -> list[Array]:
        outputs = core.jaxpr_as_fun(pure_jaxpr)(*constants, *inputs)
        return outputs[: len(jaxpr.outvars)]  # the others are the final values of the refs

    return jax.make_jaxpr(evaluate_pure)(*closed_jaxpr.in_avals)
