"""Runs one `StepPlan` on a device: its state, its KV cache and its graphs."""

from tokenjet.runner.runner import PendingStep, Runner

__all__ = ["PendingStep", "Runner"]
