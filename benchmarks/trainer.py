"""Time a trainer's calls on a GPU: sleep, wake_up and update_weights.

    python benchmarks/checkpoints.py llama-8b /dev/shm/llama-8b
    python benchmarks/trainer.py /dev/shm/llama-8b

The card must be otherwise idle, with room for a second copy of the weights.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from tokenjet import LLM, SamplingParams


def answer(llm):
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=2, ignore_eos=True)
    (output,) = llm.generate([{"prompt_token_ids": list(range(10, 110))}], params, use_tqdm=False)
    return [[entry.logprob for entry in top.values()] for top in output.outputs[0].logprobs]


def timed(label, call):
    started = time.perf_counter()
    call()
    print(f"{label:<44}{time.perf_counter() - started:7.3f} s", flush=True)


def main(folder, settings):
    free_at_start = torch.cuda.mem_get_info()[0]

    def used_gib():
        return (free_at_start - torch.cuda.mem_get_info()[0]) / 2**30

    with LLM(folder, enable_sleep_mode=True, skip_tokenizer_init=True, **settings) as llm:
        expected, awake = answer(llm), used_gib()
        for nth in ("first", "second"):  # the first allocates pinned memory
            timed(f"sleep(1), {nth}", llm.sleep)
            print(f"  {awake:.2f} GiB awake and {used_gib():.2f} asleep, beside the CUDA context")
            timed(f"wake_up, {nth}", llm.wake_up)
            assert answer(llm) == expected

        timed("sleep(2)", partial(llm.sleep, 2))
        timed("wake_up, weights", partial(llm.wake_up, ["weights"]))
        tensors = {}
        for path in folder.glob("*.safetensors"):
            tensors |= load_file(path, "cuda")
        for nth in ("first", "second"):
            timed(f"update_weights from the card, {nth}", partial(llm.update_weights, tensors))
        tensors.clear()
        timed("wake_up, kv_cache", partial(llm.wake_up, ["kv_cache"]))
        assert answer(llm) == expected

        timed("update_weights from the folder", partial(llm.update_weights, folder))
        assert answer(llm) == expected
    print("The logprobs were the same after each.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--settings", type=json.loads, default={}, help="for LLM, as JSON")
    main(**vars(parser.parse_args()))
