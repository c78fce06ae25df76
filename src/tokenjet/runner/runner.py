"""Load a model, give the KV cache the memory that is left, and run steps."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from tokenjet.checkpoint import Loader, build_decoder
from tokenjet.checkpoint.linear import require_fp8
from tokenjet.core.errors import EngineError, SettingError
from tokenjet.core.settings import EngineSettings
from tokenjet.core.step import Limits, StepPlan, TokenMasks
from tokenjet.runner import rehearsal
from tokenjet.runner.device import host_memory_bytes, resolve
from tokenjet.runner.stepper import PendingStep, Stepper
from tokenjet.source import ModelSource

logger = logging.getLogger("tokenjet")

_GIB = 1 << 30
_CPU_CACHE_BYTES = 4 * _GIB
_GRAPH_BYTES_PER_LAYER = 8 << 20  # the driver's own memory for the nodes of all graphs
_SPARE_BYTES = 256 << 20  # left free for libraries that load kernels on first use


class Runner:
    """Call `forward`, then `sample`, for each step. Neither waits for a GPU."""

    limits: Limits

    def __init__(self, source: ModelSource, settings: EngineSettings) -> None:
        started = time.perf_counter()
        self._setup = resolve(source, settings)
        self._stepper: Stepper | None = None
        problem = None
        try:
            with self._on_device():
                self._stepper = self._start(source, settings)
        except torch.OutOfMemoryError as error:
            problem = ". ".join(str(error).split(". ")[:3])
        if problem is not None:  # outside the handler, whose traceback holds the tensors
            self.close()
            raise SettingError(
                f"{source.name} does not fit on {self._setup.device}: {problem}. Free the GPU, "
                'lower max_num_batched_tokens or the cache\'s size, or set quantization="fp8".'
            )
        logger.info("Ready in %.1f s.", time.perf_counter() - started)

    def forward(self, plan: StepPlan) -> None:
        with self._on_device():
            self.stepper.forward(plan)

    def sample(self, masks: TokenMasks | None) -> PendingStep:
        with self._on_device():
            return self.stepper.sample(masks)

    def close(self) -> None:
        on_gpu = self._setup.device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize(self._setup.device)
        if self._stepper is not None:
            self._stepper.passes.close()
        self._stepper = None
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()

    @property
    def stepper(self) -> Stepper:
        if self._stepper is None:
            raise EngineError("The engine is closed. Start a new one.")
        return self._stepper

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        device = self._setup.device
        scope = torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()
        with torch.inference_mode(), scope:
            yield

    def _start(self, source: ModelSource, settings: EngineSettings) -> Stepper:
        setup, on_gpu = self._setup, self._setup.device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()
        free_at_start = torch.cuda.mem_get_info()[0] if on_gpu else 0
        if settings.kv_cache_dtype == "fp8":
            require_fp8(torch.empty(0, device=setup.device))
        with Loader(source, setup.dtype, setup.device, settings.quantization == "fp8") as loader:
            stepper = Stepper(build_decoder(loader, setup.max_len), setup)
            if on_gpu:
                rehearsal.compile_kernels(stepper)
        layout = stepper.layout
        if on_gpu:
            cache_bytes = _measure(stepper, settings, free_at_start)
        else:
            enough = setup.max_seqs * layout.blocks_for(setup.max_len) * layout.block_bytes
            cache_bytes = min(enough, _CPU_CACHE_BYTES, host_memory_bytes() // 4)
        cache_bytes = settings.kv_cache_memory_bytes or cache_bytes
        self.limits = limits = layout.fit(cache_bytes, settings, source.shape.vocab_size)
        logger.info(
            "KV cache: %.2f GiB on %s, for %s tokens in every layer. Context: %s tokens%s.",
            limits.num_blocks * layout.block_bytes / _GIB,
            setup.device,
            f"{limits.num_blocks // len(layout.windows) * setup.block_size:,}",
            f"{limits.max_model_len:,}",
            f", fitted to it from {setup.max_len:,}" * (limits.max_model_len < setup.max_len),
        )
        stepper.passes.caches = layout.allocate(limits.num_blocks, stepper.inputs.tables)
        if on_gpu and not settings.enforce_eager:
            stepper.passes.capture()
        return stepper


def _measure(stepper: Stepper, settings: EngineSettings, free_at_start: int) -> int:
    """The bytes that the KV cache may take, after rehearsing the costliest step."""
    setup, graphs = stepper.setup, 0
    step = rehearsal.peak_bytes(stepper, setup.max_tokens, costliest=True)
    if not settings.enforce_eager:
        tokens = max(stepper.passes.trunk_sizes[-1], setup.max_seqs)
        graphs = rehearsal.peak_bytes(stepper, tokens, costliest=False) * 3 // 2
        graphs += _GRAPH_BYTES_PER_LAYER * len(stepper.passes.model.layers)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    held = max(free_at_start - free, 0)
    allowed = min(int(total * settings.gpu_memory_utilization), held + free - _SPARE_BYTES)
    logger.info(
        "GPU memory: %.1f of %.1f GiB may be used. Weights and state take %.2f, a step %.2f, "
        "and graphs %.2f.",
        *(size / _GIB for size in (allowed, total, held, step, graphs)),
    )
    return allowed - held - step - graphs
