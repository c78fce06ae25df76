"""Run the standard workloads on one engine, and print one JSON line.

The engine is any module with vLLM's offline interface, so both sides run this same file:

    python benchmarks/race.py tokenjet /dev/shm/llama-8b
    python benchmarks/race.py vllm /dev/shm/llama-8b

Greedy outputs of the timed runs are saved beside the checkpoint, and each run scores all that it
finds there. `regret` is how far below the best token, in mean logprob, each engine's tokens were.
"""

import argparse
import importlib
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from tokenjet.bench.workloads import Sample, Workloads

CACHES = "XDG_CACHE_HOME TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR VLLM_CACHE_ROOT CUDA_CACHE_PATH"


def regret(workloads: Workloads, samples: list[Sample]) -> float:
    params = workloads.make_params(max_tokens=1, temperature=0, prompt_logprobs=1)
    gaps = []
    for prompt, tokens in samples:
        request = {"prompt_token_ids": prompt + tokens}
        (result,) = workloads.llm.generate([request], params, use_tqdm=False)
        for token, row in zip(tokens, result.prompt_logprobs[len(prompt) :], strict=True):
            gaps.append(max(entry.logprob for entry in row.values()) - row[token].logprob)
    return round(statistics.fmean(gaps), 4)


def main(args: argparse.Namespace) -> dict:
    caches = args.caches or Path(tempfile.mkdtemp())
    os.environ |= {name: str(caches / name) for name in CACHES.split()}
    os.environ |= dict(
        VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1"
    )
    started = time.perf_counter()
    engine = importlib.import_module(args.engine)
    llm = engine.LLM(
        model=str(args.folder),
        skip_tokenizer_init=True,
        max_model_len=max([8192, *(length + 1 for length in args.prompts)]),
        gpu_memory_utilization=0.9,
        enable_prefix_caching=True,
        max_num_seqs=args.batch,
        kv_cache_dtype=args.kv,
        max_num_batched_tokens=args.step_tokens,
        **args.settings,
    )
    workloads = Workloads(llm, engine.SamplingParams, args.batch)
    workloads.seconds([(64, 4)] * 16)
    report = dict(engine=args.engine, model=args.folder.name, step_tokens=args.step_tokens)
    report["start_s"] = round(time.perf_counter() - started, 1)
    if args.start_only:
        return report
    if args.prompts:
        seconds = {n: round(workloads.seconds([(n, 1)], tries=2), 2) for n in args.prompts}
        return report | {"prompt_s": seconds}
    report |= workloads.rows()
    print("TIMES", json.dumps(report), flush=True)
    saved = args.folder / f"{args.engine}-{args.step_tokens}.samples"
    saved.write_text(json.dumps(workloads.samples))
    report["regret"] = {
        path.stem: regret(workloads, json.loads(path.read_text()))
        for path in sorted(args.folder.glob("*.samples"))
    }
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--step-tokens", type=int, default=8192)
    parser.add_argument("--kv", default="auto")
    parser.add_argument("--settings", type=json.loads, default={}, help="more of LLM's, as JSON")
    parser.add_argument("--caches", type=Path, help="keep compile caches here; default: empty ones")
    parser.add_argument("--start-only", action="store_true", help="stop after the first tokens")
    parser.add_argument("--prompts", nargs="+", type=int, default=[], help="lengths to time alone")
    print("RESULT", json.dumps(main(parser.parse_args())), flush=True)
