"""Trains a digit classifier whose three kernels are spectrally bounded, non-negative, and row-stochastic."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import jaxgd
from jaxgd import sets

TRAIN_SIZE = 1500
BATCH_COUNT = 12
STEP_COUNT = 600

X, y = load_digits(return_X_y=True)
X = X / 16 - 0.3
keys = jax.random.split(jax.random.key(0), 3)
params = {
    "hidden1": {"kernel": jax.random.normal(keys[0], (64, 64)) / 8, "bias": jnp.zeros(64)},
    "hidden2": {"kernel": jax.random.normal(keys[1], (64, 32)) / 8, "bias": jnp.zeros(32)},
    "output": {"kernel": jax.random.uniform(keys[2], (32, 10))},
}
constraints = {
    "hidden1/kernel": sets.SpectralBall(2.0),
    "hidden2/kernel": sets.NonNegative(),
    "output/kernel": sets.Simplex().along(-1),  # each hidden unit has a probability distribution over the digits
}
tx = jaxgd.constrain(optax.adam(optax.cosine_decay_schedule(0.02, STEP_COUNT)), constraints)


def compute_logits(params, x):
    for layer in ("hidden1", "hidden2"):
        x = jax.nn.relu(x @ params[layer]["kernel"] + params[layer]["bias"])
    return x @ params["output"]["kernel"]


def compute_loss(params, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(compute_logits(params, x), labels).mean()


@jax.jit
def train_step(params, state, x, labels):
    updates, state = tx.update(jax.grad(compute_loss)(params, x, labels), state, params)
    return optax.apply_updates(params, updates), state


state = tx.init(params)
for step in range(STEP_COUNT):
    batch = slice(step % BATCH_COUNT, TRAIN_SIZE, BATCH_COUNT)
    params, state = train_step(params, state, X[batch], y[batch])

predictions = compute_logits(params, X[TRAIN_SIZE:]).argmax(1)
print(f"held-out accuracy: {jnp.mean(predictions == y[TRAIN_SIZE:]):.3f}")
for path, constraint in constraints.items():
    layer, name = path.split("/")
    print(f"{path} is feasible: {constraint.contains(params[layer][name])}")
