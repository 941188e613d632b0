"""Datasets, minibatch sampling, and losses averaged over examples."""
