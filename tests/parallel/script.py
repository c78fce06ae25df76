"""A user's script: `python -m tests.parallel.script FOLDER SETTINGS [MODE]` prints logprobs."""

import faulthandler
import json
import sys
from dataclasses import replace

from tokenjet import LLM, SamplingParams

PROMPTS = [[5, 200, 31, 77], [130, 9]]
PARAMS = SamplingParams(max_tokens=3, temperature=0, logprobs=0, ignore_eos=True)


def logprobs(llm, prompts=PROMPTS, params=PARAMS):
    """Each drawn token, and its logprob."""
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, False)
    steps = [step for output in outputs for step in output.outputs[0].logprobs]
    return [(token, entry.logprob) for step in steps for token, entry in step.items()]


def long_prompts():
    return [[(7 * i * i + length) % 256 for i in range(length)] for length in (9, 40, 1, 150)]


def every_kind_of_step(llm):
    """Logprobs from a lone prompt, mixed steps and decoding; then those of the prompts alone."""
    params, prompts = replace(PARAMS, max_tokens=6), long_prompts()
    drawn = logprobs(llm, prompts[:1], params) + logprobs(llm, prompts, params)
    requests = [{"prompt_token_ids": ids} for ids in prompts]
    outputs = llm.generate(requests, replace(PARAMS, max_tokens=1, prompt_logprobs=0), False)
    steps = [step for output in outputs for step in output.prompt_logprobs[1:]]
    return drawn, [(token, entry.logprob) for step in steps for token, entry in step.items()]


def assert_close(found, expected):
    assert [token for token, _ in found] == [token for token, _ in expected]
    assert max(abs(a - b) for (_, a), (_, b) in zip(found, expected, strict=True)) < 1e-3


def printed(output):
    (line,) = (line for line in output.splitlines() if line.startswith("logprobs "))
    return json.loads(line.removeprefix("logprobs "))


def main(folder, settings, mode=None):
    if mode == "long":
        faulthandler.dump_traceback_later(180)
    llm = LLM(folder, skip_tokenizer_init=True, **json.loads(settings))
    found = every_kind_of_step(llm) if mode == "long" else logprobs(llm)
    sys.stdout.write(f"logprobs {json.dumps(found)}\n")
    while mode == "forever":
        logprobs(llm)
    return llm


if __name__ == "__main__":
    llm = main(*sys.argv[1:])  # never closed: the workers must end with this process all the same
