"""Closure-converted functions share a compiled program exactly when their jaxprs and derivative rules are equal."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

from jaxgd import minimize, minimize_online
from jaxgd._jaxpr.closure import ClosureConverted


def make_parabola_with_custom_rule(rule_kind, get_minimizer):
    """Returns x -> (x - 3)², with a custom derivative rule that gives 2 (x - get_minimizer())."""

    def compute_parabola(x):
        return (x - 3) ** 2

    def solve_implicitly(x):
        return jax.lax.custom_root(
            lambda y: y - (x - get_minimizer()) ** 2, x, lambda *_: compute_parabola(x), lambda _, b: b
        )

    if rule_kind == "custom_root":
        return solve_implicitly
    if rule_kind == "custom_gradient":
        return jax.custom_gradient(lambda x: (compute_parabola(x), lambda g: 2 * g * (x - get_minimizer())))
    function = jax.custom_jvp(compute_parabola)
    function.defjvps(lambda tangent, _, x: 2 * tangent * (x - get_minimizer()))
    return function


@pytest.mark.parametrize("rule_kind", ["custom_gradient", "custom_root", "defjvps"])
def test_cached_program_uses_current_derivative_rule(rule_kind):
    minimizer = np.zeros(())
    trace_count = 0

    def get_minimizer():
        return minimizer

    @jax.jit
    def differentiate_at_zero(function):
        nonlocal trace_count
        trace_count += 1
        return jax.grad(function)(0.0)

    reused_function = make_parabola_with_custom_rule(rule_kind, get_minimizer)
    for value in (1.0, 2.0, 1.0):
        minimizer = np.full((), value)
        for function in (reused_function, make_parabola_with_custom_rule(rule_kind, get_minimizer)):
            assert differentiate_at_zero(ClosureConverted(function, 0.0)) == -2 * value

    assert trace_count == 2


@pytest.mark.parametrize("jax_function", [jax.nn.relu, jnp.sign])
def test_user_rules_for_the_same_jax_function_are_distinguished(jax_function):
    def make_function(derivative):
        function = jax.custom_jvp(jax_function)
        function.defjvps(lambda tangent, *_: derivative * tangent)
        return ClosureConverted(function, 0.0)

    differentiate_at_zero = jax.jit(lambda function: jax.grad(function)(0.0))
    assert differentiate_at_zero(make_function(2.0)) == 2
    assert differentiate_at_zero(make_function(5.0)) == 5


def test_rules_that_differ_only_in_second_derivative_are_distinguished():
    def make_function(curvature):
        derivative = jax.custom_jvp(lambda x: 2 * x)
        derivative.defjvps(lambda tangent, *_: curvature * tangent)
        function = jax.custom_jvp(lambda x: x * x)
        function.defjvps(lambda tangent, _, x: derivative(x) * tangent)
        return ClosureConverted(function, 0.0)

    compute_hessian_at_zero = jax.jit(lambda function: jax.hessian(function)(0.0))
    assert compute_hessian_at_zero(make_function(2.0)) == 2
    assert compute_hessian_at_zero(make_function(5.0)) == 5


@pytest.mark.parametrize(
    "solve",
    [
        lambda weight: minimize(lambda x: (x - 1) ** 2.0 + weight * x**2 + jax.nn.relu(x - 9), 0.0),
        lambda weight: minimize(lambda x: (x - 1) ** 2 + weight * x**2, 0.0, method=optax.sgd(0.3 / (1 + weight))),
        lambda weight: minimize_online(
            lambda x, y: -x * y, 9.0, np.ones(3), constraint=lambda x: jnp.minimum(x, 1 / (1 + weight))
        ),
    ],
    ids=["objective", "optimizer", "projection"],
)
@pytest.mark.sampled
def test_changing_a_closed_over_number_does_not_recompile(solve, compilations):
    solve(0.25)
    compilations.clear()
    weights = [0.0, 1.0, 2.0, np.float32(0.5)]
    assert_allclose([solve(weight).x for weight in weights], 1 / (1 + np.array(weights)), rtol=1e-3)
    assert not compilations


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jitted"])
def test_closed_over_ref_is_read_at_each_conversion(wrap):
    target = jax.new_ref(jnp.ones(3))

    @wrap
    def compute_distance(x):
        residual = jax.new_ref(x)
        residual[...] -= target[...]
        return jnp.sum(residual[...] ** 2)

    def compute_gradient(x):
        return jax.grad(ClosureConverted(compute_distance, x))(x)

    first = ClosureConverted(compute_distance, jnp.zeros(3))
    target[...] = jnp.full(3, 2.0)
    assert first(jnp.zeros(3)) == 3
    assert ClosureConverted(compute_distance, jnp.zeros(3)).hashable_jaxpr == first.hashable_jaxpr
    assert_allclose(compute_gradient(jnp.zeros(3)), -4)
    assert_allclose(jax.jit(compute_gradient)(jnp.zeros(3)), -4)


def test_local_ref_in_a_jitted_function_is_discharged():
    function = ClosureConverted(jax.jit(lambda x: 2 * jax.new_ref(x)[...]), 0.0)
    assert not function.hashable_jaxpr.jaxpr.effects
    assert function(3.0) == 6


def test_writing_to_a_closed_over_ref_raises():
    call_count = jax.new_ref(0)

    def compute_square(x):
        call_count[...] += 1
        return x**2

    with pytest.raises(TypeError, match="writes to a jax.Ref"):
        minimize(compute_square, 1.0)


def solve_with_custom_root(x, rate):
    return jax.lax.custom_root(lambda z: rate * z - x, x, lambda *_: x / 2, lambda jvp, b: b / jvp(jnp.ones_like(b)))


def solve_with_tangent_solver(x, rate):
    return jax.lax.custom_root(lambda z: 2 * z - x, x, lambda *_: x / 2, lambda _, b: b / rate)


def solve_with_odeint(x, rate):
    return odeint(lambda y, _: -rate * y, x, jnp.arange(2.0))[-1]


def solve_with_optimistix(x, rate):
    optimistix = pytest.importorskip("optimistix")
    return optimistix.root_find(lambda z, x: rate * z - x, optimistix.Newton(1e-4, 1e-4), x, args=x).value


@pytest.mark.parametrize(
    "solve",
    [
        solve_with_custom_root,
        solve_with_tangent_solver,
        pytest.param(solve_with_odeint, marks=pytest.mark.slow),
        pytest.param(solve_with_optimistix, marks=pytest.mark.slow),
    ],
)
def test_inner_solvers_have_equal_keys_exactly_if_their_functions_are_equal(solve):
    def compute_key(rate):
        return ClosureConverted(lambda x: solve(x, rate), jnp.ones(2)).hashable_jaxpr

    key = compute_key(2.0)
    assert compute_key(2.0) == key
    assert compute_key(3.0) != key


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_key_cache_releases_the_data_of_a_deleted_jitted_function(convert):
    def convert_function():
        data = convert(np.random.default_rng(0).normal(size=5000).astype(np.float32))
        ClosureConverted(jax.jit(lambda x: jnp.sum(data * x)), 0.0)
        return weakref.ref(data)

    data_reference = convert_function()
    gc.collect()
    assert data_reference() is None
