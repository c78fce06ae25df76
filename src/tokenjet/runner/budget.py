"""Measure what the engine needs of a GPU's memory, and work out what the KV cache may take."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tokenjet.runner.rehearsal import run_step
from tokenjet.runner.stepper import Stepper

logger = logging.getLogger("tokenjet")

GIB = 1 << 30
_GRAPH_BYTES_PER_LAYER = 8 << 20  # the driver's own memory for the nodes of all graphs
_SPARE_BYTES = 256 << 20  # left free for libraries that load kernels on first use


@dataclass(frozen=True, slots=True)
class Budget:
    """Sizes in bytes. The first three are of the whole card, and the rest of one rank."""

    total: int
    held: int  # weights and state
    free: int  # once every sampling setting has been used
    step: int  # the tensors of the largest step with plain sampling
    reserve: int  # all that the costliest step and the graphs take from the card

    def cache_bytes(self, utilization: float, sharers: int) -> int:
        """For each of the `sharers` ranks on this card.

        `utilization` covers the weights, a plain step and the cache, as it does for dense models
        in vLLM. The rest comes on top, and out of the cache only where the card has no room for it.
        """
        share = (int(self.total * utilization) - self.held) // sharers - self.step
        return min(share, (self.free - _SPARE_BYTES) // sharers - self.reserve)

    def log(self, utilization: float) -> None:
        logger.info(
            "GPU memory: %.1f of %.1f GiB is for the weights (%.2f), a step (%.2f) and the KV "
            "cache. Graphs and costlier steps may take %.2f more.",
            self.total * utilization / GIB,
            *(size / GIB for size in (self.total, self.held, self.step, self.reserve - self.step)),
        )


class _Peak(NamedTuple):
    allocated: int
    reserved: int


def unused_bytes() -> int:
    """What is free on the current GPU, or lies idle in PyTorch's allocator."""
    idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + idle


def _peak(stepper: Stepper, tokens: int, costliest: bool) -> _Peak:
    """What a step of the most sequences takes, beyond what is still held after it."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run_step(stepper, stepper.setup.max_seqs, tokens, costliest)
    torch.cuda.empty_cache()
    return _Peak(
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(),
        torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved(),
    )


def measure(stepper: Stepper, unused_at_start: int, graphs: bool) -> Budget:
    """Rehearse the largest steps. `unused_at_start` is from before the weights were loaded."""
    setup, passes = stepper.setup, stepper.passes
    plain = _peak(stepper, setup.max_tokens, costliest=False)
    held = max(unused_at_start - unused_bytes(), 0)
    reserve = max(_peak(stepper, setup.max_tokens, costliest=True).reserved, plain.reserved)
    if graphs:
        tokens = max(passes.trunk_sizes[-1], setup.max_seqs)
        graphed = plain if tokens == setup.max_tokens else _peak(stepper, tokens, costliest=False)
        reserve += graphed.reserved * 3 // 2
        reserve += _GRAPH_BYTES_PER_LAYER * len(passes.model.layers)
    free, total = torch.cuda.mem_get_info()
    return Budget(total, held, free, plain.allocated, reserve)
