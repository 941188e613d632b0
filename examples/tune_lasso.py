"""Tunes the weight of a lasso by gradient descent on the validation loss, differentiating through the solver."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import PolynomialFeatures, scale

import jaxgd

TRAIN_SIZE = 200
LEARNING_RATE = 10

X, y = load_diabetes(return_X_y=True)
X = scale(PolynomialFeatures(2, interaction_only=True, include_bias=False).fit_transform(X))
y = scale(y)
training_data = X[:TRAIN_SIZE], y[:TRAIN_SIZE]
validation_data = X[TRAIN_SIZE:], y[TRAIN_SIZE:]


def compute_squared_error(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def compute_validation_loss(log_weight):
    penalty = jaxgd.penalties.L1(jnp.exp(log_weight))
    result = jaxgd.minimize(compute_squared_error, jnp.zeros(X.shape[1]), training_data, penalty=penalty)
    return compute_squared_error(result.x, *validation_data)


compute_loss_and_gradient = jax.jit(jax.value_and_grad(compute_validation_loss))
log_weight = jnp.log(jnp.float32(0.005))
for step in range(13):
    value, gradient = compute_loss_and_gradient(log_weight)
    if step % 3 == 0:
        print(f"weight {jnp.exp(log_weight):.4f}: validation loss {value:.4f}")
    log_weight -= LEARNING_RATE * gradient
