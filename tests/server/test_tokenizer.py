"""The server refuses a text that is far too long before it tokenizes all of it."""

from unittest.mock import Mock

import pytest

from tests.text.generated import family
from tokenjet.core.errors import ContextLengthError, RequestError
from tokenjet.core.params import SamplingParams
from tokenjet.server import tokenizer as bounded
from tokenjet.server.tokenize import TokenizeBody, tokenize
from tokenjet.text import ChatFormat

WIDE = "😀𠀀" * 200_000
TEXTS = pytest.mark.parametrize("text", [WIDE, " " * (16 << 20)], ids=["wide", "16 MB"])


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    """It fails the test if it is asked to tokenize more than a slice of a text."""
    tokenizer = bounded.BoundedTokenizer(family("qwen", tmp_path).folder)
    tokenizer.max_model_len = 1000
    backend = tokenizer._backend

    class Watched:
        def __getattr__(self, name):
            def encode(texts, **options):
                assert sum(map(len, texts)) < 100_000
                return getattr(backend, name)(texts, **options)

            return encode if name.startswith("encode") else getattr(backend, name)

    for owner in (tokenizer, tokenizer._encoder):
        monkeypatch.setattr(owner, "_backend", Watched())
    return tokenizer


@TEXTS
@pytest.mark.parametrize("spelled", ["", "<think>"])
def test_a_huge_prompt_or_chat_is_refused_early(tokenizer, text, spelled):
    with pytest.raises(ContextLengthError, match="1000 tokens"):
        tokenizer.encode(text)
    with pytest.raises(ContextLengthError, match="1000 tokens"):
        ChatFormat(tokenizer).prepare(
            [{"role": "user", "content": spelled + text}], SamplingParams()
        )


@TEXTS
def test_tokenize_refuses_a_huge_text(server, text):
    status, error = server.refusal("/tokenize", {"prompt": text})
    assert (status, error["param"]) == (400, "prompt")


def test_tokenize_counts_a_text_in_slices_before_it_encodes_the_whole(tokenizer):
    with pytest.raises(RequestError, match="tokens or more"):
        tokenize(TokenizeBody(prompt=WIDE), Mock(need_tokenizer=lambda param: tokenizer))
