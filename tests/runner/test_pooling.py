"""Embeddings against transformers' hidden states, however the prompts are scheduled."""

import json

import numpy as np
import pytest
import torch

from tests import tiny
from tests.runner.test_runner import replays, with_graphs
from tokenjet import ModelError, PoolingParams
from tokenjet.core.errors import CheckpointError, ContextLengthError, RequestError

SMALL = dict(max_model_len=96, max_num_seqs=4, max_num_batched_tokens=24, dtype="float32")


def write_modules(folder, pooling, *later):
    """The files of sentence-transformers, with these modules after the pooling."""
    kinds = enumerate(("Transformer", "Pooling", *later))
    modules = [
        {"path": f"{i}_{kind}" * (i > 0), "type": f"sentence_transformers.models.{kind}"}
        for i, kind in kinds
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def embedder(folder, mode="lasttoken", *later, **config):
    """As Qwen3-Embedding is stored: no head, and no prefix to the tensors' names."""
    model = tiny.plain(folder, "qwen3", tie_word_embeddings=False, **config)
    assert model.oracle
    tensors = tiny.read_tensors(folder)
    del tensors["lm_head.weight"]
    tiny.write_tensors(folder, {name.removeprefix("model."): t for name, t in tensors.items()})
    write_modules(folder, {"pooling_mode": mode}, *later)
    return model


@torch.no_grad()
def expected(model, token_ids, mode="lasttoken"):
    hidden = model.oracle.model(torch.tensor([token_ids])).last_hidden_state[0].double().numpy()
    weights = np.arange(1, len(hidden) + 1) if mode == "weightedmean" else None
    return hidden[-1] if mode == "lasttoken" else np.average(hidden, 0, weights)


def embed(llm, token_lists, **options):
    return llm.embed([{"prompt_token_ids": ids} for ids in token_lists], use_tqdm=False, **options)


def worst_error(model, outputs, mode="lasttoken"):
    pairs = [(o.outputs.embedding, expected(model, o.prompt_token_ids, mode)) for o in outputs]
    return max(np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs)


@pytest.mark.parametrize("mode", ["lasttoken", "mean", "weightedmean"])
def test_chunks_hits_and_preemptions_change_no_vector(tmp_path, monkeypatch, mode):
    model, prompts = embedder(tmp_path, mode), tiny.prompts(1, 25, 96, 49, 2, 70, 7)
    with model.llm(device="cpu", **SMALL) as llm:
        assert worst_error(model, embed(llm, prompts), mode) < 1e-4
        again = embed(llm, [prompts[5], prompts[5][:40] + prompts[6]])
        assert worst_error(model, again, mode) < 1e-4
        hits = [output.num_cached_tokens for output in again]
        assert hits == ([64, 32] if mode == "lasttoken" else [0, 0])

        scheduler, steps = llm._client.core._scheduler, iter(range(999))

        def schedule(*args, plan=scheduler.schedule, **options):
            for row in list(scheduler._rows.sequences) * (next(steps) in (2, 5, 6)):
                scheduler._preempt(row)
            return plan(*args, **options)

        monkeypatch.setattr(scheduler, "schedule", schedule)
        assert worst_error(model, embed(llm, tiny.prompts(90, 3, 60, seed=1)), mode) < 1e-4
        assert scheduler.stats().preemptions >= 3


def embed_in_graphs(tmp_path, monkeypatch, device, mode, dtype):
    model = embedder(tmp_path, mode)
    settings = SMALL | dict(dtype=dtype, kv_cache_memory_bytes=1 << 22)
    with model.llm(device=device, **settings) as llm:
        replayed = replays(with_graphs(llm, monkeypatch))
        outputs = embed(llm, tiny.prompts(5, 25, 1, 9)) + embed(llm, tiny.prompts(1))
    assert replayed
    return worst_error(model, outputs, mode)


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_padded_steps_embed(tmp_path, monkeypatch, mode):
    assert embed_in_graphs(tmp_path, monkeypatch, "cpu", mode, "float32") < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_graphs_embed_on_a_gpu(tmp_path, monkeypatch, mode):
    assert embed_in_graphs(tmp_path, monkeypatch, "cuda", mode, "float16") < 2e-2


def test_two_ranks_embed_as_one_does(tmp_path):
    model = embedder(tmp_path)
    with model.llm(device="cpu", tensor_parallel_size=2, **SMALL) as llm:
        assert worst_error(model, embed(llm, tiny.prompts(30, 5))) < 1e-4


def test_a_plain_model_pools_its_last_token_when_told_to(tmp_path):
    model, (prompt,) = tiny.plain(tmp_path), tiny.prompts(97)
    with model.llm(device="cpu", runner="pooling", **SMALL) as llm:
        params = [PoolingParams(dimensions=8), PoolingParams(normalize=False)]
        short, raw = embed(llm, [prompt] * 2, pooling_params=params, truncate_prompt_tokens=-1)
        whole = expected(model, prompt[:96])
        assert raw.outputs.embedding == pytest.approx(whole, abs=1e-4)
        assert short.outputs.embedding == pytest.approx(
            whole[:8] / np.linalg.norm(whole[:8]), abs=1e-4
        )
        with pytest.raises(ContextLengthError):
            embed(llm, [prompt])
        with pytest.raises(RequestError, match="dimensions must be at most"):
            embed(llm, [[1]], pooling_params=PoolingParams(dimensions=10**6))
        with pytest.raises(RequestError, match="started to embed"):
            tiny.generate(llm, [[1]])
    write_modules(tmp_path, {})
    with model.llm(device="cpu", runner="generate", **SMALL) as llm:
        assert tiny.generate(llm, [[1]])
        with pytest.raises(RequestError, match='runner="pooling"'):
            embed(llm, [[1]])


def test_an_overflow_fails_its_own_prompt_and_leaves_its_row_clean(tmp_path):
    model = embedder(tmp_path, "mean")
    tensors = tiny.read_tensors(tmp_path)
    tensors["lm_head.weight"] = tensors["embed_tokens.weight"].clone()
    tensors["embed_tokens.weight"][7] = torch.inf
    tiny.write_tensors(tmp_path, tensors)
    with model.llm(device="cpu", **SMALL) as llm:
        with pytest.raises(ModelError, match="index 1") as caught:
            embed(llm, [[1, 2], [3, 7]])
        assert caught.value.outputs[0].outputs.embedding == pytest.approx(
            expected(model, [1, 2], "mean"), abs=1e-4
        )
        assert worst_error(model, embed(llm, [[4, 5], [6], [8]]), "mean") < 1e-4


@pytest.mark.parametrize(
    ("pooling", "later", "config", "words"),
    [
        ({"pooling_mode_cls_token": True}, (), {}, "pooling by cls"),
        ({"pooling_mode": ["mean", "max"]}, (), {}, "pooling by mean and max"),
        ({}, ("Dense",), {}, "the module 'Dense'"),
        ({}, (), {"is_causal": False}, "is_causal|bidirectional"),
    ],
)
def test_what_would_give_other_vectors_is_refused(tmp_path, pooling, later, config, words):
    model = tiny.plain(tmp_path)
    write_modules(tmp_path, pooling, *later)
    tiny.edit_config(tmp_path, **config)
    with pytest.raises(CheckpointError, match=words):
        model.llm()


def test_a_prompt_that_sentence_transformers_would_add_to_every_text_is_refused(tmp_path):
    model, path = embedder(tmp_path, "mean"), tmp_path / "config_sentence_transformers.json"
    prompts = dict(query="Query: ", document="")
    for name in (None, "document"):
        path.write_text(json.dumps(dict(prompts=prompts, default_prompt_name=name)))
        model.llm(device="cpu", **SMALL).close()
    path.write_text(json.dumps(dict(prompts=prompts, default_prompt_name="query")))
    with pytest.raises(CheckpointError, match="the default prompt 'Query: '"):
        model.llm(device="cpu", **SMALL)
