"""Whole models on the GPU: accuracy, graphs against eager steps, and the loop's promises."""

from unittest import mock

import pytest
import torch

from tests import tiny
from tokenjet import SamplingParams
from tokenjet.kernels.attention import widen
from tokenjet.layers import moe
from tokenjet.runner import graphs

pytestmark = pytest.mark.gpu

SIZES = dict(hidden_size=256, intermediate_size=384, head_dim=64, max_position_embeddings=1024)
SMALL = dict(max_num_seqs=6, max_num_batched_tokens=256, kv_cache_memory_bytes=1 << 26)
PROMPTS = tiny.prompts(7, 40, 1, 130, 700, 9, 33)


def answers(model, max_tokens=12, **settings):
    """Scored prompts, then the same from the prefix cache, then a new one alone."""
    with model.llm(**SMALL | settings) as llm:
        scored = tiny.generate(llm, PROMPTS, max_tokens, prompt_logprobs=2)
        cached = tiny.generate(llm, PROMPTS, max_tokens)
        assert cached[4].num_cached_tokens == 688
        return scored + cached + tiny.generate(llm, tiny.prompts(100, seed=1), max_tokens)


def assert_at_most_twice_the_error_of_transformers(model, outputs):
    exact = tiny.expected(model.oracle, outputs)
    theirs = tiny.expected(model.load_oracle(torch.bfloat16).cuda(), outputs)
    assert (tiny.reported(outputs) - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "gpt_oss"])
def test_bfloat16_error_is_at_most_twice_that_of_transformers(tmp_path, family):
    if family == "gpt_oss":
        model = tiny.mxfp4(tmp_path, **SIZES)
    else:
        model = tiny.plain(tmp_path, family, **SIZES)
    assert_at_most_twice_the_error_of_transformers(model, answers(model))


def test_one_or_two_requests_take_the_fused_moe_and_stay_accurate(tmp_path, monkeypatch):
    import triton

    model, compiled = tiny.mxfp4(tmp_path, **SIZES, num_local_experts=32), []
    monkeypatch.setattr(moe, "fused_moe", spy := mock.Mock(wraps=moe.fused_moe))
    with model.llm(**SMALL) as llm:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
        outputs = tiny.generate(llm, PROMPTS[:2], 100) + tiny.generate(llm, PROMPTS[2:3], 100)
    assert [kernel["repr"] for kernel in compiled] == []
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert {len(call.args[0]) for call in spy.call_args_list} == ({1, 2} if on_hopper else set())
    assert_at_most_twice_the_error_of_transformers(model, outputs)


def test_float32_graphs_match_eager_steps_and_transformers(tmp_path):
    model = tiny.plain(tmp_path, "qwen2", **SIZES)
    replayed, eager = (answers(model, dtype="float32", enforce_eager=e) for e in (False, True))
    assert [o.outputs[0].token_ids for o in replayed] == [o.outputs[0].token_ids for o in eager]
    assert (tiny.reported(replayed) - tiny.reported(eager)).abs().max() < 1e-4
    assert model.errors(replayed).max() < 1e-3


@pytest.mark.parametrize("graph_tokens", [2048, 4096])
def test_the_largest_step_is_right_and_fits_its_memory(tmp_path, monkeypatch, graph_tokens):
    monkeypatch.setattr(graphs, "most_graph_tokens", lambda width: graph_tokens)
    model = tiny.plain(tmp_path, "llama", **SIZES | {"vocab_size": 50000})
    prompts, size, real = tiny.prompts(*[64] * 64), 3 << 29, torch.cuda.mem_get_info
    torch.cuda.empty_cache()
    before, hidden = torch.cuda.memory_reserved(), real()[0] - size
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (real()[0] - hidden, size))
    with model.llm(max_num_seqs=64, max_num_batched_tokens=4096, gpu_memory_utilization=1) as llm:
        torch.cuda.reset_peak_memory_stats()
        costly = dict(logprobs=20, prompt_logprobs=20, presence_penalty=1.0, logit_bias={1: 1.0})
        tiny.generate(llm, prompts, 2, **costly)
        outputs = tiny.generate(llm, tiny.prompts(*[1000] * 4, seed=1), 4)
        assert torch.cuda.max_memory_reserved() - before <= size
    assert_at_most_twice_the_error_of_transformers(model, outputs)


@pytest.mark.parametrize(
    ("layout", "family"), [("static", "llama"), ("dynamic", "llama"), ("block", "qwen3_moe")]
)
def test_fp8_is_as_accurate_as_on_the_cpu(tmp_path, layout, family):
    model = tiny.fp8(tmp_path, layout, family, kv_scales=(0.01, 0.05), max_position_embeddings=1024)
    on_gpu, on_cpu = (
        model.errors(
            answers(model, 4, device=device, dtype="bfloat16", kv_cache_dtype="fp8")
        ).mean()
        for device in ("cuda", "cpu")
    )
    assert on_gpu <= 1.25 * on_cpu


def test_a_widened_prompt_beside_split_decodes_loses_no_accuracy(tmp_path, monkeypatch):
    model = tiny.plain(tmp_path, "llama", **SIZES)
    monkeypatch.setattr(widen, "FEWEST_KEYS", 300)

    def error(fewest_tokens):
        monkeypatch.setattr(widen, "FEWEST_TOKENS", fewest_tokens)
        with model.llm(**SMALL, dtype="bfloat16", kv_cache_dtype="fp8") as llm:
            return model.errors(tiny.generate(llm, tiny.prompts(900, 700, 40, 990), 24)).mean()

    assert error(100) <= 1.25 * error(1000)


def test_the_fused_moe_between_fp8_projections_is_as_accurate_as_on_the_cpu(tmp_path):
    model = tiny.mxfp4(tmp_path, **SIZES, num_local_experts=32)

    def error(device):
        with model.llm(**SMALL, device=device, dtype="bfloat16", quantization="fp8") as llm:
            outputs = tiny.generate(llm, PROMPTS[:2], 100) + tiny.generate(llm, PROMPTS[2:3], 100)
        return model.errors(outputs).mean()

    with mock.patch.object(moe, "fused_moe", wraps=moe.fused_moe) as spy:
        on_gpu = error("cuda")
    assert spy.called == (torch.cuda.get_device_capability() == (9, 0))
    assert on_gpu <= 1.25 * error("cpu")


def test_a_ready_engine_never_syncs_or_compiles_and_closing_frees_it(tmp_path, monkeypatch):
    import triton

    model, compiled = tiny.plain(tmp_path, "qwen3", **SIZES), []
    settings = [
        SamplingParams(max_tokens=20, seed=3, top_k=9, top_p=0.9, logprobs=2, prompt_logprobs=1),
        SamplingParams(max_tokens=9, repetition_penalty=1.3, logit_bias={5: 2.0}, min_tokens=3),
        *(SamplingParams(max_tokens=n, temperature=0) for n in (30, 3, 25, 8, 12)),
    ]
    requests = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    with model.llm(**SMALL | {"kv_cache_memory_bytes": 1 << 30}) as llm:
        held = torch.cuda.memory_allocated()
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
        torch.cuda.set_sync_debug_mode("error")
        try:
            first, cached = (llm.generate(requests, settings, use_tqdm=False) for _ in range(2))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [kernel["repr"] for kernel in compiled] == []
    assert [len(o.outputs[0].token_ids) for o in first] == [p.max_tokens for p in settings]
    assert cached[4].num_cached_tokens == 688
    assert held - torch.cuda.memory_allocated() >= 1 << 30
