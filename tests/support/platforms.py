"""Runs the accelerator branch of platform-dependent code on any device."""

from jaxgd._backend import control_flow


def run_accelerator_branch(state, cpu, accelerator):
    """Replaces `control_flow.dispatch_by_platform`."""
    return accelerator(state)


def force_accelerator_form(monkeypatch):
    """Affects only new traces, so the caller must clear JAX's caches before and after it traces."""
    monkeypatch.setattr(control_flow, "dispatch_by_platform", run_accelerator_branch)
