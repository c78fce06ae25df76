"""Looks for slow spots beside the race's workloads, on a GPU.

    python benchmarks/cliffs.py /dev/shm/llama-8b

It times decode steps at sizes between the tuned ones and at a long context, each beside its floor,
then the GPU's idle share of the steady workload, and what top-p and top-k cost the mixed one.
"""

import argparse

from tokenjet import LLM, SamplingParams
from tokenjet.cli.workloads import Workloads
from tokenjet.core.settings import EngineSettings
from tokenjet.runner import Runner
from tokenjet.runner.profile import fits, profile_step, trace
from tokenjet.runner.roofline import Load, measure_rates
from tokenjet.source import open_model

BATCHES = (1, 3, 4, 16, 17, 32, 40, 64, 80, 100, 128, 160, 192, 224, 256, 300, 384, 448, 512)
LONG_CONTEXT = 32768


def time_steps(model: str, kv: str) -> None:
    rates = measure_rates()
    print(f"Floors: {rates.bytes_per_us / 1e6:.2f} TB/s, {rates.flops_per_us / 1e6:.0f} TFLOP/s")
    settings = EngineSettings(
        model, max_model_len=LONG_CONTEXT, max_num_seqs=max(BATCHES), kv_cache_dtype=kv
    )
    runner = Runner(open_model(model, None), settings)
    print(f"{'batch':>6}{'context':>9}{'µs':>9}{'floor':>9}  µs by stage")
    for load in (*(Load(batch, 1, 768) for batch in BATCHES), Load(1, 1, LONG_CONTEXT)):
        if fits(load, runner.limits):
            step = profile_step(runner, load, rates, SamplingParams(temperature=0))
            floor_us = sum(stage.floor_us for stage in step.stages)
            stages = ", ".join(f"{stage.name} {stage.time_us:.0f}" for stage in step.stages)
            print(f"{load.sequences:6}{load.length:9}{step.step_us:9.0f}{floor_us:9.0f}  {stages}")
    runner.close()


def time_runs(model: str, kv: str) -> None:
    with LLM(
        model, skip_tokenizer_init=True, max_model_len=8192, max_num_seqs=256, kv_cache_dtype=kv
    ) as llm:
        workloads = Workloads(llm, SamplingParams, 256)
        mixed = workloads.mixed_lengths()
        workloads.seconds([(512, 64)] * 64)
        plain = workloads.seconds(mixed, temperature=0.8)
        filtered = workloads.seconds(mixed, temperature=0.8, top_p=0.9, top_k=50)
        print(f"mixed: {plain:.2f} s, and {filtered:.2f} s with top-p 0.9 and top-k 50", flush=True)
        kernels, idle_us = trace(lambda: workloads.seconds([(512, 512)] * 256))
        busy_us = sum(time_us for _, time_us in kernels)
        print(f"steady: the GPU is idle for {idle_us / (idle_us + busy_us):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kv", default="auto")
    parser.add_argument("--steps-only", action="store_true", help="leave out the two workloads")
    args = parser.parse_args()
    time_steps(args.model, args.kv)
    if not args.steps_only:
        time_runs(args.model, args.kv)
