"""Encoding and decoding agree with transformers."""

import json
import random
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

from tests.text.generated import byte_level, save, sentencepiece
from tokenjet.core.errors import CheckpointError, RequestError
from tokenjet.text import Tokenizer

TEXTS = ["", " ", "One, two", "  two spaces", "聪明 é 🙂\n\tx\x00", "<s>Hello</s> there<|im_end|>a"]


def assert_same_as_transformers(tokenizer):
    oracle = AutoTokenizer.from_pretrained(tokenizer.folder)
    assert tokenizer.eos_token_id == oracle.eos_token_id
    for text in TEXTS:
        for flag in (True, False):
            ids = oracle.encode(text, add_special_tokens=flag)
            assert tokenizer.encode(text, add_special_tokens=flag) == ids
            for skip in (True, False):
                assert tokenizer.decode(ids, skip) == oracle.decode(ids, skip_special_tokens=skip)


@pytest.mark.hub
def test_smollm_matches_transformers(smollm_tokenizer):
    assert_same_as_transformers(smollm_tokenizer)


@pytest.mark.parametrize("name", ["qwen", "llama", "mistral", "harmony"])
def test_generated_families_match_transformers(text_model, name):
    assert_same_as_transformers(text_model(name).tokenizer)


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"legacy": True},
        {"legacy": False},
        {"add_prefix_space": False},
        {"add_bos_token": False, "add_eos_token": True},
    ],
    ids=str,
)
def test_sentencepiece_settings_match_transformers(tmp_path, config):
    config = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"} | config
    assert_same_as_transformers(save(tmp_path, sentencepiece(), **config))


def test_tokens_that_only_the_config_adds_match_transformers(tmp_path):
    backend = byte_level([], plain=["<s>"])
    flags = {"lstrip": False, "rstrip": False, "normalized": False, "special": True}
    first = backend.token_to_id("<s>")
    added = {first: {"content": "<s>"} | flags, first + 1: {"content": "</s>"} | flags}
    assert_same_as_transformers(
        save(tmp_path, backend, added_tokens_decoder=added, eos_token="<|im_end|>")
    )


def test_named_tokens_come_from_the_older_file_too(tmp_path):
    (tmp_path / "special_tokens_map.json").write_text(
        json.dumps({"eos_token": {"content": "</s>"}})
    )
    assert_same_as_transformers(save(tmp_path, sentencepiece()))


def test_truncation_left_from_training_is_ignored(tmp_path):
    backend = byte_level([])
    ids = backend.encode("One, two, three, four").ids
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    assert save(tmp_path, backend).encode("One, two, three, four") == ids


def test_any_ids_decode_as_the_library_decodes_them(text_model):
    tokenizer = text_model("qwen").tokenizer
    oracle = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    ids = random.Random(0).choices(range(tokenizer.vocab_size), k=5000)
    assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=False)


def test_a_word_level_vocabulary_decodes_with_spaces(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    assert save(tmp_path, backend).decode([1, 0, 1]) == backend.decode([1, 0, 1])


def test_ids_beyond_the_vocabulary_decode_to_nothing(text_model):
    tokenizer = text_model("qwen").tokenizer
    ids = [tokenizer.vocab_size, *tokenizer.encode("One"), 2**40, -1]
    assert tokenizer.decode(ids) == "One"


def test_a_single_token_keeps_its_space_and_its_bytes(text_model):
    tokenizer = text_model("mistral").tokenizer
    ids = tokenizer.encode("two 聪", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)) == " two 聪".encode()
    assert "".join(map(tokenizer.token_text, ids)) == " two \ufffd\ufffd\ufffd"


def test_a_lone_surrogate_is_refused(text_model):
    with pytest.raises(RequestError, match=r"U\+D83D") as raised:
        text_model("qwen").tokenizer.encode("a\ud83d")
    assert raised.value.param == "prompt"


def test_missing_damaged_and_unsupported_tokenizers_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version": "1.0", "mod')
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is damaged"):
        Tokenizer(tmp_path)
    backend = byte_level([])
    backend.decoder = tokenizers.decoders.WordPiece()
    with pytest.raises(CheckpointError, match="WordPiece"):
        save(tmp_path, backend)


def test_importing_loads_nothing_heavy():
    code = "import sys, tokenjet.text; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "jinja2", "llguidance", "huggingface_hub"} & set(loaded)
