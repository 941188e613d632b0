"""Constrained first-order optimisation in JAX, with a certified bound on the suboptimality."""

from jaxgd import check, methods, penalties, sets, transforms
from jaxgd._api.iterate import iterate
from jaxgd._api.least_squares import least_squares
from jaxgd._api.minimize import minimize
from jaxgd._api.online import minimize_online, regret
from jaxgd._api.path import minimize_path
from jaxgd._api.project import project
from jaxgd._api.stochastic import minimize_stochastic
from jaxgd._results.least_squares import LeastSquaresResult
from jaxgd._results.path import Path
from jaxgd._results.result import ConvergenceWarning, History, Result, Status
from jaxgd.transforms import constrain

__all__ = [
    "ConvergenceWarning",
    "History",
    "LeastSquaresResult",
    "Path",
    "Result",
    "Status",
    "check",
    "constrain",
    "iterate",
    "least_squares",
    "methods",
    "minimize",
    "minimize_online",
    "minimize_path",
    "minimize_stochastic",
    "project",
    "regret",
    "penalties",
    "sets",
    "transforms",
]
