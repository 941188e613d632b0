"""Data dependence between an input and an output of a jaxpr."""

from jax.extend.core import Jaxpr


def may_depend_on_first_input(jaxpr: Jaxpr) -> bool:
    """Returns whether the first output may depend on the first input.

    Each output of an equation counts as dependent on all its inputs, also if the equation holds an inner jaxpr.
    """
    dependent_ids = {id(jaxpr.invars[0])}  # by identity, because literals are not hashable
    for eqn in jaxpr.eqns:
        if any(id(atom) in dependent_ids for atom in eqn.invars):
            dependent_ids.update(map(id, eqn.outvars))
    return id(jaxpr.outvars[0]) in dependent_ids


def find_used_inputs(jaxpr: Jaxpr) -> list[int]:
    """Returns the indices of the inputs on which an output may depend, by the same rule."""
    used_ids = set(map(id, jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in used_ids for var in eqn.outvars):
            used_ids.update(map(id, eqn.invars))
    return [index for index, var in enumerate(jaxpr.invars) if id(var) in used_ids]
