"""The platform test for decisions that are made at trace time.

Where both alternatives have the same output types, `control_flow.dispatch_by_platform` defers the choice to lowering.
"""

import jax


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"
