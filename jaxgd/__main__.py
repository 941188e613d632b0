"""`python -m jaxgd`: solves a constrained problem, and certifies the accuracy of the solution."""

import numpy as np

from jaxgd._demo import run_comparison


def generate_data() -> tuple[np.ndarray, np.ndarray]:
    """Returns correlated features, and labels of ±1 that depend on the first six."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 50)) + 0.5 * rng.normal(size=(1000, 1))
    y = np.sign(X[:, :6] @ [2, -2, 1, -1, 0.5, -0.5] + rng.logistic(size=1000))
    return X, y


if __name__ == "__main__":
    run_comparison("Sparse logistic regression", generate_data, radius=4.0, epsilon=0.1)
