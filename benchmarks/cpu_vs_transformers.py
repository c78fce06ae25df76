"""Output tokens a second on the CPU: tokenjet against transformers' `generate`, in one process.

    python benchmarks/cpu_vs_transformers.py [--dtype bfloat16] [--batch-rounds 1]

Both decode the same prompts greedily, ignoring EOS, and the time includes the prompts. The
engines take turns, and each keeps its best round. transformers runs one left-padded batch, and
only the tokens that a request asked for count.
"""

import argparse
import random
import time
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers

from tokenjet import LLM, SamplingParams


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int


def make_workloads(text_ids: list[int]) -> dict[str, list[Request]]:
    rng = random.Random(0)

    def request(input_tokens: int, output_tokens: int) -> Request:
        start = rng.randrange(len(text_ids) - input_tokens)
        return Request(text_ids[start : start + input_tokens], output_tokens)

    return {
        "single": [request(32, 64)],
        "batch": [request(rng.randint(16, 128), rng.randint(16, 128)) for _ in range(32)],
    }


def run_tokenjet(llm: LLM, requests: list[Request]) -> list[list[int]]:
    results = llm.generate(
        [{"prompt_token_ids": r.prompt} for r in requests],
        [
            SamplingParams(max_tokens=r.output_tokens, temperature=0, ignore_eos=True)
            for r in requests
        ],
        use_tqdm=False,
    )
    return [result.outputs[0].token_ids for result in results]


@torch.inference_mode()
def run_transformers(model: torch.nn.Module, requests: list[Request]) -> list[list[int]]:
    width = max(len(r.prompt) for r in requests)
    ids = torch.tensor([[0] * (width - len(r.prompt)) + r.prompt for r in requests])
    mask = torch.tensor([[0] * (width - len(r.prompt)) + [1] * len(r.prompt) for r in requests])
    longest = max(r.output_tokens for r in requests)
    rows = model.generate(ids, attention_mask=mask, max_new_tokens=longest)[:, width:].tolist()
    return [row[: r.output_tokens] for row, r in zip(rows, requests, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--workload", choices=["single", "batch"], help="only this one")
    parser.add_argument("--single-rounds", type=int, default=7)
    parser.add_argument("--batch-rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = {"single": args.single_rounds, "batch": args.batch_rounds}
    for name, count in rounds.items():
        if count < 1:
            parser.error(f"--{name}-rounds must be at least 1, but is {count}")

    # With the prefix cache on, later rounds would skip their prompts.
    llm = LLM(args.model, device="cpu", dtype=args.dtype, enable_prefix_caching=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).eval()
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    workloads = make_workloads(
        tokenizer("".join(topics.values())[:100_000], verbose=False).input_ids
    )
    engines = {
        "tokenjet": partial(run_tokenjet, llm),
        "transformers": partial(run_transformers, model),
    }
    for run in engines.values():
        run([Request(r.prompt[:8], 4) for r in workloads["batch"][:2]])

    print(f"{args.model}, {args.dtype}, {torch.get_num_threads()} threads")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    for name in [args.workload] if args.workload else workloads:
        requests = workloads[name]
        tokens = sum(r.output_tokens for r in requests)
        rates: dict[str, list[float]] = {engine: [] for engine in engines}
        answers = {}
        for _ in range(rounds[name]):
            for engine, run in engines.items():
                started = time.perf_counter()
                answers[engine] = run(requests)
                rates[engine].append(tokens / (time.perf_counter() - started))
                assert sum(map(len, answers[engine])) == tokens, f"{engine} stopped early"
        for engine, found in rates.items():
            each = ", ".join(f"{rate:.1f}" for rate in found)
            print(f"{name:7}{engine:13}{max(found):7.1f} tokens/s  (rounds: {each})")
        ratio = max(rates["tokenjet"]) / max(rates["transformers"])
        same = sum(ours == theirs for ours, theirs in zip(*answers.values(), strict=True))
        print(f"{name:7}{ratio:.2f}x; {same} of {len(requests)} answers are identical", flush=True)


if __name__ == "__main__":
    main()
