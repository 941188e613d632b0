"""Group DRO: trains a classifier for its worst group, by descent on the model and ascent on the groups' weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from jaxgd import sets

GROUP_SIZES = (3000, 3000, 300, 200)
STEP_COUNT = 2000
RIDGE = 1e-3

# Synthetic data. The second feature predicts the label in the large groups, and its opposite in the small ones.
rng = np.random.default_rng(0)
groups = np.repeat(np.arange(4), GROUP_SIZES)
labels = np.where(groups % 2, 1.0, -1.0)
features = rng.normal(size=(len(groups), 10))
features[:, 0] += labels
features[:, 1] += 1.5 * labels * np.where(groups < 2, 1, -1)


def compute_group_losses(model):
    losses = jnp.logaddexp(0, -labels * (jnp.dot(features, model["kernel"]) + model["bias"]))
    ridge_term = RIDGE / 2 * model["kernel"] @ model["kernel"]
    return jax.ops.segment_sum(losses, groups, 4) / jnp.array(GROUP_SIZES) + ridge_term


def make_adam(learning_rate):
    # With momentum, the two players circle the saddle point.
    return optax.adam(optax.cosine_decay_schedule(learning_rate, STEP_COUNT), b1=0)


def train_model(weight_set):
    """Solves min over the model, max over q in `weight_set`, of Σ q[group] · loss[group]."""
    optimizers = {"model": make_adam(0.03), "group_weights": make_adam(0.003)}
    constraint = {"group_weights": weight_set}
    tx = jaxgd.constrain(optax.partition(optimizers, {name: name for name in optimizers}), constraint)

    def take_step(carry, _):
        params, state = carry
        grads = jax.grad(lambda params: params["group_weights"] @ compute_group_losses(params["model"]))(params)
        grads["group_weights"] *= -1  # ascent
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    model = {"kernel": jnp.zeros(10), "bias": jnp.zeros(())}
    params = jaxgd.project({"model": model, "group_weights": jnp.zeros(4)}, constraint)
    (params, _), _ = jax.lax.scan(take_step, (params, tx.init(params)), length=STEP_COUNT)
    return params


proportions = np.array(GROUP_SIZES) / len(groups)
for name, weight_set in {"mean loss": sets.Box(proportions, proportions), "group DRO": sets.Simplex()}.items():
    params = train_model(weight_set)
    worst_loss = compute_group_losses(params["model"]).max()
    print(f"{name}: worst-group loss {worst_loss:.4f}, group weights {np.asarray(params['group_weights']).round(2)}")
