"""Pytree arithmetic, input conversion and argument validation."""
