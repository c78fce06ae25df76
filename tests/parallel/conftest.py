import functools

import pytest

from tests.parallel.script import logprobs


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """By kind: a checkpoint, and what one rank gives for the script's prompts."""
    from tests import tiny

    builders = {
        "dense": lambda folder: tiny.plain(folder, "llama"),
        "fp8": lambda folder: tiny.fp8(folder, "static", num_hidden_layers=1),
        "moe": tiny.mxfp4,
    }

    @functools.cache
    def build(kind):
        model = builders[kind](tmp_path_factory.mktemp(kind))
        with model.llm(dtype="float32", device="cpu") as llm:
            return model, logprobs(llm)

    return build
