"""`LLM` around a simulated runner: what goes in, what comes out, and what a failure leaves."""

import json
import logging
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.engine.toy import EOS, VOCAB_SIZE
from tests.scheduler.simulator import continuation
from tokenjet import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams
from tokenjet.core.errors import ContextLengthError, EngineError, RequestError, SettingError
from tokenjet.core.settings import EngineSettings
from tokenjet.text import GrammarCompiler

HI = [{"role": "user", "content": "Hi"}]


def generate(llm, prompts, **params):
    return llm.generate(prompts, SamplingParams(**params), use_tqdm=False)


def test_results_come_in_the_prompts_order_with_their_own_params(toy):
    prompts = [[index] * (90 - 4 * index) for index in range(20)]
    params = [SamplingParams(max_tokens=30 - index, seed=index) for index in range(20)]
    llm = LLM(toy.folder, skip_tokenizer_init=True)
    results = llm.generate([{"prompt_token_ids": np.array(p)} for p in prompts], params)
    for result, prompt, own in zip(results, prompts, params, strict=True):
        expected = continuation(prompt, own.seed, own.max_tokens, (EOS,), VOCAB_SIZE)
        assert (result.prompt_token_ids, result.outputs[0].token_ids) == (prompt, expected)
        assert result.finished and result.outputs[0].text == ""
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("params", "text", "count", "finish_reason", "stop_reason"),
    [
        ({}, "five, six", 10, "stop", None),
        ({"max_tokens": 4}, "five", 4, "length", None),
        ({"max_tokens": 12, "ignore_eos": True}, "five, six", 12, "length", None),
        ({"stop": ["zz", ", s"]}, "five", 7, "stop", ", s"),
        ({"stop": ", s", "include_stop_str_in_output": True}, "five, s", 7, "stop", ", s"),
        ({"stop": ", s", "max_tokens": 6}, "five, ", 6, "length", None),
        ({"stop": ", s", "max_tokens": 7}, "five", 7, "stop", ", s"),
        ({"stop_token_ids": [11]}, "five", 5, "stop", 11),  # the comma
    ],
)
def test_an_answer_ends_where_it_is_told_to(toy, params, text, count, finish_reason, stop_reason):
    toy.reply = lambda prompt: "five, six"
    for logprobs in (None, 2):
        (result,) = generate(LLM(toy.folder), "four", logprobs=logprobs, **params)
        (output,) = result.outputs
        assert (output.text, len(output.token_ids)) == (text, count)
        assert (output.finish_reason, output.stop_reason) == (finish_reason, stop_reason)
        assert len(toy.runner.plans) <= count + 1
    assert [next(iter(position)) for position in output.logprobs] == output.token_ids
    chosen = (p[t].logprob for p, t in zip(output.logprobs, output.token_ids, strict=True))
    assert output.cumulative_logprob == sum(chosen)


def test_prompt_logprobs_have_ranks_and_text(toy):
    (result,) = generate(LLM(toy.folder, max_num_batched_tokens=2), "abcde", prompt_logprobs=2)
    assert result.prompt_logprobs[0] is None
    for position, char in zip(result.prompt_logprobs[1:], "bcde", strict=True):
        entries = [(entry.rank, entry.decoded_token) for entry in position.values()]
        assert entries == [(21, char), (1, "!"), (2, '"')]


def test_n_answers_differ_and_follow_the_seed(toy):
    llm = LLM(toy.folder)

    def answers(**params):
        (result,) = generate(llm, "a prompt", **params)
        assert [output.index for output in result.outputs] == list(range(params.get("n", 1)))
        return [tuple(output.token_ids) for output in result.outputs]

    first = answers(n=3, seed=0)
    assert answers(n=3, seed=0) == first and answers(seed=0) == first[:1]
    assert len({*first, *answers(n=3, seed=1), *answers(n=2), *answers(n=2)}) == 10


def test_the_engines_seed_decides_unseeded_requests(toy):
    runs = [generate(LLM(toy.folder, seed=s), "a")[0].outputs for s in (1, 1, 2, None, None)]
    assert runs[0] == runs[1] != runs[2] != runs[3] != runs[4]


def test_the_models_generation_config_applies_only_without_params(toy):
    (toy.folder / "generation_config.json").write_text('{"top_k": 5, "max_new_tokens": 3}')
    llm = LLM(toy.folder)
    assert len(llm.generate("a", use_tqdm=False)[0].outputs[0].token_ids) == 3
    generate(llm, "a")
    assert [a.params.top_k for plan in toy.runner.plans for a in plan.admissions] == [5, 0]


def test_a_request_may_fill_the_context_and_no_more(toy):
    llm = LLM(toy.folder, max_model_len=64)
    for max_tokens in (56, 57, 1000, None):
        (result,) = generate(llm, "8 tokens", max_tokens=max_tokens, ignore_eos=True)
        assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (56, "length")
    with pytest.raises(ContextLengthError, match=r"64 tokens.*65: 8 .*min_tokens=57"):
        generate(llm, "8 tokens", max_tokens=60, min_tokens=57)
    with pytest.raises(ContextLengthError, match=r"64 tokens.*100"):
        generate(llm, "a" * 100, max_tokens=None)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"prompt_token_ids": [1, VOCAB_SIZE]}, {}, "token id 264"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1"),
        ({"prompt_token_ids": [1.5]}, {}, "token id 1.5"),
        ({"prompt_token_ids": "12"}, {}, "list of integers"),
        ({"prompt": "a", "multi_modal_data": {}}, {}, "multi_modal_data"),
        ([1, 2], {}, "prompt_token_ids"),
        ("\ud800", {}, "surrogate"),
        ("a", {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias has the token id 264"),
        ("a", {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
        ("a", {"structured_outputs": StructuredOutputsParams(regex="(")}, "regex|grammar"),
    ],
)
def test_a_bad_prompt_is_named_and_leaves_the_engine_as_it_was(toy, prompt, params, message):
    llm, good = LLM(toy.folder), SamplingParams(seed=1, max_tokens=100)
    (before,) = llm.generate("b" * 70, good, use_tqdm=False)
    with pytest.raises(RequestError, match=f"(?s)index 2: .*({message})"):
        llm.generate(["b" * 70, "c", prompt], [good, good, SamplingParams(**params)], False)
    toy.runner.plans.clear()
    (after,) = llm.generate("b" * 70, good, use_tqdm=False)
    assert after.outputs == before.outputs and after.num_cached_tokens == 68
    assert all(len(plan.rows) == 1 for plan in toy.runner.plans)


def test_wrong_arguments_say_what_is_needed(toy):
    with pytest.raises(SettingError, match="Did you mean max_model_len"):
        LLM(toy.folder, max_model_length=5)
    llm = LLM(toy.folder, skip_tokenizer_init=True)
    with pytest.raises(RequestError, match="2 prompts and 1 sampling_params"):
        llm.generate(["a", "b"], [SamplingParams()])
    with pytest.raises(RequestError, match="SamplingParams, not a dict"):
        llm.generate("a", {"max_tokens": 1})
    with pytest.raises(RequestError, match="skip_tokenizer_init"):
        llm.generate("text")


def test_vllms_settings_are_dropped_only_if_they_change_nothing(toy, caplog):
    kept = dict(trust_remote_code=True, swap_space=4, tokenizer_mode="auto", max_num_seqs=3)
    for kind in (LLM, AsyncLLM):
        caplog.clear()
        with kind(toy.folder, **kept):
            assert toy.settings.max_num_seqs == 3
        assert "No code from a checkpoint" in caplog.text and "here: swap_space." in caplog.text
        with pytest.raises(SettingError, match="pipeline_parallel_size=2 is not supported"):
            kind(toy.folder, pipeline_parallel_size=2)


def test_none_is_a_settings_default_except_as_the_seed(toy):
    LLM(toy.folder, block_size=None, enable_prefix_caching=None, tokenizer=None, seed=None)
    assert toy.settings == EngineSettings(toy.folder, seed=None)


def test_a_chat_takes_another_template_or_goes_on_from_its_last_message(toy):
    llm, said = LLM(toy.folder), [*HI, {"role": "assistant", "content": "Hel"}]
    template = (
        "{% for m in messages %}{{ m.content }};{% endfor %}"
        "{% if add_generation_prompt %}A:{% endif %}"
    )

    def prompt(**options):
        return llm.chat(said, use_tqdm=False, **options)[0].prompt

    assert prompt(chat_template=template) == "Hi;Hel;A:"
    assert prompt(chat_template=template, add_generation_prompt=False) == "Hi;Hel;"
    assert prompt(continue_final_message=True).endswith("<|im_start|>assistant\nHel")


def test_the_default_params_are_the_models_own(toy):
    (toy.folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    defaults = LLM(toy.folder).get_default_sampling_params()
    assert defaults == SamplingParams(temperature=0.6, top_k=20)


def test_the_first_step_starts_before_the_later_prompts_are_read(toy):
    steps_when_read = []

    class Ids:
        def tolist(self):
            steps_when_read.append(len(toy.runner.plans))
            return [1] * 32

    generate(LLM(toy.folder), [{"prompt_token_ids": Ids()}] * 6)
    assert steps_when_read[0] == 0 and steps_when_read[3:] == [1, 1, 1]


def test_ctrl_c_inside_a_step_leaves_the_engine_usable(toy):
    def interrupt(count):
        if count == 3:
            raise KeyboardInterrupt

    llm, toy.on_step = LLM(toy.folder), interrupt
    with pytest.raises(KeyboardInterrupt):
        generate(llm, ["a" * 200, "b"])
    (result,) = generate(llm, "a" * 200, seed=5)
    assert result.outputs[0].token_ids == continuation([64] * 200, 5, 16, (EOS,), VOCAB_SIZE)


def test_closing_frees_the_runner_and_refuses_more(toy):
    with LLM(toy.folder) as llm:
        generate(llm, "a")
    assert toy.runner.closed
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        generate(llm, "a")


def test_a_chat_gives_reasoning_content_and_calls_apart(toy):
    call = '<tool_call>\n{"name": "now", "arguments": {"zone": "UTC"}}\n</tool_call>'
    toy.reply = lambda prompt: f"<think>Hm.</think>Wait.{call}"
    tools = [{"type": "function", "function": {"name": "now", "parameters": {}}}]
    results = LLM(toy.folder).chat(
        [HI, HI], SamplingParams(max_tokens=200), False, tools, {"reasoning_effort": "low"}
    )
    assert len(results) == 2 and "Effort: low" in results[0].prompt
    (output,) = results[1].outputs
    assert (output.text, output.reasoning, output.content) == (toy.reply(""), "Hm.", "Wait.")
    (called,) = output.tool_calls
    assert (called.name, json.loads(called.arguments)) == ("now", {"zone": "UTC"})


def test_structured_outputs_hold_among_free_requests_and_through_preemption(toy, monkeypatch):
    monkeypatch.setattr("tokenjet.scheduler.scheduler.HEADROOM_TOKENS", 0)
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    constraints = [
        StructuredOutputsParams(regex="[a-c]{300}[0-9]"),
        StructuredOutputsParams(choice=["yes", "no"]),
        StructuredOutputsParams(json=schema | {"additionalProperties": False}),
        None,
    ]
    params = [
        SamplingParams(max_tokens=400, seed=1, n=2, structured_outputs=c) for c in constraints
    ]
    prompts = ["a" * 500, "b", "c", "d"]
    results = LLM(toy.folder, max_num_batched_tokens=999).generate(prompts, params, False)
    assert sum(len(plan.admissions) for plan in toy.runner.plans) > 8
    for index in range(2):
        pattern, choice, document, _ = (result.outputs[index] for result in results)
        assert re.fullmatch("[a-c]{300}[0-9]", pattern.text) and pattern.finish_reason == "stop"
        assert choice.text in ("yes", "no")
        assert json.loads(document.text) in ({"ok": True}, {"ok": False})
    free = continuation(toy.encode(prompts[3]), 1, 400, (EOS,), VOCAB_SIZE)
    assert results[3].outputs[0].token_ids == free


def test_a_constraint_starts_after_the_reasoning(toy):
    toy.reply = lambda prompt: "<think>Anything goes.</think>maybe"
    constraint = StructuredOutputsParams(choice=["yes", "no"])
    params = SamplingParams(max_tokens=99, structured_outputs=constraint)
    (output,) = LLM(toy.folder).chat(HI, params, use_tqdm=False)[0].outputs
    assert output.reasoning == "Anything goes." and output.content in ("yes", "no")


def test_compiling_a_grammar_holds_no_other_request_up(toy, monkeypatch):
    other_is_done, compile_ = threading.Event(), GrammarCompiler.compile

    def slow_compile(self, structured):
        assert other_is_done.wait(60)
        return compile_(self, structured)

    monkeypatch.setattr(GrammarCompiler, "compile", slow_compile)
    toy.on_step = lambda count: count == 16 and other_is_done.set()
    constrained = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["a"]))
    results = LLM(toy.folder).generate(["x", "y"], [constrained, SamplingParams(ignore_eos=True)])
    assert results[0].outputs[0].text == "a"


def test_a_grammar_that_gets_no_thread_fails_alone(toy, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    llm = LLM(toy.folder)
    constrained = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["a"]))
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        llm.generate("x", constrained, use_tqdm=False)
    assert llm.generate("x", constrained, use_tqdm=False)[0].outputs[0].text == "a"


def test_the_log_goes_to_stderr_unless_the_application_takes_it(toy, monkeypatch, capsys):
    LLM(toy.folder)
    logging.getLogger("tokenjet.runner").info("taken by pytest's handler")
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        logging.getLogger("tokenjet.runner").info("the budget")
    assert capsys.readouterr().err == "tokenjet: the budget\n"


def test_the_api_and_the_commands_import_without_torch():
    code = "import sys, tokenjet.cli; from tokenjet import *; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
