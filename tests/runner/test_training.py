"""Weight updates and sleep, judged by a fresh engine on the same weights."""

import asyncio
import shutil
from functools import partial

import pytest
import torch

from tests import tiny
from tests.checkpoint.packed_oracle import gptq
from tests.lora import adapting
from tokenjet import AsyncLLM, SamplingParams
from tokenjet.core.errors import EngineError
from tokenjet.quant.plain import Plain

SMALL = dict(max_num_seqs=4, max_model_len=128)
PROMPTS = tiny.prompts(5, 37)
NORM = "model.norm.weight"


def answers(llm):
    return tiny.reported(tiny.generate(llm, PROMPTS, 4))


def fresh(model, **settings):
    with model.llm(**SMALL | settings) as llm:
        return answers(llm)


def versions(folder, make=tiny.plain):
    return [make(folder / str(seed), seed=seed) for seed in (0, 1)]


def family(name, **config):
    return partial(tiny.plain, family=name, **config)


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    old, new = versions(tmp_path_factory.mktemp("llamas"))
    return old, new, fresh(old, device="cpu"), fresh(new, device="cpu")


CASES = {
    "tied": (family("qwen2"), {}),
    "experts": (family("qwen3_moe"), {}),
    "recurrent": (family("qwen3_next"), {}),
    "fused": (family("phi3"), {}),
    "gemma": (family("gemma4_text", hidden_size_per_layer_input=16), {}),
    "latent": (family("deepseek_v3"), {}),
    "gptq": (partial(gptq, group=32, sym=False, desc_act=True, **tiny.FP8_SIZES), {}),
    "invariant": (tiny.plain, dict(batch_invariant=True)),
    "mxfp4": (tiny.mxfp4, {}),
    "fp8": (partial(tiny.fp8, layout="static"), {}),
    "online fp8": (tiny.plain, dict(quantization="fp8")),
    "drafts": (tiny.plain, dict(speculative_config=dict(method="ngram", num_speculative_tokens=2))),
}


@pytest.mark.parametrize("case", CASES)
def test_an_update_equals_a_fresh_engine(tmp_path, case):
    make, settings = CASES[case]
    old, new = versions(tmp_path, make)
    expected = fresh(new, device="cpu", **settings)
    with old.llm(**SMALL, device="cpu", enable_sleep_mode=True, **settings) as llm:
        before = answers(llm)
        assert not before.equal(expected)
        llm.update_weights(iter(tiny.read_tensors(new.folder).items()))
        assert answers(llm).equal(expected)
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(old.folder)
        assert answers(llm).equal(before)


@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
def test_a_trainers_own_parameters_serve(tmp_path, name):
    old, new = versions(tmp_path, family(name))
    with old.llm(**SMALL, device="cpu") as llm:
        for weights in (new.oracle.state_dict(), new.oracle.named_parameters()):
            llm.update_weights(weights)
            assert new.errors(tiny.generate(llm, PROMPTS)).max() < 1e-3


@pytest.mark.parametrize("name", ["gemma4_text", "glm4_moe_lite"])
def test_parameters_without_their_buffers_are_told_to_give_the_state_dict(tmp_path, name):
    old, new = versions(tmp_path, family(name))
    with old.llm(**SMALL, device="cpu") as llm:
        with pytest.raises(ValueError, match=r"is a buffer.*state_dict\(\)"):
            llm.update_weights(new.oracle.named_parameters())
        llm.update_weights(new.oracle.state_dict())
        assert new.errors(tiny.generate(llm, PROMPTS)).max() < 1e-3


def test_a_loaded_adapter_applies_to_the_new_weights(llamas, tmp_path):
    old, new, *_ = llamas
    adapters = [adapting.adapter(new, tmp_path), None]
    with old.llm(**SMALL | adapting.CPU, enable_sleep_mode=True) as llm:
        adapting.generate(llm, PROMPTS, adapters)
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(new.folder)
        outputs = adapting.generate(llm, PROMPTS, adapters)
    assert adapting.worst_error(new, outputs, adapters) < 1e-3


def test_wrong_weights_are_refused_and_change_nothing(llamas, tmp_path):
    old, new, before, _ = llamas
    good = tiny.read_tensors(new.folder)
    tiny.edit_config(shutil.copytree(new.folder, other := tmp_path / "other"), rms_norm_eps=0.1)
    wrong = {
        "no tensor model.norm": {name: t for name, t in good.items() if name != NORM},
        "has shape": good | {NORM: torch.ones(3)},
        "holds model.nrom": good | {"model.nrom.weight": torch.ones(64)},
        "torch.bool": good | {NORM: torch.ones(64).bool()},
        "Gather it": good | {NORM: torch.ones(64, device="meta")},
        "k_scale would be 2.0": good | {"model.layers.1.self_attn.k_scale": torch.tensor(2.0)},
        "not a name and a tensor": list(good.values()),
        "state_dict": 3,
        "another model": other,
        "no config.json": tmp_path,
        "does not exist": tmp_path / "nowhere",
    }
    with old.llm(**SMALL, device="cpu") as llm:
        for message, weights in wrong.items():
            with pytest.raises(ValueError, match=message):
                llm.update_weights(weights)
        assert answers(llm).equal(before)
        with pytest.raises(ValueError, match="enable_sleep_mode"):
            llm.sleep()


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_nothing_answers_from_half_an_update(llamas, monkeypatch, error):
    old, new, _, after = llamas
    load, loaded = Plain.load, []

    def fail_late(*args):
        loaded.append(load(*args))
        if len(loaded) == 3:
            raise error

    with old.llm(**SMALL, device="cpu") as llm:
        with monkeypatch.context() as patch, pytest.raises((ValueError, KeyboardInterrupt)):
            patch.setattr(Plain, "load", fail_late)
            llm.update_weights(new.folder)
        with pytest.raises(EngineError, match="half way"):
            answers(llm)
        llm.update_weights(new.folder)
        assert answers(llm).equal(after)


def test_sleep_keeps_or_drops_the_weights_and_wakes_by_parts(llamas):
    old, new, before, after = llamas
    with old.llm(**SMALL, device="cpu", enable_sleep_mode=True) as llm:
        answers(llm)
        llm.sleep()
        with pytest.raises(ValueError, match="wake_up"):
            llm.update_weights(new.folder)
        llm.wake_up(["weights"])
        assert llm.is_sleeping()
        with pytest.raises(EngineError, match=r"asleep \(kv_cache\)"):
            answers(llm)
        llm.wake_up()
        assert not llm.is_sleeping() and answers(llm).equal(before)

        llm.sleep(level=2)
        llm.wake_up()
        assert not llm._client.core._runner.model.embeddings.any()
        with pytest.raises(EngineError, match="update_weights"):
            answers(llm)
        llm.update_weights(new.folder)
        assert answers(llm).equal(after)
        assert tiny.generate(llm, PROMPTS)[1].num_cached_tokens == 32
        assert llm.reset_prefix_cache()
        assert tiny.generate(llm, PROMPTS)[1].num_cached_tokens == 0


def test_ranks_take_their_shares_and_refuse_together(llamas):
    old, new, *_ = llamas
    with old.llm(**SMALL, device="cpu", tensor_parallel_size=2, enable_sleep_mode=True) as llm:
        with pytest.raises(ValueError, match="has shape"):
            llm.update_weights(new.oracle.state_dict() | {NORM: torch.ones(3)})
        llm.sleep()
        llm.wake_up()
        assert old.errors(tiny.generate(llm, PROMPTS)).max() < 1e-3
        llm.update_weights(new.oracle.state_dict())
        assert new.errors(tiny.generate(llm, PROMPTS)).max() < 1e-3


def test_open_requests_end_on_the_old_weights_unless_a_pause_keeps_them(llamas):
    old, new, *_ = llamas
    params = SamplingParams(max_tokens=100, temperature=0, logprobs=1)

    async def begun(llm):
        stream = llm.generate({"prompt_token_ids": PROMPTS[0]}, params)
        await anext(stream)
        return stream

    async def last(stream):
        return [output async for output in stream][-1]

    async def scenario(llm):
        stream = await begun(llm)
        await llm.update_weights(new.folder)
        assert old.errors([await last(stream)]).max() < 1e-3

        stream = await begun(llm)
        await llm.pause_generation(mode="keep")
        await llm.update_weights(old.folder)
        assert await llm.is_paused()
        await llm.resume_generation()
        output = await last(stream)
        assert new.errors([output])[0] < 1e-3 and old.errors([output])[-1] < 1e-3

        stream = await begun(llm)
        await llm.pause_generation()
        assert (await last(stream)).outputs[0].finish_reason == "abort"
        held = asyncio.create_task(begun(llm))
        await llm.sleep()
        await llm.resume_generation()
        assert await llm.is_sleeping() and not held.done()
        await llm.wake_up()
        assert old.errors([await last(await held)]).max() < 1e-3

    settings = dict(device="cpu", skip_tokenizer_init=True, enable_sleep_mode=True)
    with AsyncLLM(old.folder, **SMALL | settings) as llm:
        asyncio.run(scenario(llm))


def check_logprobs_mode(model, mode, **settings):
    """A plain row beside one that the host adjusts, on a prompt that gives drafts."""
    each = [dict(temperature=0.7, top_k=5), dict(temperature=1.5, logit_bias={3: 4.0}, top_k=9)]
    params = [SamplingParams(max_tokens=12, logprobs=2, seed=1, **one) for one in each]
    prompt = list(range(100))
    with model.llm(**SMALL, dtype="float32", logprobs_mode=mode, **settings) as llm:
        outputs = llm.generate([{"prompt_token_ids": prompt}] * 2, params, False)
    for output, asked in zip(outputs, params, strict=True):
        answer = output.outputs[0]
        with torch.no_grad():
            table = model.oracle(torch.tensor([prompt + answer.token_ids])).logits[0, 99:-1]
        if "processed" in mode:
            table[:, 3] += (asked.logit_bias or {}).get(3, 0)
            table[table < table.topk(asked.top_k).values[:, -1:]] = -torch.inf
            table /= asked.temperature
        table = table.log_softmax(1) if "logprobs" in mode else table
        for row, top in zip(table, answer.logprobs, strict=True):
            found = [entry.logprob for entry in top.values()]
            assert found == pytest.approx(row[[*top]].tolist(), abs=1e-3)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_logprobs_mode_reports_what_it_names(llamas, mode):
    check_logprobs_mode(llamas[0], mode, device="cpu")


def test_processed_logprobs_hold_with_drafts(llamas):
    drafts = dict(model=str(llamas[0].folder), num_speculative_tokens=3)
    check_logprobs_mode(llamas[0], "processed_logprobs", device="cpu", speculative_config=drafts)


@pytest.mark.gpu
def test_processed_logprobs_on_the_gpu(tmp_path):
    model = tiny.plain(tmp_path, hidden_size=256, intermediate_size=384, head_dim=64)
    check_logprobs_mode(model, "processed_logprobs", kv_cache_memory_bytes=1 << 26)


@pytest.mark.gpu
def test_on_the_gpu_sleep_frees_the_memory_and_the_same_graphs_run_on(tmp_path):
    sizes = dict(hidden_size=256, intermediate_size=384, head_dim=64)
    old, new = versions(tmp_path, family("llama", **sizes))
    settings = dict(kv_cache_memory_bytes=8 << 30, logprobs_mode="processed_logprobs")
    expected = fresh(new, **settings)
    torch.cuda.empty_cache()
    at_start = torch.cuda.mem_get_info()[0]

    def used():
        return at_start - torch.cuda.mem_get_info()[0]

    with old.llm(**SMALL, **settings, enable_sleep_mode=True) as llm:
        before, awake = answers(llm), used()
        graphs = dict(llm._client.core._runner._graphs)
        llm.sleep()
        assert used() < awake / 10
        litter = torch.full((8 << 30,), 255, dtype=torch.uint8, device="cuda")
        del litter
        llm.wake_up()
        assert answers(llm).equal(before)
        llm.sleep(2)
        llm.wake_up(["weights"])
        llm.update_weights({n: t.cuda() for n, t in tiny.read_tensors(new.folder).items()})
        llm.wake_up(["kv_cache"])
        assert answers(llm).equal(expected)
        llm.update_weights(old.folder)
        assert answers(llm).equal(before)
        assert graphs and graphs == llm._client.core._runner._graphs
        del graphs
    assert used() < awake / 10
