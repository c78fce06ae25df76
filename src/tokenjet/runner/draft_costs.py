"""What steps cost with drafts and without: timed where they are graphs, and else estimated."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
import torch

from tokenjet.core.files import replacing
from tokenjet.core.messages import Request
from tokenjet.core.params import SamplingParams
from tokenjet.core.step import DraftLimits, Limits, StepCosts
from tokenjet.layers.moe import Experts, MoE
from tokenjet.model.decoder import Decoder
from tokenjet.ops.cache import cache_path
from tokenjet.quant.format import WeightFormat
from tokenjet.runner.drafts import Speculator
from tokenjet.runner.memory import CacheLayout
from tokenjet.scheduler import Scheduler

if TYPE_CHECKING:
    from tokenjet.runner.runner import ModelRunner

# Beside prompts, drafts for more sequences cost about what they save, and these have graphs.
_MIXED_SEQUENCES, _MIXED_TOKENS = 64, 2048
# What an H100 reads in 0.8 ms of sampling, planning and launching, and in a mask's 85 us.
_MASK_WAIT_BYTES, _MASK_BYTES = 2400 << 20, 256 << 20
_TIMED_STEPS = 3
_NOISE = 0.1  # timings that differ by less are taken for the same


class _Weights(NamedTuple):
    layers: int
    dense_bytes: int
    expert_bytes: int
    expert_share: float  # of those, what one token reads

    @staticmethod
    def of(whole: object, layers: int) -> _Weights:
        parts = list(_parts(whole))
        experts = _weight_bytes([part for part in parts if isinstance(part, Experts)])
        shares = [part.spec.per_token / part.spec.count for part in parts if isinstance(part, MoE)]
        return _Weights(layers, _weight_bytes(whole) - experts, experts, max(shares, default=0.0))

    def cost(self, tokens: int, on_gpu: bool) -> float:
        """A roofline, and what could be read while the layers launch."""
        read = self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)
        active = self.dense_bytes + self.expert_bytes * self.expert_share
        if on_gpu:
            return math.hypot(read, active * tokens / 200) + self.layers * (32 << 20)
        # A CPU multiplies after it has read, and for several tokens it first packs the weights.
        return read + active * (0.4 * (tokens > 1) + tokens / 12) + self.layers * (4 << 20)


def draft_limits(speculator: Speculator, model: Decoder, layout: CacheLayout) -> DraftLimits:
    """With costs from the sizes of the weights and the cache."""
    setup, drafter, lengths = layout.setup, speculator.drafter, speculator.lengths
    on_gpu, most_tokens = setup.device.type == "cuda", speculator.most_tokens
    target = _Weights.of((model.layers, model.lm_head), len(model.layers))
    own = _Weights.of(drafter.weights(model), len(drafter.mixers) + bool(drafter.mixers))

    def cost(size: int, drafts: int) -> float:
        states = size * layout.state_blocks * layout.block_bytes * (3 if drafts else 2)
        return target.cost(size * (1 + drafts), on_gpu) + drafts * own.cost(size, on_gpu) + states

    largest = [min(setup.max_seqs, most_tokens // (1 + drafts)) for drafts in lengths]
    sizes = tuple(sorted({1} | {size for size in (4, 16, 64, *largest) if 0 < size <= largest[0]}))
    full = sum(1 / group.span for group in layout.groups if group.kind == "full")
    page_bytes = setup.cache_dtype.itemsize / setup.block_size
    own_pages = sum(math.prod(layout.shapes[place.shape].page) for place in layout.draft_places)
    costs = StepCosts(
        sizes=sizes,
        steps={drafts: tuple(cost(size, drafts) for size in sizes) for drafts in (0, *lengths)},
        context_token=layout.depth * layout.width * full * page_bytes,
        drafted_context_token=own_pages * page_bytes,
        catch_up=own.cost(1, on_gpu) * drafter.rests,
        missed_token=own.cost(most_tokens, on_gpu) / most_tokens * drafter.rests,
        mask_wait=_MASK_WAIT_BYTES * on_gpu,
        draft_mask=_MASK_BYTES if on_gpu else 1 << 20,
        overlaps=on_gpu,
    )
    mixed = min(largest[-1], _MIXED_SEQUENCES), min(setup.max_tokens, _MIXED_TOKENS)
    follows = drafter.mixers and not drafter.rests  # which takes some time of every step already
    return DraftLimits(lengths, most_tokens, *mixed, costs, 0.01 if follows else 0.03)


def measure_costs(runner: ModelRunner) -> Limits:
    """Its limits, with each step's cost as timed. All ranks run the same steps."""
    limits = runner.limits
    if limits.drafts is None or limits.max_model_len < _most_tokens(limits.drafts.lengths[-1]) + 2:
        return limits
    costs, bandwidth = limits.drafts.costs, _bytes_per_second(runner.setup.device)
    steps, catch_up = {}, 0.0
    for drafts in costs.steps:
        fitting = [size for size in costs.sizes if size * (1 + drafts) <= limits.drafts.most_tokens]
        timed = list(filter(None, (_time_steps(runner, size, drafts) for size in fitting)))
        if not timed:
            return limits
        sizes, firsts, seconds = np.array(timed).T
        # Sizes that the cache has no room for cost as much for each sequence as the largest.
        padded = np.interp(costs.sizes, sizes, seconds) * (costs.sizes / sizes[-1]).clip(1)
        steps[drafts], catch_up = tuple((padded * bandwidth).tolist()), firsts[0] - seconds[0]
    catch_up = max(float(catch_up) * bandwidth, 0) if costs.catch_up else 0
    costs = _as_before(replace(costs, steps=steps, catch_up=catch_up), repr((runner.setup, costs)))
    return replace(limits, drafts=replace(limits.drafts, costs=costs))


def _as_before(costs: StepCosts, engine: str) -> StepCosts:
    """An earlier start's costs if they still hold, so that a script makes the same steps again."""
    name = hashlib.sha256(engine.encode()).hexdigest()[:16]
    path = cache_path().with_name("draft-costs-v1") / f"{name}.json"
    with suppress(OSError, ValueError, KeyError, msgspec.DecodeError):
        before = msgspec.json.decode(path.read_bytes(), type=StepCosts)
        timed = replace(costs, steps={n: before.steps[n] for n in costs.steps})
        if before == replace(timed, catch_up=before.catch_up) and all(
            len(timed.steps[n]) == len(row) and np.allclose(timed.steps[n], row, _NOISE)
            for n, row in costs.steps.items()
        ):
            return before
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(msgspec.json.encode(costs))
    return costs


def _most_tokens(drafts: int) -> int:
    return (3 + _TIMED_STEPS) * (1 + drafts)


def _time_steps(runner: ModelRunner, size: int, drafts: int) -> tuple[int, float, float] | None:
    """The size again, and the seconds of the first decode step and of a later one.

    The later ones overlap with the host's work, as in the step loop. None if they cannot all run.
    """
    scheduler = Scheduler(runner.limits, enable_prefix_caching=False)
    params = SamplingParams(top_p=0.9, max_tokens=(tokens := _most_tokens(drafts)))
    for i, token in enumerate(np.linspace(0, runner.limits.vocab_size - 1, size, dtype=np.int32)):
        scheduler.add(Request(i, token.tobytes(), params, tokens, seed=i, end_token_ids=()))
    in_flight, ends, ran_all = [], [], True
    for ahead in (0, 0, *[1] * (1 + _TIMED_STEPS), None):
        if ahead is not None and (step := scheduler.schedule(drafts)):
            ran_all &= len(step.rows) == size
            runner.forward(step.plan)
            in_flight.append((step, runner.sample(None)))
        while len(in_flight) > (ahead or 0):
            step, pending = in_flight.pop(0)
            scheduler.update(step, pending.wait())
            ends.append(perf_counter())
    if not ran_all or len(ends) < 3 + _TIMED_STEPS:
        return None
    return size, ends[1] - ends[0], float(np.median(np.diff(ends[2:])))


def _bytes_per_second(device: torch.device) -> float:
    scratch = torch.zeros(32 << 20, device=device)
    marks = [torch.Event(device, enable_timing=True) for _ in range(9)]
    for mark in marks:
        scratch.neg_()
        mark.record()
    marks[-1].synchronize()
    return 2e3 * scratch.nbytes / min(map(torch.Event.elapsed_time, marks, marks[1:]))


def _parts(whole: object) -> Iterator[object]:
    yield whole
    if is_dataclass(whole):
        whole = [getattr(whole, field.name) for field in fields(whole)]
    for part in whole if isinstance(whole, (list, tuple)) else ():
        yield from _parts(part)


def _weight_bytes(whole: object) -> int:
    return sum(part.values.nbytes for part in _parts(whole) if isinstance(part, WeightFormat))
