"""Made-up steps that compile every kernel and measure the memory before the first request."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs

from tokenjet.core.params import SamplingParams
from tokenjet.core.step import Admission, StepPlan, TokenMasks
from tokenjet.kernels import gemm
from tokenjet.kernels.host_copy import host_copy
from tokenjet.kernels.launch import cdiv
from tokenjet.kernels.moe import choice
from tokenjet.model.decoder import Decoder
from tokenjet.runner.adapters import AdaptedModels
from tokenjet.runner.graphs import Decodes, GraphKey, draft_keys
from tokenjet.runner.memory import Budget
from tokenjet.runner.runner import SCORED_ROWS, ModelRunner
from tokenjet.runner.setup import Setup

_GRAPH_BYTES_PER_LAYER = 8 << 20  # the driver's own memory for the nodes of all graphs
_LAUNCHES_PER_LAYER = 8  # the fewest: four GEMMs, two norms, RoPE and attention
_PLAIN = SamplingParams()
_COSTLIEST = SamplingParams(
    top_k=2,
    top_p=0.9,
    min_tokens=1,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    logprobs=20,
    prompt_logprobs=20,
)


def bucket_sizes(largest: int) -> list[int]:
    """A size from each bucket in which the tuner may choose other kernels."""
    return sorted({min(size, largest) for size in (*gemm.BUCKETS, *choice.BUCKETS)})


def run_every_size(runner: ModelRunner) -> None:
    """Launch all that any step can. It needs the weights' addresses, not their values."""
    whole, adapters = runner.model, runner.adapters
    runner.model = whole.abridged()
    _run_every_size(runner, whole, adapted=False)
    if adapters is not None:
        models = adapters.models
        adapters.models = AdaptedModels(*(model.abridged() for model in models))
        _run_every_size(runner, models.scoring, adapted=True)
        adapters.models = models
    if runner.layout.state_blocks:
        runner.copy_blocks(np.zeros((1, 2), np.int32))
    runner.model = whole


def _run_every_size(runner: ModelRunner, whole: Decoder, adapted: bool) -> None:
    setup = runner.setup
    runner.state.upload_nothing()
    keys = [GraphKey(size, 1, True, Decodes.NONE) for size in bucket_sizes(setup.max_tokens)]
    for decodes in (Decodes.WHOLE, Decodes.SPLIT, Decodes.SHARED):
        keys += [GraphKey(size, size, False, decodes) for size in bucket_sizes(setup.max_seqs)]
    # Attention compiles longest, a prompt's above all, so it must not wait behind every GEMM.
    for key in sorted(keys, key=lambda key: key.tokens):
        output = runner.run(key._replace(adapters=adapted), keep_hidden=key.prompts)
    runner.state.sampler.warm_up(output.logits, output.lengths, output.tokens)
    host_copy(output.tokens, output.tokens)
    if runner.speculator is not None:
        for key in draft_keys(setup, runner.drafts):
            runner.speculator.warm_up(runner.view(), runner.run(key._replace(adapters=adapted)))
        runner.speculator.drafter.warm_up(runner.view(), bucket_sizes(setup.max_tokens))
    for size in bucket_sizes(SCORED_ROWS):
        whole.head(output.logits.new_zeros((size, whole.spec.hidden_size)))


def _plan(setup: Setup, sequences: int, tokens: int, params: SamplingParams = _PLAIN) -> StepPlan:
    """New requests that share `tokens`, as far as the context lets them. All use block 0."""
    counts = np.ones(min(max(sequences, cdiv(tokens, setup.max_len)), setup.max_seqs), np.int32)
    for i in reversed(range(len(counts))):
        counts[i] += min(tokens - counts.sum(), setup.max_len - 1)
    admissions = tuple(
        Admission(row, np.zeros(count, np.int32), count, params, 0, (0,), params.prompt_logprobs)
        for row, count in enumerate(counts.tolist())
    )
    rows = np.arange(len(counts), dtype=np.int32)
    return StepPlan(rows, rows * 0, counts, rows >= 0, admissions, np.zeros((0, 4), np.int32))


def run_step(runner: ModelRunner, tokens: int, costliest: bool) -> StepPlan:
    """Run a step of the most sequences. The costliest has every setting that takes memory."""
    plan = _plan(runner.setup, runner.setup.max_seqs, tokens, _COSTLIEST if costliest else _PLAIN)
    if runner.adapters is not None:  # it takes more memory. The id 0 leaves a slot as it is
        adapted = (structs.replace(each, adapter_slot=0) for each in plan.admissions)
        plan = replace(plan, admissions=tuple(adapted))
    words = cdiv(runner.model.spec.vocab_size, 32)
    masks = TokenMasks(plan.rows, np.full((len(plan.rows), words), -1, np.int32))
    runner.forward(plan)
    runner.sample(masks if costliest else None).wait()
    return plan


class _Peak(NamedTuple):
    allocated: int
    reserved: int


def unused_bytes() -> int:
    """What is free on the current GPU, or lies idle in PyTorch's allocator."""
    idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + idle


def _peak(runner: ModelRunner, tokens: int, costliest: bool) -> _Peak:
    """What a step of the most sequences takes, beyond what is still held after it."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run_step(runner, tokens, costliest)
    torch.cuda.empty_cache()
    return _Peak(
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(),
        torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved(),
    )


def _nodes(runner: ModelRunner, keys: list[GraphKey]) -> float:
    """The nodes of these graphs, over those that the engine would have without adapters."""
    if runner.adapters is None:
        return 1
    added = runner.adapters.launches / len(runner.model.layers) / _LAUNCHES_PER_LAYER
    return len(keys) / sum(key.adapters for key in keys) + added


def measure(runner: ModelRunner, unused_at_start: int, keys: list[GraphKey]) -> Budget:
    """Run the largest steps. `unused_at_start` is from before the weights were loaded."""
    setup = runner.setup
    plain = _peak(runner, setup.max_tokens, costliest=False)
    held = max(unused_at_start - unused_bytes(), 0)
    reserve = max(_peak(runner, setup.max_tokens, costliest=True).reserved, plain.reserved)
    if keys:
        tokens = keys[-1].tokens
        graphed = plain if tokens == setup.max_tokens else _peak(runner, tokens, costliest=False)
        reserve += graphed.reserved * 3 // 2
        reserve += int(_GRAPH_BYTES_PER_LAYER * len(runner.model.layers) * _nodes(runner, keys))
    if runner.speculator is not None:
        reserve += runner.speculator.step_bytes
    free, total = torch.cuda.mem_get_info()
    return Budget(total, held, free, plain.allocated, reserve)
