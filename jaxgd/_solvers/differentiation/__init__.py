"""Derivatives of a solve: implicit, at nonsmooth points, and unrolled."""
