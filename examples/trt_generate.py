"""Decodes greedily with a program from `tokenjet export`.

tokenjet export HuggingFaceTB/SmolLM2-135M-Instruct --output smollm.trt
python examples/trt_generate.py smollm.trt HuggingFaceTB/SmolLM2-135M-Instruct "One, two," --cpu
"""

import argparse

import torch
from tokenizers import Tokenizer

from tokenjet import trt
from tokenjet.source import open_model


def generate(program, prompt_ids, max_tokens, on_card):
    step, device = (program, "cuda") if on_card else (program.evaluate, "cpu")
    caches = [
        torch.zeros(cache.min_shape, dtype=cache.dtype, device=device)
        for cache in program.inputs[2:]
    ]
    if not 0 < len(prompt_ids) <= (room := caches[0].shape[1]):
        raise SystemExit(
            f"The prompt has {len(prompt_ids)} tokens. This program takes 1 to {room}."
        )
    input_ids = torch.tensor([prompt_ids], device=device)
    positions = torch.arange(len(prompt_ids), device=device)[None]
    # A card does not check positions against the cache's length.
    for _ in range(min(max_tokens, room - len(prompt_ids) + 1)):
        input_ids = step(input_ids, positions, caches).argmax(-1, keepdim=True)
        positions = positions[:, -1:] + 1
        yield input_ids.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program")
    parser.add_argument("model", help="for its tokenizer")
    parser.add_argument("prompt")
    parser.add_argument("--max-tokens", type=int, default=12)
    parser.add_argument("--cpu", action="store_true", help="use the evaluator")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(open_model(args.model).folder / "tokenizer.json"))
    prompt_ids = tokenizer.encode(args.prompt).ids
    tokens = generate(trt.load(args.program), prompt_ids, args.max_tokens, not args.cpu)
    print(tokenizer.decode(list(tokens)))


if __name__ == "__main__":
    main()
