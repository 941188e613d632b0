"""Finds adversarial perturbations of digit images that are small in the l∞ or l1 norm and keep pixels in [0, 1]."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import jaxgd
from jaxgd import sets

TRAIN_SIZE = 1500

X, y = load_digits(return_X_y=True)
X = jnp.asarray(X / 16)


def compute_logits(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def compute_loss(params, example):
    image, label = example
    return optax.softmax_cross_entropy_with_integer_labels(compute_logits(params, image), label)


key = jax.random.key(0)
initial_params = jax.random.normal(key, (64, 64)) / 8, jnp.zeros((64, 10))
params = jaxgd.minimize_stochastic(compute_loss, initial_params, (X[:TRAIN_SIZE], y[:TRAIN_SIZE]), key=key).x
images = X[TRAIN_SIZE:]
labels = y[TRAIN_SIZE:]


@jax.jit
def find_perturbation(ball):
    """Maximises the loss over a perturbation in `ball` for each test image."""
    tx = jaxgd.constrain(optax.adam(0.03), ball.along(-1) & sets.Box(-images, 1 - images))

    def compute_negative_loss(perturbation):
        return -compute_loss(params, (images + perturbation, labels)).sum()

    def step(_, carry):
        perturbation, state = carry
        updates, state = tx.update(jax.grad(compute_negative_loss)(perturbation), state, perturbation)
        return optax.apply_updates(perturbation, updates), state

    zeros = jnp.zeros_like(images)
    return jax.lax.fori_loop(0, 200, step, (zeros, tx.init(zeros)))[0]


perturbations = {
    "none": jnp.zeros_like(images),
    "l∞ ≤ 0.15": find_perturbation(sets.LinfBall(0.15)),
    "l1 ≤ 2": find_perturbation(sets.L1Ball(2)),
}
for name, perturbation in perturbations.items():
    accuracy = jnp.mean(compute_logits(params, images + perturbation).argmax(1) == labels)
    changed_pixels = jnp.mean(jnp.sum(abs(perturbation) > 1e-6, 1))
    print(f"{name:10} accuracy {accuracy:.3f}, pixels changed {changed_pixels:.1f}")
