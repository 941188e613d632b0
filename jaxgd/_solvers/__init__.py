"""The solver loops, their termination tests, checkpoints and derivatives."""
