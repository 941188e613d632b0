"""Minibatch and online solver loops."""
