"""Drafters for tiny models, and control over when they run."""

import random

import torch

from tests import tiny
from tests.drafters.heads import Head, MtpHead
from tokenjet import SamplingParams
from tokenjet.scheduler.drafts import DraftPolicy

CPU = dict(dtype="float32", device="cpu")


def drafter(method, model, folder):
    """A `speculative_config` under which some drafts stand, except for the untrained heads."""
    if method == "ngram":
        return dict(method="ngram", prompt_lookup_min=1)
    if method == "mtp":
        MtpHead(model, folder)
        return dict(method="mtp")
    if method == "eagle3":
        return Head(model.oracle.config.hidden_size, vocab=100).save(folder)
    generator, sibling = torch.Generator().manual_seed(1), model.load_oracle()
    for weight in sibling.parameters():
        weight.data *= 1 + 0.1 * torch.randn(weight.shape, generator=generator)
    sibling.save_pretrained(folder)
    return dict(method="draft_model", model=str(folder))


def draft_at_will(monkeypatch, stops=1, shorter=1):
    """The policy would stop: on tiny models no drafter with weights pays."""
    rng = random.Random(0)

    def choose(self, sequences, context_tokens, tokens_run, masked):
        self.with_masks = rng.random() * 8 >= stops
        fitting = [n for n, by_size in self._step_costs.items() if n and sequences < len(by_size)]
        return rng.choice([0] * stops + fitting * shorter + fitting[-1:] * 3 or [0])

    monkeypatch.setattr(DraftPolicy, "choose", choose)


def stats_of(llm):
    return llm._client.core._scheduler.stats()


def random_requests(seed, count, most_tokens=30):
    """Prompts with a common start, and settings of every kind. Biases make answers repeat."""
    rng, start = random.Random(seed), tiny.prompts(20, seed=seed)[0]
    options = dict(
        temperature=(0, 0, 0.3, 1), top_k=(0, 3), top_p=(1, 0.8), min_p=(0, 0.2),
        logprobs=(None, 0, 3), n=(1, 1, 2), stop_token_ids=((), (), range(0, tiny.VOCAB, 23)),
    )  # fmt: skip
    deferring = dict(
        repetition_penalty=(1, 1.3), frequency_penalty=(0, 0.3), presence_penalty=(0, -2),
        logit_bias=(None, {5: 7, 6: 7, 23: 5}), min_tokens=(0, 3),
    )  # fmt: skip
    prompts, params = [], []
    for i in range(count):
        own = tiny.prompts(rng.randint(1, 25), seed=seed * 100 + i)[0]
        prompts.append({"prompt_token_ids": start[: rng.choice((0, 16, 20))] + own})
        chosen = options | deferring if i % 2 else options
        values = {name: rng.choice(choices) for name, choices in chosen.items()}
        values["stop_token_ids"] = list(values["stop_token_ids"])
        values["n"] = values["n"] if values["temperature"] else 1
        if i % 5 == 4:
            values["prompt_logprobs"] = 2
        if i % 7 == 6:
            values["allowed_token_ids"] = [1, 2, 3]
        params.append(SamplingParams(seed=i, max_tokens=rng.randint(3, most_tokens), **values))
    return prompts, params


def assert_same_answers(got, expected):
    def endings(outputs):
        return [(c.token_ids, c.finish_reason) for output in outputs for c in output.outputs]

    assert endings(got) == endings(expected)
    torch.testing.assert_close(tiny.reported(got), tiny.reported(expected), atol=1e-3, rtol=0)
