"""optax transformations: `constrain`, the subgradient method, and trackers for a custom training loop."""

from jaxgd.transforms._constrain import ConditionedState, ConstrainState, constrain
from jaxgd.transforms._trackers import lipschitz_sgd, track_average, track_best, track_gap
from jaxgd.transforms._upgrade import upgrade_state

__all__ = [
    "ConditionedState",
    "ConstrainState",
    "constrain",
    "lipschitz_sgd",
    "track_average",
    "track_best",
    "track_gap",
    "upgrade_state",
]
