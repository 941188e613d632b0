"""Fits l1-constrained logistic regression to real data, by the projected subgradient method and by the default."""

from sklearn.datasets import load_breast_cancer

from jaxgd._demo import run_comparison


def load_standardized_data():
    X, y = load_breast_cancer(return_X_y=True)
    return (X - X.mean(0)) / X.std(0), 2.0 * y - 1


run_comparison("Breast cancer (Wisconsin, diagnostic)", load_standardized_data, radius=5.0, epsilon=0.1)
