"""Structural hashing of jaxprs: two have equal keys only if they compute the same values and the same derivatives."""

import hashlib
import inspect
import os
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgd._jaxpr.traversal import Atom, bind_equation, expand_high_level_call, get_high_level_operation

CUSTOM_DERIVATIVE_PRIMITIVES = ("custom_jvp_call", "custom_vjp_call")

_JAX_SOURCE_DIRECTORY = os.path.join(jax.__path__[0], "_src")
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
# A derivative rule defined under one of these paths is a fixed formula, which its source location identifies.
# Many rules elsewhere in JAX forward to a user's rule, as `custom_gradient` does.
_FIXED_RULE_PATHS = (
    os.path.join(_PACKAGE_DIRECTORY, ""),
    os.path.join(_JAX_SOURCE_DIRECTORY, "nn", ""),
    os.path.join(_JAX_SOURCE_DIRECTORY, "numpy", ""),
    os.path.join(_JAX_SOURCE_DIRECTORY, "scipy", "special"),
    os.path.join(_JAX_SOURCE_DIRECTORY, "lax", "other"),
)
# A rule may call functions with rules of their own, to any depth. The solvers take two derivatives.
_MAX_DERIVATIVE_ORDER = 2
# A larger device array is compared by identity, which is safe because it is immutable.
_MAX_HASHED_ARRAY_SIZE = 4096
# The primitives of equinox, and so of lineax, optimistix and diffrax, record their output structure in a new instance
# of this class on each trace.
_EQUINOX_OUTPUT_RECORD = ("equinox.internal._primitive", "Flatten")


class StructuralKey:
    """A nested tuple that caches its hash."""

    def __init__(self, *parts: Hashable) -> None:
        self.parts = parts
        self.cached_hash = hash(parts)

    def __hash__(self) -> int:
        return self.cached_hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StructuralKey) and self.cached_hash == other.cached_hash and self.parts == other.parts


class _IdentityKey:
    """Compares an object by identity, and keeps it alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and self.value is other.value


def _make_hashable(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return _IdentityKey(value)
    return value


def compute_jaxpr_key(jaxpr: core.Jaxpr, source: object, derivative_order: int = 0) -> StructuralKey:
    """Returns a key of the equations of `jaxpr`, with its variables numbered in order of appearance.

    `source` is the function that was traced. It represents any custom derivative rule that cannot be traced.
    `derivative_order` is the number of derivatives that were taken to obtain `jaxpr`.
    """
    variable_indices: dict[core.Var, int] = {}

    def encode_atom(atom: Atom) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return variable_indices.setdefault(atom, len(variable_indices)), atom.aval

    def encode_param(value: Any) -> Hashable:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return _compute_closed_jaxpr_key(value, source, derivative_order)
        if isinstance(value, tuple | list):
            return tuple(encode_param(item) for item in value)
        if (type(value).__module__, type(value).__name__) == _EQUINOX_OUTPUT_RECORD:
            return encode_param(jax.tree.flatten(value.get()))
        return _make_hashable(value)

    def encode_equation(eqn: core.JaxprEqn) -> Hashable:
        params = dict(eqn.params)
        if eqn.primitive.name == "jit":
            params["jaxpr"] = _compute_jitted_jaxpr_key(params["jaxpr"], derivative_order)
        elif eqn.primitive.name in CUSTOM_DERIVATIVE_PRIMITIVES:
            params = {"call": _compute_custom_call_key(eqn, jaxpr.constvars, source, derivative_order)}
        elif _is_custom_root(eqn):
            params = {"call": _compute_custom_root_key(eqn, derivative_order)}
        atoms = tuple(encode_atom(atom) for atom in (*eqn.invars, *eqn.outvars))
        return eqn.primitive, atoms, tuple((name, encode_param(value)) for name, value in params.items())

    inputs = tuple(encode_atom(atom) for atom in (*jaxpr.constvars, *jaxpr.invars))
    equations = tuple(encode_equation(eqn) for eqn in jaxpr.eqns)
    outputs = tuple(encode_atom(atom) for atom in jaxpr.outvars)
    return StructuralKey(inputs, equations, outputs)


def _compute_closed_jaxpr_key(
    closed_jaxpr: core.ClosedJaxpr | core.Jaxpr, source: object, derivative_order: int
) -> StructuralKey:
    jaxpr_key = compute_jaxpr_key(getattr(closed_jaxpr, "jaxpr", closed_jaxpr), source, derivative_order)
    constant_keys = [_compute_array_key(constant) for constant in getattr(closed_jaxpr, "consts", ())]
    return StructuralKey(jaxpr_key, *constant_keys)


# JAX caches the jaxpr of a jitted function, so most of them recur. The references are weak because a jaxpr holds the
# arrays that its function closes over. Each value maps a derivative order to a key.
_jitted_jaxpr_keys: weakref.WeakKeyDictionary[core.ClosedJaxpr, dict[int, StructuralKey]] = weakref.WeakKeyDictionary()


def _compute_jitted_jaxpr_key(closed_jaxpr: core.ClosedJaxpr, derivative_order: int) -> StructuralKey:
    keys = _jitted_jaxpr_keys.setdefault(closed_jaxpr, {})
    if derivative_order not in keys:
        source = object()  # is unique to `closed_jaxpr`, and does not keep it alive
        keys[derivative_order] = _compute_closed_jaxpr_key(closed_jaxpr, source, derivative_order)
    return keys[derivative_order]


def _compute_array_key(array: Array) -> Hashable:
    is_unreadable = isinstance(array, jax.core.Tracer) or jnp.issubdtype(array.dtype, jax.dtypes.extended)
    if is_unreadable or (isinstance(array, jax.Array) and array.size > _MAX_HASHED_ARRAY_SIZE):
        return _IdentityKey(array)
    return hashlib.blake2b(np.asarray(array).tobytes()).digest()


def _compute_custom_call_key(
    eqn: core.JaxprEqn, constvars: Sequence[core.Var], source: object, derivative_order: int
) -> Hashable:
    """Returns a key of a `custom_jvp` or `custom_vjp` call, including its derivative rule.

    The rule is an opaque object that is recreated in each trace and may close over anything, so it is traced too.
    `constvars` are the constants of the enclosing jaxpr. They are not differentiated: a call that has been bound a
    second time lists its closed-over constants as ordinary operands, but still has no derivative for them.
    """
    rule = eqn.params["jvp_jaxpr_fun" if "jvp_jaxpr_fun" in eqn.params else "bwd"]
    rule_location = rule.debug_info.func_src_info
    call_jaxpr = eqn.params["call_jaxpr"]
    call_key = StructuralKey(_compute_closed_jaxpr_key(call_jaxpr, source, derivative_order), rule_location)
    if derivative_order == _MAX_DERIVATIVE_ORDER:
        return call_key
    if any(path in rule_location for path in _FIXED_RULE_PATHS) or _is_jax_relu(call_jaxpr.jaxpr):
        return call_key
    differentiable_indices = [
        index for index, atom in enumerate(eqn.invars) if index >= eqn.params["num_consts"] and atom not in constvars
    ]
    try:
        vjp_jaxpr = _trace_vjp(eqn, differentiable_indices)
    except Exception:  # the same exception is raised again if the rule is ever needed
        return call_key, _make_hashable(source) if inspect.ismethod(source) else _IdentityKey(source)
    return call_key, _compute_closed_jaxpr_key(vjp_jaxpr, source, derivative_order + 1)


def _is_custom_root(eqn: core.JaxprEqn) -> bool:
    """Recognises `lax.custom_root`, and the linear map that it passes to `tangent_solve`."""
    return type(get_high_level_operation(eqn)).__module__ == jax.lax.custom_root.__module__


def _compute_custom_root_key(eqn: core.JaxprEqn, derivative_order: int) -> Hashable:
    """Returns a key of the values and derivatives of a `custom_root` call, whose functions are new in each trace.

    Its JVP and its VJP derive from one linearisation, so the VJP determines both.
    """
    operation = get_high_level_operation(eqn)
    try:
        jaxprs = {derivative_order: expand_high_level_call(eqn)}
        if derivative_order < _MAX_DERIVATIVE_ORDER:
            jaxprs[derivative_order + 1] = _trace_vjp(eqn, range(len(eqn.invars)))
    except Exception:  # the same exception is raised again if the rule is ever needed
        return _IdentityKey(operation)
    return tuple(_compute_closed_jaxpr_key(jaxpr, operation, order) for order, jaxpr in jaxprs.items())


def _is_jax_relu(jaxpr: core.Jaxpr) -> bool:
    """Recognises `jax.nn.relu`, whose rule is built by `defjvps` and so has no source location of its own."""
    has_relu_location = jaxpr.debug_info.func_src_info.startswith(f"relu at {_JAX_SOURCE_DIRECTORY}")
    return has_relu_location and [eqn.primitive.name for eqn in jaxpr.eqns] == ["jit"]  # a wrapper has other equations


def _is_float_atom(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _trace_vjp(eqn: core.JaxprEqn, operand_indices: Sequence[int]) -> core.ClosedJaxpr:
    """Returns the jaxpr of the VJP of `eqn`, with respect to each float operand among `operand_indices`."""
    perturbed_indices = [index for index in operand_indices if _is_float_atom(eqn.invars[index])]

    def compute_vjp(*inputs: Array) -> tuple[dict[int, Array]]:
        def compute_float_outputs(perturbed: dict[int, Array]) -> list[Array]:
            outputs = bind_equation(eqn, [perturbed.get(index, value) for index, value in enumerate(inputs)])
            return [output for output, var in zip(outputs, eqn.outvars, strict=True) if _is_float_atom(var)]

        outputs, vjp_fun = jax.vjp(compute_float_outputs, {index: inputs[index] for index in perturbed_indices})
        return vjp_fun(outputs)

    return jax.make_jaxpr(compute_vjp)(*[atom.aval for atom in eqn.invars])
