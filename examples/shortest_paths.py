"""Decision-focused learning: trains a model of edge costs through the shortest-path linear program that uses them.

A linear model cannot fit these costs, and least squares spends its error without regard to the paths. The solution of
a linear program is piecewise constant, so training uses the smoothed one. `python shortest_paths.py [plot.png]`
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxgd
from jaxgd import sets

GRID_SIZE = 4
FEATURE_COUNT = 5
SAMPLE_COUNT = 256
STEP_COUNT = 60
SMOOTHING = 0.02

nodes = list(itertools.product(range(GRID_SIZE), repeat=2))
edges = [(tail, head) for tail in nodes for head in nodes if np.subtract(head, tail).tolist() in ([0, 1], [1, 0])]
incidence = np.array([[(node == tail) - (node == head) for tail, head in edges] for node in nodes])
supplies = np.array([(node == nodes[0]) - (node == nodes[-1]) for node in nodes])

rng = np.random.default_rng(0)
true_weights = rng.integers(2, size=(FEATURE_COUNT, len(edges)))


def generate_data():
    features = rng.normal(size=(SAMPLE_COUNT, FEATURE_COUNT))
    costs = (1 + features @ true_weights / 8) ** 6 * rng.uniform(0.8, 1.2, (SAMPLE_COUNT, len(edges)))
    return np.c_[features, np.ones(SAMPLE_COUNT)], costs


def find_path(costs, smoothing):
    flow_balance = sets.EqualTo(supplies).of(incidence)
    method = jaxgd.methods.interior_point(smoothing)
    start = jnp.zeros(len(edges))
    return jaxgd.minimize(
        jnp.vdot, start, (costs,), constraint=sets.NonNegative(), subject_to=flow_balance, method=method
    ).x


@jax.jit
def compute_path_cost(predicted_costs, costs, smoothing):
    """Returns the mean true cost of the paths that are shortest under the predictions."""
    return jnp.sum(jax.vmap(find_path, (0, None))(predicted_costs, smoothing) * costs) / SAMPLE_COUNT


training_features, training_costs = generate_data()
test_features, test_costs = generate_data()
optimal_cost = compute_path_cost(test_costs, test_costs, 0.0)


def compute_test_regret(weights):
    return float(compute_path_cost(test_features @ weights, test_costs, 0.0) / optimal_cost - 1)


@jax.jit
@jax.grad
def compute_gradient(weights):
    return compute_path_cost(training_features @ weights, training_costs, SMOOTHING)


weights = jnp.asarray(np.linalg.lstsq(training_features, training_costs)[0])
optimizer = optax.adam(0.03)
optimizer_state = optimizer.init(weights)
regrets = [compute_test_regret(weights)]
for _ in range(STEP_COUNT):
    updates, optimizer_state = optimizer.update(compute_gradient(weights), optimizer_state)
    weights = optax.apply_updates(weights, updates)
    regrets.append(compute_test_regret(weights))
print(f"test regret: {regrets[0]:.1%} after least squares, {regrets[-1]:.1%} after training through the solver")

if len(sys.argv) > 1:
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(100 * np.array(regrets), label="trained through the linear program")
    axes.axhline(100 * regrets[0], color="gray", linestyle="--", label="least squares")
    axes.set(xlabel="step", ylabel="test regret (%)")
    axes.legend()
    figure.savefig(sys.argv[1])
