"""Solvers for a problem without general constraints: one descent method, and two ways to combine several."""
