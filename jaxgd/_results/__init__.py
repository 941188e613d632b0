"""The records that the solvers return."""
