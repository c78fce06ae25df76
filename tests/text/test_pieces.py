"""A text that is tokenized in pieces gets the ids that the library gives the whole."""

import json
import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from tests.text.generated import sentencepiece
from tokenjet.text import pieces
from tokenjet.text.pieces import PieceEncoder

BITS = [*"aaabbsSZ      \n\r\t'/.17é\u0301\u00a0聪🙂", "'ll", "<s>", "<t>"]
TEXTS = ["".join(random.Random(seed).choices(BITS, k=200)) for seed in range(60)]


@pytest.fixture(autouse=True)
def cuts_everywhere(monkeypatch):
    monkeypatch.setattr(pieces, "_FEWEST_CHARS", 1)
    monkeypatch.setattr(pieces, "_MOST_PIECES", 1000)


@pytest.fixture(scope="module")
def trained():
    """Its merges cross spaces, so a word that ends elsewhere gets other ids."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = bytes_only()
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=900, show_progress=False))
    backend.add_special_tokens(["<s>", AddedToken("<t>", lstrip=True, rstrip=True)])
    ends = [(name, backend.token_to_id(name)) for name in ("<s>", "<t>")]
    backend.post_processor = processors.TemplateProcessing("<s> $A <t>", special_tokens=ends)
    backend.normalizer = normalizers.NFC()
    return backend.to_str()


def bytes_only():
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def split(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only()])


class Counting:
    def __init__(self, backend):
        self._backend, self.most_pieces = backend, 0

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def encode_batch_fast(self, texts, **options):
        self.most_pieces = max(self.most_pieces, len(texts))
        return self._backend.encode_batch_fast(texts, **options)


def is_cut(backend):
    """Either way, the ids must be right."""
    encoder = PieceEncoder(counting := Counting(backend))
    for index, text in enumerate(TEXTS):
        special = bool(index % 2)
        assert encoder.encode(text, special) == backend.encode(text, add_special_tokens=special).ids
    return counting.most_pieces > 1


def test_known_pre_tokenizers_are_cut(trained):
    backend, plain = tokenizers.Tokenizer.from_str(trained), pre_tokenizers.ByteLevel(False)
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), plain])
    patterns = map(split, {PRETOKENIZE_REGEX, *pieces._PATTERNS})
    for backend.pre_tokenizer in (plain, pre_tokenizers.ByteLevel(True), digits, *patterns):
        assert is_cut(backend), json.loads(backend.to_str())["pre_tokenizer"]


@pytest.mark.hub
def test_smollm_is_cut(smollm):
    assert is_cut(tokenizers.Tokenizer.from_file(f"{smollm}/tokenizer.json"))


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: setattr(backend, "pre_tokenizer", bytes_only()),
        lambda backend: setattr(backend, "pre_tokenizer", split(r"\S+ ?")),
        lambda backend: setattr(backend, "normalizer", normalizers.Strip()),
        lambda backend: setattr(backend, "post_processor", processors.TemplateProcessing("$A $A")),
        lambda backend: backend.add_tokens(["a b"]),
        lambda backend: backend.add_tokens([AddedToken("b", rstrip=True)]),
    ],
)
def test_what_looks_across_a_cut_gets_the_whole_text(trained, change):
    backend = tokenizers.Tokenizer.from_str(trained)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    change(backend)
    assert not is_cut(backend)


def test_sentencepiece_gets_the_whole_text():
    assert not is_cut(sentencepiece())


def test_a_text_does_not_wait_for_the_pieces_of_another(trained):
    backend = tokenizers.Tokenizer.from_str(trained)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    with pieces._pool:
        assert not is_cut(backend)
