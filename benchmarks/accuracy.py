"""How far the engine's logprobs are from those of transformers in float32, on trained weights.

    python benchmarks/accuracy.py MODEL [--settings '{"kv_cache_dtype": "fp8"}']

The prompts come from the language reference that Python ships for `help()`. They run in chunks, so
their error is that of prefill attention over the cache, and the answers' is that of decoding.
"""

import argparse
import json
import statistics
from pydoc_data.topics import topics

import torch
import transformers

from tokenjet import LLM, SamplingParams

PROMPT, ANSWER, APART = 1000, 128, 4000


def main(model: str, prompts: int, settings: dict) -> None:
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    ids = transformers.AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"]
    requests = [{"prompt_token_ids": ids[i * APART :][:PROMPT]} for i in range(prompts)]
    params = SamplingParams(
        max_tokens=ANSWER, temperature=1, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    sizes = dict(max_model_len=2048, max_num_seqs=16, max_num_batched_tokens=512)
    with LLM(model, **sizes | settings) as llm:
        results = llm.generate(requests, params, use_tqdm=False)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    oracle.to("cuda" if torch.cuda.is_available() else "cpu")
    in_prompts, in_answers = [], []
    for result in results:
        (answer,) = result.outputs
        tokens = torch.tensor([*result.prompt_token_ids, *answer.token_ids], device=oracle.device)
        with torch.no_grad():
            exact = oracle(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        rows = zip(
            [*result.prompt_logprobs[1:], *answer.logprobs], tokens[1:].tolist(), strict=True
        )
        found = torch.tensor([row[token].logprob for row, token in rows])
        errors = (found - exact[:, 0].cpu()).abs().tolist()
        in_prompts += errors[: PROMPT - 1]
        in_answers += errors[PROMPT - 1 :]
    means = map(statistics.fmean, (in_prompts, in_answers))
    print("Mean error: {:.4f} in prompts, {:.4f} in answers".format(*means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=12)
    parser.add_argument("--settings", type=json.loads, default={}, help="more of LLM's, as JSON")
    main(**vars(parser.parse_args()))
