"""Time a step's kernels on the GPU, and set each stage beside its floor."""

import re
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
import torch

from tokenjet.bench.roofline import Load, Rates, gemm_floors, other_floors
from tokenjet.core.errors import SettingError
from tokenjet.core.params import SamplingParams
from tokenjet.core.spec import MoESpec
from tokenjet.core.step import Admission, Limits, StepPlan
from tokenjet.kernels.launch import cdiv
from tokenjet.layers.paged import LayerCache
from tokenjet.runner import ModelRunner

# Kernels are known by name. Each GEMM of the model must launch exactly one that matches this.
_GEMM = re.compile(r"(?i)^(_tiled|_one_row|streamed|nvjet)|cutlass|xmma|^(?!grouped).*gem[mv]")
_STAGES = {
    "attention": ("_decode", "_merge", "_prefill"),
    "norm": ("_rms_norm",),
    "rope": ("_rope_cache",),
    "experts": ("_route", "group", "row_mxfp4", "row_experts", "add_pairs"),
    "sampling": ("_adjust", "_find_cutoffs", "_sample", "weigh_blocks", "_pick"),
    "inputs": ("_update_state", "_prepare", "_host_copy", "Memcpy"),
}


@dataclass(frozen=True, slots=True)
class Stage:
    name: str
    kernels: dict[str, float]  # microseconds a step
    floor_us: float
    kernel_floors: dict[str, float] = field(default_factory=dict)  # none for a mere helper

    @property
    def time_us(self) -> float:
        return sum(self.kernels.values())


@dataclass(frozen=True, slots=True)
class StepProfile:
    step_us: float
    idle_share: float
    stages: list[Stage]
    unprofiled_us: float | None = None  # the median step without the profiler, which adds gaps


def trace(
    run: Callable[[], object], path: Path | None = None
) -> tuple[list[tuple[str, float]], float]:
    """Each kernel that `run` launches with its microseconds, and the GPU's idle microseconds.

    Kernels overlap, so each is charged from the end of the one before it.
    """
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # there is only one cycle
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    if path is not None:
        profiler.export_chrome_trace(str(path))
    spans = sorted(
        (event.start_ns(), event.duration_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
        if event.device_type() == torch.autograd.DeviceType.CUDA
    )
    kernels, idle_ns, now = [], 0, spans[0][0]
    for start, duration, name in spans:
        idle_ns += max(start - now, 0)
        kernels.append((name, max(start + duration - max(start, now), 0) / 1e3))
        now = max(now, start + duration)
    return kernels, idle_ns / 1e3


def fits(load: Load, limits: Limits) -> bool:
    blocks = load.sequences * len(limits.cache_groups) * cdiv(load.length, limits.block_size)
    return (
        load.sequences <= limits.max_num_seqs
        and load.sequences * load.count <= limits.max_num_batched_tokens
        and load.length <= limits.max_model_len
        and blocks <= limits.num_blocks
    )


def _plan(load: Load, limits: Limits, params: SamplingParams) -> StepPlan:
    rows, rng = np.arange(load.sequences, dtype=np.int32), np.random.default_rng(0)
    shape = len(limits.cache_groups), load.sequences, cdiv(load.length, limits.block_size)
    cells = np.indices(shape).reshape(3, -1)
    writes = np.vstack((cells, rng.permutation(cells.shape[1]))).T.astype(np.int32)
    known = load.length - (load.count == 1)
    prompts = rng.integers(limits.vocab_size, size=(load.sequences, known + 1), dtype=np.int32)
    admissions = tuple(
        Admission(row, prompts[row], known, params, row, (), None) for row in rows.tolist()
    )
    counts = np.full_like(rows, load.count)
    return StepPlan(rows, load.length - counts, counts, rows >= 0, admissions, writes)


def profile_step(
    runner: ModelRunner,
    load: Load,
    rates: Rates,
    params: SamplingParams,
    path: Path | None = None,
    steps: int = 8,
) -> StepProfile:
    """Repeat one step, overlapped as the engine runs them. It overwrites the KV cache."""
    spec = runner.model.spec
    shared = any(isinstance(layer.mlp, MoESpec) and layer.mlp.shared for layer in spec.layers)
    if spec.is_recurrent or spec.has_latents or shared:
        raise SettingError(
            "A model with Gated DeltaNet layers, latent attention or a shared expert cannot be "
            "profiled by stage. Time it with `tokenjet bench model`."
        )
    first = _plan(load, runner.limits, params)
    caches = [cache for cache in runner.caches if isinstance(cache, LayerCache)]
    with torch.inference_mode():  # zeros would draw less power, and run faster than real data
        for cache in caches:
            used = cache.pages[: len(first.block_writes)]
            used.copy_(torch.randn(used.shape[1:], device=used.device))

    def run(plan: StepPlan, times: int, ends: list[torch.cuda.Event] | None = None) -> None:
        pending = []
        for _ in range(times):
            runner.forward(plan)
            pending.append(runner.sample(None))
            if ends is not None:
                ends.append(torch.cuda.Event(enable_timing=True))
                ends[-1].record()
            if len(pending) == 2:
                pending.pop(0).wait()
        pending[0].wait()

    again = replace(first, admissions=(), block_writes=first.block_writes[:0])
    run(first, 2)
    ends: list[torch.cuda.Event] = []
    run(again, steps + 1, ends)
    torch.cuda.synchronize()
    unprofiled_us = 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairwise(ends))
    kernels, idle_us = trace(lambda: run(again, steps), path)

    gemms = list(gemm_floors(runner.model, load, rates))
    others = other_floors(runner.model, load, rates, caches[0].pages.element_size())
    total_us = idle_us + sum(time_us for _, time_us in kernels)
    stages = group_stages(kernels, steps, gemms, others)
    return StepProfile(total_us / steps, idle_us / total_us, stages, unprofiled_us)


def group_stages(
    kernels: list[tuple[str, float]],
    steps: int,
    gemms: list[tuple[str, float]],
    others: dict[str, float],
) -> list[Stage]:
    """Sort the kernels of `steps` steps into stages, given the floors of one step."""
    times: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    floors: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    order, gemm = cycle(gemms), "inputs"
    for name, time_us in kernels:
        if _GEMM.search(name):
            gemm, floor_us = next(order)
            floors[gemm][name] += floor_us / steps
        # A kernel of no other stage finishes the GEMM before it.
        stage = next((stage for stage, starts in _STAGES.items() if name.startswith(starts)), gemm)
        times[stage][name] += time_us / steps
    for stage in others.keys() & times.keys():
        floors[stage][max(times[stage], key=times[stage].__getitem__)] = others[stage]
    return [
        Stage(stage, dict(by_kernel), sum(floors[stage].values()), dict(floors[stage]))
        for stage, by_kernel in times.items()
    ]
