"""Tune a model's kernels on this machine, at every size that a step can have."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenjet import ops
from tokenjet.checkpoint import Loader, Shard, build_decoder
from tokenjet.core.settings import EngineSettings
from tokenjet.kernels.launch import compiling
from tokenjet.kernels.quantize import emit
from tokenjet.layers.attention import Attention
from tokenjet.layers.delta import DeltaNet
from tokenjet.layers.latent import LatentAttention
from tokenjet.ops.contest import TuningResult
from tokenjet.ops.invariance import invariance
from tokenjet.runner.setup import check_ranks, resolve
from tokenjet.runner.warm_up import bucket_sizes
from tokenjet.source import ModelSource

if TYPE_CHECKING:
    from tokenjet.parallel.group import Group

_MOST_LOGIT_ROWS = 1024


class _Uncached:
    """A batch whose attention returns noise: it has no tactics, and the rest need only inputs."""

    slots = None

    def attend(self, layer: Attention, qkv: Tensor, out_scale: Tensor | None) -> Tensor:
        noise = torch.randn(len(qkv), layer.num_heads * layer.head_size, device=qkv.device)
        return emit(noise, out_scale, qkv.dtype)

    def cache_latents(self, layer: LatentAttention, x: Tensor, scale: Tensor | None) -> Tensor:
        return emit(torch.randn_like(x[:, : -layer.page_shape(1)[-1]]), scale, x.dtype)

    def attend_latents(self, layer: LatentAttention, q: Tensor, turning: Tensor) -> Tensor:
        return torch.randn_like(q)

    def recur(self, layer: DeltaNet, x: Tensor, gates: Tensor) -> Tensor:
        return x.new_empty((len(x), layer.heads * layer.head_size)).normal_()


@torch.inference_mode()
def tune_model(
    source: ModelSource,
    settings: EngineSettings,
    progress: Callable[[int, int, TuningResult | None], None],
    retune: bool = False,
    group: Group | None = None,
) -> list[TuningResult]:
    """Save the winners in the user's cache. `progress` gets the calls done, all, and a result.

    With a `group`, each rank times its slice of the model, and the slowest one's time counts.
    """
    check_ranks(settings, group)
    shard = Shard() if group is None else Shard(group.rank, group.size)
    setup = resolve(source, settings)
    on_gpu = setup.device.type == "cuda"
    with setup.on_device(), invariance(setup.invariant):
        to_fp8 = settings.quantization == "fp8"
        loader = Loader(source, setup.dtype, setup.device, to_fp8, shard, settings.enable_lora)
        with loader:
            model = build_decoder(loader, 1).abridged()

        def run_every_size() -> None:
            for size in bucket_sizes(setup.max_tokens):
                ids = torch.randint(len(model.embeddings), (size,), device=setup.device)
                residual = model.embed(model.embeddings[ids])
                hidden = model.finish(residual, model.trunk(residual, _Uncached()))
                model.head(hidden[:_MOST_LOGIT_ROWS])

        if on_gpu:
            with compiling():
                run_every_size()
        with ops.recording() as calls:
            run_every_size()
        if on_gpu:
            with compiling(ignore_errors=True):
                for tunable, args in calls:
                    for tactic in tunable.candidates(*args):
                        # A library may refuse the shape. Tuning records why.
                        with suppress(RuntimeError, ValueError):
                            tactic.run(*args)
        with ops.tuning(agree=group.maximum if group else None, retune=retune) as session:
            for done, (tunable, args) in enumerate(calls, 1):
                before = len(session.results)
                tunable(*args)
                progress(done, len(calls), next(iter(session.results[before:]), None))
            if group is not None:
                from tokenjet.parallel.all_reduce import AllReduce

                before, width = len(session.results), model.spec.hidden_size
                reduce = AllReduce(group, setup.max_tokens, width, setup.dtype, tuning=True)
                reduce.tune()
                for result in session.results[before:]:
                    progress(len(calls), len(calls), result)
        if group is not None:
            reduce.close()  # once the timer's graphs, which use its windows, are gone
    return session.results
