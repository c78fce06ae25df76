"""Load a model, give the KV cache the memory that is left, and capture the graphs."""

from __future__ import annotations

import gc
import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from tokenjet.checkpoint import Loader, Shard, build_decoder
from tokenjet.checkpoint.update import Weights
from tokenjet.core.errors import SettingError
from tokenjet.core.settings import EngineSettings
from tokenjet.drafters import Sizes, find_head, load_drafter
from tokenjet.kernels.launch import compiling, preparing
from tokenjet.layers.mlp import MLP
from tokenjet.model.decoder import Decoder
from tokenjet.model.invariant import make_invariant, require_invariance
from tokenjet.ops.invariance import invariance
from tokenjet.quant.fp8 import require_fp8
from tokenjet.runner import warm_up
from tokenjet.runner.adapters import Adapters, adapter_keys
from tokenjet.runner.draft_costs import measure_costs
from tokenjet.runner.drafts import Speculator
from tokenjet.runner.graphs import GraphKey, graph_keys
from tokenjet.runner.memory import GIB
from tokenjet.runner.runner import ModelRunner
from tokenjet.runner.setup import Setup, check_ranks, host_memory_bytes, resolve
from tokenjet.runner.training import TrainerHooks
from tokenjet.source import ModelSource
from tokenjet.source.drafts import open_drafter

if TYPE_CHECKING:  # a single rank does not pay for importing this
    from tokenjet.parallel.group import Group

logger = logging.getLogger("tokenjet")

_CPU_CACHE_BYTES = 4 * GIB
_RIDGE_TOKENS = 256  # an H100 multiplies by so many in the time that it reads, in FP8 or 16 bits
_HEAVY_MLP_BYTES = 64 << 20  # a lighter layer saves less than a further chunk's attention costs


@dataclass(slots=True)
class _Attempt:
    undo: ExitStack
    unasked_head: bool = False  # it has begun to load an MTP head that no setting asks for


def start_runner(
    source: ModelSource, settings: EngineSettings, group: Group | None = None
) -> ModelRunner:
    """With a `group` the runner is one rank, and all ranks start theirs together."""
    started = time.perf_counter()
    check_ranks(settings, group)
    setup = resolve(source, settings)
    if settings.batch_invariant:
        require_invariance(source.spec, settings, setup.device, setup.max_len)
    with ExitStack() as undo:
        attempt = _Attempt(undo)
        try:
            with torch.inference_mode(), setup.on_device(), invariance(setup.invariant):
                runner = _start(source, settings, setup, group, attempt)
        except torch.OutOfMemoryError as error:
            problem = ". ".join(str(error).split(". ")[:3])
        except BaseException as error:
            if not (attempt.unasked_head and isinstance(error, Exception)):
                undo.pop_all()  # closing could wait for ever for a rank that has failed
                raise
            problem = f"{type(error).__name__}: {error}"
        else:
            undo.pop_all()
            logger.info("Ready in %.1f s.", time.perf_counter() - started)
            return runner
    gc.collect()  # outside the handler, whose traceback holds the tensors
    torch.cuda.empty_cache()
    if attempt.unasked_head:
        logger.warning("Starting again without the MTP head. The start with it said: %s", problem)
        plain = replace(settings, speculative_config={"num_speculative_tokens": 0})
        return start_runner(source, plain, group)
    raise SettingError(
        f"{source.name} does not fit on {setup.device}: {problem}. Free the GPU, "
        'lower max_num_batched_tokens or the cache\'s size, or set quantization="fp8".'
    )


def _start(
    source: ModelSource,
    settings: EngineSettings,
    setup: Setup,
    group: Group | None,
    attempt: _Attempt,
) -> ModelRunner:
    on_gpu = setup.device.type == "cuda"
    unused_at_start = 0
    if on_gpu:
        with preparing():  # while CUDA makes its context
            torch.cuda.empty_cache()
            unused_at_start = warm_up.unused_bytes()
    runner = _load(source, settings, setup, group, attempt)
    attempt.undo.callback(runner.close)
    runner.trainer.adopt_weights()
    if settings.batch_invariant and not on_gpu:
        runner.model = make_invariant(runner.model)
    layout, keys = runner.layout, list[GraphKey]()
    if on_gpu and not settings.enforce_eager:
        keys = graph_keys(setup, source.spec.hidden_size, runner.drafts)
        keys = adapter_keys(keys) if runner.adapters else keys
        runner.reserve_windows(keys)
    if on_gpu:  # also for a cache of a given size, so that a step too large fails at the start
        needs = warm_up.measure(runner, unused_at_start, keys)
        needs.log(share := settings.gpu_memory_utilization)
        cache_bytes = needs.cache_bytes(share, group.sharers if group else 1)
    else:
        enough = setup.max_seqs * layout.blocks_for(setup.max_len) * layout.block_bytes
        share_of_host = host_memory_bytes() // 4 // (group.size if group else 1)
        cache_bytes = min(enough, _CPU_CACHE_BYTES, share_of_host)
    cache_bytes = settings.kv_cache_memory_bytes or cache_bytes
    if group is not None:  # one scheduler hands out the blocks of all
        cache_bytes = min(group.gather(cache_bytes))
    limits = layout.fit(cache_bytes, settings, source.spec.vocab_size)
    if adapters := runner.adapters:
        limits = replace(limits, adapter_slots=settings.max_loras, adapter_pieces=adapters.pieces)
    short = source.spec.short_context(setup.max_len)
    ridge = _ridge_tokens(runner.model) if keys else 0
    runner.limits = replace(limits, drafts=runner.drafts, ridge_tokens=ridge, short_context=short)
    logger.info(
        "KV cache: %.2f GiB on %s, for %s tokens in every layer. Context: %s tokens%s.",
        limits.num_blocks * layout.block_bytes / GIB,
        setup.device,
        f"{layout.tokens_in(limits.num_blocks):,}",
        f"{limits.max_model_len:,}",
        f", fitted to it from {setup.max_len:,}" * (limits.max_model_len < setup.max_len),
    )
    if layout.state_blocks:
        logger.info(
            "Each request also takes %.1f MiB of it for its recurrent state. Requests that fit "
            "at once: %d, of %s tokens each.",
            layout.state_blocks * layout.block_bytes / 2**20,
            layout.requests_in(limits.num_blocks, length := min(limits.max_model_len, 2048)),
            f"{length:,}",
        )
    runner.caches = layout.allocate(limits.num_blocks, runner.state.tables)
    runner.trainer.adopt_cache(runner.caches, runner.state.tables)
    if keys:
        runner.capture(keys)
        runner.limits = measure_costs(runner)
    if group is not None:
        group.gather("ready")
    return runner


def _ridge_tokens(model: Decoder) -> int:
    """0 where small chunks do not pay: each reads nearly all experts, or a recurrent state."""
    mlp = model.layers[-1].mlp
    if model.spec.has_experts or model.spec.is_recurrent or not isinstance(mlp, MLP):
        return 0
    nbytes = mlp.gate_up.weight.values.nbytes + mlp.down.weight.values.nbytes
    return _RIDGE_TOKENS if nbytes >= _HEAVY_MLP_BYTES else 0


def _offers_head(loader: Loader) -> bool:
    return loader.device.type == "cuda" and find_head(loader) is not None


def _load(
    source: ModelSource,
    settings: EngineSettings,
    setup: Setup,
    group: Group | None,
    attempt: _Attempt,
) -> ModelRunner:
    """The kernels compile while the weights arrive."""
    if settings.kv_cache_dtype == "fp8":
        require_fp8(torch.empty(0, device=setup.device))
    on_gpu, to_fp8 = setup.device.type == "cuda", settings.quantization == "fp8"
    shard = Shard() if group is None else Shard(group.rank, group.size)
    loader = Loader(source, setup.dtype, setup.device, to_fp8, shard, settings.enable_lora)
    with loader, ExitStack() as loading:
        drafts, speculator = open_drafter(settings, source, _offers_head(loader)), None
        model, reduce = build_decoder(loader, setup.max_len), None
        weights = Weights(model, loader, setup.max_len)
        if group is not None:
            from tokenjet.model.sharded import join_ranks
            from tokenjet.parallel.all_reduce import AllReduce
            from tokenjet.parallel.tactics import share_tactics

            share_tactics(group)
            reduce = AllReduce(group, setup.max_tokens, model.spec.hidden_size, setup.dtype)
            model = join_ranks(model, reduce)
        if drafts is not None:
            if settings.speculative_config is None:
                attempt.unasked_head = True
                logger.info(
                    "Drafting with the checkpoint's MTP head. To go without, set "
                    'speculative_config to {"num_speculative_tokens": 0}.'
                )
            columns = 1 + drafts.config.num_speculative_tokens
            sizes = Sizes(
                setup.max_seqs, setup.max_len, setup.max_tokens, setup.block_size, columns
            )
            drafter = load_drafter(drafts, loader, sizes, loading)
            speculator = Speculator(drafter, drafts.config, model, setup)
        adapters = Adapters(model, source, settings, setup, group) if settings.enable_lora else None
        runner = ModelRunner(model, setup, reduce, speculator, adapters)
        runner.trainer = TrainerHooks(weights, source, settings, setup, group)
        if on_gpu:
            with compiling():
                warm_up.run_every_size(runner)
    return runner
