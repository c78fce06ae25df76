"""Requests under a grammar or a filter get drafts, and the tokens of plain decoding."""

import json
import re
from functools import partial
from unittest import mock

import llguidance
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from tests import tiny
from tests.drafters.drafting import CPU, assert_same_answers, draft_at_will, drafter, stats_of
from tests.runner.test_runner import replays, with_graphs
from tokenjet import LLM, SamplingParams, StructuredOutputsParams
from tokenjet.core.errors import RequestError
from tokenjet.engine.grammar_budget import GrammarBudget
from tokenjet.runner import ModelRunner

SMALL = dict(max_num_seqs=6, max_num_batched_tokens=36, max_model_len=80, block_size=4)
PAIRS = r"(\[[ab]{1,3}=[01]\]){4,6}"
FLAGS = dict(type="array", items=dict(type="boolean"), minItems=4, maxItems=6)
CONSTRAINTS = (
    dict(structured_outputs=StructuredOutputsParams(regex=PAIRS)),
    dict(structured_outputs=StructuredOutputsParams(json=FLAGS)),
    # llguidance cannot take a token of this one back.
    dict(structured_outputs=StructuredOutputsParams(grammar='start: x{9}\nx[stop="b"]: /a+/')),
    dict(bad_words=["aab", "bb"], logit_bias={64: 12, 65: 12}),
    {},
)
SAMPLING = (
    dict(temperature=0, logprobs=2),
    dict(temperature=0.7, top_k=2, min_tokens=5),
    dict(temperature=1, top_p=0.8, n=2),
    dict(temperature=0.3, repetition_penalty=1.2, frequency_penalty=0.1, logprobs=0),
)
PROMPT = "[ab=1][true, false]"


def with_tokenizer(folder, family="llama"):
    """A tiny model whose tokens are bytes, but for its end token."""
    model = tiny.plain(folder, family)
    alphabet = [char for char in sorted(pre_tokenizers.ByteLevel.alphabet()) if char != "\xff"]
    tokenizer = tokenizers.Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps(dict(eos_token_id=tiny.VOCAB - 1)))
    return model


def answer(llm, constraints=CONSTRAINTS, sampling=SAMPLING):
    settings = [each | constraint for each in sampling for constraint in constraints]
    params = [SamplingParams(seed=i, max_tokens=48, **each) for i, each in enumerate(settings)]
    return llm.generate([PROMPT[i % 7 :] for i in range(len(params))], params, use_tqdm=False)


@pytest.mark.parametrize(
    ("family", "method", "settings"),
    [
        ("llama", "draft_model", dict(logprobs_mode="processed_logprobs")),
        ("qwen3_5_text", "ngram", {}),
        ("llama", "ngram", dict(tensor_parallel_size=2)),
        pytest.param("llama", "draft_model", dict(device="cuda"), marks=pytest.mark.gpu),
        pytest.param("qwen3_5_text", "ngram", dict(device="cuda"), marks=pytest.mark.gpu),
    ],
)
def test_masked_requests_keep_their_tokens(tmp_path, monkeypatch, family, method, settings):
    draft_at_will(monkeypatch)
    model = with_tokenizer(tmp_path / "model", family)
    config = drafter(method, model, tmp_path / "drafter")
    settings = CPU | SMALL | dict(kv_cache_memory_bytes=1 << 22) | settings
    with LLM(model.folder, **settings | dict(device="cpu", tensor_parallel_size=1)) as llm:
        expected = answer(llm)
    with LLM(model.folder, **settings, speculative_config=config) as llm:
        assert_same_answers(answer(llm), expected)


@pytest.mark.parametrize("constraint", CONSTRAINTS[:4])
@pytest.mark.parametrize("sampling", [SAMPLING[0], SAMPLING[3]], ids=["at-once", "penalized"])
def test_drafts_stand_under_each_kind_of_mask(tmp_path, monkeypatch, constraint, sampling):
    draft_at_will(monkeypatch, stops=0, shorter=0)
    model, config = with_tokenizer(tmp_path), drafter("ngram", None, None)
    with LLM(model.folder, **CPU, **SMALL, speculative_config=config) as llm:
        keys = replays(with_graphs(llm, monkeypatch))
        answer(llm, [constraint], [sampling])
        assert stats_of(llm).accepted_by_position[2] and any(key.drafts for key in keys)


def test_forced_acceptance_keeps_to_the_grammar(tmp_path, monkeypatch):
    draft_at_will(monkeypatch, stops=0)
    model = with_tokenizer(tmp_path)
    forced = dict(rejection_sample_method="synthetic", synthetic_acceptance_rates=[1, 1, 1])
    config = drafter("ngram", None, None) | forced
    with LLM(model.folder, **CPU, **SMALL, speculative_config=config) as llm:
        outputs = answer(llm, CONSTRAINTS[:1])
    assert all(re.fullmatch(PAIRS, each.text) for output in outputs for each in output.outputs)


def test_a_slow_grammar_gets_no_masks_for_drafts(tmp_path, monkeypatch):
    draft_at_will(monkeypatch, stops=0)
    monkeypatch.setattr(GrammarBudget, "is_slow", lambda *_: True)
    model, config = with_tokenizer(tmp_path), drafter("ngram", None, None)
    with LLM(model.folder, **CPU, **SMALL, speculative_config=config) as llm:
        (output,) = answer(llm, CONSTRAINTS[:1], SAMPLING[:1])
        assert not stats_of(llm).num_draft_tokens
    assert re.fullmatch(PAIRS, output.outputs[0].text)


def test_a_grammar_that_fails_behind_a_draft_fails_as_without_drafts(tmp_path, monkeypatch):
    """The answer may end after four of its tokens, but no mask for the fifth can be made."""
    draft_at_will(monkeypatch, stops=0, shorter=0)
    limits = partial(llguidance.LLParserLimits, step_max_items=40)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits)
    grammar = 'start: "a" "a" "a" "a" w*\nw: ' + " | ".join(f'"{x}" w' for x in "bcdefghijklmno")
    constraint = dict(structured_outputs=StructuredOutputsParams(grammar=grammar + ' | "p"'))
    model = with_tokenizer(tmp_path)
    for config in (None, drafter("ngram", None, None)):
        llm = LLM(model.folder, **CPU, **SMALL, speculative_config=config)
        with llm, pytest.raises(RequestError, match="Too many items"):
            llm.generate("aaaaaaaa", SamplingParams(**constraint), use_tqdm=False)


def test_tokens_are_reported_before_the_wait_for_the_next_drafts(tmp_path, monkeypatch):
    draft_at_will(monkeypatch, stops=0)
    model, events = with_tokenizer(tmp_path), []
    wait = ModelRunner.wait_for_drafts
    monkeypatch.setattr(ModelRunner, "wait_for_drafts", lambda x: events.append("wait") or wait(x))
    with LLM(model.folder, **CPU, **SMALL, speculative_config=drafter("ngram", None, None)) as llm:
        llm._client.subscribe(lambda steps: events.extend("first" for _ in steps[0].update.started))
        answer(llm, CONSTRAINTS[:1], SAMPLING[:1])
    assert events[:2] == ["first", "wait"]


def test_a_step_that_awaits_its_masks_ends_before_the_cache_sleeps(tmp_path, monkeypatch):
    draft_at_will(monkeypatch, stops=0)
    model, config = with_tokenizer(tmp_path, "qwen3_5_text"), drafter("ngram", None, None)
    with LLM(
        model.folder, **CPU, **SMALL, enable_sleep_mode=True, speculative_config=config
    ) as llm:
        expected = answer(llm, CONSTRAINTS[:1], SAMPLING[:1])
        llm.generate(PROMPT, SamplingParams(**CONSTRAINTS[0], stop="["), use_tqdm=False)
        llm.sleep()
        with mock.patch.object(ModelRunner, "sample") as sample:
            while llm._client.core.busy:  # as a server does
                llm._client.step()
        sample.assert_not_called()
        llm.wake_up()
        assert_same_answers(answer(llm, CONSTRAINTS[:1], SAMPLING[:1]), expected)


def test_an_interrupted_wait_for_drafts_leaves_the_ranks_in_step(tmp_path, monkeypatch):
    draft_at_will(monkeypatch, stops=0)
    model, config = with_tokenizer(tmp_path), drafter("ngram", None, None)
    with LLM(
        model.folder, **CPU, **SMALL, tensor_parallel_size=2, speculative_config=config
    ) as llm:
        expected = answer(llm, CONSTRAINTS[:1], SAMPLING[:1])
        interrupt = mock.patch.object(ModelRunner, "wait_for_drafts", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            answer(llm)
        assert_same_answers(answer(llm, CONSTRAINTS[:1], SAMPLING[:1]), expected)
