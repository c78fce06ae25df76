"""A request's bits, alone and among random traffic."""

import random

import pytest
import torch

from tests import tiny
from tokenjet import SamplingParams
from tokenjet.ops.invariance import invariance
from tokenjet.sampling.scores import score

PROMPT = tiny.prompts(21)[0]
PARAMS = SamplingParams(max_tokens=14, seed=1, top_p=0.9, logprobs=2, ignore_eos=True)
# Wide enough for the CPU's libraries to choose by shape, and ragged for their vectors.
SIZES = dict(hidden_size=264, intermediate_size=300, head_dim=16)


def bits(logprobs):
    return tuple(tuple((token, e.logprob) for token, e in top.items()) for top in logprobs)


def answers(llm, rounds, seed=0):
    """The prompt's distinct answers: alone, then three times in each random batch."""
    rng, found = random.Random(seed), set()
    for nth in range(rounds):
        others = tiny.prompts(*(rng.randint(1, 30) for _ in range(3)), seed=rng.getrandbits(30))
        batch = [(ids, SamplingParams(max_tokens=rng.randint(1, 20))) for ids in others]
        batch = rng.sample(batch + [(PROMPT, PARAMS)] * 3, 6) if nth else [(PROMPT, PARAMS)]
        prompts = [{"prompt_token_ids": ids} for ids, _ in batch]
        outputs = llm.generate(prompts, [params for _, params in batch], False)
        found |= {bits(o.outputs[0].logprobs) for o in outputs if o.prompt_token_ids == PROMPT}
    return found


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", "float32"), ("qwen3", "bfloat16"), ("gemma4_text", "float32")],
)
def test_one_prompt_among_random_traffic_has_one_answer(tmp_path, family, dtype):
    model = tiny.plain(tmp_path, family, **SIZES)
    settings = dict(device="cpu", dtype=dtype, batch_invariant=True)
    with model.llm(**settings) as llm:
        (answer,) = answers(llm, 3)
        sampled = [top[0][0] for top in answer]
        (scored,) = tiny.generate(llm, [PROMPT + sampled], 1, prompt_logprobs=2)
        assert bits(scored.prompt_logprobs[len(PROMPT) :]) == answer
    if dtype == "float32":
        assert model.errors([scored]).max() < 1e-3
    drafts = dict(model=str(model.folder), num_speculative_tokens=2)
    with model.llm(**settings, max_num_batched_tokens=13, speculative_config=drafts) as llm:
        assert answers(llm, 2, seed=1) == {answer}


def test_it_holds_through_preemption_where_the_default_mode_fails(tmp_path, monkeypatch):
    model = tiny.plain(tmp_path, **SIZES)
    with model.llm(device="cpu") as llm:
        assert len(answers(llm, 3)) > 1
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with model.llm(device="cpu") as llm:
        steps = []

        def preempt_now_and_then(_):
            steps.append(None)
            if len(steps) % 9 == 0:
                llm._client.core.reset_prefix_cache()

        alone = answers(llm, 1)
        llm._client.subscribe(preempt_now_and_then)
        assert answers(llm, 3) == alone


def test_equal_alternatives_do_not_follow_how_many_the_batch_asks_for():
    logits = (torch.arange(2003) % 3).float()[None]
    with invariance():
        few, many = (score(logits, torch.tensor([0]), count)[0] for count in (3, 20))
    assert few.token_ids.tolist() == many.token_ids[:, :4].tolist() == [[0, 2, 5, 8]]
    assert torch.allclose(few.logprobs, logits.double().log_softmax(1)[:, [0, 2, 5, 8]].float())


def test_longrope_is_refused_where_a_sequence_would_change_its_angles(tmp_path):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 6, long_factor=[4.0] * 6)
    rope = tiny.NEWER["phi3"]["rope_parameters"] | rope
    model = tiny.plain(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    with pytest.raises(ValueError, match="longrope and a max_model_len above 32"):
        model.llm(device="cpu", batch_invariant=True)
    model.llm(device="cpu", batch_invariant=True, max_model_len=32).close()


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("mixtral", {}, "experts"),
        ("qwen3_5_text", {}, "recurrent layers"),
        ("qwen3_5_text", dict(speculative_config=dict(num_speculative_tokens=0)), "recurrent"),
        (
            "qwen3_5_text",
            dict(speculative_config=dict(method="ngram", num_speculative_tokens=2)),
            "drafts on recurrent layers",
        ),
        (
            "llama",
            dict(quantization="fp8", enable_lora=True),
            "quantized weights on the CPU, or with enable_lora",
        ),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(tmp_path, family, settings, named):
    with pytest.raises(ValueError, match=f"batch_invariant is not supported with {named}"):
        tiny.plain(tmp_path, family).llm(device="cpu", batch_invariant=True, **settings)
