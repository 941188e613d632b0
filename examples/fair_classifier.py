"""Trains a Flax classifier under a demographic parity constraint. Pass a file name for the plot."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from matplotlib.figure import Figure

import jaxgd
from jaxgd import sets

EXAMPLE_COUNT = 20_000
STEP_COUNT = 5000
BATCH_SIZE = 256
MAX_PARITY_GAP = 0.03
PLOT_WINDOW = 25  # steps averaged for each plotted point

# Synthetic data. The group is not a feature, but several features are correlated with it.
rng = np.random.default_rng(0)
group = rng.random(EXAMPLE_COUNT) < 0.4
features = rng.normal(size=(EXAMPLE_COUNT, 8)) + group[:, None] * np.linspace(0, 1, 8)
labels = features @ np.linspace(-0.5, 0.8, 8) + np.sin(2 * features[:, 0]) + rng.logistic(size=EXAMPLE_COUNT) > 1
data = {"features": jnp.asarray(features), "labels": jnp.asarray(labels, float), "group": jnp.asarray(group)}
model = linen.Sequential([linen.Dense(32), linen.relu, linen.Dense(1), jnp.ravel])


def compute_loss(params, batch):
    return optax.sigmoid_binary_cross_entropy(model.apply(params, batch["features"]), batch["labels"]).mean()


def compute_parity_gap(params, batch):
    """Returns the difference between the mean predicted probabilities of the two groups."""
    probabilities = jax.nn.sigmoid(model.apply(params, batch["features"]))
    return probabilities.mean(where=batch["group"]) - probabilities.mean(where=~batch["group"])


@jax.jit
def train_model(max_parity_gap):
    adam = optax.adam(optax.cosine_decay_schedule(2e-3, STEP_COUNT))
    tx = jaxgd.constrain(adam, subject_to=sets.Box(-max_parity_gap, max_parity_gap).of(compute_parity_gap))

    def step(carry, rows):
        params, state = carry
        batch = jax.tree.map(lambda column: column[rows], data)
        value, grads = jax.value_and_grad(compute_loss)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch)
        return (optax.apply_updates(params, updates), state), (value, state.violations, state.multipliers)

    params = model.init(jax.random.key(0), data["features"][:1])
    rows = jax.random.randint(jax.random.key(1), (STEP_COUNT, BATCH_SIZE), 0, EXAMPLE_COUNT)
    (params, _), curves = jax.lax.scan(step, (params, tx.init(params)), rows)
    return params, curves


figure = Figure(figsize=(11, 3), layout="constrained")
axes = figure.subplots(1, 3)
for name, bound in {"unconstrained": np.inf, f"bound {MAX_PARITY_GAP}": MAX_PARITY_GAP}.items():
    params, curves = train_model(bound)
    print(f"{name}: loss {compute_loss(params, data):.4f}, parity gap {compute_parity_gap(params, data):.4f}")
    for ax, title, curve in zip(axes, ("loss", "violation", "multiplier"), curves, strict=True):
        ax.plot(np.arange(0, STEP_COUNT, PLOT_WINDOW), curve.reshape(-1, PLOT_WINDOW).mean(1), label=name)
        ax.set(title=title, xlabel="step")
axes[0].legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "fair_classifier.png")
