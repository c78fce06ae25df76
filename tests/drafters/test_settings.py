from unittest.mock import Mock

import pytest
import torch

from tests import tiny
from tests.drafters.drafting import CPU, draft_at_will, drafter, stats_of
from tests.drafters.heads import Head
from tests.runner.test_runner import runner_of
from tokenjet.core.errors import CheckpointError, SettingError
from tokenjet.core.settings import EngineSettings
from tokenjet.runner import startup, warm_up
from tokenjet.source import open_model
from tokenjet.source.drafts import open_drafter

SYNTHETIC = dict(method="ngram", rejection_sample_method="synthetic")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.plain(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("given", "method"),
    [
        (dict(model="[ngram]", prompt_lookup_max=1), "ngram"),
        (dict(method="ngram_gpu", prompt_lookup_min=8), "ngram"),
        (dict(model="org/Llama-speculator.eagle3", draft_tensor_parallel_size=1), "eagle3"),
        (dict(model="org/small", num_speculative_tokens=5, revision=None), "draft_model"),
    ],
)
def test_vllms_spellings_are_read_and_survive_a_round_trip(given, method):
    config = EngineSettings("m", speculative_config=given).speculative_config
    assert config["method"] == method
    assert EngineSettings("m", speculative_config=config).speculative_config == config


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("ngram", "must be a dict"),
        (dict(method="medusa"), "method must be one of .*eagle3"),
        (dict(method="eagle3"), "model must be a folder or a hub id"),
        (dict(method="ngram", model="m"), "model must be left out"),
        (dict(method="ngram", num_speculative_tokens=16), "from 0 to 15, not 16"),
        (dict(method="ngram", prompt_lookup_min=4, prompt_lookup_max=3), "from 1 to 3, not 4"),
        (dict(method="ngram", parallel_drafting=True), "'parallel_drafting' is not supported"),
        (SYNTHETIC, "3 falling numbers"),
        (SYNTHETIC | dict(synthetic_acceptance_rates=[0.5, 0.6, 0.1]), "3 falling numbers"),
        (dict(method="ngram", synthetic_acceptance_rates=[1, 1, 1]), "left out unless"),
    ],
)
def test_a_bad_config_is_refused_by_name(given, message):
    with pytest.raises(SettingError, match=f"speculative_config.*{message}"):
        EngineSettings("m", speculative_config=given)


def test_a_drafter_that_does_not_fit_is_refused_with_the_mismatch(model, tmp_path):
    small = tiny.plain(tmp_path / "small", vocab_size=128).folder
    hybrid = tiny.plain(tmp_path / "hybrid", "qwen3_5_text").folder
    gemma = tiny.plain(tmp_path / "gemma", "gemma4_text", hidden_size_per_layer_input=16).folder
    for config, message in (
        (dict(model=small), "vocabulary of 128, but .* has 256"),
        (dict(model=hybrid), "cannot draft"),
        (dict(model=gemma), "cannot draft: it has an embedding for each layer"),
        (dict(method="deepseek_mtp"), "has no MTP head"),
        (dict(model=model.folder, method="eagle3"), "has 2 layers, but an EAGLE-3 head has one"),
        (Head(width=32).save(tmp_path / "narrow"), "hidden size of 32, but .* has 64"),
        (Head().save(tmp_path / "deep", taps=None), r"layers \[2, 1, -1\], but .* has 2"),
    ):
        with pytest.raises(SettingError, match=message):
            model.llm(**CPU, speculative_config=config)
    with pytest.raises(SettingError, match="embeds"):
        model.llm(**CPU, runner="pooling", speculative_config=dict(method="ngram"))
    last = Head().save(tmp_path / "last", eagle_config=dict(use_aux_hidden_state=False))
    with pytest.raises(CheckpointError, match="use_aux_hidden_state"):
        model.llm(**CPU, speculative_config=last)
    head = Head(vocab=100)
    head.target_ids += 200
    with pytest.raises(CheckpointError, match="d2t"):
        model.llm(**CPU, speculative_config=head.save(tmp_path / "shifted"))


def test_synthetic_acceptance_warns_and_keeps_its_rates(model, tmp_path, monkeypatch, caplog):
    draft_at_will(monkeypatch, stops=0, shorter=0)
    rates = [0.8, 0.6, 0.4]
    config = SYNTHETIC | drafter("eagle3", model, tmp_path / "head")
    with model.llm(
        **CPU, speculative_config=config | dict(synthetic_acceptance_rates=rates)
    ) as llm:
        tiny.generate(llm, tiny.prompts(*[2] * 8), 200, logprobs=None)
        stats = stats_of(llm)
    assert "MEANINGLESS" in caplog.text
    shares = [count / stats.num_drafts for count in stats.accepted_by_position]
    assert shares == pytest.approx(rates, abs=0.05)


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3"])
def test_warming_up_leaves_the_engine_right(tmp_path, monkeypatch, method):
    draft_at_will(monkeypatch)
    model = tiny.plain(tmp_path / "model", num_hidden_layers=4)
    config = drafter(method, model, tmp_path / "drafter")
    settings = dict(max_num_seqs=5, max_num_batched_tokens=40, max_model_len=40)
    with model.llm(**CPU, **settings, speculative_config=config) as llm, torch.inference_mode():
        warm_up.run_every_size(runner_of(llm))
        warm_up.run_step(runner_of(llm), 40, costliest=True)
        outputs = tiny.generate(llm, tiny.prompts(3, 19))
    assert model.errors(outputs).max() < 1e-3


@pytest.mark.parametrize(
    ("settings", "drafts"),
    [
        ({}, True),
        (dict(speculative_config=dict(num_speculative_tokens=0)), False),
        (dict(batch_invariant=True), False),
        (dict(enable_sleep_mode=True), False),
        (dict(tensor_parallel_size=2), False),
    ],
)
def test_a_checkpoints_own_head_is_the_default_in_a_plain_engine(model, settings, drafts):
    source, given = open_model(model.folder), EngineSettings(str(model.folder), **settings)
    assert (open_drafter(given, source, offer_own_head=True) is not None) == drafts
    assert open_drafter(given, source) is None


@pytest.mark.parametrize("fault", [None, "missing", "undeclared", "cache", "memory"])
def test_a_default_head_gives_way_where_it_would_stop_the_start(
    tmp_path, monkeypatch, caplog, fault
):
    monkeypatch.setattr(startup, "_offers_head", lambda loader: True)  # as on a GPU
    model, settings = tiny.plain(tmp_path / "model", "qwen3"), dict(CPU, max_model_len=64)
    assert model.oracle  # which is read before the head is added
    asked = drafter("mtp", model, tmp_path / "head")
    tensors = tiny.read_tensors(model.folder)
    if fault == "missing":
        del tensors["mtp.layers.0.mlp.down_proj.weight"]
    elif fault == "undeclared":
        tensors["mtp.fc.weight"] = tensors["mtp.fc.weight"].to(torch.float8_e4m3fn)
    elif fault == "cache":  # it holds the context only without the head's pages
        with model.llm(**settings, speculative_config=dict(num_speculative_tokens=0)) as llm:
            layout = runner_of(llm).layout
        settings["kv_cache_memory_bytes"] = layout.blocks_for(64) * layout.block_bytes
    elif fault == "memory":
        monkeypatch.setattr(startup, "load_drafter", Mock(side_effect=torch.OutOfMemoryError))
    tiny.write_tensors(model.folder, {name: each.clone() for name, each in tensors.items()})
    with model.llm(**settings) as llm:
        assert (runner_of(llm).drafts is None) == bool(fault)
        assert model.errors(tiny.generate(llm, tiny.prompts(3, 19))).max() < 1e-3
    assert ("without the MTP head" in caplog.text) == bool(fault)
    if fault:
        with pytest.raises((CheckpointError, SettingError)):
            model.llm(**settings, speculative_config=asked)
