"""The dense solver for linear and quadratic programs."""
