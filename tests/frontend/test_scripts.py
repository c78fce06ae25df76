"""The calls that vLLM's basic examples and lm-eval make."""

import argparse
import asyncio
from dataclasses import asdict

import pytest

from tests.engine.toy import EOS
from tests.text.generated import family
from tokenjet import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    EngineArgs,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
    get_tokenizer,
)
from tokenjet.core.errors import RequestError

HI = [{"role": "user", "content": "Hi"}]


def test_a_script_takes_the_engines_flags_and_changes_the_default_params(toy):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model=str(toy.folder))
    parser.add_argument_group("Sampling").add_argument("--max-tokens", type=int)
    line = '--max-tokens 3 --max-num-seqs 2 -tp 1 --swap-space 4 --hf-overrides {"rope_theta":5}'
    parsed = parser.parse_args([*line.split(), "--no-enable-prefix-caching"])
    engine_args, args = EngineArgs.from_cli_args(parsed), vars(parsed)
    max_tokens, toy.reply = args.pop("max_tokens"), str.upper
    for llm in (LLM(**args), LLM(**asdict(engine_args)), LLM.from_engine_args(engine_args)):
        assert (llm.settings.max_num_seqs, llm.settings.enable_prefix_caching) == (2, False)
        assert llm.settings.hf_overrides == {"rope_theta": 5}
        params = llm.get_default_sampling_params()
        params.max_tokens = max_tokens
        results = llm.generate(["hello", TextPrompt(prompt="world")], params)
        assert [result.outputs[0].text for result in results] == ["HEL", "WOR"]
        assert llm.generate("hello")[0].outputs[0].text == "HELLO"


def test_changed_params_are_checked_when_used_and_a_clone_is_its_own(toy):
    params = SamplingParams(logit_bias={1: 2})
    clone = params.clone()
    params.logit_bias[1], params.temperature = 3, -1
    assert clone == SamplingParams(logit_bias={1: 2})
    with pytest.raises(RequestError, match="temperature must be"):
        LLM(toy.folder).generate("a", params)


def test_params_that_were_used_before_are_checked_after_each_change(toy):
    llm, params = LLM(toy.folder), SamplingParams(max_tokens=1)
    for params.max_tokens in (1, 2, 1):
        (output,) = llm.generate("abc", params)
        assert len(output.outputs[0].token_ids) == params.max_tokens
    params.max_tokens = True  # which equals 1
    with pytest.raises(RequestError, match="max_tokens must be"):
        llm.generate("abc", params)


def test_an_evaluation_scores_token_ids_and_generates_until_a_stop(toy):
    unset = dict.fromkeys(("revision", "tokenizer", "max_num_seqs", "quantization"))
    usual = dict(tokenizer_mode="auto", trust_remote_code=False, swap_space=4, seed=1234)
    llm = LLM(model=toy.folder, enable_lora=False, max_lora_rank=16, **unset, **usual)
    tokenizer = get_tokenizer(toy.folder, tokenizer_mode="auto", revision=None)
    assert llm.llm_engine.model_config.max_model_len == 1024
    ids = tokenizer(
        ["ab. c", "de"], return_attention_mask=False, add_special_tokens=False
    ).input_ids
    prompts, toy.reply = [TokensPrompt(prompt_token_ids=each) for each in ids], str.upper
    scoring = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    scored = llm.generate(prompts, sampling_params=[scoring] * 2, lora_request=None)[1]
    assert scored.prompt_logprobs[1][ids[1][1]].decoded_token is None
    assert (scored.outputs[0].text, scored.outputs[0].token_ids) == ("", toy.encode("D"))
    plain = dict(skip_special_tokens=False, spaces_between_special_tokens=False)
    until = SamplingParams(stop=[".", tokenizer.decode(tokenizer.eos_token_id)], **plain)
    assert [result.outputs[0].text for result in llm.generate(prompts, until)] == ["AB", "DE"]


def test_the_tokenizer_answers_as_transformers_does(toy):
    from transformers import AutoTokenizer

    def answers(tokenizer):
        ids = tokenizer.encode("é <think><|im_end|>")
        return [
            *(len(tokenizer), tokenizer.eos_token, tokenizer.eos_token_id, tokenizer.get_vocab()),
            *(ids, dict(tokenizer("a b")), dict(tokenizer(["a", "bc"])), tokenizer.tokenize("a b")),
            tokenizer.encode("abc", truncation=True, max_length=2),
            tokenizer.batch_decode([ids, ids[:3]], skip_special_tokens=True),
            tokenizer.convert_tokens_to_ids(tokenizer.convert_ids_to_tokens(ids)),
            tokenizer.apply_chat_template([HI, HI], tokenize=False, enable_thinking=False),
            tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_dict=False),
            tokenizer.chat_template,
        ]

    theirs = AutoTokenizer.from_pretrained(toy.folder)
    ours = LLM(toy.folder).get_tokenizer()
    assert answers(ours) == answers(theirs)
    ours.chat_template = theirs.chat_template = "{{ messages[0].content }}!"
    assert answers(ours) == answers(theirs)


@pytest.mark.parametrize("name", ["llama", "qwen"])  # with a BOS, and without
def test_add_bos_token_means_what_it_does_in_transformers(tmp_path, name):
    from transformers import AutoTokenizer

    family(name, tmp_path)
    for options in ({}, {"add_bos_token": True}, {"add_bos_token": False}):
        ours = get_tokenizer(tmp_path, **options)
        theirs = AutoTokenizer.from_pretrained(tmp_path, **options)
        for special in (True, False):
            assert ours.encode("a b", special) == theirs.encode("a b", add_special_tokens=special)


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_a_stream_yields_the_kind_of_output_that_was_asked_for(toy, kind):
    async def texts():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=toy.folder, enforce_eager=True))
        params, seen = SamplingParams(max_tokens=300, output_kind=kind), []
        async for result in engine.generate(request_id="1", prompt=text, sampling_params=params):
            seen.append(result.outputs[0].text)
            params.stop = ["A"]  # too late for this request
        engine.shutdown()
        return seen

    toy.reply, text = str.upper, "a" * 200
    seen = asyncio.run(texts())
    assert (seen[-1] if kind is RequestOutputKind.CUMULATIVE else "".join(seen)) == text.upper()
    assert kind is not RequestOutputKind.FINAL_ONLY or len(seen) == 1


def test_filters_hold_for_each_answer_beside_a_grammar(toy):
    llm, (a, b, c) = LLM(toy.folder), toy.encode("abc")
    only = SamplingParams(n=3, max_tokens=200, allowed_token_ids=[a, b, c])
    banning = only.clone()
    banning.bad_words = ["aab", "bb"]
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
    free, chosen, banned = llm.generate(["x", "y", "x"], [only, choice, banning])
    assert chosen.outputs[0].text == "yes"
    for one, other in zip(free.outputs, banned.outputs, strict=True):
        assert set(one.text) == set(other.text) == set("abc")
        assert "aab" in one.text and "aab" not in other.text and "bb" not in other.text
        assert "cab" in other.text and "aa" in other.text
    toy.reply = str.upper
    said = llm.generate("q q", SamplingParams(bad_words=["Q"]))[0].outputs[0]
    assert "Q" not in said.text and said.token_ids[-1] == EOS


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        (dict(allowed_token_ids=[]), "non-empty"),
        (dict(allowed_token_ids=[264]), "token id 264"),
        (dict(bad_words="word"), "a list"),
        (dict(bad_words=["a!"], allowed_token_ids=[0]), "no token"),
        (dict(bad_words=["a"], structured_outputs=StructuredOutputsParams(regex="a")), "Keep one"),
        (dict(stop="a", detokenize=False), "needs the text"),
        (dict(truncate_prompt_tokens=0), "positive"),
    ],
)
def test_params_that_cannot_hold_are_refused(toy, fields, told):
    with pytest.raises(RequestError, match=told):
        LLM(toy.folder).generate("a", SamplingParams(**fields))


@pytest.mark.parametrize(("kept", "prompt"), [(3, "hij"), (-1, "efghij")])
def test_a_prompt_is_truncated_from_the_left(toy, kept, prompt):
    params = SamplingParams(max_tokens=2, truncate_prompt_tokens=kept)
    (result,) = LLM(toy.folder, max_model_len=8).generate("abcdefghij", params)
    assert result.prompt_token_ids == toy.encode(prompt)


def test_the_lowest_priority_number_runs_first_under_that_policy(toy):
    llm = LLM(toy.folder, max_num_seqs=1, scheduling_policy="priority")
    results = llm.generate(list("abcd"), priority=[5, -1, 5, 0])
    admitted = [each.token_ids[0] for plan in toy.runner.plans for each in plan.admissions]
    assert admitted == toy.encode("bdac") and [r.prompt for r in results] == list("abcd")
    with pytest.raises(RequestError, match="scheduling_policy"):
        LLM(toy.folder).generate(["a"], priority=[1])
