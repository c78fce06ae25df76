"""A request's bits on the GPU, alone and among random traffic, for each kind of model."""

import random
from functools import partial

import pytest
import torch

from tests import tiny
from tests.lora.test_on_gpu import write_adapter
from tests.model.test_invariant import bits
from tokenjet import SamplingParams

pytestmark = pytest.mark.gpu

PROMPT = tiny.prompts(250)[0]  # its answer runs into attention's second stream
PARAMS = SamplingParams(max_tokens=14, seed=1, top_p=0.9, logprobs=2, ignore_eos=True)
SIZES = dict(
    hidden_size=256,
    intermediate_size=384,
    head_dim=64,
    max_position_embeddings=1024,
    vocab_size=2003,
)
SMALL = dict(max_num_seqs=40, max_num_batched_tokens=300, kv_cache_memory_bytes=1 << 27)


def answers(llm, times, lora=None, other_loras=(None,)):
    """The prompt's distinct answers: alone, then in random batches with random preemptions."""
    rng, found = random.Random(times), []

    def preempt(_):
        if found and rng.random() < 0.03:
            llm._client.core.reset_prefix_cache()

    llm._client.subscribe(preempt)
    while len(found) < times:
        batch = [(PROMPT, PARAMS, lora)] * (rng.randint(1, 12) if found else 1)
        for _ in range(rng.choice((0, 3, 12, 50)) if found else 0):
            (ids,) = tiny.prompts(rng.choice((1, 9, 70, 600)), seed=rng.getrandbits(30))
            params = SamplingParams(max_tokens=rng.randint(1, 30), logprobs=rng.choice((None, 9)))
            batch.append((PROMPT[: rng.randint(0, 200)] + ids, params, rng.choice(other_loras)))
        lists, params, loras = map(list, zip(*rng.sample(batch, len(batch)), strict=True))
        prompts = [{"prompt_token_ids": ids} for ids in lists]
        outputs = llm.generate(prompts, params, False, lora_request=loras)
        found += [bits(o.outputs[0].logprobs) for o in outputs if o.prompt_token_ids == PROMPT]
    return set(found)


def assert_scored_alike(llm, answer, lora=None):
    prompt = {"prompt_token_ids": PROMPT + [top[0][0] for top in answer]}
    params = SamplingParams(max_tokens=1, prompt_logprobs=2)
    (scored,) = llm.generate([prompt], params, False, lora_request=lora)
    assert bits(scored.prompt_logprobs[len(PROMPT) :]) == answer
    return scored


def test_one_prompt_1000_times_has_one_answer_and_so_after_a_restart_with_drafts(
    tmp_path, monkeypatch
):
    import triton

    model, compiled = tiny.plain(tmp_path, **SIZES), []
    with model.llm(**SMALL, batch_invariant=True) as llm, monkeypatch.context() as patch:
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
        (answer,) = answers(llm, 1000)
        scored = assert_scored_alike(llm, answer)
    assert [kernel["repr"] for kernel in compiled] == []
    exact = tiny.expected(model.oracle, [scored])
    theirs = tiny.expected(model.load_oracle(torch.bfloat16).cuda(), [scored])
    assert (tiny.reported([scored]) - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()

    drafts = dict(model=str(model.folder), num_speculative_tokens=3)
    other = dict(max_num_batched_tokens=61, speculative_config=drafts)
    with model.llm(**SMALL | other, batch_invariant=True) as llm:
        assert answers(llm, 60) == {answer}


def test_the_default_mode_has_several_answers(tmp_path):
    with tiny.plain(tmp_path, **SIZES).llm(**SMALL) as llm:
        assert len(answers(llm, 60)) > 1


def _family(name, **config):
    return partial(tiny.plain, family=name, **config)


def _gptq(folder):
    """Random codes, since nothing here asks what they stand for."""
    model, stored = tiny.twins(folder, "qwen3", **SIZES)
    for name in [name.removesuffix("weight") for name in stored if name.endswith("_proj.weight")]:
        rows, columns = stored.pop(name + "weight").shape
        stored[name + "qweight"] = torch.randint(-(2**31), 2**31, (columns // 8, rows)).int()
        stored[name + "qzeros"] = torch.full((columns // 128, rows // 8), 0x77777777).int()
        stored[name + "scales"] = (torch.rand(columns // 128, rows) / 40).half()
    tiny.write_tensors(folder, stored)
    tiny.edit_config(folder, quantization_config=dict(quant_method="gptq", bits=4, group_size=128))
    return model


_LATENT = dict(kv_lora_rank=512, qk_rope_head_dim=64)
_PER_LAYER = dict(hidden_size_per_layer_input=16, vocab_size_per_layer_input=SIZES["vocab_size"])
_DELTA = dict(linear_key_head_dim=128, linear_value_head_dim=128)
KINDS = {
    "delta-experts": (_family("qwen3_5_moe_text", **SIZES, **_DELTA), {}),
    "latent": (_family("glm4_moe_lite", max_position_embeddings=1024, **_LATENT), {}),
    "fp8-experts": (
        partial(tiny.fp8, layout="block", family="qwen3_moe", **SIZES),
        dict(kv_cache_dtype="fp8"),
    ),
    "int4": (_gptq, {}),
    "mxfp4-windows": (partial(tiny.mxfp4, **SIZES), {}),
    "gemma": (_family("gemma4_text", **SIZES, **_PER_LAYER), {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_model_have_one_answer(tmp_path, kind):
    make, settings = KINDS[kind]
    with make(tmp_path).llm(**SMALL, **settings, batch_invariant=True) as llm:
        (answer,) = answers(llm, 100)
        assert_scored_alike(llm, answer)


def test_with_or_without_an_adapter_among_other_adapters(tmp_path):
    model = tiny.plain(tmp_path / "model", **SIZES)
    loras = [None, *(write_adapter(tmp_path / str(r), model, r, r)[0] for r in (4, 9, 16))]
    with model.llm(**SMALL, batch_invariant=True, enable_lora=True, max_loras=2) as llm:
        (plain,), (adapted,) = (answers(llm, 60, lora, loras) for lora in loras[:2])
        assert plain != adapted
        assert_scored_alike(llm, plain)
        assert_scored_alike(llm, adapted, loras[1])
