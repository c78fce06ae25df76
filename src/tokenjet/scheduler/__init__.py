"""Decides what each step runs: the token budget, KV blocks, the prefix cache and preemption."""

from tokenjet.scheduler.scheduler import Scheduler, Step

__all__ = ["Scheduler", "Step"]
