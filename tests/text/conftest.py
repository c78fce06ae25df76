"""The generated families, each made once."""

import functools

import pytest

from tests.text.generated import Model, family
from tokenjet.text import Tokenizer


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return functools.cache(lambda name: Model(family(name, tmp_path_factory.mktemp(name))))


@pytest.fixture(scope="session")
def smollm_tokenizer(smollm):
    return Tokenizer(smollm)
