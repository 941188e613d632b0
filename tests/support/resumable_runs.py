"""Short runs of each solver on one problem, for the tests that store and restore `result.state`.

Each runner takes `(first_segment, segment_count, **options)`, and runs that many segments from the given index. A
segment is a few steps, one epoch or 50 rounds. The runners' names are keys in tests/data/states_format_*.npz.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from jaxgd import methods, sets

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(100, 40))
TARGETS = RNG.normal(size=100)
DATA = (FEATURES, TARGETS)
X0 = np.zeros(40)
BALL_OPTIONS = {"constraint": sets.L1Ball(2), "convex": True}


def compute_loss(w, batch):
    features, targets = batch
    return jnp.mean((features @ w - targets) ** 2)


def minimize_in_ball(**options):
    return jaxgd.minimize(compute_loss, X0, (DATA,), **BALL_OPTIONS, **options)


def run_default_method(first_segment, segment_count, **options):
    return minimize_in_ball(max_steps=4 * segment_count, tol=0.0, **options)


def run_named_method(method, first_segment, segment_count, **options):
    return minimize_in_ball(method=method, max_steps=2 * segment_count, tol=0.0, **options)


def run_stochastic(first_segment, segment_count, **options):
    return jaxgd.minimize_stochastic(compute_loss, X0, DATA, key=0, epochs=segment_count, **BALL_OPTIONS, **options)


def run_online(first_segment, segment_count, **options):
    rows = slice(50 * first_segment, 50 * (first_segment + segment_count))
    return jaxgd.minimize_online(compute_loss, X0, (FEATURES[rows], TARGETS[rows]), **BALL_OPTIONS, **options)


SOLVER_RUNNERS = {
    "minimize": run_default_method,
    "svrg": run_stochastic,
    "adam": partial(run_stochastic, method=optax.adam(0.01), average=True),
    "online": run_online,
}
METHOD_RUNNERS = {
    "quasi_newton": partial(run_named_method, methods.quasi_newton(4)),
    "newton": partial(run_named_method, methods.newton()),
    "bundle": partial(run_named_method, methods.bundle(16)),
    "accelerated_gradient": partial(run_named_method, methods.accelerated_gradient(0.1)),
    "rescaled": partial(run_named_method, methods.rescaled(methods.spectral_gradient())),
}
RUNNERS = SOLVER_RUNNERS | METHOD_RUNNERS
