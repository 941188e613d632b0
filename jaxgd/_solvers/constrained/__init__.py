"""Solvers for a problem with general constraints: the augmented Lagrangian method and PDHG."""
