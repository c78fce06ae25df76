"""Each row of a mixed batch gets peft's answer, whatever else is switched on."""

import asyncio
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.checkpoint import packed_oracle
from tests.drafters.drafting import draft_at_will, drafter, stats_of
from tests.lora.adapting import CPU, EVERYTHING, LAYERS, adapter, generate, worst_error
from tests.runner.test_runner import Rerun, interpreted, replays, runner_of  # noqa: F401
from tokenjet import AsyncLLM, LoRARequest, SamplingParams
from tokenjet.core.errors import RequestError
from tokenjet.runner.adapters import Adapters, adapter_keys
from tokenjet.runner.graphs import graph_keys
from tokenjet.runner.warm_up import run_every_size, run_step

PROMPTS = tiny.prompts(21, 5, 40, 1, 17, 33)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.plain(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def mixed(llama, tmp_path_factory):
    """For each of `PROMPTS`."""
    folder = tmp_path_factory.mktemp("adapters")
    whole = adapter(llama, folder / "whole", EVERYTHING, 1, r=16)
    few = adapter(llama, folder / "few", ["q_proj", "v_proj"], 2, r=3, use_rslora=True)
    patterns = dict(rank_pattern={"k_proj": 9, r"1\.mlp\..*": 2}, alpha_pattern={"o_proj": 20})
    return [whole, None, few, whole, adapter(llama, folder / "uneven", seed=3, **patterns), few]


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_a_mixed_batch_matches_peft_with_any_number_of_slots(llama, mixed, slots):
    with llama.llm(**CPU, max_loras=slots, max_num_batched_tokens=32) as llm:
        for scored in (None, 2):
            outputs = generate(llm, PROMPTS, mixed, prompt_logprobs=scored)
            assert worst_error(llama, outputs, mixed) < 1e-3


def test_equal_requests_to_load_in_place_read_the_adapter_once_a_call(llama, mixed, monkeypatch):
    reads, read = [], Adapters.read
    monkeypatch.setattr(Adapters, "read", lambda *args: (reads.append(args), read(*args)))
    requests = [replace(mixed[0].request, load_inplace=True) for _ in PROMPTS]
    prompts = [{"prompt_token_ids": ids} for ids in PROMPTS]
    with llama.llm(**CPU) as llm:
        for calls in (1, 2):
            llm.generate(prompts, SamplingParams(max_tokens=1), False, lora_request=requests)
            assert len(reads) == calls


def test_adapters_are_copied_in_pieces_while_others_decode(llama, mixed, monkeypatch):
    copies, fill = [], Adapters._fill

    def noting(self, slot, adapter, count):
        before = self._held[slot]
        fill(self, slot, adapter, count)
        copies.extend([count] * (self._held[slot] != before))

    monkeypatch.setattr("tokenjet.runner.adapters._LEAST_PIECE", 20_000)
    monkeypatch.setattr(Adapters, "_fill", noting)
    each = [None, *filter(None, mixed)][:3]
    prompts = [{"prompt_token_ids": ids} for ids in PROMPTS[:3]]
    usual = dict(temperature=0, logprobs=5, ignore_eos=True)
    params = [SamplingParams(max_tokens=count, **usual) for count in (30, 3, 3)]
    with llama.llm(**CPU, max_loras=1) as llm:
        outputs = llm.generate(prompts, params, False, lora_request=[a and a.request for a in each])
    assert worst_error(llama, outputs, each) < 1e-3
    assert len(copies) >= 4 and set(copies) == {20_000}


@pytest.mark.parametrize(
    ("family", "config", "targets"),
    [
        ("granite", {}, EVERYTHING),
        ("phi3", {}, EVERYTHING),
        ("gemma3_text", {}, EVERYTHING),
        ("gemma4_text", dict(hidden_size_per_layer_input=16), rf"{LAYERS}|.*per_layer_[ipm].*[en]"),
        ("qwen3_5_text", {}, EVERYTHING),
        ("deepseek_v3", {}, r".*attn\.(q_._proj|kv_a_proj_with_mqa|o_proj)"),
        ("qwen3_next", {}, r".*attn\.\w*proj\w*"),
    ],
)
def test_each_kind_of_layer_takes_an_adapter(tmp_path, family, config, targets):
    model = tiny.plain(tmp_path / "model", family, **config)
    each = [adapter(model, tmp_path / "adapter", targets, r=20), None]
    with model.llm(**CPU, max_lora_rank=20) as llm:
        assert worst_error(model, generate(llm, PROMPTS[:2], each), each) < 1e-3


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", dict(bias="all", layers_to_transform=[1], init_lora_weights="nora")),
        ("qwen2", dict(ensure_weight_tying=True, init_lora_weights="mica")),
    ],
)
def test_options_that_leave_plain_matrices_match(tmp_path, family, config):
    model = tiny.plain(tmp_path / "model", family)
    each = [adapter(model, tmp_path / "adapter", ["v_proj", "embed_tokens"], **config)]
    with model.llm(**CPU) as llm:
        assert worst_error(model, generate(llm, PROMPTS[:1], each), each) < 1e-3


def test_all_linear_on_a_multimodal_model_matches_for_text(tmp_path, monkeypatch):
    text = tiny.random_model("mistral")
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    whole = transformers.Mistral3ForConditionalGeneration(
        transformers.Mistral3Config(
            vision_config=vision, text_config=text.config, tie_word_embeddings=False
        )
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder := tmp_path / "model")
    monkeypatch.setattr(tiny.Tiny, "load_oracle", lambda _: whole.from_pretrained(folder))
    model = tiny.Tiny(folder, folder)
    each = [adapter(model, tmp_path / "adapter", "all-linear")]
    with model.llm(**CPU) as llm:
        assert worst_error(model, generate(llm, PROMPTS[:1], each), each) < 1e-3


def test_saved_embeddings_may_have_been_rounded_for_training(tmp_path):
    tiny.random_model("llama").float().save_pretrained(folder := tmp_path / "model")
    tiny.write_tensors(folder, {n: (1.01 * t).half() for n, t in tiny.read_tensors(folder).items()})
    model = tiny.Tiny(folder, folder)
    each = [adapter(model, tmp_path / "adapter", EVERYTHING)]
    saved = load_file(path := tmp_path / "adapter" / "adapter_model.safetensors")
    save_file({n: t.bfloat16() if "base_layer" in n else t.clone() for n, t in saved.items()}, path)
    with model.llm(**CPU) as llm:
        assert worst_error(model, generate(llm, PROMPTS[:1], each), each) < 1e-3


@pytest.mark.parametrize("form", ["awq", "gptq", "fp8"])
def test_quantized_weights_take_adapters(tmp_path, form):
    build = {
        "awq": packed_oracle.awq,
        "gptq": partial(packed_oracle.gptq, desc_act=True),
        "fp8": tiny.weight_only_fp8,
    }[form]
    model = build(tmp_path / "model", **tiny.FP8_SIZES)
    each = [adapter(model, tmp_path / "adapter", EVERYTHING), None]
    with model.llm(**CPU) as llm:
        assert worst_error(model, generate(llm, PROMPTS[:2], each), each) < 1e-3


def test_an_adapter_adds_no_error_to_fp8_activations(tmp_path):
    model = tiny.fp8(tmp_path / "model", "static", **tiny.FP8_SIZES)
    each = adapter(model, tmp_path / "adapter", lora_alpha=3)
    with model.llm(**CPU) as llm:
        plain, adapted = (generate(llm, PROMPTS, [x] * 6, prompt_logprobs=1) for x in (None, each))
    error = tiny.errors(each.oracle, adapted).mean()
    assert error < 1.5 * model.errors(plain).mean() and error < model.errors(adapted).mean() / 2


def test_a_preempted_request_keeps_its_adapter(llama, mixed):
    with llama.llm(**CPU, max_loras=3, kv_cache_memory_bytes=13 * 16 * 512) as llm:
        outputs = generate(llm, PROMPTS[:2], mixed[:2], max_tokens=110)
        assert stats_of(llm).preemptions and worst_error(llama, outputs, mixed[:2]) < 1e-3


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_drafts_are_verified_with_each_rows_adapter(llama, mixed, tmp_path, monkeypatch, method):
    draft_at_will(monkeypatch)
    config = drafter(method, llama, tmp_path / "drafter") | dict(num_speculative_tokens=3)
    with llama.llm(**CPU, max_loras=2, speculative_config=config) as llm:
        outputs = generate(llm, PROMPTS, mixed, max_tokens=16)
        assert stats_of(llm).num_draft_tokens and worst_error(llama, outputs, mixed) < 1e-3


def test_ranks_share_adapters_and_refuse_a_bad_one_together(tmp_path):
    model = tiny.plain(tmp_path / "model", "qwen3_5_text", intermediate_size=80)
    each = [adapter(model, tmp_path / str(n), EVERYTHING, n, r=4 * n) for n in (1, 2)] + [None]
    with model.llm(**CPU, tensor_parallel_size=2) as llm:
        with pytest.raises(RequestError, match="adapter_config"):
            llm.generate({"prompt_token_ids": [1]}, lora_request=LoRARequest("a", 1, tmp_path))
        outputs = generate(llm, PROMPTS[:3], each, prompt_logprobs=1)
    assert worst_error(model, outputs, each) < 1e-3


def test_a_prefix_is_shared_only_under_the_same_matrices(llama, tmp_path):
    first, twin = (adapter(llama, tmp_path / name) for name in ("first", "twin"))
    with llama.llm(**CPU) as llm:

        def cached(each):
            outputs = generate(llm, PROMPTS[2:3], [each])
            assert worst_error(llama, outputs, [each]) < 1e-3
            return outputs[0].num_cached_tokens

        assert [cached(each) for each in (None, first, first, twin, None)] == [0, 0, 32, 32, 32]
        for change in (dict(seed=5), dict(seed=5, lora_alpha=9)):  # saved over the first
            assert (
                cached(replace(adapter(llama, tmp_path / "first", **change), request=first.request))
                == 0
            )


def test_host_memory_keeps_only_the_newest_adapters(llama, mixed):
    with llama.llm(**CPU, max_cpu_loras=2) as llm:
        for each in (*mixed, mixed[0]):
            assert worst_error(llama, generate(llm, PROMPTS[:1], [each]), [each]) < 1e-3
            assert len(runner_of(llm).adapters._packed) <= 2


def test_async_requests_load_their_adapters_once(llama, mixed):
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=5)

    async def main():
        async with AsyncLLM(llama.folder, skip_tokenizer_init=True, **CPU) as llm:

            async def ask(ids, each):
                prompt, lora = {"prompt_token_ids": ids}, each and each.request
                return [out async for out in llm.generate(prompt, params, lora_request=lora)][-1]

            outputs = await asyncio.gather(*map(ask, PROMPTS, mixed))
            assert next(llm._adapters._ids) == 4
            return outputs

    assert worst_error(llama, asyncio.run(main()), mixed) < 1e-3


def test_graphs_of_triton_kernels_mix_adapters(llama, mixed, monkeypatch, request):
    sizes = dict(max_num_seqs=4, max_num_batched_tokens=24, max_loras=2)
    with llama.llm(**CPU, **sizes) as llm:
        runner = runner_of(llm)
        with torch.inference_mode():
            run_every_size(runner)
        run_step(runner, 24, costliest=True)
        pool = SimpleNamespace(capture=Rerun, close=lambda: None)
        monkeypatch.setattr("tokenjet.runner.runner.GraphPool", lambda device: pool)
        runner.capture(adapter_keys(graph_keys(runner.setup, 64)))
        keys = replays(runner)
        assert worst_error(llama, generate(llm, PROMPTS, mixed), mixed) < 1e-3
        assert all(key.adapters for key in keys)
        assert llama.errors(generate(llm, PROMPTS[:1], [None])).max() < 1e-3
        assert not keys[-1].adapters
        request.getfixturevalue("interpreted")
        outputs = generate(llm, tiny.prompts(2, 1, 1), mixed[:3], max_tokens=1)
        assert worst_error(llama, outputs, mixed[:3]) < 1e-3
