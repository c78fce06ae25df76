"""What drafts gain and cost. Each command starts a plain engine, and then one with drafts.

python benchmarks/drafts.py tasks HuggingFaceTB/SmolLM2-135M-Instruct '{"method": "ngram"}'
python benchmarks/drafts.py loads /dev/shm/llama-8b '{"model": "/dev/shm/llama-8b-eagle3"}'

`tasks` needs trained weights: it counts the accepted drafts, and times one user. `loads` forces
acceptance, at the rates of served.py and then at 0, and on a GPU also times a step that verifies.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from tokenjet import LLM, SamplingParams, StructuredOutputsParams

TEXT = (
    "The harbour office opens at seven, and the first ferry leaves for the island half an hour "
    "later. Passengers with bicycles should board at the stern, where a deckhand will show them to "
    "the racks. In strong wind the upper deck is closed, and the crossing can take twenty minutes "
    "longer than the timetable says. Tickets bought on board cost two pounds more than those from "
    "the machine, and the last boat back leaves the island at a quarter past nine."
)
CODE = """def summarize(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + price
    return {name: round(total * (1 + tax_rate), 2) for name, total in totals.items()}
"""
TASKS = {
    "copy": f"Repeat this text word for word:\n\n{TEXT}",
    "edit text": f"Fix the spelling in this text:\n\n{TEXT.replace('the first', 'teh frist')}",
    "edit code": f"Rename `totals` to `sums` in this code:\n\n```python\n{CODE}```",
    "chat": "Explain why the sky is blue.",
    "write code": "Write a Python function that merges two sorted lists.",
    "json": f"Copy each sentence of this text into a JSON list:\n\n{TEXT}",
}
SCHEMAS = {"json": dict(type="array", items=dict(type="string"), minItems=3)}
FORCED = dict(
    num_speculative_tokens=3,
    rejection_sample_method="synthetic",
    synthetic_acceptance_rates=[0.8, 0.6, 0.4],
)
PLAIN = dict(num_speculative_tokens=0)


class Run(NamedTuple):
    answers: list[list[int]]
    seconds: float
    proposed: int
    accepted: int

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers))

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def timed(llm: LLM, generate: Callable) -> Run:
    stats = llm._client.core._scheduler.stats
    before, started = stats(), time.perf_counter()
    outputs = generate(use_tqdm=False)
    seconds, after = time.perf_counter() - started, stats()
    accepted = sum(after.accepted_by_position) - sum(before.accepted_by_position)
    answers = [output.outputs[0].token_ids for output in outputs]
    return Run(answers, seconds, after.num_draft_tokens - before.num_draft_tokens, accepted)


def tasks(args: argparse.Namespace, start: Callable[[dict], LLM]) -> None:
    params = SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens, seed=0)
    chats, runs = [], []
    for task, prompt in TASKS.items():
        schema = StructuredOutputsParams(json=SCHEMAS[task]) if task in SCHEMAS else None
        chats.append(
            ([{"role": "user", "content": prompt}], replace(params, structured_outputs=schema))
        )
    for config in (PLAIN, args.speculative_config):
        with start(config) as llm:
            if args.always and (limits := llm._client.core.limits.drafts):
                llm._client.core._scheduler.choose_drafts = partial(max, limits.lengths)
            llm.chat([{"role": "user", "content": "Hello"}], chats[-1][1], use_tqdm=False)
            runs.append([timed(llm, partial(llm.chat, *chat)) for chat in chats])
    print(f"{'task':12}tokens  proposed  accepted  tokens a step  plain tok/s  speed-up  same")
    for task, plain, run in zip(TASKS, *runs, strict=True):
        a_step = run.tokens / max(run.tokens - run.accepted, 1)
        counts = f"{run.tokens:6}{run.proposed:10}{run.accepted:10}{a_step:15.2f}"
        speeds = f"{plain.speed:13.0f}{run.speed / plain.speed:10.2f}"
        print(f"{task:12}{counts}{speeds}  {run.answers == plain.answers}")


def load(llm: LLM, users: int, prompt_tokens: int, tokens: int) -> Run:
    """Random prompts, sampled as in served.py."""
    prompts = [random.choices(range(10, 500), k=prompt_tokens) for _ in range(users)]
    params = SamplingParams(temperature=0.7, top_p=0.9, max_tokens=tokens, ignore_eos=True)
    return timed(llm, partial(llm.generate, [{"prompt_token_ids": p} for p in prompts], params))


def step_ms(llm: LLM, with_drafts: bool) -> tuple[float, float]:
    """One user's median step on the GPU: up to where the target's inputs are made, and the rest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        load(llm, 1, 512, 48)
    steps: list[dict[str, int]] = []
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        if event.name() == "_update_state":
            steps.append({})
        if steps and event.name() in ("_update_state", "_prepare", "_pick_block", "_accept"):
            steps[-1][event.name()] = event.start_ns() + event.duration_ns()
    steps = [step for step in steps[1:] if ("_accept" in step) == with_drafts]
    drafting = statistics.median(step["_prepare"] - step["_update_state"] for step in steps)
    verifying = statistics.median(max(step.values()) - step["_prepare"] for step in steps)
    return drafting / 1e6, verifying / 1e6


def loads(args: argparse.Namespace, start: Callable[[dict], LLM]) -> None:
    def every_load() -> list[Run]:
        load(llm, 4, 16, 48)  # the engine learns how well drafts stand
        return [load(llm, users, 128, args.max_tokens) for users in args.users]

    with start(PLAIN) as llm:
        on_gpu = llm._client.core._runner.setup.device.type == "cuda"
        plain, plain_step = every_load(), on_gpu and step_ms(llm, False)
    with start(args.speculative_config | FORCED) as llm:
        forced, step = every_load(), on_gpu and step_ms(llm, True)
        with torch.inference_mode():
            llm._client.core._runner.speculator._rates.zero_()
        never = every_load()
    print("users  plain tok/s  forced: speed-up  drafts a token  never: speed-up  drafts a token")
    for users, base, *runs in zip(args.users, plain, forced, never, strict=True):
        cells = (f"{run.speed / base.speed:17.3f}{run.proposed / run.tokens:16.2f}" for run in runs)
        print(f"{users:5}{base.speed:13.0f}", *cells)
    if step and plain_step:
        print(
            f"One user: a plain step takes {plain_step[1]:.3f} ms. Drafting takes {step[0]:.3f}, "
            f"and verifying {step[1]:.3f}, which is {step[1] / plain_step[1]:.3f} plain steps."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("tasks", "loads"))
    parser.add_argument("model")
    parser.add_argument("speculative_config", type=json.loads)
    parser.add_argument("--temperature", type=float, default=0, help="for tasks")
    parser.add_argument("--always", action="store_true", help="for tasks: draft even at a loss")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 8, 256], help="for loads")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--settings", type=json.loads, default={}, help="of both engines")
    args = parser.parse_args()
    users = 1 if args.command == "tasks" else max(args.users)
    settings = dict(max_model_len=2048, max_num_seqs=users) | args.settings
    command = tasks if args.command == "tasks" else loads
    command(args, lambda config: LLM(args.model, **settings, speculative_config=config))


if __name__ == "__main__":
    main()
