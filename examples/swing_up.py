"""Solves the torque-limited pendulum swing-up by direct collocation. Pass a file name to save a plot."""

import sys

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxgd
from jaxgd import sets

STEP_COUNT = 50
DURATION = 10.0
TIME_STEP = DURATION / STEP_COUNT
MAX_TORQUE = 0.5  # holding the pendulum horizontal would need a torque of 1


def compute_effort(trajectory):
    return TIME_STEP * jnp.sum(trajectory["torque"] ** 2)


def compute_defects(trajectory):
    """Returns the residual of the dynamics on each interval, discretised by the midpoint rule."""
    angle, velocity = ((trajectory["state"][1:] + trajectory["state"][:-1]) / 2).T
    derivative = jnp.stack([velocity, trajectory["torque"] - jnp.sin(angle)], -1)
    return jnp.diff(trajectory["state"], axis=0) - TIME_STEP * derivative


boundary_states = np.array([[0, 0], [np.pi, 0]])
result = jaxgd.minimize(
    compute_effort,
    {"state": np.linspace(*boundary_states, STEP_COUNT + 1), "torque": np.zeros(STEP_COUNT)},
    constraint={"state": None, "torque": sets.Box(-MAX_TORQUE, MAX_TORQUE)},
    subject_to={
        "dynamics": sets.EqualTo(0).of(compute_defects),
        "endpoints": sets.EqualTo(boundary_states).of(lambda trajectory: trajectory["state"][::STEP_COUNT]),
    },
)
print(f"converged: {result.converged}; effort {result.value:.3f}; largest violation {result.violation:.0e}")

if len(sys.argv) > 1:
    times = TIME_STEP * np.arange(STEP_COUNT + 1)
    figure = Figure(layout="constrained")
    state_axes, torque_axes = figure.subplots(2, sharex=True)
    state_axes.plot(times, result.x["state"], label=["angle", "angular velocity"])
    state_axes.legend()
    torque_axes.stairs(result.x["torque"], times, baseline=None)
    torque_axes.set(xlabel="time", ylabel="torque")
    figure.savefig(sys.argv[1])
