"""What FP8 costs in accuracy: perplexity in bfloat16, in FP8, and with an FP8 KV cache too.

    python benchmarks/perplexity.py [--model MODEL] [--text FILE]

The default text is the language reference that Python ships for `help()`, under the PSF license.
It is cut into windows that do not overlap, and every token but a window's first is scored.
"""

import argparse
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics

from tokenjet import LLM, SamplingParams
from tokenjet.core.errors import TokenjetError
from tokenjet.source import open_model
from tokenjet.text import Tokenizer

VARIANTS = {
    "bfloat16": {},
    "FP8": {"quantization": "fp8"},
    "FP8, FP8 KV": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def read_windows(model: str, path: Path | None, count: int, length: int) -> list[list[int]]:
    if path is None:  # some topics repeat others
        text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    else:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Convert it, or name another.") from None
    ids = Tokenizer(open_model(model).folder).encode(text)
    if len(ids) < count * length:
        raise ValueError(
            f"The text has {len(ids):,} tokens, and {count} windows of {length} take "
            f"{count * length:,}. Give a longer text, or lower --windows or --length."
        )
    return [ids[i * length : (i + 1) * length] for i in range(count)]


def perplexity(llm: LLM, windows: list[list[int]]) -> float:
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    logprobs = [
        top[token].logprob
        for result in llm.generate([{"prompt_token_ids": ids} for ids in windows], params)
        for token, top in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-math.fsum(logprobs) / len(logprobs))


def report(args: argparse.Namespace) -> None:
    windows = read_windows(args.model, args.text, args.windows, args.length)
    source = args.text or f"pydoc_data.topics of Python {platform.python_version()}"
    print(f"{args.model} on {args.windows * (args.length - 1):,} tokens of {source}")
    settings = dict(device=args.device, dtype="bfloat16", max_model_len=args.length + 1)
    baseline = None
    for name, variant in VARIANTS.items():
        with LLM(args.model, **settings, **variant) as llm:
            found = perplexity(llm, windows)
        baseline = baseline or found
        print(f"{name:12}{found:9.3f}{found / baseline - 1:+9.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score instead")
    parser.add_argument("--windows", type=int, default=20)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a window")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if args.windows < 1 or args.length < 2:
        parser.error("--windows must be at least 1, and --length at least 2")
    try:
        report(args)
    except (TokenjetError, ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
