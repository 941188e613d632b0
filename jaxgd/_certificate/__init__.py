"""Certified lower bounds on the optimal value."""
